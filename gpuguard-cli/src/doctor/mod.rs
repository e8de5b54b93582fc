//! `gpuguard doctor`: the whole chain, as it is running. docs/troubleshooting.md lists the checks.

mod accounts;
mod logins;
mod pam;
mod prove;
mod slurm;

use std::process::ExitCode;

use gpuguard_core::cgroup::Version;
use gpuguard_core::error::Result;
use gpuguard_core::settings::Settings;
use gpuguard_core::slurm::site::Slurmd;
use serde::Serialize;

use crate::setup::Mode;
use crate::{fence, selinux, system};
pub use prove::ProbeArguments;
pub use slurm::{slurmd_is_delegated, unmet_requirements, unrecorded_jobs};

/// An earlier systemd moves each process back to its unit's v1 cgroups whenever it reloads.
const FIRST_THAT_LEAVES_PROCESSES: u32 = 247;
const SET_UP: &str = "run gpuguard setup --apply";

#[derive(clap::Args)]
pub struct Arguments {
    /// Also enter each running job, and show which GPUs a login reaches
    #[arg(long)]
    prove: bool,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
pub struct Report {
    protected: bool,
    mode: Option<Mode>,
    pub findings: Vec<Finding>,
    proofs: Vec<prove::Proof>,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: Check,
    level: Level,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Settings,
    Audit,
    Slurm,
    ConstrainDevices,
    Release,
    Plugin,
    IdxMap,
    Records,
    Sshd,
    Keys,
    Pam,
    Helper,
    Fence,
    RemoveIpc,
    Selinux,
    Prove,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Problem,
    Advice,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        system::require_root()?;
        let mut report = examine();
        if self.prove {
            report.attempt(Check::Prove, prove::each_job);
        }
        report.protected = !report.findings.iter().any(Finding::is_problem);
        if self.json {
            system::print_json(&report)?;
        } else {
            report.findings.iter().for_each(Finding::print);
            prove::print(&report.proofs);
            match report.mode.filter(|_| report.protected) {
                Some(mode) => system::say(&format!("This node is protected, in {mode} mode.")),
                None => system::say("This node is not protected."),
            }
        }
        Ok(if report.protected { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

pub fn examine() -> Report {
    let mut report = Report::default();
    let settings = Settings::load().unwrap_or_else(|error| {
        report.problem(Check::Settings, format!("{error}, so users are refused"), "mend the file");
        Settings::default()
    });
    accounts::examine(&mut report, &settings);
    slurm::examine(&mut report);
    report.attempt(Check::Sshd, |report| logins::examine(report, &settings));
    if settings.audit {
        report.mode = Some(Mode::Audit);
        let fix = "run gpuguard setup --apply --mode force-command, or --mode pam";
        report.problem(Check::Audit, "gpuguard is in audit mode, and only logs", fix);
    } else {
        examine_fence(&mut report);
        examine_logind(&mut report);
    }
    if selinux::is_enabled() {
        report.attempt(Check::Selinux, examine_selinux);
    }
    report
}

fn examine_fence(report: &mut Report) {
    let fix = format!("run systemctl reload-or-restart {}", fence::SERVICE);
    let open: Vec<_> =
        fence::open_cgroups().iter().map(|cgroup| cgroup.path.display().to_string()).collect();
    if !open.is_empty() {
        report.problem(
            Check::Fence,
            format!("users can open GPUs outside jobs, in {}", open.join(", ")),
            fix,
        );
    }
    if Version::of_this_node() == Version::V1
        && systemd_release().is_some_and(|release| release < FIRST_THAT_LEAVES_PROCESSES)
    {
        report.advice(
        Check::Fence,
        "this systemd puts the open sessions of exempt accounts back behind the fence at each daemon-reload",
        format!("run systemctl reload {} afterwards, or log in again", fence::SERVICE),
    );
    }
    if !fence::is_enabled() {
        let fix = format!("run systemctl enable {}", fence::SERVICE);
        report.problem(Check::Fence, "the fence will not be up after a reboot", fix);
    }
}

fn examine_selinux(report: &mut Report) -> Result<()> {
    let is_denied = !selinux::lets_sshd_reach(Slurmd::running()?.pid)?;
    let level = if is_denied && selinux::is_enforcing() { Level::Problem } else { Level::Advice };
    let (message, fix) = match (selinux::is_in_force(), is_denied) {
        (true, false) => return Ok(()),
        (true, true) => (
            "SELinux keeps sshd from slurmd's domain, so while it enforces, users are refused",
            "add that domain to gpuguard_supervisor in a module of your own",
        ),
        (false, true) => (
            "gpuguard's SELinux module is not loaded, so while SELinux enforces, users are refused",
            SET_UP,
        ),
        (false, false) => (
            "gpuguard's SELinux module is not loaded, so logins depend on a policy of your own",
            SET_UP,
        ),
    };
    report.findings.push(Finding::new(Check::Selinux, level, message, fix));
    Ok(())
}

fn systemd_release() -> Option<u32> {
    system::run("systemctl", &["--version"]).ok()?.split_whitespace().nth(1)?.parse().ok()
}

fn examine_logind(report: &mut Report) {
    let property = "--auto-start=no get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager RemoveIPC";
    if system::run("busctl", &property.split(' ').collect::<Vec<_>>())
        .is_ok_and(|value| value.trim() == "b true")
    {
        let message =
            "logind has RemoveIPC on, so logging out deletes the shared memory of the user's jobs";
        report.advice(
            Check::RemoveIpc,
            message,
            "set RemoveIPC=no in logind.conf.d, and restart systemd-logind",
        );
    }
}

impl Report {
    fn problem(&mut self, check: Check, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(check, Level::Problem, message, fix));
    }

    fn advice(&mut self, check: Check, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding::new(check, Level::Advice, message, fix));
    }

    /// What cannot be checked does not count as sound.
    fn attempt(&mut self, check: Check, examine: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = examine(self) {
            self.problem(check, error.0, "mend that, and run gpuguard doctor again");
        }
    }
}

impl Finding {
    fn new(check: Check, level: Level, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, level, message: message.into(), fix: fix.into() }
    }

    pub fn is_problem(&self) -> bool {
        self.level == Level::Problem
    }

    pub fn print(&self) {
        let check = serde_json::json!(self.check);
        let level = if self.is_problem() { "PROBLEM" } else { "advice " };
        system::say(&format!("{level} {}: {}.", check.as_str().unwrap_or_default(), self.message));
        system::say(&format!("        Fix: {}", self.fix));
    }
}
