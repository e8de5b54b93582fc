//! A node that runs the first release takes today's package.

use gpuguard_lab::{Mode, Node, PACKAGE, first_release, gpus};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{ALL, on_stock};

pub fn all() -> Vec<Scenario> {
    vec![
        on_stock(scenario!(from_force_command_mode)).full_only(),
        on_stock(scenario!(from_pam_mode)).full_only(),
        scenario!(from_a_node_configured_by_hand).modes(&[Mode::Off]).full_only(),
    ]
}

const HELPERS_MODE: &str = "stat -c %a /usr/bin/gpuguard-adopt";

fn go_back(node: &Node) {
    let stage = tempfile::tempdir().unwrap();
    std::fs::copy(first_release(), stage.path().join("first.deb")).unwrap();
    node.unpack(stage.path());
    node.taint();
    node.undo_later(&format!("dpkg --force-unsafe-io -i {PACKAGE}; gpuguard setup --undo"));
    node.root("dpkg -r gpuguard; dpkg --force-unsafe-io -i /first.deb");
    assert_eq!(node.root(HELPERS_MODE), "4755");
}

fn from_force_command_mode(node: &Node) {
    upgrade(node, "force-command", "4755");
}

fn from_pam_mode(node: &Node) {
    upgrade(node, "pam", "755");
}

fn upgrade(node: &Node, mode: &str, helpers_mode: &str) {
    let before = crate::setup::snapshot(node);
    go_back(node);
    node.root(&format!("gpuguard setup --apply --mode {mode}; note_leftovers"));
    let [_, job] = start_bob_and_alice(node);
    let newer = node.start("bob", gpus(0)).id;
    node.user("bob", &format!("gpuguard use {newer}")).ok();
    let mut login = node.ssh_in_background("alice", "cat; gpus >/run/lab/out/after");
    node.wait_for("pgrep -xu alice cat");
    let record = node.record(&job.id);

    let install = format!("dpkg --force-unsafe-io -i {PACKAGE} 2>&1 | grep 'setup --apply again'");
    for step in [&install, "systemctl restart slurmd; await_slurmd", "gpuguard setup --apply"] {
        let doctor = node.root(&format!("{step}; gpuguard doctor --prove"));
        assert_eq!(doctor.contains("advice  bus: "), !step.starts_with("gpuguard"), "{doctor}");
        assert!(doctor.ends_with(&format!("protected, in {mode} mode.")), "{doctor}");
        assert_eq!(
            [node.view("alice"), node.view("bob")],
            ["5,6,7 cuda=0,1,2", "none cuda="],
            "{step}"
        );
        assert_eq!(
            (node.record(&job.id), node.root(HELPERS_MODE)),
            (record.clone(), helpers_mode.into())
        );
    }
    assert!(login.wait().unwrap().success());
    assert_eq!(node.root("cat /run/lab/out/after; await_watchers"), "5,6,7");
    node.end_jobs();
    node.root("await_no_new_leftovers; gpuguard setup --undo");
    assert_eq!([crate::setup::snapshot(node), node.view("carol")], [&*before, ALL]);
}

fn from_a_node_configured_by_hand(node: &Node) {
    go_back(node);
    node.root("systemctl restart slurmd; await_slurmd");
    node.set_sshd(
        &node.root("cat /usr/share/doc/gpuguard/slurm-conf-examples/sshd-force-command.conf"),
    );
    node.start("alice", gpus(1));
    for step in
        [format!("--unpack {PACKAGE}"), "--configure gpuguard".into(), format!("-i {PACKAGE}")]
    {
        node.root(&format!("dpkg --force-unsafe-io {step}"));
        assert_eq!(node.view("alice"), "0 cuda=0", "after {step}");
    }
    let unused = format!(
        "rm /etc/ssh/sshd_config.d/0-lab.conf; dpkg --force-unsafe-io -i {PACKAGE} >/dev/null"
    );
    assert_eq!(
        node.root(&format!("{unused}; dpkg-divert --list '*gpuguard*'; {HELPERS_MODE}*")),
        "755"
    );
}
