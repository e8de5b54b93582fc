//! `gpuguard doctor`: the whole chain, as it is running. docs/troubleshooting.md lists the checks.

mod accounts;
mod logins;
mod pam;
mod prove;

use std::process::ExitCode;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Result, Settings, Version};
use gpuguard_host::{Check, Finding, Findings, Level, SET_UP, output, system};
use serde::Serialize;

use crate::mode::Mode;
use crate::strays::AUDIT_TIMER;
use crate::{bus, fence, selinux};
pub use prove::ProbeArguments;

/// An earlier systemd moves each process back to its unit's v1 cgroups whenever it reloads.
const FIRST_THAT_LEAVES_PROCESSES: u32 = 247;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also enter each running job, and show which GPUs a login reaches
    #[arg(long)]
    prove: bool,
    /// For health checks: pass a sound node in audit mode too, and ask the controller nothing
    #[arg(long)]
    health: bool,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
pub struct Report {
    protected: bool,
    healthy: bool,
    pub mode: Option<Mode>,
    pub findings: Findings,
    proofs: Vec<prove::Proof>,
}

impl Arguments {
    pub fn run(self, setup: &Setup) -> Result<ExitCode> {
        system::require_root()?;
        let mut report = examine_as_set_up(setup, !self.health)?;
        if self.prove {
            report
                .findings
                .attempt(Check::Prove, |findings| prove::each_job(findings, &mut report.proofs));
        }
        (report.protected, report.healthy) = (report.is_protected(), report.is_healthy());
        let passes = if self.health { report.healthy } else { report.protected };
        if self.json {
            output::print_json(&report)?;
        } else {
            let is_shown = |finding: &&Finding| !self.health || finding.check != Check::Audit;
            report.findings.0.iter().filter(is_shown).for_each(Finding::print);
            prove::print(&report.proofs);
            match report.mode {
                Some(mode) if report.protected => {
                    output::say(&format!("This node is protected, in {mode} mode."))
                }
                Some(mode) if passes => {
                    output::say(&format!("This node is healthy, in {mode} mode."))
                }
                _ => output::say("This node is not protected."),
            }
        }
        Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Report {
    pub fn is_protected(&self) -> bool {
        !self.findings.0.iter().any(Finding::is_problem)
    }

    pub fn is_healthy(&self) -> bool {
        self.findings.0.iter().all(|finding| !is_a_fault(finding))
    }
}

/// Audit mode and a scheduler that confines no steps are a site's choice. Setup accepts both, and
/// neither may drain a node.
fn is_a_fault(finding: &Finding) -> bool {
    finding.is_problem() && !matches!(finding.check, Check::Audit | Check::ConstrainDevices)
}

/// What doctor asks of setup, which itself ends with doctor's checks.
pub struct Setup {
    pub applied_mode: fn() -> Result<Option<Mode>>,
    pub obstacles: fn() -> Vec<String>,
}

/// It also holds the node against what setup has applied.
pub fn examine_as_set_up(setup: &Setup, may_ask_controller: bool) -> Result<Report> {
    let (mut report, applied) = (examine(may_ask_controller), (setup.applied_mode)()?);
    let is_untouched = applied.is_none() && report.mode.is_none() && !fence::is_enabled();
    if is_untouched {
        report.findings = before_setup(may_ask_controller.then(setup.obstacles));
    } else if let Some((applied, found)) =
        applied.zip(report.mode).filter(|(applied, found)| applied != found)
    {
        report.findings.problem(
            Check::Setup,
            format!("setup applied {applied} mode, and the node is in {found} mode"),
            SET_UP,
        );
    }
    Ok(report)
}

/// Every other check would only say again that setup has not run.
fn before_setup(obstacles: Option<Vec<String>>) -> Findings {
    let mut findings = Findings::default();
    let readiness = match obstacles.as_deref() {
        None => "",
        Some([]) => ", and the node is ready for it",
        Some(_) => ", and the node is not ready for it",
    };
    findings.problem(Check::Setup, format!("gpuguard is not set up{readiness}"), SET_UP);
    for obstacle in obstacles.into_iter().flatten() {
        findings.problem(Check::Setup, obstacle, "mend that first");
    }
    findings
}

pub fn examine(may_ask_controller: bool) -> Report {
    let (mut report, mut mode) = (Findings::default(), None);
    let settings = Settings::load().unwrap_or_else(|error| {
        report.problem(Check::Settings, format!("{error}, so users are refused"), "mend the file");
        Settings::default()
    });
    accounts::examine(&mut report, &settings);
    (SCHEDULER.examine)(&mut report, may_ask_controller);
    report.attempt(Check::Sshd, |report| logins::examine(report, &settings, &mut mode));
    if settings.audit {
        mode = Some(Mode::Audit);
        let fix = "run gpuguard setup --apply --mode force-command, or --mode pam";
        report.problem(Check::Audit, "gpuguard is in audit mode, and only logs", fix);
        examine_audit_timer(&mut report);
    } else {
        examine_fence(&mut report);
        bus::examine(&mut report);
        examine_logind(&mut report);
    }
    if selinux::is_enabled() {
        report.attempt(Check::Selinux, examine_selinux);
    }
    Report { findings: report, mode, ..Report::default() }
}

/// Only advice, since a health check must not drain a node over a gap in its log.
fn examine_audit_timer(report: &mut Findings) {
    if !system::is_enabled(AUDIT_TIMER) || !system::unit_is(AUDIT_TIMER, "is-active") {
        let message = "the audit timer is stopped or disabled, so gpuguard report can miss users who take another's GPU";
        report.advice(Check::Setup, message, format!("run systemctl enable --now {AUDIT_TIMER}"));
    }
}

fn examine_fence(report: &mut Findings) {
    let fix = format!("run systemctl reload-or-restart {}", fence::SERVICE);
    let open: Vec<_> =
        fence::open_cgroups().iter().map(|cgroup| cgroup.path.display().to_string()).collect();
    if !open.is_empty() {
        let message = format!("users can open GPUs outside jobs, in {}", open.join(", "));
        report.problem(Check::Fence, message, fix);
    }
    if Version::of_this_node() == Version::V1
        && systemd_release().is_some_and(|release| release < FIRST_THAT_LEAVES_PROCESSES)
    {
        let message = "this systemd puts the open sessions of exempt accounts back behind the fence at each daemon-reload";
        let fix = format!("run systemctl reload {} afterwards, or log in again", fence::SERVICE);
        report.advice(Check::Fence, message, fix);
    }
    if !fence::is_enabled() {
        let fix = format!("run systemctl enable {}", fence::SERVICE);
        report.problem(Check::Fence, "the fence will not be up after a reboot", fix);
    }
}

fn examine_selinux(report: &mut Findings) -> Result<()> {
    let is_denied = !selinux::lets_sshd_reach((SCHEDULER.daemon_pid)()?)?;
    let level = if is_denied && selinux::is_enforcing() { Level::Problem } else { Level::Advice };
    let other_domain = format!(
        "SELinux keeps sshd from {}'s domain, so while it enforces, users are refused",
        SCHEDULER.daemon
    );
    let (message, fix) = match (selinux::is_in_force(), is_denied) {
        (true, false) => return Ok(()),
        (true, true) => {
            (&*other_domain, "add that domain to gpuguard_supervisor in a module of your own")
        }
        (false, true) => (
            "gpuguard's SELinux module is not loaded, so while SELinux enforces, users are refused",
            SET_UP,
        ),
        (false, false) => (
            "gpuguard's SELinux module is not loaded, so logins depend on a policy of your own",
            SET_UP,
        ),
    };
    report.add(Check::Selinux, level, message, fix);
    Ok(())
}

fn systemd_release() -> Option<u32> {
    system::run("systemctl", &["--version"]).ok()?.split_whitespace().nth(1)?.parse().ok()
}

fn examine_logind(report: &mut Findings) {
    let property = "--auto-start=no get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager RemoveIPC";
    if system::run("busctl", &property.split(' ').collect::<Vec<_>>())
        .is_ok_and(|value| value.trim() == "b true")
    {
        let message =
            "logind has RemoveIPC on, so logging out deletes the shared memory of the user's jobs";
        let fix = "set RemoveIPC=no in logind.conf.d, and restart systemd-logind";
        report.advice(Check::RemoveIpc, message, fix);
    }
}
