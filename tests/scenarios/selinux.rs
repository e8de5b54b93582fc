//! With SELinux enforcing, both modes work and nothing is denied.

use gpuguard_lab::{Mode, Node, Site, gpus};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{ALL, snapshot, undo_afterwards};

pub fn all() -> Vec<Scenario> {
    vec![scenario!(the_readme_works_with_no_denial).modes(&[Mode::Off]).only_on(&[Site::Selinux])]
}

/// Each kind of denial since the last call, but for semodule's, which Debian's policy gives it at every use.
fn denials(node: &Node) -> String {
    node.root(
        "auditctl -m lab-mark; await 'grep -q lab-mark /var/log/audit/audit.log'
         sed -nE 's/^type=AVC.*denied +(\\{[^}]*\\}).*(scontext.*)/\\1 \\2/p' /var/log/audit/audit.log | sed /:semanage_t:/d | sort -u; : >/var/log/audit/audit.log",
    )
}

fn the_readme_works_with_no_denial(node: &Node) {
    undo_afterwards(node);
    assert_eq!(node.root("getenforce"), "Enforcing");
    let [_, job] = start_bob_and_alice(node);
    let before = snapshot(node);
    // What Debian's policy denies to Debian's own programs is not ours.
    denials(node);
    assert_eq!([node.view("carol"), node.view("alice"), node.view("root")], [ALL; 3]);
    let usual = denials(node);

    for (arguments, mode) in [("", "force-command"), ("--mode pam", "pam")] {
        let said =
            node.root(&format!("gpuguard setup --apply {arguments}; gpuguard doctor --prove"));
        assert!(said.ends_with(&format!("This node is protected, in {mode} mode.")), "{said}");
        assert_eq!([node.view("alice"), node.view("admin")], ["5,6,7 cuda=0,1,2", ALL]);
        node.ssh("carol", "true").refused("you have no running job");
    }
    // The rest of what the module does inside sshd: choosing, tracing the caller, and probing the fence.
    node.start("alice", gpus(0));
    node.set_settings("exempt_groups = ['gpuadmin']\nno_job = 'admit'\ncaller_wait_seconds = 60");
    node.user("alice", &format!("gpuguard use {}", job.id)).ok();
    let newest = node.start("alice", gpus(0)).id;
    let from_the_job =
        format!("srun --jobid {newest} --overlap ssh -n localhost printenv SLURM_JOB_ID");
    assert_eq!(
        [node.user("alice", &from_the_job).quiet(), node.view("carol")],
        [&*newest, "none cuda="]
    );
    let ours: Vec<String> =
        denials(node).lines().filter(|line| !usual.contains(line)).map(Into::into).collect();
    assert_eq!(ours, [""; 0]);

    node.root("semodule -N -r gpuguard; load_policy");
    let doctor = node.try_root("gpuguard doctor");
    assert!(doctor.status == 1 && doctor.stdout.contains("PROBLEM selinux"), "{doctor:?}");
    assert_ne!(node.ssh("alice", "true").status, 0);

    node.root("gpuguard setup --apply; gpuguard setup --undo; ! semodule -l | grep gpuguard");
    assert_eq!(node.root("find /run/gpuguard /var/lib/gpuguard -printf '%Z %p\\n' | grep -E 'unlabeled|gpuguard_state' || true"), "");
    node.set_settings(&gpuguard_lab::example("gpuguard.toml"));
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
}
