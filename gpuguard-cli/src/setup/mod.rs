//! `gpuguard setup`: shows, applies and undoes the changes that protect a node.

mod accounts;
mod lines;
mod package;
mod plan;
pub mod state;
mod undo;

use std::fs::File;
use std::path::Path;

use gpuguard_core::error::{Context, Error, Result};
use gpuguard_core::fail;
use serde::{Deserialize, Serialize};

use crate::{doctor, system};
pub use package::PackageHook;
use plan::Plan;
use state::State;
use undo::Undo;

#[derive(clap::Args)]
pub struct Arguments {
    /// Make the changes, and return once the node is protected
    #[arg(long)]
    apply: bool,
    /// Restore every file, and take the fence down
    #[arg(long, conflicts_with_all = ["apply", "mode"])]
    undo: bool,
    /// [default: the mode that was last applied, else force-command where it can serve, else pam]
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<Mode>,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// A setuid helper under sshd's ForceCommand adopts each shell and command
    ForceCommand,
    /// A PAM module adopts the whole connection; nothing is setuid
    Pam,
    /// Only log what would happen
    Audit,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let _alone = lock()?;
        let earlier = Undo::load()?;
        if self.undo {
            return undo(earlier);
        }
        let plan = match self.mode.or(earlier.as_ref().map(|undo| undo.mode)) {
            Some(mode) => Plan::make(mode, earlier.as_ref())?,
            None => Plan::for_a_new_node()?,
        };
        let mode = plan.undo.mode;
        let now = plan.state.as_it_is_now()?;
        plan.state.show_changes_from(&now);
        plan.remarks.iter().for_each(|remark| system::say(remark));
        if !plan.obstacles.is_empty() {
            plan.obstacles.iter().for_each(|obstacle| system::warn(obstacle));
            fail!("setup cannot go on, and has changed nothing");
        }
        if !self.apply {
            system::say(&format!(
                "Nothing was changed. To do this, run: gpuguard setup --apply --mode {mode}"
            ));
            return Ok(());
        }
        apply(&plan, &now, earlier)
    }
}

fn apply(plan: &Plan, before: &State, earlier: Option<Undo>) -> Result<()> {
    // First, so that --undo works even after a crash half way.
    plan.undo.save()?;
    match plan.state.bring_up().and_then(|()| verify(plan.undo.mode)) {
        Ok(verdict) => {
            system::say(&verdict);
            Ok(())
        }
        Err(error) => {
            system::warn(&format!("{error}; rolling back"));
            before.fall_back_to().cannot("roll back; mend that, then run gpuguard setup --undo")?;
            earlier.map_or_else(|| plan.undo.discard(), |earlier| earlier.save())?;
            fail!("setup failed, and the node is as it was")
        }
    }
}

fn verify(mode: Mode) -> Result<String> {
    let findings = doctor::examine().findings;
    let mut verdict = format!("This node is protected, in {mode} mode.");
    for finding in &findings {
        match finding.check {
            doctor::Check::Audit => {
                verdict =
                    "gpuguard is in audit mode: it logs what it would do, and changes no login."
                        .into()
            }
            doctor::Check::ConstrainDevices if mode != Mode::Audit => {
                finding.print();
                verdict = format!(
                    "Logins are protected, in {mode} mode, but the jobs' own steps are not."
                );
            }
            doctor::Check::ConstrainDevices => {}
            _ if finding.is_problem() => fail!("{} ({})", finding.message, finding.fix),
            _ => finding.print(),
        }
    }
    Ok(verdict)
}

fn undo(saved: Option<Undo>) -> Result<()> {
    let Some(saved) = saved else {
        system::say("setup has changed nothing on this node.");
        return Ok(());
    };
    let stock = State { setuid: package::is_forced_by_hand(Some(&saved)), ..saved.stock_state()? };
    stock.show_changes_from(&stock.as_it_is_now()?);
    stock.fall_back_to()?;
    saved.discard()?;
    if saved.mode == Mode::ForceCommand {
        system::say(plan::SHARED_CONNECTIONS);
    }
    system::say("Every change of setup's is undone, and the fence is down.");
    Ok(())
}

fn lock() -> Result<File> {
    // Only root can open it, so no user can hold setup up.
    let path = Path::new("/run/gpuguard-setup.lock");
    let mut options = File::options();
    std::os::unix::fs::OpenOptionsExt::mode(options.append(true).create(true), 0o600);
    let file = options.open(path).cannot_at("open", path)?;
    file.try_lock().map_err(|_| Error("another gpuguard setup is running".into()))?;
    Ok(file)
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::ForceCommand => "force-command",
            Self::Pam => "pam",
            Self::Audit => "audit",
        })
    }
}
