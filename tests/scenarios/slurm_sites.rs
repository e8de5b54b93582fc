//! Slurm as other sites run it. Our questions to it disturb nothing.

use gpuguard_lab::{Cell, Cluster, Mode, Node, Site, gpus, slurm_job, write};

use crate::layouts::two_types;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{on_stock, undo_afterwards};

pub fn all() -> Vec<Scenario> {
    let warning = |cell| Cluster { settings: "ControlMachine=gpu01".into(), ..two_types(cell) };
    vec![
        on_stock(scenario!(the_readme_works_and_jobs_keep_their_srun)).only_on(&[Site::Hard]),
        scenario!(a_login_host_finds_slurm_outside_path)
            .modes(&[Mode::Pam])
            .only_on(&[Site::Hard])
            .full_only(),
        scenario!(a_group_that_lists_nobody_is_named)
            .modes(&[Mode::Pam])
            .only_on(&[Site::Hard])
            .full_only(),
        scenario!(a_warning_in_slurm_conf_costs_no_gpu).on(warning).full_only(),
        scenario!(learning_the_gpus_leaves_the_spool_and_the_limits_alone).full_only(),
        scenario!(the_gpus_are_learned_from_every_cpu)
            .on(one_core_for_slurmd)
            .only(|cell| cell.detects("rsmi"))
            .full_only(),
        scenario!(a_strict_umask_in_slurmd_hides_nothing).full_only(),
        scenario!(a_future_node_is_not_registered_twice).on(future).full_only(),
        scenario!(a_unit_without_delegation_gets_it).only(|cell| cell.v1).full_only(),
    ]
}

/// A configless node cannot add the plugin's line, so setup says what to add at the controller.
fn the_readme_works_and_jobs_keep_their_srun(node: &Node) {
    node.taint();
    undo_afterwards(node);
    let head = node.head.as_deref().unwrap();
    node.root("! pgrep slurmctld && ! pgrep munged && ! grep -q alice /etc/passwd && ! getent group 5000 && ! ls /home/alice");
    node.start("bob", gpus(5));
    let steps = "while sleep 0.3; do [ ! -e /run/lab/out/go ] || { rm /run/lab/out/go; srun gpus 2>&1 | tail -n 1; }; done";
    node.user("alice", &format!("sbatch --gres=gpu:3 -o /run/lab/out/steps --wrap '{steps}'")).ok();
    let srun_after = |event: &str| {
        let script = format!(
            "{event}; await_slurmd; cd /run/lab/out; await '[ -e steps ]'; before=$(wc -l <steps); touch go; await \"[ \\$(wc -l <steps) != $before ]\""
        );
        node.root(&script);
        assert_eq!(node.root("tail -n 1 /run/lab/out/steps"), "5,6,7", "after {event}");
    };
    srun_after("true");

    let told = node.try_root("gpuguard setup --apply").stderr;
    let line = told
        .lines()
        .find(|line| line.contains("comes from the controller"))
        .unwrap()
        .rsplit(": ")
        .next()
        .unwrap();
    head.root(&format!("echo {line} >/etc/slurm/plugstack.conf"));
    // As on a node that gets the package afterwards, this slurmd cannot load the plugin yet.
    node.root("rm /var/lib/gpuguard/spank_gpuguard.so");
    head.root("PATH=/opt/slurm/bin:$PATH /usr/bin/gpuguard select-plugin; scontrol reconfigure");
    node.root("await 'grep -qs gpuguard /run/slurm/conf/plugstack.conf'; await_slurmd");

    srun_after(&format!(
        "(umask 077; dpkg --force-unsafe-io -i {}); gpuguard setup --apply >/run/lab/out/setup",
        gpuguard_lab::PACKAGE
    ));
    let said = node.root("cat /run/lab/out/setup; gpuguard doctor --prove | tr -s ' '");
    for part in [
        "Taking PAM mode, since ForceCommand mode cannot serve here: sshd has an AuthorizedKeysCommand",
        "alice nvidia5,nvidia6,nvidia7 nvidia5,nvidia6,nvidia7",
    ] {
        assert!(
            said.contains(part) && said.ends_with("This node is protected, in pam mode."),
            "{said}"
        );
    }
    let relearned = |event: &str| {
        format!(
            "rm /run/gpuguard/inventory.json; pid=$(pgrep -ox slurmd); {event}; await \"[ ! -e /proc/$pid ]\""
        )
    };
    for event in
        ["true".into(), relearned("systemctl restart slurmd"), relearned("scontrol reconfigure")]
    {
        srun_after(&event);
        node.root("[ -e /run/gpuguard/inventory.json ]");
        assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
    }
    node.ssh("carol", "true").refused("you have no running job");
    assert_eq!(head.user("alice", "ssh -n gpu01 gpus").quiet(), "5,6,7");
}

