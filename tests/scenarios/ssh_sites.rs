//! sshd as other sites run it. A plain `setup --apply` works, and "protected" is true.

use gpuguard_lab::{Mode, Node, gpus, write};

use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{ALL, undo_afterwards};

pub fn all() -> Vec<Scenario> {
    let off = |scenario: Scenario| scenario.modes(&[Mode::Off]);
    vec![
        scenario!(a_user_whose_group_has_no_name_is_adopted).quick_on_v1(),
        off(scenario!(match_blocks_that_do_no_harm_stop_nothing)).full_only(),
        off(scenario!(the_options_in_sshds_unit_count)).full_only(),
        off(scenario!(a_socket_activated_sshd_lives_through_setup)).full_only(),
        scenario!(a_tmp_cleaner_spares_a_shared_connection).full_only(),
    ]
}

/// Gives what setup said.
#[track_caller]
pub fn assert_plain_setup_protects(node: &Node, mode: &str) -> String {
    let said = node.root("gpuguard setup --apply");
    assert!(said.ends_with(&format!("This node is protected, in {mode} mode.")), "{said}");
    assert_eq!([node.view("alice"), node.view("admin")], ["0 cuda=0", ALL]);
    node.ssh("carol", "true").refused("you have no running job");
    said
}

fn a_user_whose_group_has_no_name_is_adopted(node: &Node) {
    node.start("alice", gpus(1));
    node.edit("/etc/group", "sed -i /^alice:/d $file");
    assert_eq!(node.view("alice"), "0 cuda=0");
    assert_eq!(
        node.ssh("admin", "echo ${SSH_USER_AUTH-unset} $(gpus)").quiet(),
        "unset 0,1,2,3,4,5,6,7"
    );
    node.root("gpuguard doctor");

    // As the first release wrote it.
    node.undo_later("reload_sshd");
    let lines = "Match User *,!root Group *,!gpuadmin\nExposeAuthInfo yes\nForceCommand exec /usr/bin/gpuguard-adopt\n";
    node.edit("/etc/ssh/sshd_config.d/gpuguard.conf", &(write("$file", lines) + "reload_sshd"));
    assert_eq!(node.view("alice"), "none cuda=unset");
    let doctor = node.try_root("gpuguard doctor");
    assert!(
        doctor.status == 1 && doctor.stdout.contains("alice has a job, and sshd would not"),
        "{doctor:?}"
    );
}

fn match_blocks_that_do_no_harm_stop_nothing(node: &Node) {
    node.set_sshd(
        "Match LocalPort 2222\n  X11Forwarding no\nMatch LocalAddress 192.0.2.1\n  X11Forwarding no\nMatch RDomain blue\n  X11Forwarding no\n\
         Match User admin\n  AuthorizedKeysFile .ssh/other .ssh/authorized_keys\nMatch User root\n  ForceCommand echo roots own\n",
    );
    undo_afterwards(node);
    node.start("alice", gpus(1));
    assert_plain_setup_protects(node, "force-command");
    assert_eq!(node.ssh("root", "true").quiet(), "roots own");
}

fn the_options_in_sshds_unit_count(node: &Node) {
    let drop_in = "/run/systemd/system/ssh.service.d/site.conf";
    let restart = "systemctl daemon-reload; reload_sshd";
    node.undo_later(&format!("gpuguard setup --undo; rm -f {drop_in}; {restart}"));
    node.start("alice", gpus(1));

    let command = "[Service]\nExecStart=\nExecStart=/usr/sbin/sshd -D -o \"AuthorizedKeysCommand /bin/echo %%u\" -o \"AuthorizedKeysCommandUser nobody\" $SSHD_OPTS\n";
    node.root(&(write(drop_in, command) + restart));
    let explicit = node.try_root("gpuguard setup --apply --mode force-command");
    assert!(explicit.status == 1 && explicit.stderr.contains("use --mode pam"), "{explicit:?}");
    assert!(assert_plain_setup_protects(node, "pam").contains("Taking PAM mode, since"));
    node.root(&format!("rm {drop_in}; {restart}"));
    assert!(
        node.root("gpuguard setup --apply; gpuguard setup --undo")
            .contains("protected, in pam mode")
    );

    node.edit("/etc/ssh/site_config", "sed 's|^Include.*|PerSourcePenalties no|' /etc/ssh/sshd_config >$file; sshd -t -f $file || sed -i /^PerSource/d $file");
    node.edit(
        "/etc/default/ssh",
        &format!("echo 'SSHD_OPTS=\"-4f /etc/ssh/site_config\"' >$file; {restart}"),
    );
    undo_afterwards(node);
    assert!(
        assert_plain_setup_protects(node, "force-command").contains("+++ /etc/ssh/site_config")
    );
}

fn a_socket_activated_sshd_lives_through_setup(node: &Node) {
    node.undo_later("gpuguard setup --undo; systemctl stop ssh.socket ssh; systemctl start ssh");
    node.start("alice", gpus(1));
    node.root("systemctl stop ssh; systemctl start ssh.socket");
    let mut open = node.ssh_in_background("carol", "exec cat");
    node.wait_for("pgrep -xu carol cat");
    assert_plain_setup_protects(node, "force-command");
    node.root("gpuguard setup --undo");
    assert_eq!(node.view("carol"), ALL);
    assert!(open.try_wait().unwrap().is_none() && open.wait().unwrap().success());
}

fn a_tmp_cleaner_spares_a_shared_connection(node: &Node) {
    node.start("alice", gpus(1));
    node.edit("/etc/tmpfiles.d/tmp.conf", "echo 'd /tmp 1777 root root 0' >$file");
    let shared = "ssh -n -o ControlPath=/run/lab/out/shared localhost";
    node.user("alice", &format!("{shared} -o ControlMaster=yes -fN &>/dev/null")).ok();
    node.undo_later(&format!("as alice {shared} -O exit"));
    node.root("touch /tmp/other; systemd-tmpfiles --clean --prefix=/tmp; [ ! -e /tmp/other ]");
    assert_eq!(node.user("alice", &format!("{shared} gpus")).quiet(), "0");
    node.root("rm /tmp/sshauth.*");
    node.user("alice", &format!("{shared} gpus")).refused("close the shared connection");
}
