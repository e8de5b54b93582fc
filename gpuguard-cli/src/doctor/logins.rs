//! A login's side: sshd, PAM, the helper and the keys.

use gpuguard_cli::files::pam;
use gpuguard_cli::files::sshd as sshd_files;
use gpuguard_core::{Account, Exemptions, Result, Settings, Store};
use gpuguard_host::{Check, Disk, Findings, SET_UP, installed};
use gpuguard_login::selector;

use super::pam::{
    examine_account_order, examine_audit_line, examine_module, examine_session_order,
    level_of_a_gap,
};
use crate::mode::Mode;
use crate::selinux;
use crate::sshd::Sshd;

pub fn examine(report: &mut Findings, settings: &Settings, mode: &mut Option<Mode>) -> Result<()> {
    let sshd = Sshd::ask()?;
    let stack = pam::stack(sshd.pam_service(), &Disk)?;
    let adopting = stack
        .iter()
        .position(|line| line.rule.is("session", pam::MODULE) && !line.rule.is_fence_line());
    if !sshd.user.is_on("usepam") {
        report.problem(Check::Sshd, "sshd does not use PAM", "set UsePAM yes, and reload sshd");
    }
    if sshd.root.forces(installed::HELPER) {
        let message = "root's own logins depend on the helper";
        let fix = "leave root out of the Match line above our ForceCommand";
        report.problem(Check::Sshd, message, fix);
    }
    examine_module(report, &stack, sshd.pam_service(), settings);
    for (file, _) in
        sshd.launch.files(&Disk)?.iter().filter(|(_, its)| its.varies_pam_service(settings))
    {
        let message = format!(
            "a Match in {} gives some users another PAM service, which gpuguard does not guard",
            file.display()
        );
        report.add(Check::Sshd, level_of_a_gap(settings), message, "take that PAMServiceName out");
    }
    if settings.audit {
        examine_audit_line(report, &stack, settings);
        return Ok(());
    }
    if sshd.root.punishes_refused_logins() {
        let message = "after a few refused logins from one address, sshd drops all from there for a while, root's too";
        let fix =
            "list your login, compute and management nodes in sshd's PerSourcePenaltyExemptList";
        report.advice(Check::Sshd, message, fix);
    }
    examine_account_order(report, &stack, sshd.pam_service(), settings);
    if sshd.user.forces(installed::HELPER) {
        *mode = Some(Mode::ForceCommand);
        examine_force_command(report, &sshd, settings)?;
    } else if let Some(position) = adopting {
        *mode = Some(Mode::Pam);
        examine_session_order(report, &stack, position, settings);
        if installed::helper_is_setuid() {
            let message = "the helper is setuid, which PAM mode does not need";
            report.advice(Check::Helper, message, SET_UP);
        }
    } else {
        let forced = sshd.user.get("forcecommand").unwrap_or("none");
        report.problem(Check::Sshd, format!("nothing adopts logins: sshd's ForceCommand is {forced}, and PAM has no session line of ours"), SET_UP);
    }
    Ok(())
}

fn examine_force_command(report: &mut Findings, sshd: &Sshd, settings: &Settings) -> Result<()> {
    let use_pam = "run gpuguard setup --apply --mode pam";
    for (file, directives) in sshd.launch.files(&Disk)? {
        if sshd.has_not_read(&file) && directives.forces(installed::HELPER) {
            let message = format!("the running sshd has not read {} as it is now", file.display());
            report.problem(Check::Sshd, message, "reload sshd");
        }
        for keyword in directives.conflicts_with(installed::HELPER, settings) {
            let message = sshd_files::conflict_in(&file, keyword);
            report.problem(Check::Sshd, message, format!("take it out, or {use_pam}"));
        }
    }
    examine_who_is_forced(report, sshd, settings)?;
    selinux::keeps_users_from_the_helper()
        .into_iter()
        .for_each(|why| report.problem(Check::Selinux, why, use_pam));
    if !sshd.user.is_on("exposeauthinfo") {
        let message = "ExposeAuthInfo is off, so the helper refuses every login";
        report.problem(Check::Sshd, message, SET_UP);
    }
    if !sshd.user.all("acceptenv").any(|name| name == selector::VARIABLE) {
        let message =
            format!("sshd does not accept {}, so users cannot name a job", selector::VARIABLE);
        report.advice(Check::Sshd, message, SET_UP);
    }
    let helper = installed::helper();
    if !installed::helper_is_setuid() {
        let message = format!("{} is missing or is not setuid root", helper.display());
        report.problem(Check::Helper, message, SET_UP);
    }
    if installed::helper_is_on_nosuid_mount() {
        let message = format!("{} is on a nosuid mount", helper.display());
        report.problem(Check::Helper, message, use_pam);
    }
    for source in sshd.unreadable_key_sources() {
        let message =
            format!("sshd has an {source}, whose keys and restrictions the helper cannot see");
        report.problem(Check::Keys, message, use_pam);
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

/// sshd itself is asked about each user who could log in now, whatever its Match lines may say.
fn examine_who_is_forced(report: &mut Findings, sshd: &Sshd, settings: &Settings) -> Result<()> {
    let owners =
        Store::of_this_node().owners()?.into_iter().filter_map(|uid| Account::by_uid(uid).ok());
    for account in owners.filter(|account| !Exemptions::cover(account, settings)) {
        let name = account.name.to_string_lossy();
        if !sshd.for_user(&name)?.forces(installed::HELPER) {
            let message =
                format!("{name} has a job, and sshd would not send their logins to the helper");
            report.problem(Check::Sshd, message, SET_UP);
        }
    }
    // To sshd, an account that does not exist is in no group.
    if !sshd.for_user("gpuguard-no-such-user")?.forces(installed::HELPER) {
        let message = "a user whose groups have no names would get in without the helper";
        report.advice(Check::Sshd, message, SET_UP);
    }
    Ok(())
}
