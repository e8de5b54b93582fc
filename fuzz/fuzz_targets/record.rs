//! Job records, as the user and as root read them, and the requests that root hears.
#![no_main]

use gpuguard_core::JobRecord;
use gpuguard_root::record::{Record, decode};
use gpuguard_root::serve::Request;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let asked = match serde_json::from_slice(bytes) {
        Ok(Request::Check { job, .. }) => Some(job),
        _ => None,
    };
    let stored = [decode(bytes).map(|it: JobRecord| it.id), decode(bytes).map(|it: Record| it.id)];
    for id in stored.into_iter().flatten().chain(asked) {
        assert!(!id.as_str().contains('/') && !id.as_str().starts_with('.'));
    }
});
