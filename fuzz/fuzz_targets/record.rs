//! Job records.
#![no_main]

use gpuguard_core::record::JobRecord;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(record) = gpuguard_core::store::decode::<JobRecord>(text) {
        assert!(!record.id.as_str().contains(['/', '.']));
    }
});
