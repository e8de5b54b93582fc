//! pam_gpuguard.so, and who gets in when gpuguard is broken.

use gpuguard_lab::{Mode, Node, gpus, write};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_user_with_no_job_runs_nothing).neutral().quick_on_v1().both_modes(),
        scenario!(the_whole_connection_is_adopted_beside_pam_systemd).modes(&[Mode::Pam]),
        scenario!(keyboard_interactive_logins_are_adopted)
            .quick_on_v2()
            .modes(&[Mode::Pam, Mode::ForceCommand]),
        scenario!(pam_slurm_adopts_options_are_honoured_or_named).quick_on_v1().modes(&[Mode::Pam]),
        scenario!(administrators_get_in_when_gpuguard_is_broken).quick_on_v1().both_modes(),
    ]
}

fn a_user_with_no_job_runs_nothing(node: &Node) {
    node.edit("/home/carol/.bashrc", "sed -i '1i touch /run/lab/out/ran' $file");
    let tunnel = || node.ssh_with(&["-W", "localhost:22"], "carol", "");
    node.ssh("carol", "true").refused("you have no running job");
    tunnel().refused("you have no running job");
    node.root("[ ! -e /run/lab/out/ran ]");

    node.start("carol", gpus(0));
    assert!(tunnel().stdout.starts_with("SSH-2.0"));
    node.ssh("carol", "[ -e /run/lab/out/ran ]").ok();
}

fn the_whole_connection_is_adopted_beside_pam_systemd(node: &Node) {
    node.start("alice", gpus(2));
    node.edit("/home/alice/.bashrc", "sed -i '1i gpus' $file");
    let seen = node.ssh("alice", "grep -q step_extern /proc/$PPID/cgroup && touch $XDG_RUNTIME_DIR/x && echo $XDG_RUNTIME_DIR");
    assert_eq!(seen.quiet(), "0,1\n/run/user/1000");
    assert_eq!(node.root("find /usr/bin -name 'gpuguard*' -perm -4000"), "");
}

fn keyboard_interactive_logins_are_adopted(node: &Node) {
    node.start_all([("bob", gpus(1)), ("alice", gpus(2))]);
    node.set_sshd("KbdInteractiveAuthentication yes\n");
    node.edit("/etc/shadow", "printf 'alice:secret\\ncarol:secret\\n' | chpasswd -c SHA256");
    node.root(
        &(write("/run/lab/out/askpass", "#!/bin/sh\necho secret\n")
            + "install /run/lab/out/askpass /usr/local/bin"),
    );
    let login = |user: &str| {
        node.try_root(&format!(
            "SSH_ASKPASS=askpass SSH_ASKPASS_REQUIRE=force ssh -n -o PreferredAuthentications=keyboard-interactive \
             -o NumberOfPasswordPrompts=1 {user}@localhost 'echo $(gpus) $CUDA_VISIBLE_DEVICES'"
        ))
    };
    assert_eq!(login("alice").quiet(), "1,2 0,1");
    let carol = login("carol");
    assert!(carol.status == 255 && carol.stdout.is_empty(), "{carol:?}");
}

fn pam_slurm_adopts_options_are_honoured_or_named(node: &Node) {
    node.start("alice", gpus(1));
    let set = |options: &str| {
        node.edit("/etc/pam.d/sshd", &format!("sed -i 's/^account required pam_gpuguard.so.*/account required pam_gpuguard.so {options}/' $file"));
    };
    set("action_no_jobs=ignore action_adopt_failure=deny log_level=info");
    assert_eq!([node.view("alice"), node.view("carol")], ["0 cuda=0", "none cuda="]);
    set("action_adopt_failure=allow");
    node.ssh("alice", "gpus").refused("refuses the option action_adopt_failure=allow");
}

fn administrators_get_in_when_gpuguard_is_broken(node: &Node) {
    let only_administrators = || {
        assert_eq!(
            [node.ssh("root", "id -un").ok(), node.ssh("admin", "id -un").ok()],
            ["root", "admin"]
        );
        let alice = node.ssh("alice", "gpus");
        assert!(alice.status != 0 && alice.stdout.is_empty(), "{alice:?}");
        alice
    };
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");
    node.set_settings("no_jbo = 'admit'");
    only_administrators().refused("unknown field `no_jbo`");

    for file in [
        "/usr/bin/gpuguard-adopt",
        "/usr/bin/gpuguard",
        "/usr/lib/x86_64-linux-gnu/security/pam_gpuguard.so",
    ] {
        node.edit(file, "rm $file");
    }
    node.root("systemctl restart ssh");
    only_administrators();
    node.taint();
}
