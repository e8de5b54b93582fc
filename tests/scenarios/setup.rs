//! From a stock node to a protected one, and back.

use gpuguard_lab::{Cell, Cluster, Mode, Node, gpus, write};
use serde_json::{Value, json};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let mut all = [
        scenario!(there_and_back_under_running_jobs).quick_on_v2().constrained_or_not(),
        scenario!(it_refuses_where_users_would_be_locked_out).quick_on_v1(),
        scenario!(a_failure_is_rolled_back).full_only(),
        scenario!(a_rollback_starts_the_slurmd_that_setup_brought_down).full_only(),
        scenario!(an_undo_that_stopped_half_way_can_be_finished).full_only(),
        scenario!(undo_starts_no_slurmd_whose_files_it_left_alone).full_only(),
        scenario!(audit_beside_pam_slurm_adopt_then_taking_over)
            .quick_on_v1()
            .unconstrained()
            .only(|cell| cell.own_slurm.is_none()),
        scenario!(a_node_with_no_drop_ins_and_keys_of_its_own).full_only(),
        scenario!(strays_are_found_before_anything_is_enabled).quick_on_v1(),
    ]
    .map(on_stock)
    .to_vec();
    let configless = |cell| Cluster { configless: true, ..stock(cell) };
    all.push(on_stock(scenario!(a_configless_node_is_told_the_line)).on(configless).full_only());
    all
}

pub fn on_stock(scenario: Scenario) -> Scenario {
    scenario.modes(&[Mode::Off]).on(stock)
}

pub fn stock(_: Cell) -> Cluster {
    Cluster { plugin: false, ..Default::default() }
}

pub const ALL: &str = "0,1,2,3,4,5,6,7 cuda=unset";

/// Each name, mode, owner and content that setup might touch.
pub const SNAPSHOT: &str = "cd /etc; set -- ssh pam.d slurm systemd dbus-1 containers profile.d $(ls -d gpuguard 2>/dev/null)
     find \"$@\" /usr/bin/gpuguard-adopt -printf '%p %m %u %l\\n' | sort; find \"$@\" -type f -print0 | sort -z | xargs -0 md5sum";

pub fn snapshot(node: &Node) -> String {
    node.root(SNAPSHOT)
}

/// Leaves the node to the next scenario as it found it.
pub fn undo_afterwards(node: &Node) {
    node.undo_later("gpuguard setup --undo >/dev/null");
}

fn there_and_back_under_running_jobs(node: &Node) {
    node.edit("/etc/gpuguard", "rm -r $file; note_leftovers");
    undo_afterwards(node);
    let [_, job] = start_bob_and_alice(node);
    let mut open = node.ssh_in_background("carol", "exec cat");
    node.wait_for("pgrep -xu carol cat");
    let before = snapshot(node);

    let preview = node.root("gpuguard setup");
    for part in [
        "+++ /etc/slurm/plugstack.conf",
        "+account required pam_gpuguard.so",
        "+    ForceCommand exec",
        "GPU: root, the group sudo.",
    ] {
        assert!(preview.contains(part), "{preview}");
    }
    assert_eq!([snapshot(node), node.view("alice")], [&*before, ALL]);

    for mode in ["force-command", "pam"] {
        node.root(&format!("gpuguard setup --apply --mode {mode}"));
        assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
        node.ssh("carol", "true").refused("you have no running job");
        assert_eq!(node.try_root("gpuguard doctor").status == 0, node.constrains_devices());
    }
    assert_eq!(node.root("find /usr/bin -name 'gpuguard*' -perm -4000"), "");
    let applied = snapshot(node);
    let again = node.root("gpuguard setup --apply");
    assert!(
        !again.contains("+++") && !again.contains("Restarting") && snapshot(node) == applied,
        "{again}"
    );

    node.root("gpuguard setup --undo");
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
    assert_eq!(node.root(&format!("squeue -h -j {} -o %t", job.id)), "R");
    assert!(open.try_wait().unwrap().is_none() && open.wait().unwrap().success());

    // These jobs' slurmstepds have no plugin, so the epilog does the cleaning.
    node.root("gpuguard setup --apply");
    node.end_jobs();
    node.root("await_no_new_leftovers");
}

