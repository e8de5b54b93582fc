//! PAM's stack for sshd: our lines are there, and nothing gets a login past them.

use gpuguard_cli::SCHEDULER;
use gpuguard_cli::files::pam::{self, Located};
use gpuguard_core::{Settings, Version};
use gpuguard_host::{Check, Findings, Level, SET_UP, installed};
use gpuguard_login::pam_options::Options;

/// For a way past our lines. In audit mode it only leaves logins out of the log.
pub fn level_of_a_gap(settings: &Settings) -> Level {
    if settings.audit { Level::Advice } else { Level::Problem }
}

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
    examine_jumps(report, stack, ours, settings);
    if let Some(early) = first_that_can_end("account", &stack[..ours]) {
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
        let fix = format!("shorten that jump, or if setup wrote it, {SET_UP}");
        report.add(Check::Pam, level_of_a_gap(settings), message, fix);
    }
}

/// The lines that can jump over the one at `position`, for a user who is not exempt.
fn jumping_over<'a>(
    stack: &'a [Located],
    position: usize,
    settings: &Settings,
) -> Vec<&'a Located> {
    let ours = &stack[position];
    let (mut level, mut distance, mut jumping) = (ours.level, 0, Vec::new());
    for line in stack[..position].iter().rev().filter(|line| line.rule.kind == ours.rule.kind) {
        if line.level < level {
            // This is the substack that holds ours. To the lines above, it is one line.
            (level, distance) = (line.level, 0);
        } else if line.level == level {
            distance += 1;
            jumping.extend((line.rule.longest_jump(settings) >= distance).then_some(line));
        }
    }
    jumping
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_counts_if_it_takes_an_ordinary_user_past_our_line() {
        let (ours, jump) = ("required pam_gpuguard.so", "[success=1 default=ignore] jump.so");
        let cases: [(&[&str], usize); 8] = [
            (&[jump, ours], 1),
            (&[jump, "required other.so", ours], 0),
            (&["[success=1 default=ignore] pam_succeed_if.so uid eq 0", ours], 0),
            (&["[auth_err=1 default=ignore] pam_succeed_if.so uid eq 0", ours], 1),
            // A substack counts as one line, and no jump leaves it.
            (&[jump, "substack with-ours"], 1),
            (&[jump, "required other.so", "substack with-ours"], 0),
            (&["[success=2 default=ignore] jump.so", "substack with-jump", ours], 1),
            (&["substack with-jump", "substack with-ours"], 0),
        ];
        let text = |lines: &[&str]| format!("account {}", lines.join("\naccount "));
        let found = cases.map(|(lines, _)| {
            let texts = [
                ("/etc/pam.d/sshd", text(lines)),
                ("/etc/pam.d/with-ours", text(&["required other.so", ours])),
                ("/etc/pam.d/with-jump", text(&["[success=2] jump.so", "required other.so"])),
            ];
            let files: std::collections::BTreeMap<_, _> =
                texts.iter().map(|(file, text)| (*file, text.as_str())).collect();
            let stack = pam::stack("sshd", &files).unwrap();
            let position = stack.iter().position(|line| line.rule.runs(pam::MODULE)).unwrap();
            jumping_over(&stack, position, &Settings::default()).len()
        });
        assert_eq!(found, cases.map(|(_, jumps)| jumps));
    }
}
