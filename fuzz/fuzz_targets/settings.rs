//! What administrators type: gpuguard.toml, unit names and PAM options.
#![no_main]

use gpuguard_core::fence::units::Unit;
use gpuguard_core::settings::Settings;

// The module is a shared object, which cannot be linked here.
#[allow(dead_code)]
#[path = "../../pam-gpuguard/src/options.rs"]
mod options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Settings::parse(text);
    let _ = options::Options::parse(&text.split(' ').map(Into::into).collect::<Vec<_>>());
    assert!(Unit::parse(text).ok().is_none_or(|unit| !unit.name().contains('/')));
});