fn a_login_host_finds_slurm_outside_path(node: &Node) {
    let head = node.head.as_deref().unwrap();
    let [train, _] =
        node.start_all([("alice", gpus(1).named("train").for_minutes(30)), ("alice", gpus(1))]);
    let status = node.ssh("alice", "! command -v squeue && gpuguard status").quiet();
    assert!(
        status.contains("\"train\" of alice, time left 2") && !status.contains("Warning"),
        "{status}"
    );

    head.root("PATH=/opt/slurm/bin:$PATH /usr/bin/gpuguard select-plugin");
    let through = "PATH=/usr/bin; gpuguard ssh-config train >train.conf; ssh -n -F train.conf train printenv SLURM_JOB_ID";
    assert_eq!(head.user("alice", through).ok(), train.id);

    node.set_settings("caller_wait_seconds = 60");
    let from_the_job =
        format!("srun --jobid {} --overlap ssh -n localhost printenv SLURM_JOB_ID", train.id);
    assert_eq!(node.user("alice", &from_the_job).ok(), train.id);
}

fn a_group_that_lists_nobody_is_named(node: &Node) {
    node.undo_later("gpuguard setup --apply");
    assert_eq!(node.view("admin"), crate::setup::ALL);
    node.set_settings("exempt_groups = ['gpuadmin']");
    let said = node.root("gpuguard setup --apply");
    assert!(said.contains("the directory lists no members of \"gpuadmin\""), "{said}");
    // Without the lines that skip it, the module itself must know the administrator.
    node.edit("/etc/pam.d/sshd", "sed -i /pam_succeed_if/d $file");
    assert_eq!(node.view("admin"), "none cuda=unset");
}

fn a_warning_in_slurm_conf_costs_no_gpu(node: &Node) {
    assert!(node.try_root("scontrol ping").stderr.contains("ControlMachine"));
    node.start("alice", slurm_job("--gres=gpu:big:1,gpu:small:2"));
    assert_eq!(node.view("alice"), "0,1,4 cuda=0,1,2");
    assert!(
        node.root("gpuguard doctor").ends_with("This node is protected, in force-command mode.")
    );
}

/// `strays` asks as the plugin does, and the plugin's own child would be over before anyone looked.
fn learning_the_gpus_leaves_the_spool_and_the_limits_alone(node: &Node) {
    node.taint();
    let look = "cd /sys/fs/cgroup; cat ./$(sed -n 's/^0:://p' /proc/$(pgrep -ox slurmd)/cgroup)/memory.max 2>&1 || true
        find /var/lib/slurm/slurmd /run/slurm -name '*.xml' -printf '%p %T@\\n' -o -type s -printf '%p %i\\n' 2>&1 || true";
    node.root("sed -i 's/^NodeName=.*/& MemSpecLimit=900/' /etc/slurm/slurm.conf; systemctl restart slurmctld slurmd; await_slurmd");
    let before = node.root(look);
    if node.cell().at_least("24.11") {
        assert!(before.starts_with(&(900u64 << 20).to_string()), "{before}");
    }
    assert!(before.contains("hwloc_topo_whole.xml") || node.cell().at_least("25.05"), "{before}");
    node.root("rm /run/gpuguard/inventory.json; gpuguard strays");
    assert_eq!(node.root(look), before);
}

