//! Each row is a node, a mode, and what the plan makes of them.

use std::collections::BTreeMap;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::Version;
use gpuguard_core::Version::{V1, V2};
use gpuguard_host::Needs;

use super::*;
use crate::sshd::Sshd;

const STACK: &str = "account required pam_unix.so\nsession optional pam_systemd.so\n";
const KEYS: &str =
    "usepam yes\npermituserrc yes\nauthorizedkeysfile .ssh/authorized_keys .ssh/authorized_keys2\n";

/// `sshd` is what `sshd -T` says beside the usual. No mode leaves the choice to the plan.
fn plan(mode: Option<Mode>, version: Version, sshd: &str, own: &[(&str, &str)]) -> (Plan, String) {
    let stock = [("/etc/pam.d/sshd", STACK), ("/etc/pam.d/cron", ""), ("/etc/ssh/sshd_config", "")];
    let files: BTreeMap<&str, &str> = stock.iter().chain(own).copied().collect();
    let node = Node {
        earlier_mode: None,
        undo: Undo::begin(Mode::Audit, None, &files).unwrap(),
        scheduler: Needs {
            hook_line: Some(("/hooks".into(), "ours\n".into())),
            ..Needs::default()
        },
        sshd: Sshd::saying(&format!("{sshd}\n{KEYS}")),
        version,
        helper: "/bin/gpuguard-adopt".into(),
        helpers_obstacles: Vec::new(),
        first_settings: String::new(),
    };
    let plan = mode.map_or_else(
        || Plan::for_a_new_node(&node, &files),
        |mode| Plan::make(mode, &node, &files),
    );
    let plan = plan.unwrap();
    let stack = plan.undo.planned(&files).text("/etc/pam.d/sshd".as_ref()).unwrap().unwrap();
    (plan, stack)
}

#[test]
fn each_mode_edits_only_the_files_that_it_needs() {
    let include = [("/etc/ssh/sshd_config", "Include sshd_config.d/*.conf")];
    for (mode, version, own, expected) in [
        (Mode::Audit, V1, &[][..], "sshd"),
        (Mode::Pam, V2, &[], "sshd gpuguard.conf"),
        (Mode::Pam, V1, &[], "cron sshd gpuguard.conf"),
        (Mode::ForceCommand, V2, &[], "sshd 00-gpuguard.sh ssh_config sshd_config gpuguard.conf"),
        (
            Mode::ForceCommand,
            V2,
            &include,
            "sshd 00-gpuguard.sh ssh_config gpuguard.conf gpuguard.conf",
        ),
    ] {
        let (plan, stack) = plan(Some(mode), version, "", own);
        let files = plan.undo.planned_state().files.into_keys();
        let names: Vec<_> =
            files.map(|file| file.file_name().unwrap().display().to_string()).collect();
        let podman_and_bus = if mode == Mode::Audit { "" } else { "gpuguard.conf gpuguard.conf " };
        assert_eq!(names.join(" "), format!("{podman_and_bus}gpuguard.toml {expected} hooks"));
        assert_eq!(stack.contains("session required pam_gpuguard.so"), mode == Mode::Pam);
        assert_eq!((plan.settings.audit, plan.obstacles), (mode == Mode::Audit, vec![]));
    }
}

#[test]
fn a_new_node_gets_pam_mode_only_for_a_reason() {
    let forced = [("/etc/ssh/sshd_config", "Include own"), ("/etc/ssh/own", "ForceCommand x")];
    for (sshd, own, mode, said) in [
        ("", &[][..], Mode::ForceCommand, "No line of PAM's stack"),
        ("authorizedkeyscommand /x", &[], Mode::Pam, "sshd has an AuthorizedKeysCommand"),
        ("", &forced, Mode::Pam, "/etc/ssh/own has another ForceCommand"),
        ("usepam no", &[], Mode::ForceCommand, "sshd does not use PAM"),
    ] {
        let (plan, _) = plan(None, V2, sshd, own);
        let all = [plan.remarks, plan.obstacles].concat().join("\n");
        assert!(plan.undo.mode == mode && all.contains(said), "{}: {all}", plan.undo.mode);
    }
}

#[test]
fn the_schedulers_own_module_is_taken_over_or_the_obstacle_named() {
    for (lines, written, obstacle) in [
        ("required PEER disable_x11=1", "account required pam_gpuguard.so disable_x11=1\n", ""),
        ("required PEER action_unknown=allow", "account required pam_gpuguard.so\n", ""),
        (
            "sufficient PEER\naccount required pam_deny.so",
            "sufficient pam_gpuguard.so action_no",
            "",
        ),
        ("sufficient pam_access.so\naccount required PEER", "", "admits users who have no job"),
        ("required pam_gpuguard.so", "", "line that setup did not write"),
    ] {
        let lines =
            lines.replace("PEER", &format!("{}.so", SCHEDULER.adopting_module.unwrap_or_default()));
        let text = format!("{STACK}account {lines}\n");
        let (plan, stack) = plan(Some(Mode::Pam), V2, "", &[("/etc/pam.d/sshd", &text)]);
        let obstacles = plan.obstacles.join("\n");
        assert!(stack.contains(written), "{stack}");
        assert!(
            obstacles.contains(obstacle) && obstacles.is_empty() == obstacle.is_empty(),
            "{obstacles}"
        );
        assert_eq!(marked::without_blocks(&stack), Some(text));
    }
}
