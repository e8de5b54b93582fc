//! The rest of the job: its private /tmp and /dev/shm, and its X11 display.

use gpuguard_lab::{Cell, Cluster, Node, Site, Terminal, gpus, write};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_login_shares_the_jobs_tmp_and_keeps_its_forwarding)
            .both_modes()
            .only_on(&[Site::Plain, Site::Selinux])
            .on(private_tmp),
        scenario!(so_it_does_in_pid_and_user_namespaces)
            .both_modes()
            .on(all_namespaces)
            .only(|cell| cell.at_least("25.11")),
        scenario!(slurms_x11_display_is_passed_on).full_only().both_modes().on(private_tmp),
        scenario!(a_terminal_costs_no_job_its_tmp_when_slurmd_restarts).full_only().on(private_tmp),
        scenario!(logging_out_leaves_the_jobs_shared_memory).quick_on_v2().both_modes(),
    ]
}

fn private_tmp(cell: Cell) -> Cluster {
    let plugin = if cell.at_least("25.11") {
        "NamespaceType=namespace/tmpfs"
    } else {
        "JobContainerType=job_container/tmpfs"
    };
    // With this parameter the plugin's hook runs in a child inside the job's namespace.
    let contained = if cell.at_least("24.05") {
        "\nSlurmdParameters=config_overrides,contain_spank"
    } else {
        ""
    };
    Cluster {
        settings: format!("{plugin}\nPrologFlags=Contain,X11{contained}"),
        machine: write("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/var/jobs\n"),
        ..Default::default()
    }
}

fn all_namespaces(_: Cell) -> Cluster {
    let yaml = "defaults:\n  auto_base_path: true\n  base_path: /var/jobs\n  clone_ns_flags: [CLONE_NEWPID, CLONE_NEWUSER]\n";
    Cluster {
        settings: "NamespaceType=namespace/linux\nSlurmdParameters=config_overrides,contain_spank"
            .into(),
        machine: write("/etc/slurm/namespace.yaml", yaml),
        ..Default::default()
    }
}

fn a_login_shares_the_jobs_tmp_and_keeps_its_forwarding(node: &Node) {
    let script = "echo private | tee /tmp/mine >/dev/shm/mine; echo started; sleep 3000";
    node.user("alice", &format!("sbatch --gres=gpu:1 -o /run/lab/out/job --wrap '{script}'")).ok();
    node.root("await '[ -s /run/lab/out/job ]'; [ ! -e /tmp/mine ] && [ ! -e /dev/shm/mine ]");

    let look = "echo $(gpus) $(cat /tmp/mine /dev/shm/mine) $PWD $(ssh-add -l | wc -w); touch $XDG_RUNTIME_DIR/x && [ -S $XDG_RUNTIME_DIR/bus ] && echo runtime
        number=${DISPLAY#*:}; xauth list $DISPLAY | grep -c MAGIC; exec 3<>/dev/tcp/localhost/$((6000 + ${number%.*})); exit 7";
    node.root(&write("/run/lab/out/look", look));
    let login = node.user("alice", "DISPLAY=:9 ssh-agent sh -c 'ssh-add -q; ssh -n -A -Y localhost \"$(cat /run/lab/out/look)\"'");
    assert_eq!(
        (login.status, login.stdout.as_str()),
        (7, "0 private private /home/alice 4\nruntime\n1\n"),
        "{login:?}"
    );
    node.wait_for("! pgrep -f '^gpuguard-adopt'");
}

fn so_it_does_in_pid_and_user_namespaces(node: &Node) {
    a_login_shares_the_jobs_tmp_and_keeps_its_forwarding(node);
    let inside = node
        .ssh("alice", "readlink /proc/self/ns/{pid,user}; grep CapPrm /proc/self/status")
        .quiet();
    let jobs = node.root("readlink /proc/$(pgrep -u alice -fx 'sleep 3000')/ns/{pid,user}");
    assert_eq!(inside, format!("{jobs}\nCapPrm:\t0000000000000000"));
    assert_ne!(jobs, node.root("readlink /proc/1/ns/{pid,user}"));
}

fn slurms_x11_display_is_passed_on(node: &Node) {
    let with_display = "export DISPLAY=localhost:20.0; touch .Xauthority; xauth add $DISPLAY MIT-MAGIC-COOKIE-1 00112233445566778899aabbccddeeff";
    let report = "sh -c 'echo $DISPLAY $XAUTHORITY; sleep 3000'";
    node.user(
        "alice",
        &format!("{with_display}; srun --x11 {report} &>/run/lab/out/job </dev/null &"),
    )
    .ok();
    let jobs = node.root("await '[ -s /run/lab/out/job ]'; cat /run/lab/out/job");
    assert!(jobs.starts_with("localhost:"), "{jobs}");
    assert_eq!(node.ssh("alice", "[ -s $XAUTHORITY ] && echo $DISPLAY $XAUTHORITY").quiet(), jobs);
}

/// A slurmd that starts deletes the /tmp of a job whose first socket, in the spool's order, is dead.
fn a_terminal_costs_no_job_its_tmp_when_slurmd_restarts(node: &Node) {
    let job = node.start("alice", gpus(1)).id;
    let mut terminal = Terminal::open(node, &["alice@node"]);
    terminal.answer("echo kept >/tmp/results");
    node.root(&format!(
        "await 'terminal_is_watched {job}'; systemctl stop slurmd; terminal_is_watched {job}; systemctl start slurmd; await_slurmd"
    ));
    assert_eq!(terminal.answer("cat /tmp/results"), "kept");
}

fn logging_out_leaves_the_jobs_shared_memory(node: &Node) {
    node.start("alice", gpus(0));
    node.undo_later("rm -f /dev/shm/loader; systemctl restart systemd-logind");
    node.edit(
        "/etc/systemd/logind.conf.d/lab.conf",
        "sed -i s/infinity/0/ $file; systemctl restart systemd-logind",
    );
    node.ssh("alice", "srun --overlap touch /dev/shm/loader").ok();
    // logind removes a user's memory when it forgets the user.
    node.root("await '! loginctl show-user alice &>/dev/null'; [ -e /dev/shm/loader ]");
}