fn it_refuses_where_users_would_be_locked_out(node: &Node) {
    node.taint();
    let refuses = |damage: &str, repair: &str, words: &str| {
        node.root(damage);
        let before = snapshot(node);
        let outcome = node.try_root("gpuguard setup --apply --mode force-command");
        let after = snapshot(node);
        node.root(repair);
        assert!(
            outcome.status == 1 && outcome.stderr.contains(words) && after == before,
            "{outcome:?}"
        );
    };
    let in_sshd = |text: &str, words: &str| {
        let file = "/etc/ssh/sshd_config.d/site.conf";
        refuses(&write(file, text), &format!("rm {file}"), words);
    };
    node.root("gpuguard setup");
    in_sshd(
        "Match Group users\r\n\tforcecommand=internal-sftp\r\n",
        "site.conf has another ForceCommand",
    );
    in_sshd(
        "AuthorizedKeysCommand /bin/true\nAuthorizedKeysCommandUser nobody\n",
        "use --mode pam",
    );
    in_sshd("UsePAM no\n", "set UsePAM yes");
    in_sshd("Nonsense yes\n", "cannot use sshd's present configuration");
    let line = "at its source, then run setup again: optional /usr/lib/gpuguard/spank_gpuguard.so";
    refuses(
        "mount -o bind,ro /etc/slurm /etc/slurm",
        "umount /etc/slurm",
        &format!("is read-only. Add this line to plugstack.conf {line}"),
    );
    let restart = "systemctl restart slurmctld; await 'scontrol ping >/dev/null'";
    refuses(
        &format!("sed -i /^PrologFlags/d /etc/slurm/slurm.conf; {restart}"),
        "",
        "add PrologFlags=Contain to slurm.conf",
    );
    refuses("systemctl stop slurmd", "systemctl start slurmd", "no slurmd is running");
}

fn a_configless_node_is_told_the_line(node: &Node) {
    node.taint();
    undo_afterwards(node);
    let outcome = node.try_root("gpuguard setup --apply");
    assert!(
        outcome.status == 1 && outcome.stderr.contains("comes from the controller"),
        "{outcome:?}"
    );
    let line = outcome.stderr.lines().next().unwrap().rsplit(": ").next().unwrap();
    node.root(&format!(
        "echo {line} >/etc/slurm/plugstack.conf; scontrol reconfigure; await 'grep -qs gpuguard /run/slurm/conf/plugstack.conf'
         await 'scontrol ping && scontrol show slurmd' &>/dev/null; gpuguard setup --apply"
    ));
    node.wait_for("[ $(sinfo -h -p gpu -o %t) = idle ]");
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");
}

/// Only the last check sees that this line would keep ours from running.
fn a_failure_is_rolled_back(node: &Node) {
    node.edit("/etc/pam.d/sshd", "echo 'session sufficient pam_permit.so' >>$file");
    undo_afterwards(node);
    let before = snapshot(node);
    let outcome = node.try_root("gpuguard setup --apply --mode pam");
    assert!(
        outcome.status == 1 && outcome.stderr.contains("can end the session stack"),
        "{outcome:?}"
    );
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
    node.root("[ ! -e /var/lib/gpuguard/undo.json ] && ! grep -q gpuguard /proc/$(pgrep -o -x slurmd)/maps");
}

fn an_undo_that_stopped_half_way_can_be_finished(node: &Node) {
    let mistake = "/etc/ssh/sshd_config.d/mistake.conf";
    let no_start = "/etc/systemd/system/slurmd.service.d/no-start.conf";
    let mend = format!("rm -f {mistake} {no_start}; systemctl daemon-reload");
    node.undo_later(&format!(
        "{mend}; systemctl reset-failed; systemctl start slurmd; await_slurmd
         gpuguard setup --undo >/dev/null"
    ));
    let before = snapshot(node);
    node.root(&format!("gpuguard setup --apply; echo Nonsense >{mistake}"));
    node.root(&(write(no_start, "[Service]\nExecStartPre=false\n") + "systemctl daemon-reload"));
    let stopped = node.try_root("gpuguard setup --undo");
    let is_told = [mistake, "slurmd.service"].map(|failure| stopped.stderr.contains(failure));
    assert_eq!((stopped.status, is_told), (1, [true, true]), "{stopped:?}");
    node.root("[ ! -e /run/gpuguard/inventory.json ]");
    let again = node.try_root(&format!("rm {mistake}; gpuguard setup --undo"));
    assert!(again.status == 1 && again.stderr.contains("slurmd.service"), "{again:?}");
    node.root(&format!("{mend}; gpuguard setup --undo; systemctl is-active slurmd; await_slurmd"));
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
}

