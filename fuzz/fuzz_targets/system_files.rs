//! What is read from /proc and /sys, and the environment block.
#![no_main]

use gpuguard_core::gpu::driver::NvidiaCard;
use gpuguard_core::{Cgroup, DeviceNumber, Process};
use gpuguard_login::Connection;
use gpuguard_login::environment::Environment;
use gpuguard_slurm::extern_step::{ExternStep, only_bound_path};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Environment::parse(bytes);
    let text = String::from_utf8_lossy(bytes);
    let _ = (
        Cgroup::parse_all(&text),
        NvidiaCard::parse(&text),
        DeviceNumber::try_from(text.to_string()),
    );
    let _ = (Connection::parse(&text), Process::parse(1, &text));
    let _ = ExternStep::at(text.as_ref().into(), 1);
    let path = only_bound_path(&format!("0: 2 0 1 1 1 42 /true\n{text}"), &["42".into()].into());
    assert!(path.is_none_or(|path| path == *"/true"));
    assert!(!gpuguard_core::printable(&text).contains(char::is_control));
});
