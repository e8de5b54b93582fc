//! A login's side: sshd, PAM, the helper and the keys.

use gpuguard_cli::files::pam::{self, Located};
use gpuguard_cli::files::sshd as sshd_files;
use gpuguard_core::cgroup::Version;
use gpuguard_core::error::Result;
use gpuguard_core::login::pam_options::Options;
use gpuguard_core::login::selector;
use gpuguard_core::settings::Settings;

use super::{Check, Report, SET_UP};
use crate::setup::Mode;
use crate::sshd::Sshd;
use crate::{installed, system};

pub fn examine(report: &mut Report, settings: &Settings) -> Result<()> {
    let sshd = Sshd::ask()?;
    let stack = pam::stack(sshd.pam_service(), &system::read_text)?;
    let adopting = stack
        .iter()
        .position(|line| line.rule.is("session", pam::MODULE) && !line.rule.is_fence_line());
    if !sshd.user.is_on("usepam") {
        report.problem(Check::Sshd, "sshd does not use PAM", "set UsePAM yes, and reload sshd");
    }
    if sshd.root.forces(installed::HELPER) {
        report.problem(
            Check::Sshd,
            "root's own logins depend on the helper",
            "leave root out of the Match line above our ForceCommand",
        );
    }
    examine_module(report, &stack, sshd.pam_service(), settings);
    if settings.audit {
        return Ok(());
    }
    if sshd.root.punishes_refused_logins() {
        report.advice(
            Check::Sshd,
            "after a few refused logins from one address, sshd drops all from there for a while, root's too",
            "list your login, compute and management nodes in sshd's PerSourcePenaltyExemptList",
        );
    }
    examine_account_order(report, &stack);
    if sshd.user.forces(installed::HELPER) {
        report.mode = Some(Mode::ForceCommand);
        examine_force_command(report, &sshd, settings)?;
    } else if let Some(position) = adopting {
        report.mode = Some(Mode::Pam);
        examine_session_order(report, &stack, position);
        if installed::helper_is_setuid() {
            report.advice(
                Check::Helper,
                "the helper is setuid, which PAM mode does not need",
                SET_UP,
            );
        }
    } else {
        let forced = sshd.user.get("forcecommand").unwrap_or("none");
        report.problem(Check::Sshd, format!("nothing adopts logins: sshd's ForceCommand is {forced}, and PAM has no session line of ours"), SET_UP);
    }
    Ok(())
}

fn examine_module(report: &mut Report, stack: &[Located], service: &str, settings: &Settings) {
    if !installed::pam_module_exists(pam::MODULE) {
        report.problem(
            Check::Pam,
            format!("{} is not among PAM's modules", pam::MODULE),
            "reinstall gpuguard",
        );
    }
    for Located { file, rule } in stack.iter().filter(|line| line.rule.runs(pam::MODULE)) {
        let fix = format!("mend the line in {}", file.display());
        match Options::parse(&rule.arguments) {
            Err(why) => report.problem(Check::Pam, why, fix),
            Ok(options) if !options.applies_to(service) => {
                report.problem(
                    Check::Pam,
                    format!("our {} line does not apply to the service {service}", rule.kind),
                    fix,
                );
            }
            Ok(_) => {}
        }
    }
    if !settings.audit
        && Version::of_this_node() == Version::V1
        && !stack.iter().any(|line| line.rule.is_fence_line())
    {
        report.advice(
            Check::Pam,
            "without our `fence` line, root's ssh sessions reach no GPU on cgroup v1",
            SET_UP,
        );
    }
}

