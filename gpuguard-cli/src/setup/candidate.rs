//! `gpuguard check-settings`: whether a file would do as gpuguard.toml.

use std::path::Path;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Context, Result, Settings, text};
use gpuguard_guard::units::Unit;
use gpuguard_host::output;
use gpuguard_root::root_owned::{MAX_SETTINGS_BYTES, read_at_most};

use super::lines;

/// It needs no root, and looks at nothing else, so it can run where the file is written.
pub fn check_settings(file: &Path) -> Result<()> {
    let bytes = std::fs::File::open(file).and_then(|file| read_at_most(file, MAX_SETTINGS_BYTES));
    let check = |bytes| -> Result<()> {
        let settings = Settings::parse(&text::exact(bytes)?)?;
        lines::check_names(&settings)?;
        let mut units = settings.fence_units.iter();
        units.try_for_each(|name| Unit::parse(name, SCHEDULER.dialect).map(drop))
    };
    check(bytes.cannot_at("read", file)?).cannot_at("use", file)?;
    output::say(&format!("{} is valid.", file.display()));
    Ok(())
}
