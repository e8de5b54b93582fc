//! `gpuguard select-plugin`, and finding the plugin's line among Slurm's.
//!
//! Slurm loads only a plugin that is stamped for its own release, so there is one for each.

use std::path::{Path, PathBuf};

use gpuguard_core::{Context, Error, Result, if_present};
use gpuguard_host::files::{Part, follow, matches};
use gpuguard_host::{Files, installed, output, system};

use crate::installation::Installation;
use crate::keys::StackLine;
use crate::site::{PLUGIN_FILE, Slurmd, release_of};

pub fn select() -> Result<()> {
    system::require_root()?;
    let link = Path::new(installed::STATE).join(PLUGIN_FILE);
    let program = slurms_program();
    let plugin = for_release(&release_of(&program)?);
    record_installation(&program).unwrap_or_else(|error| output::warn(&error.0));
    if plugin.as_ref().ok() == std::fs::read_link(&link).ok().as_ref() {
        return plugin.map(drop);
    }
    let Ok(plugin) = plugin else {
        // With another release's plugin, every srun would print a complaint.
        if_present(std::fs::remove_file(&link)).cannot_at("remove", &link)?;
        return plugin.map(drop);
    };
    installed::make_state_directory()?;
    let draft = link.with_extension(std::process::id().to_string());
    std::os::unix::fs::symlink(plugin, &draft)
        .and_then(|()| std::fs::rename(&draft, &link))
        .cannot_at("create", &link)
}

fn record_installation(program: &Path) -> Result<()> {
    installed::make_state_directory()?;
    if let Ok(slurmd) = Slurmd::running() {
        return slurmd.installation.record();
    }
    // A slurmd that is about to start keeps it up to date, and knows its configuration.
    if program.is_absolute() && matches!(Installation::recorded(), Ok(Some(_))) {
        return Ok(());
    }
    // The libraries of whoever runs this are not for every user to load.
    let variable = |name: &str| std::env::var(name).ok().filter(|_| name.starts_with("SLURM_"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).map(|directory| directory.join(program));
    let found = places.find(|file| file.is_absolute() && file.exists());
    found.map_or(Ok(()), |file| Installation::of(&file, variable).record())
}

pub fn for_release(release: &str) -> Result<PathBuf> {
    let plugin = installed::library().join("plugins").join(release).join(PLUGIN_FILE);
    Some(plugin).filter(|plugin| plugin.exists()).ok_or_else(|| {
        Error(format!(
            "there is no plugin for Slurm {release}, so new jobs admit no login; in gpuguard's source, run: {}",
            build_command(release)
        ))
    })
}

pub fn build_command(release: &str) -> String {
    format!("sudo make install-plugin SLURM_RELEASE={release}")
}

/// What plugstack.conf names: a link to the link that [`select`] keeps.
pub fn link() -> PathBuf {
    installed::library().join(PLUGIN_FILE)
}

/// Whether the plugstack.conf at `file`, or one that it includes, loads the plugin.
pub fn is_listed(files: &dyn Files, file: &Path) -> Result<bool> {
    let are_ours = follow(files, file, (), &|file, text, ()| {
        let parts = |line| match line {
            StackLine::Plugin(plugin) => vec![Part::Own(plugin.ends_with(PLUGIN_FILE))],
            StackLine::Include(pattern) => {
                let included = files.matching(&file.with_file_name("").join(pattern));
                included.into_iter().map(|file| Part::Include(file, ())).collect()
            }
        };
        Ok(text.lines().filter_map(StackLine::parse).flat_map(parts).collect())
    });
    Ok(are_ours?.contains(&true))
}

/// A file of our own that one of `file`'s includes would pick up.
pub fn drop_in(file: &Path, text: &str) -> Option<PathBuf> {
    text.lines().find_map(|line| {
        let StackLine::Include(pattern) = StackLine::parse(line)? else { return None };
        let pattern = file.with_file_name("").join(pattern);
        let path = pattern.with_file_name("gpuguard.conf");
        (matches(&pattern, &path) && path.parent()?.is_dir()).then_some(path)
    })
}

/// The slurmd that systemd starts. A login node has none, and there srun loads the plugin.
fn slurms_program() -> PathBuf {
    let start = system::unit_property("slurmd.service", "ExecStart").unwrap_or_default();
    let in_unit = start.split_whitespace().find_map(|word| word.strip_prefix("path="));
    let is_slurmd =
        |path: &&str| path.rsplit('/').next().is_some_and(|name| name.starts_with("slurmd"));
    in_unit.filter(is_slurmd).unwrap_or("srun").into()
}