/// So setup changes no file of Slurm's.
fn list_the_plugin_by_hand(node: &Node) {
    node.undo_later("systemctl restart slurmd; await_slurmd; rm -f /run/gpuguard/inventory.json");
    let sites_line = "echo optional /usr/lib/gpuguard/spank_gpuguard.so >$file";
    node.edit("/etc/slurm/plugstack.conf", sites_line);
    undo_afterwards(node);
}

fn a_rollback_starts_the_slurmd_that_setup_brought_down(node: &Node) {
    list_the_plugin_by_hand(node);
    let drop_in = "/etc/systemd/system/slurmd.service.d/fail-once.conf";
    node.undo_later(&format!("rm -f {drop_in} /run/fail-once; systemctl daemon-reload"));
    node.root(&write(drop_in, "[Service]\nExecStartPre=sh -c '! rm /run/fail-once'\n"));
    let outcome =
        node.try_root("touch /run/fail-once; systemctl daemon-reload; gpuguard setup --apply");
    assert!(outcome.status == 1 && outcome.stderr.contains("as it was"), "{outcome:?}");
    node.root("systemctl is-active slurmd; await_slurmd");
}

fn undo_starts_no_slurmd_whose_files_it_left_alone(node: &Node) {
    list_the_plugin_by_hand(node);
    node.root("gpuguard setup --apply; systemctl kill --signal=KILL slurmd");
    node.wait_for("systemctl is-failed slurmd");
    node.root("gpuguard setup --undo; systemctl is-failed slurmd");
    assert_eq!(node.view("carol"), ALL);
}

fn audit_beside_pam_slurm_adopt_then_taking_over(node: &Node) {
    // As Slurm's guide has it: a job admits a user, and a later line decides on everybody else.
    let lines = "-account  Sufficient pam_slurm_adopt.so action_adopt_failure=allow disable_x11=1\naccount required pam_succeed_if.so user in root:admin\n";
    node.edit("/etc/pam.d/sshd", &format!("printf %s '{lines}' >>$file"));
    node.edit("/etc/pam.d/common-session", "sed -i /pam_systemd/d $file");
    undo_afterwards(node);
    let before = snapshot(node);
    let unasked = node.try_root("mv /etc/gpuguard /var/tmp; gpuguard setup --apply --mode pam");
    node.root("mv /var/tmp/gpuguard /etc");
    assert!(
        unasked.status == 1 && unasked.stderr.contains("name them in exempt_groups"),
        "{unasked:?}"
    );
    node.root("gpuguard setup --apply --mode audit");
    let [_, job] = start_bob_and_alice(node);
    let in_job =
        "grep -q step_extern /proc/self/cgroup && echo $(gpus) cuda=${CUDA_VISIBLE_DEVICES-unset}";
    assert_eq!(node.ssh("alice", in_job).quiet(), ALL);
    assert!(!node.ssh("carol", "true").stderr.contains("gpuguard"));
    for line in [
        format!(
            "outcome=would-admit user=\"alice\" source=10.0.2.2 job={} why=only-job gpus=\"5,6,7\"",
            job.id
        ),
        "outcome=would-refuse user=\"carol\" source=10.0.2.2 reason=\"you have no running job"
            .into(),
    ] {
        node.wait_for(&format!("journalctl -q -n 60 --facility=authpriv | grep -qF '{line}'"));
    }
    node.root("! gpuguard fence status");
    assert!(node.try_root("gpuguard doctor").stdout.contains("PROBLEM audit"));

    let said = node.root("gpuguard setup --apply --mode pam");
    assert!(
        said.contains("takes over from pam_slurm_adopt")
            && said.contains("refuses the option action_adopt_failure=allow"),
        "{said}"
    );
    assert_eq!([node.view("alice"), node.view("admin")], ["5,6,7 cuda=0,1,2", ALL]);
    node.ssh("carol", "true").refused("you have no running job");
    node.root("grep -q '^account requisite pam_gpuguard.so disable_x11=1$' /etc/pam.d/sshd; gpuguard setup --undo");
    assert_eq!(snapshot(node), before);
}

