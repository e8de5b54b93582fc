//! Undoing setup, and what the package's scripts run, so that no login depends on a missing file.

use std::path::{Path, PathBuf};

use gpuguard_cli::SCHEDULER;
use gpuguard_cli::files::{marked, pam};
use gpuguard_core::{Result, Store, fail, paths_in};
use gpuguard_host::files::Edited;
use gpuguard_host::{Disk, Files, installed, output, system};

use super::plan::SHARED_CONNECTIONS;
use super::state::{Changes, Reader, State};
use super::undo::{Undo, lock};
use crate::mode::Mode;
use crate::sshd::{Launch, Sshd};
use crate::{bus, fence};

const METRICS_TIMER: &str = "gpuguard-metrics.timer";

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
                // Where the scheduler comes later, its unit does it.
                (SCHEDULER.select_hook)().unwrap_or_else(|error| output::warn(&error.0));
                let is_outdated =
                    |it: &Undo| it.mode != Mode::Audit && !it.covers(bus::POLICY.as_ref());
                if saved.as_ref().is_some_and(is_outdated) {
                    output::warn(
                        "run gpuguard setup --apply again, so that tmux and podman stay in their jobs",
                    );
                }
                let is_on = saved.as_ref().is_some_and(|saved| saved.mode == Mode::ForceCommand);
                installed::set_helper_setuid(is_on || is_forced_by_hand(saved.as_ref()))
            }
            Self::Removing => {
                refuse_while_in_use(saved.as_ref())?;
                system::set_enabled_now(METRICS_TIMER, false)?;
                if saved.is_some() {
                    return take_back(saved, false).map(drop);
                }
                // Enabled by hand, so the listener may go by a line that its files no longer have.
                if Store::of_this_node().inventory_path().exists() {
                    Sshd::reload_if_running()?;
                }
                // It may have been raised by hand. In a container there may be no way to tell.
                fence::set_service(false).unwrap_or_else(|error| output::warn(&error.0));
                Ok(())
            }
        }
    }
}

/// `gpuguard select-plugin`, which the scheduler's unit runs before each start. In a node from an image,
/// the scheduler's configuration may have arrived only now, without our line.
pub fn select_hook() -> Result<()> {
    let selected = (SCHEDULER.select_hook)();
    if Undo::load()?.is_some_and(|undo| undo.is_for_an_image)
        && let Some((file, line)) = (SCHEDULER.needs_offline)(&Disk)?.hook_line
    {
        let _alone = lock()?;
        for mut undo in Undo::load()?.into_iter() {
            undo.forget(&file);
            undo.edit(&Disk, &file, Reader::Scheduler, |text| {
                marked::append(text.unwrap_or_default(), &line)
            })?;
            undo.save()?;
            let mut state = undo.planned_state();
            state.files.retain(|other, _| *other == Disk.resolved(&file));
            state.write(Reader::Scheduler)?;
        }
    }
    selected
}

pub fn take_back(saved: Option<Undo>, only_shows: bool) -> Result<Changes> {
    let Some(saved) = saved else {
        output::say("setup has changed nothing on this node.");
        return Ok(Changes::default());
    };
    let stock = State { setuid: is_forced_by_hand(Some(&saved)), ..saved.stock_state()? };
    let changes = stock.changes_from(&stock.as_it_is_now()?);
    changes.show();
    if only_shows {
        return Ok(changes);
    }
    stock.fall_back_to()?;
    saved.discard()?;
    if saved.mode == Mode::ForceCommand {
        output::say(SHARED_CONNECTIONS);
    }
    output::say("Every change of setup's is undone, and the fence is down.");
    Ok(changes)
}

/// Whether lines that setup did not write send logins to the helper. Where sshd's files cannot be
/// read, the helper stays as it is.
fn is_forced_by_hand(saved: Option<&Undo>) -> bool {
    Launch::of_this_node()
        .needs_the_helper(&once_undone(saved))
        .unwrap_or_else(|_| installed::helper_is_setuid())
}

/// The files as they will be once setup is undone.
fn once_undone(saved: Option<&Undo>) -> impl Files {
    Edited(&Disk, move |file: &Path| {
        let will_undo = saved.is_some_and(|saved| saved.covers(file));
        Ok(Disk
            .text(file)?
            .map(|text| marked::without_blocks(&text).filter(|_| will_undo).unwrap_or(text)))
    })
}

/// Lines that somebody wrote or copied by hand are not ours to remove.
fn refuse_while_in_use(saved: Option<&Undo>) -> Result<()> {
    let lasting = once_undone(saved);
    let sshds = Launch::of_this_node().files(&lasting)?.into_iter();
    let forcing =
        sshds.filter(|(_, directives)| directives.forces(installed::HELPER)).map(|(file, _)| file);
    let loads_module = |file: &PathBuf| {
        let text = lasting.text(file).ok().flatten().unwrap_or_default();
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
fn pam_files(files: &dyn Files) -> impl Iterator<Item = PathBuf> {
    let services = paths_in(pam::DIRECTORY).filter(|file| file.extension().is_none());
    services.flat_map(move |service| {
        let stack = pam::stack(&service.to_string_lossy(), files).unwrap_or_default();
        stack.into_iter().map(|found| found.file).chain([service])
    })
}
