//! PAM's stack for sshd: our lines are there, and nothing gets a login past them.

use gpuguard_cli::SCHEDULER;
use gpuguard_cli::files::pam::{self, Located};
use gpuguard_core::{Settings, Version};
use gpuguard_host::{Check, Findings, SET_UP, installed};
use gpuguard_login::pam_options::Options;

pub fn examine_module(
    report: &mut Findings,
    stack: &[Located],
    service: &str,
    settings: &Settings,
) {
    if !installed::pam_module_exists(pam::MODULE) {
        let message = format!("{} is not among PAM's modules", pam::MODULE);
        report.problem(Check::Pam, message, "reinstall gpuguard");
    }
    for Located { file, rule, .. } in stack.iter().filter(|line| line.rule.runs(pam::MODULE)) {
        let fix = format!("mend the line in {}", file.display());
        match Options::parse(&rule.arguments) {
            Err(why) => report.problem(Check::Pam, why, fix),
            Ok(_) if !gpuguard_root::serve::pam_line_applies(&rule.arguments, service) => {
                let message =
                    format!("our {} line does not apply to the service {service}", rule.kind);
                report.problem(Check::Pam, message, fix);
            }
            Ok(_) => {}
        }
    }
    if !settings.audit
        && Version::of_this_node() == Version::V1
        && !stack.iter().any(|line| line.rule.is_fence_line())
    {
        let message = "without our `fence` line, root's ssh sessions reach no GPU on cgroup v1";
        report.advice(Check::Pam, message, SET_UP);
    }
}

pub fn examine_audit_line(report: &mut Findings, stack: &[Located], settings: &Settings) {
    let Some(ours) = stack.iter().position(|line| line.rule.is("account", pam::MODULE)) else {
        let message = "PAM has no account line of ours, so no login is audited";
        return report.problem(Check::Pam, message, "run gpuguard setup --apply --mode audit");
    };
    let ending = first_that_can_end("account", &stack[..ours]);
    for early in ending.into_iter().chain(jumping_over(stack, ours, settings)) {
        let (module, file) = (&early.rule.module, early.file.display());
        let message = format!("{module} in {file} can admit users before they are audited");
        report.advice(Check::Pam, message, "move our lines above it");
    }
}

pub fn examine_account_order(
    report: &mut Findings,
    stack: &[Located],
    service: &str,
    settings: &Settings,
) {
    let mut lines = stack.iter().filter(|line| line.rule.kind == "account");
    if let Some(peer) = lines.find(|line| line.rule.is_peer_in(service)) {
        let (module, file) = (SCHEDULER.adopting_module.unwrap_or_default(), peer.file.display());
        let message = format!("{module} in {file} moves logins too, perhaps to another job");
        report.problem(Check::Pam, message, SET_UP);
    }
    let is_ours = |line: &Located| line.rule.is("account", pam::MODULE) && line.rule.is_binding();
    let Some(position) = stack.iter().position(is_ours) else {
        let message = "no required account line of ours refuses users who have no job";
        return report.problem(Check::Pam, message, SET_UP);
    };
    examine_jumps(report, stack, position, settings);
    let ours = &stack[position];
    if ours.rule.ignores_no_job() {
        let message = format!(
            "{ours} has action_no_jobs=ignore, so only the other modules can refuse a user with no job"
        );
        report.advice(Check::Pam, message, format!("unless that is meant, {SET_UP}"));
    }
    if let Some(early) = first_that_can_end("account", &stack[..position]) {
        let (module, file) = (&early.rule.module, early.file.display());
        let message = format!("{module} in {file} can admit users before our account line runs");
        report.problem(Check::Pam, message, "move our lines above it");
    }
}

pub fn examine_session_order(
    report: &mut Findings,
    stack: &[Located],
    position: usize,
    settings: &Settings,
) {
    examine_jumps(report, stack, position, settings);
    let (before, from_ours) = stack.split_at(position);
    if let Some(systemd) = from_ours.iter().find(|line| line.rule.is("session", "pam_systemd.so")) {
        let message = format!(
            "pam_systemd in {} runs after our session line, and moves logins out of their jobs",
            systemd.file.display()
        );
        report.problem(Check::Pam, message, "move our session lines to the end");
    }
    if let Some(early) = first_that_can_end("session", before) {
        let (module, file) = (&early.rule.module, early.file.display());
        let message = format!("{module} in {file} can end the session stack before our line runs");
        report.problem(Check::Pam, message, "make that line optional");
    }
    if from_ours.first().is_some_and(|ours| !ours.rule.is_binding()) {
        let message =
            "our session line is not required, so a login that cannot be confined goes on";
        report.problem(Check::Pam, message, SET_UP);
    }
}

fn first_that_can_end<'a>(kind: &str, lines: &'a [Located]) -> Option<&'a Located> {
    lines.iter().find(|line| line.rule.kind == kind && line.rule.can_end_the_stack())
}

fn examine_jumps(report: &mut Findings, stack: &[Located], position: usize, settings: &Settings) {
    for line in jumping_over(stack, position, settings) {
        let kind = &line.rule.kind;
        let message = format!("{line} can jump over our {kind} line for users who are not exempt");
        report.problem(
            Check::Pam,
            message,
            format!("shorten that jump, or if setup wrote it, {SET_UP}"),
        );
    }
}

/// The lines that can jump over the one at `position`, for a user who is not exempt.
fn jumping_over<'a>(
    stack: &'a [Located],
    position: usize,
    settings: &Settings,
) -> Vec<&'a Located> {
    let ours = &stack[position];
    let is_alike = |line: &&Located| line.rule.kind == ours.rule.kind && line.level == ours.level;
    let is_for_the_exempt = |line: &Located| {
        line.rule.passes_only_the_exempt(settings) && line.rule.control.contains("default=ignore")
    };
    let upwards = stack[..position].iter().rev().filter(is_alike).zip(1..);
    upwards
        .filter(|(line, distance)| {
            line.rule.longest_jump() >= *distance && !is_for_the_exempt(line)
        })
        .map(|(line, _)| line)
        .collect()
}