fn a_node_with_no_drop_ins_and_keys_of_its_own(node: &Node) {
    node.undo_later("reload_sshd");
    node.edit("/etc/ssh/keys", "mkdir $file; install -m 644 /home/alice/.ssh/authorized_keys $file/alice; cp $file/{alice,backup}");
    node.edit("/etc/ssh/sshd_config", "sed -i 's|^Include.*|AuthorizedKeysFile /etc/ssh/keys/%u|' $file; printf 'X11Forwarding no' >>$file");
    node.edit("/etc/slurm/plugstack.conf.d", "mkdir $file");
    node.edit(
        "/etc/slurm/plugstack.conf",
        "echo 'include /etc/slurm/plugstack.conf.d/*.conf' >$file",
    );
    undo_afterwards(node);
    let said = node.root("gpuguard setup --apply");
    for part in [
        "Warning: backup logs in here",
        "+authorized_keys_files = [\"/etc/ssh/keys/%u\"]",
        "+++ /etc/slurm/plugstack.conf.d/gpuguard.conf",
    ] {
        assert!(said.contains(part), "{said}");
    }
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");

    let undone = node.root("echo 'UseDNS no' >>/etc/ssh/sshd_config; sshd -t; gpuguard setup --undo >/dev/null; cat /etc/ssh/sshd_config");
    assert!(
        undone.ends_with("X11Forwarding no\nUseDNS no") && !undone.contains("gpuguard"),
        "{undone}"
    );
}

fn strays_are_found_before_anything_is_enabled(node: &Node) {
    let [bob, alice] = start_bob_and_alice(node);
    assert_eq!(node.root("gpuguard strays"), "No process holds a GPU that its job does not.");
    // No driver answers for a stand-in GPU, so each descriptor is one that only names the device.
    let hold = |gpus: &str| {
        format!(
            "perl -e 'use POSIX; POSIX::open(qq(/dev/nvidia$_), 010000000) for {gpus}; open F, q(>>/run/lab/out/held); syswrite F, 1; sleep 3000'"
        )
    };
    node.undo_later("pkill -x perl");
    node.root(&format!(
        "install -m 666 /dev/null /run/lab/out/held; {root} &>/dev/null &
         systemd-run -q -p User=daemon setsid -w sh -c {monitor}
         as alice srun --jobid {} --overlap {} &>/dev/null &",
        alice.id,
        hold("1, 5"),
        root = hold("0"),
        monitor = gpuguard_lab::quote(&hold("0").replace("$_", "0")),
    ));
    let mut login = node.ssh_in_background("carol", &format!("exec {}", hold("6")));
    node.wait_for("[ $(cat /run/lab/out/held) = 1111 ] 2>/dev/null");
    let pid = |user: &str| node.root(&format!("pgrep -xu {user} perl")).parse::<u32>().unwrap();
    let found: Value = serde_json::from_str(&node.root("gpuguard strays --json")).unwrap();
    let mut found = found["strays"].as_array().unwrap().clone();
    found.sort_by_key(|stray| stray["idx"].as_u64());
    let expected = json!([
        { "user": "alice", "pid": pid("alice"), "command": "perl", "job": alice.id, "device": "/dev/nvidia1", "idx": 1, "intruding_on": [{ "job": bob.id, "user": "bob" }] },
        { "user": "carol", "pid": pid("carol"), "command": "perl", "job": null, "device": "/dev/nvidia6", "idx": 6, "intruding_on": [{ "job": alice.id, "user": "alice" }] },
    ]);
    assert_eq!(json!(found), expected);
    assert!(
        node.root("gpuguard strays")
            .contains(&format!("none  /dev/nvidia6  job {} of alice", alice.id))
    );
    node.root("pkill -xu carol perl");
    login.wait().unwrap();
}