fn a_strict_umask_in_slurmd_hides_nothing(node: &Node) {
    let drop_in = "/run/systemd/system/slurmd.service.d/umask.conf";
    node.taint();
    node.undo_later(&format!("rm {drop_in}; systemctl daemon-reload"));
    node.root(&(write(drop_in, "[Service]\nUMask=077\n") + "rm -r /run/gpuguard /var/lib/gpuguard/slurm.json; systemctl daemon-reload; systemctl restart slurmd"));
    let job = node.start("alice", gpus(1)).id;
    let status = node
        .ssh(
            "alice",
            &format!("gpuguard use {job}; gpuguard status; cat /var/lib/gpuguard/slurm.json"),
        )
        .quiet();
    assert!(status.contains("/dev/nvidia0") && !status.contains("Warning"), "{status}");
}

fn one_core_for_slurmd(cell: Cell) -> Cluster {
    let mut cluster = crate::layouts::amd(cell);
    cluster.machine += "\nsed -i 's/CPUs=128/CPUs=2 CoresPerSocket=2 CpuSpecList=0/' /etc/slurm/slurm.conf; echo ConstrainCores=yes >>/etc/slurm/cgroup.conf";
    cluster
}

fn the_gpus_are_learned_from_every_cpu(node: &Node) {
    node.undo_later("rm -f /run/lab/out/driver-hangs; await_slurmd");
    let cpus = node.root(
        "touch /run/lab/out/driver-hangs; systemctl restart slurmd; await 'child=$(pgrep -f \"^slurmd.* -G\") && grep -q rocm_smi /proc/$child/maps'
         awk '/^Cpus_allowed_list/ { print $2 }' /proc/{$(systemctl show -P MainPID slurmd),$child}/status",
    );
    assert_eq!(cpus, "0\n0-1");
    node.root("rm /run/lab/out/driver-hangs; await_slurmd; [ -e /run/gpuguard/inventory.json ] && ! find /sys/fs/cgroup -name 'gpuguard-report*' | grep .");
}

fn future(_: Cell) -> Cluster {
    let machine = "sed -i 's/^NodeName=.*/NodeName=spare[1-2] State=FUTURE CPUs=2 RealMemory=1000 Gres=gpu:2/; s/config_overrides/&\\nTreeWidth=65533/' /etc/slurm/slurm.conf
        sed -i 's/CPUs=2/& Sockets=1 CoresPerSocket=2 ThreadsPerCore=1/' /etc/slurm/slurm.conf; echo SLURMD_OPTIONS=-F >/etc/default/slurmd";
    Cluster {
        gres_conf: "NodeName=spare1 Name=gpu File=/dev/nvidia[4-5]\nNodeName=spare2 Name=gpu File=/dev/nvidia[6-7]\n".into(),
        machine: machine.into(),
        ..Cluster::default()
    }
}

fn a_future_node_is_not_registered_twice(node: &Node) {
    node.wait_for("[ -e /run/gpuguard/inventory.json ]");
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "4 cuda=0");
    let registrations = "sdiag | grep -o 'MESSAGE_NODE_REGISTRATION_STATUS.*count:[0-9]*'";
    let before = node.root(registrations);
    node.root("rm /run/gpuguard/inventory.json; gpuguard strays");
    assert_eq!(node.root(registrations), before);
}

fn a_unit_without_delegation_gets_it(node: &Node) {
    let drop_in = "/etc/systemd/system/slurmd.service.d/0-site.conf";
    node.taint();
    node.undo_later(&format!("gpuguard setup --undo; rm {drop_in}; systemctl daemon-reload"));
    node.root(&(write(drop_in, "[Service]\nDelegate=no\n") + "systemctl daemon-reload"));
    let doctor = node.try_root("gpuguard doctor");
    assert!(doctor.status == 1 && doctor.stdout.contains("lacks Delegate=yes"), "{doctor:?}");
    let delegated = |after: &str| {
        node.root(&format!("gpuguard setup {after} >/dev/null; systemctl show -P Delegate slurmd"))
    };
    assert_eq!(["--apply", "--apply", "--undo"].map(delegated), ["yes", "yes", "no"]);
}
