//! What the package's scripts run, so that no login ever depends on a missing file.

use std::path::{Path, PathBuf};

use gpuguard_cli::files::{marked, pam};
use gpuguard_core::error::Result;
use gpuguard_core::fail;
use gpuguard_core::store::Store;

use super::undo::Undo;
use super::{Mode, lock, undo};
use crate::sshd::{Launch, Sshd};
use crate::{fence, installed, plugin, system};

#[derive(clap::Subcommand)]
pub enum PackageHook {
    Installed,
    Removing,
}

impl PackageHook {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let _alone = lock()?;
        let saved = Undo::load()?;
        match self {
            Self::Installed => {
                // Where Slurm comes later, slurmd's unit does it.
                plugin::select().unwrap_or_else(|error| system::warn(&error.0));
                let is_on = saved.as_ref().is_some_and(|saved| saved.mode == Mode::ForceCommand);
                installed::set_helper_setuid(is_on || is_forced_by_hand(saved.as_ref()))
            }
            Self::Removing => {
                refuse_while_in_use(saved.as_ref())?;
                if saved.is_some() {
                    return undo(saved);
                }
                // Enabled by hand, so the listener may go by a line that its files no longer have.
                if Store::of_this_node().inventory_path().exists() {
                    Sshd::reload_if_running()?;
                }
                // It may have been raised by hand. In a container there may be no way to tell.
                fence::set_service(false).unwrap_or_else(|error| system::warn(&error.0));
                Ok(())
            }
        }
    }
}

/// Whether lines that setup did not write send logins to the helper. Where sshd's files cannot be
/// read, the helper stays as it is.
pub fn is_forced_by_hand(saved: Option<&Undo>) -> bool {
    Launch::of_this_node()
        .needs_the_helper(&|file| lasting(saved, file))
        .unwrap_or_else(|_| installed::helper_is_setuid())
}

/// The text that `file` will have once setup is undone.
fn lasting(saved: Option<&Undo>, file: &Path) -> Result<String> {
    let text = if file.exists() { system::read_text(file)? } else { String::new() };
    let will_undo = saved.is_some_and(|saved| saved.covers(file));
    Ok(marked::without_blocks(&text).filter(|_| will_undo).unwrap_or(text))
}

/// Lines that somebody wrote or copied by hand are not ours to remove.
fn refuse_while_in_use(saved: Option<&Undo>) -> Result<()> {
    let lasting = |file: &Path| lasting(saved, file);
    let sshds = Launch::of_this_node().files(&lasting)?.into_iter();
    let forcing =
        sshds.filter(|(_, directives)| directives.forces(installed::HELPER)).map(|(file, _)| file);
    let loads_module = |file: &PathBuf| {
        let text = lasting(file).unwrap_or_default();
        text.lines().filter_map(pam::Rule::parse).any(|rule| rule.runs(pam::MODULE))
    };
    match forcing.chain(pam_files(&lasting).filter(loads_module)).next() {
        Some(file) => fail!(
            "{} still uses gpuguard, and logins would fail without it; take that line out and reload sshd first",
            file.display()
        ),
        None => Ok(()),
    }
}

/// Each service's file, and those that it includes. A name with a dot is taken for a backup.
fn pam_files(read: &dyn Fn(&Path) -> Result<String>) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(pam::DIRECTORY).into_iter().flatten().flatten();
    let services = entries.map(|entry| entry.path()).filter(|file| file.extension().is_none());
    services.flat_map(move |service| {
        let stack = pam::stack(&service.to_string_lossy(), read).unwrap_or_default();
        stack.into_iter().map(|found| found.file).chain([service])
    })
}