fn examine_account_order(report: &mut Report, stack: &[Located]) {
    let lines = || stack.iter().filter(|line| line.rule.kind == "account");
    let is_ours = |line: &Located| line.rule.runs(pam::MODULE) && line.rule.is_binding();
    if let Some(peer) = lines().find(|line| line.rule.runs(pam::PEER)) {
        report.problem(
            Check::Pam,
            format!(
                "pam_slurm_adopt in {} moves logins too, perhaps to another job",
                peer.file.display()
            ),
            SET_UP,
        );
    }
    if !lines().any(is_ours) {
        report.problem(
            Check::Pam,
            "no required account line of ours refuses users who have no job",
            SET_UP,
        );
    } else if let Some(early) =
        lines().take_while(|line| !is_ours(line)).find(|line| line.rule.can_end_the_stack())
    {
        let message = format!(
            "{} in {} can admit users before our account line runs",
            early.rule.module,
            early.file.display()
        );
        report.problem(Check::Pam, message, "move our lines above it");
    }
}

fn examine_session_order(report: &mut Report, stack: &[Located], position: usize) {
    let (before, from_ours) = stack.split_at(position);
    if let Some(systemd) = from_ours.iter().find(|line| line.rule.is("session", "pam_systemd.so")) {
        let message = format!(
            "pam_systemd in {} runs after our session line, and moves logins out of their jobs",
            systemd.file.display()
        );
        report.problem(Check::Pam, message, "move our session lines to the end");
    }
    if let Some(early) =
        before.iter().find(|line| line.rule.kind == "session" && line.rule.can_end_the_stack())
    {
        let message = format!(
            "{} in {} can end the session stack before our line runs",
            early.rule.module,
            early.file.display()
        );
        report.problem(Check::Pam, message, "make that line optional");
    }
    if from_ours.first().is_some_and(|ours| !ours.rule.is_binding()) {
        report.problem(
            Check::Pam,
            "our session line is not required, so a login that cannot be confined goes on",
            SET_UP,
        );
    }
}

fn examine_force_command(report: &mut Report, sshd: &Sshd, settings: &Settings) -> Result<()> {
    let use_pam = "run gpuguard setup --apply --mode pam";
    for (file, directives) in sshd_files::files(&system::read_text)? {
        let is_unread =
            sshd.loaded_at().is_some_and(|loaded| system::modified(&file) > Some(loaded));
        if is_unread && directives.forces(installed::HELPER) {
            report.problem(
                Check::Sshd,
                format!("the running sshd has not read {} as it is now", file.display()),
                "reload sshd",
            );
        }
        for keyword in directives.conflicts_with(installed::HELPER) {
            let message = sshd_files::conflict_in(&file, keyword);
            report.problem(Check::Sshd, message, format!("take it out, or {use_pam}"));
        }
    }
    if !sshd.user.is_on("exposeauthinfo") {
        report.problem(
            Check::Sshd,
            "ExposeAuthInfo is off, so the helper refuses every login",
            SET_UP,
        );
    }
    if !sshd.user.all("acceptenv").any(|name| name == selector::VARIABLE) {
        report.advice(
            Check::Sshd,
            format!("sshd does not accept {}, so users cannot name a job", selector::VARIABLE),
            SET_UP,
        );
    }
    let helper = installed::helper();
    if !installed::helper_is_setuid() {
        report.problem(
            Check::Helper,
            format!("{} is missing or is not setuid root", helper.display()),
            SET_UP,
        );
    }
    if installed::helper_is_on_nosuid_mount() {
        report.problem(
            Check::Helper,
            format!("{} is on a nosuid mount", helper.display()),
            use_pam,
        );
    }
    for source in sshd.unreadable_key_sources() {
        report.problem(
            Check::Keys,
            format!("sshd has an {source}, whose keys and restrictions the helper cannot see"),
            use_pam,
        );
    }
    for key in sshd.differences(settings) {
        let message =
            format!("`{}` is {} for the helper, and {} for sshd", key.key, key.ours, key.sshds);
        match key.key {
            "expose_auth_info" => report.advice(Check::Keys, message, key.advice()),
            _ => report.problem(Check::Keys, message, key.advice()),
        }
    }
    Ok(())
}
