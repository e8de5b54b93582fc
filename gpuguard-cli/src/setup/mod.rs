//! `gpuguard setup`: shows, applies and undoes the changes that protect a node.

mod accounts;
mod candidate;
mod lines;
mod package;
mod plan;
mod state;
mod undo;

use std::process::ExitCode;

use clap::builder::PossibleValuesParser;
use gpuguard_cli::{NAMED_SCHEDULER, SCHEDULER, SCHEDULERS};
use gpuguard_core::{Context, Result, fail};
use gpuguard_host::{Check, Disk, output, system};
use serde::Serialize;

use crate::doctor;
use crate::mode::Mode;
pub use candidate::check_settings;
pub use package::{PackageHook, select_hook};
use plan::{Node, Plan};
use state::{Changes, State};
use undo::{Undo, lock};

#[derive(clap::Args)]
pub struct Arguments {
    /// Make the changes, and return once the node is protected
    #[arg(long)]
    apply: bool,
    /// Change nothing, and exit 0 if there is nothing to do, 1 if there is, and 2 if setup would refuse
    #[arg(long, conflicts_with = "apply")]
    check: bool,
    /// For a node's image, as in a chroot: need no running systemd or scheduler
    #[arg(long)]
    offline: bool,
    /// Print JSON, and the usual text on standard error
    #[arg(long)]
    json: bool,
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
    pub fn run(self) -> Result<ExitCode> {
        system::require_root()?;
        let is_named =
            |name: &str| self.scheduler.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        if let Some(named) = SCHEDULERS.into_iter().find(|it| is_named(it.dialect.name)) {
            NAMED_SCHEDULER.get_or_init(|| named);
        }
        // Now, since undoing setup changes what would be found.
        std::sync::LazyLock::force(&SCHEDULER);
        if self.json {
            output::keep_for_json();
        }
        let mut outcome = Outcome::default();
        let done = lock().and_then(|_alone| self.carry_out(&mut outcome));
        if let Err(error) = &done {
            output::warn(&error.0);
            outcome.error = Some(error.0.clone());
        }
        if self.json {
            output::print_json(&outcome)?;
        }
        Ok(match (self.check, done.is_ok(), outcome.changed) {
            (true, false, _) => 2.into(),
            (true, true, true) | (false, false, _) => ExitCode::FAILURE,
            _ => ExitCode::SUCCESS,
        })
    }

    fn carry_out(&self, outcome: &mut Outcome) -> Result<()> {
        let earlier = Undo::load()?;
        if self.undo {
            outcome.changed = earlier.is_some();
            outcome.changes = package::take_back(earlier, self.check)?;
            return Ok(());
        }
        let (node, plan) = plan(earlier.as_ref(), self.mode, self.offline)?;
        let (mode, planned) = (plan.undo.mode, plan.undo.planned_state());
        let now = planned.as_it_is_now()?;
        (outcome.mode, outcome.changes) = (Some(mode), planned.changes_from(&now));
        outcome.remarks =
            [plan.remarks.clone(), accounts::remarks(&plan.settings, &node.sshd)].concat();
        outcome.changes.show();
        outcome.remarks.iter().for_each(|remark| output::say(remark));
        if !plan.obstacles.is_empty() {
            plan.obstacles.iter().for_each(|obstacle| output::warn(obstacle));
            outcome.obstacles = plan.obstacles;
            fail!("setup cannot go on, and has changed nothing");
        }
        // With every file right, a daemon may still have to read them, or the fence be down.
        let is_at_work = || self.offline || doctor::examine(false).is_healthy();
        outcome.changed =
            !outcome.changes.is_empty() || (self.json || !self.apply) && !is_at_work();
        let mut options: String =
            self.scheduler.iter().map(|it| format!(" --scheduler {it}")).collect();
        options.extend(self.offline.then_some(" --offline"));
        match (self.apply, outcome.changed) {
            (true, _) => return apply(&plan, &now, earlier, self.offline),
            (false, true) => output::say(&format!(
                "Nothing was changed. To do this, run: gpuguard setup --apply --mode {mode}{options}"
            )),
            (false, false) => output::say(&format!(
                "There is nothing to do: this node is set up, in {mode} mode."
            )),
        }
        Ok(())
    }
}

/// docs/operating.md describes it.
#[derive(Default, Serialize)]
struct Outcome {
    changed: bool,
    mode: Option<Mode>,
    #[serde(flatten)]
    changes: Changes,
    remarks: Vec<String>,
    obstacles: Vec<String>,
    error: Option<String>,
}

fn plan(earlier: Option<&Undo>, mode: Option<Mode>, is_offline: bool) -> Result<(Node, Plan)> {
    let node = Node::examine(earlier, is_offline)?;
    let plan = match mode.or(node.earlier_mode) {
        Some(mode) => Plan::make(mode, &node, &Disk)?,
        None => Plan::for_a_new_node(&node, &Disk)?,
    };
    Ok((node, plan))
}

pub const AS_SAVED: doctor::Setup = doctor::Setup {
    applied_mode: || Ok(Undo::load()?.map(|undo| undo.mode)),
    obstacles: || plan(None, None, false).map_or_else(|it| vec![it.0], |(_, plan)| plan.obstacles),
};

fn apply(plan: &Plan, before: &State, earlier: Option<Undo>, is_offline: bool) -> Result<()> {
    // First, so that --undo works even after a crash half way.
    plan.undo.save()?;
    let (state, mode) = (plan.undo.planned_state(), plan.undo.mode);
    let verdict = match is_offline {
        true => state
            .lay_down()
            .map(|()| format!("A node that boots this image will be in {mode} mode.")),
        false => state.bring_up().and_then(|()| verify(mode)),
    };
    let Err(error) = verdict else { return verdict.map(|verdict| output::say(&verdict)) };
    output::warn(&format!("{error}; rolling back"));
    before.fall_back_to().cannot("roll back; mend that, then run gpuguard setup --undo")?;
    earlier.map_or_else(|| plan.undo.discard(), |earlier| earlier.save())?;
    fail!("setup failed, and the node is as it was")
}

fn verify(mode: Mode) -> Result<String> {
    let findings = doctor::examine(true).findings.0;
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
