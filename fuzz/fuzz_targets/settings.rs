//! What administrators type: gpuguard.toml, unit names and PAM options.
#![no_main]

use gpuguard_core::Settings;
use gpuguard_guard::units::Unit;
use gpuguard_login::pam_options::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Settings::parse(text);
    let _ = Options::parse(&text.split(' ').map(Into::into).collect::<Vec<_>>());
    assert!(
        Unit::parse(text, &gpuguard_slurm::DIALECT)
            .ok()
            .is_none_or(|unit| !unit.name().contains('/'))
    );
});
