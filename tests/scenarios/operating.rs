//! Many nodes: images, Ansible, and the commands for support staff.

use gpuguard_lab::{Node, Output, Terminal, gpus, package, repository};
use serde_json::{Value, json};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{on_stock, snapshot, undo_afterwards};

pub fn all() -> Vec<Scenario> {
    vec![
        on_stock(scenario!(setup_and_doctor_tell_a_script_where_the_node_stands)).quick_on_v1(),
        on_stock(scenario!(an_image_that_was_set_up_in_a_chroot_boots_protected)).full_only(),
        on_stock(scenario!(the_ansible_role_changes_only_what_differs)).full_only(),
        scenario!(root_enters_a_job_and_leaves_its_owner_nothing)
            .both_modes()
            .neutral()
            .quick_on_v2(),
        scenario!(an_exempt_account_can_name_its_job).full_only(),
    ]
}

fn json_of(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn setup_and_doctor_tell_a_script_where_the_node_stands(node: &Node) {
    undo_afterwards(node);
    let doctor = node.try_root("gpuguard doctor");
    assert!(doctor.status == 1 && doctor.stdout.matches("PROBLEM").count() == 1, "{doctor:?}");
    assert!(
        doctor.stdout.contains("gpuguard is not set up, and the node is ready for it"),
        "{doctor:?}"
    );
    let status_says_so = || {
        let status = node.user("alice", "gpuguard status").ok();
        assert!(status.contains("gpuguard is not set up on this machine"), "{status}");
    };
    status_says_so();
    let unfit = "echo 'UsePAM no' >/etc/ssh/sshd_config.d/0.conf; trap 'rm /etc/ssh/sshd_config.d/0.conf' EXIT";
    let refused = node.try_root(&format!(
        "{unfit}; gpuguard doctor | grep -q 'not ready'; gpuguard setup --check --json"
    ));
    assert!(
        refused.status == 2
            && json_of(&refused)["obstacles"].to_string().contains("set UsePAM yes")
    );

    let (before, check) =
        (snapshot(node), node.try_root("gpuguard setup --check --json --mode pam"));
    assert!(
        check.status == 1
            && json_of(&check)["files"]["/etc/pam.d/sshd"].is_string()
            && snapshot(node) == before
    );
    assert_eq!(
        json_of(&node.try_root("gpuguard setup --apply --json --mode pam"))["changed"],
        true
    );
    assert!(
        node.root("gpuguard setup --check")
            .ends_with("There is nothing to do: this node is set up, in pam mode.")
    );
    assert_eq!(json_of(&node.try_root("gpuguard fence status --json"))["up"], true);
    assert_eq!(node.try_root("gpuguard fence down; gpuguard setup --check").status, 1);
    node.root("gpuguard setup --undo");
    status_says_so();

    let candidate =
        |text: &str| node.user("bob", &format!("gpuguard check-settings /dev/stdin <<<\"{text}\""));
    assert_eq!(candidate("NO_JOB = 'Admit'").quiet(), "/dev/stdin is valid.");
    candidate("fence_units = ['system.slice']").refused("would take the GPUs");
}

/// The image is the node's own disk, with no host key, no /run, and no configuration of Slurm's yet.
fn an_image_that_was_set_up_in_a_chroot_boots_protected(node: &Node) {
    node.taint();
    undo_afterwards(node);
    let said = node.root(
        "systemctl stop slurmd slurmctld; mv /etc/slurm /var/tmp/later; mkdir /var/tmp/keys; mv /etc/ssh/ssh_host_* /var/tmp/keys
         trap 'mv /var/tmp/keys/* /etc/ssh; rmdir /var/tmp/keys; mv /var/tmp/later /etc/slurm' EXIT
         unshare -m bash -ec 'mount --bind / /mnt; mount --rbind /dev /mnt/dev; mount -t proc proc /mnt/proc
             ! chroot /mnt gpuguard setup --apply 2>/dev/null || exit 9
             chroot /mnt gpuguard setup --apply --offline; chroot /mnt gpuguard setup --check --offline'",
    );
    assert!(said.contains("A node that boots this image will be in force-command mode."), "{said}");
    node.reboot();
    node.ssh("carol", "true").refused("you have no running job");
    node.root("systemctl start slurmctld slurmd; await '[ $(sinfo -h -p gpu -o %t) = idle ]'; await_slurmd");
    start_bob_and_alice(node);
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
    assert_eq!(node.root("gpuguard setup --check >&2; gpuguard doctor >&2; journalctl -qb -u slurmd | grep -c 'Started slurmd'"), "1");
}

fn the_ansible_role_changes_only_what_differs(node: &Node) {
    node.taint();
    node.undo_later(&format!(
        "dpkg --force-unsafe-io -i {}; gpuguard setup --undo",
        gpuguard_lab::PACKAGE
    ));
    node.edit("/etc/gpuguard", "dpkg -r gpuguard; rm -r $file");
    let directory = tempfile::tempdir().unwrap();
    let play = |options: &str, more: Value| {
        let mut variables = json!({ "gpuguard_package_file": package("deb"), "gpuguard_mode": "audit",
            "gpuguard_settings": { "exempt_users": ["admin"], "warning_minutes": 9 } });
        variables.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let play = json!([{ "hosts": "all", "gather_facts": false, "vars": variables, "roles": [repository().join("ansible/roles/gpuguard")] }]);
        std::fs::write(directory.path().join("play.yml"), play.to_string()).unwrap();
        // Every cell's node has the same name, so by default two cells would share one connection.
        let settings = "ANSIBLE_SSH_CONTROL_PATH_DIR=$PWD ANSIBLE_PIPELINING=1 ANSIBLE_TIMEOUT=60 ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3 ANSIBLE_PACKAGE_USE=apt";
        let run = node.as_client(
            directory.path(),
            &format!(
                "{settings} LC_ALL=C.UTF-8 ansible-playbook -i root@node, {options} play.yml 2>&1"
            ),
        );
        let changed = run
            .stdout
            .rsplit_once("changed=")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse::<u32>().ok());
        (changed.filter(|_| run.status == 0), run.stdout)
    };
    let changes = |options: &str, more: Value| {
        let (changed, said) = play(options, more);
        changed.unwrap_or_else(|| panic!("{said}"))
    };

    assert!(changes("--check", json!({})) > 0);
    node.root("[ ! -e /usr/bin/gpuguard ]");
    assert!(changes("", json!({})) > 0);
    assert_eq!(changes("", json!({})), 0);
    node.root("gpuguard doctor --health | grep 'healthy, in audit mode'; grep -x 'warning_minutes = 9' /etc/gpuguard/gpuguard.toml");

    let before = snapshot(node);
    assert_eq!(
        (changes("--check", json!({ "gpuguard_mode": "pam" })), snapshot(node)),
        (1, before)
    );
    let (changed, said) = play("", json!({ "gpuguard_settings": { "no_jobs": "admit" } }));
    assert!(changed.is_none() && said.contains("unknown field `no_jobs`"), "{said}");
    assert_eq!(changes("", json!({ "gpuguard_mode": "pam" })), 1);
    node.ssh("carol", "true").refused("you have no running job");
    assert_eq!([0, 1].map(|_| changes("", json!({ "gpuguard_state": "absent" }))), [1, 0]);
    node.ssh("carol", "true").ok();
}

