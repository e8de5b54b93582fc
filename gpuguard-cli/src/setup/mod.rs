//! `gpuguard setup`: shows, applies and undoes the changes that protect a node.

mod accounts;
mod lines;
mod package;
mod plan;
mod state;
mod undo;

use clap::builder::PossibleValuesParser;
use gpuguard_cli::{NAMED_SCHEDULER, SCHEDULER, SCHEDULERS};
use gpuguard_core::error::{Context, Result};
use gpuguard_core::fail;
use gpuguard_host::files::Disk;
use gpuguard_host::findings::Check;
use gpuguard_host::{output, system};

use crate::doctor;
use crate::mode::Mode;
pub use package::PackageHook;
use plan::{Node, Plan};
use state::State;
use undo::{Undo, lock};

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
    /// [default: the one that was last set up, else the one that runs]
    #[arg(long, value_parser = scheduler_names(), ignore_case = true)]
    scheduler: Option<String>,
}

fn scheduler_names() -> PossibleValuesParser {
    SCHEDULERS.map(|scheduler| &*scheduler.dialect.name.to_lowercase().leak()).into()
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let is_named =
            |name: &str| self.scheduler.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        if let Some(named) = SCHEDULERS.into_iter().find(|it| is_named(it.dialect.name)) {
            NAMED_SCHEDULER.get_or_init(|| named);
        }
        // Now, since undoing setup changes what would be found.
        std::sync::LazyLock::force(&SCHEDULER);
        let _alone = lock()?;
        let earlier = Undo::load()?;
        if self.undo {
            return package::take_back(earlier);
        }
        let node = Node::examine(earlier.as_ref())?;
        let plan = match self.mode.or(node.earlier_mode) {
            Some(mode) => Plan::make(mode, &node, &Disk)?,
            None => Plan::for_a_new_node(&node, &Disk)?,
        };
        let (mode, planned) = (plan.undo.mode, plan.undo.planned_state());
        let now = planned.as_it_is_now()?;
        planned.show_changes_from(&now);
        let accounts = accounts::remarks(&plan.settings, &node.sshd);
        plan.remarks.iter().chain(&accounts).for_each(|remark| output::say(remark));
        if !plan.obstacles.is_empty() {
            plan.obstacles.iter().for_each(|obstacle| output::warn(obstacle));
            fail!("setup cannot go on, and has changed nothing");
        }
        if !self.apply {
            let named: String =
                self.scheduler.iter().map(|it| format!(" --scheduler {it}")).collect();
            output::say(&format!(
                "Nothing was changed. To do this, run: gpuguard setup --apply --mode {mode}{named}"
            ));
            return Ok(());
        }
        apply(&plan, &now, earlier)
    }
}

fn apply(plan: &Plan, before: &State, earlier: Option<Undo>) -> Result<()> {
    // First, so that --undo works even after a crash half way.
    plan.undo.save()?;
    match plan.undo.planned_state().bring_up().and_then(|()| verify(plan.undo.mode)) {
        Ok(verdict) => {
            output::say(&verdict);
            Ok(())
        }
        Err(error) => {
            output::warn(&format!("{error}; rolling back"));
            before.fall_back_to().cannot("roll back; mend that, then run gpuguard setup --undo")?;
            earlier.map_or_else(|| plan.undo.discard(), |earlier| earlier.save())?;
            fail!("setup failed, and the node is as it was")
        }
    }
}

fn verify(mode: Mode) -> Result<String> {
    let findings = doctor::examine().findings.0;
    let mut verdict = format!("This node is protected, in {mode} mode.");
    for finding in &findings {
        match finding.check {
            Check::Audit => {
                verdict =
                    "gpuguard is in audit mode: it logs what it would do, and changes no login."
                        .into()
            }
            Check::ConstrainDevices if mode != Mode::Audit => {
                finding.print();
                verdict = format!(
                    "Logins are protected, in {mode} mode, but the jobs' own steps are not."
                );
            }
            Check::ConstrainDevices => {}
            _ if finding.is_problem() => fail!("{} ({})", finding.message, finding.fix),
            _ => finding.print(),
        }
    }
    Ok(verdict)
}