fn root_enters_a_job_and_leaves_its_owner_nothing(node: &Node) {
    let [_, job] = start_bob_and_alice(node);
    let enter = format!("SUDO_USER=staff SECRET=x gpuguard enter {}", job.id);
    let look = "echo $(id -un) $PWD $(gpus) $CUDA_VISIBLE_DEVICES $SECRET $(ls /proc/self/fd) $(cat); exit 3";
    let run = node.try_root(&format!("echo typed | {enter} -- sh -c '{look}' 7</etc/shadow"));
    assert_eq!(
        (run.status, &*run.stdout),
        (3, "alice /home/alice 5,6,7 0,1,2 0 1 2 3 typed\n"),
        "{run:?}"
    );
    node.user("bob", &format!("gpuguard enter {}", job.id)).refused("only root can do this");
    node.try_root("gpuguard enter nothing").refused("does not name one job on this node");

    let mut terminal = Terminal::open(node, &["root@node"]);
    let roots = terminal.answer("tty");
    // Not even a command that has no terminal of its own can reach root's.
    assert_eq!(
        terminal.answer(&format!(
            "{enter} -- sh -c 'echo x >/dev/tty || echo none' 2>/dev/null </dev/null"
        )),
        "none"
    );
    let hide = "mount --bind /dev/null /usr/bin/script";
    terminal.press(&format!("unshare -m sh -c '{hide}; {enter}'\n"));
    terminal.wait_until_told("cannot run /usr/bin/script");
    terminal.press(&format!("{enter}\n"));
    terminal.wait_until_shown("alice@");
    assert_eq!(terminal.answer("id -un; gpus"), "alice 5,6,7");
    node.root(&format!("! ls -l $(pgrep -u alice | sed 's|.*|/proc/&/fd|') | grep '{roots}$'"));
    assert_ne!(terminal.answer("tty"), roots);
    node.wait_for(&format!(
        "gpuguard history --job {} | grep -q 'by staff with gpuguard enter'",
        job.id
    ));
}

fn an_exempt_account_can_name_its_job(node: &Node) {
    node.start_all([("bob", gpus(5).named("his")), ("admin", gpus(3).named("own"))]);
    let naming = |job: &str| format!("SetEnv=GPUGUARD_JOB={job}");
    assert_eq!(Terminal::open(node, &["-o", &naming("own"), "admin@node"]).answer("gpus"), "5,6,7");
    assert_eq!(
        Terminal::open(node, &["-o", &naming("none"), "admin@node"]).answer("gpus"),
        "0,1,2,3,4,5,6,7"
    );
    assert_eq!(
        node.ssh_with(&["-o", &naming("own")], "admin", "gpuguard shell -- gpus").quiet(),
        "5,6,7"
    );
    let foreign = node.ssh_with(&["-o", &naming("his")], "admin", "");
    assert!(
        foreign.status == 1 && foreign.stderr.contains("is not one of your jobs"),
        "{foreign:?}"
    );
    node.ssh_with(&["-o", &naming("his")], "root", "").ok();
    assert!(node.ssh("admin", "gpuguard status").ok().contains("this shows only your own jobs"));
    assert!(!node.ssh("bob", "gpuguard status").ok().contains("this shows only"));
}
