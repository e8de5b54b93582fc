//! Restricted keys stay restricted.

use gpuguard_lab::{Mode, Node, Output, gpus};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_keys_command_and_a_certificates_hold).neutral().quick_on_v2().both_modes(),
        scenario!(a_key_can_forbid_the_users_rc_file).both_modes().full_only(),
        scenario!(a_full_tmp_refuses_instead_of_unrestricting).quick_on_v1(),
        scenario!(keys_from_elsewhere_point_to_pam_mode).quick_on_v1().both_modes(),
    ]
}

/// Makes the key /run/lab/out/key, of which `setup` may make use, and logs in with it on the node.
fn login_with_new_key<'a>(node: &'a Node, setup: &str) -> impl Fn(&str) -> Output + use<'a> {
    node.root(&format!(
        "cd /run/lab/out; rm -f key*; ssh-keygen -q -t ed25519 -N '' -f key; {setup}"
    ));
    |command| {
        node.try_root(&format!(
            "ssh -n -o IdentitiesOnly=yes -i /run/lab/out/key alice@localhost {command}"
        ))
    }
}

fn a_keys_command_and_a_certificates_hold(node: &Node) {
    node.start("alice", gpus(2));
    node.edit("/home/alice/.ssh/authorized_keys", "true");
    let options = r#"no-pty,Command="echo \"key $(gpus)\" $SSH_ORIGINAL_COMMAND""#;
    let login = login_with_new_key(
        node,
        &format!("echo '{options}' $(<key.pub) >>/home/alice/.ssh/authorized_keys"),
    );
    assert_eq!([login("id").quiet(), login("").ok()], ["key 0,1 id", "key 0,1"]);
    assert_eq!(node.ssh("alice", "echo free").quiet(), "free");

    node.undo_later("rm -f /etc/ssh/lab_ca*");
    node.root("ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/lab_ca");
    node.set_sshd("TrustedUserCAKeys /etc/ssh/lab_ca.pub\n");
    node.set_settings("trusted_user_ca_keys = '/etc/ssh/lab_ca.pub'");
    let sign = |option: &str| {
        format!("ssh-keygen -q -s /etc/ssh/lab_ca -I test -n alice {option} key.pub")
    };
    assert_eq!(
        login_with_new_key(node, &sign("-O 'force-command=echo certificate $(gpus)'"))("id")
            .quiet(),
        "certificate 0,1"
    );
    assert_eq!(login_with_new_key(node, &sign(""))("id -un").quiet(), "alice");
}

/// In PAM mode sshd itself decides, which shows that the expectations are its own.
fn a_key_can_forbid_the_users_rc_file(node: &Node) {
    node.start("alice", gpus(0));
    node.edit("/home/alice/.ssh/rc", "echo 'echo rc' >$file");
    node.edit("/home/alice/.ssh/authorized_keys", "true");
    let authority = "ssh-keygen -q -t ed25519 -N '' -f key-ca; echo cert-authority $(<key-ca.pub) >>/home/alice/.ssh/authorized_keys";
    let listed =
        |options: &str| format!("echo {options} $(<key.pub) >>/home/alice/.ssh/authorized_keys");
    let signed = |option: &str| {
        format!("{authority}; ssh-keygen -q -s key-ca -I test -n alice {option} key.pub")
    };
    let keys =
        [listed("restrict"), listed("restrict,user-rc"), signed("-O no-user-rc"), signed("")];
    assert_eq!(
        keys.map(|key| login_with_new_key(node, &key)("true").quiet()),
        ["", "rc", "", "rc"]
    );
}

fn a_full_tmp_refuses_instead_of_unrestricting(node: &Node) {
    node.start("alice", gpus(1));
    node.set_sshd("AcceptEnv *\n");
    assert_eq!(node.ssh("alice", "echo password >/run/lab/out/auth; gpus").quiet(), "0");
    node.undo_later("umount /tmp");
    node.root("mount -t tmpfs -o size=4k full /tmp; head -c 4096 /dev/zero >/tmp/filler");
    node.ssh("alice", "gpus").refused("/tmp is full");
    node.ssh_with(&["-o", "SetEnv=SSH_USER_AUTH=/run/lab/out/auth"], "alice", "gpus")
        .refused("/tmp is full");
    assert_eq!(node.ssh("root", "id -u").ok(), "0");
}

fn keys_from_elsewhere_point_to_pam_mode(node: &Node) {
    node.start("alice", gpus(1));
    node.set_sshd(
        "AuthorizedKeysCommand /usr/bin/cat /run/lab/out/key.pub\nAuthorizedKeysCommandUser root\n",
    );
    let since = node.root("journalctl -q -n 0 --show-cursor | cut -d' ' -f3");
    let login = login_with_new_key(node, "true")("gpus");
    let outcomes = format!("journalctl -q --after-cursor '{since}' | grep -o 'outcome=[a-z]*'");
    let expected = if node.mode() == Mode::Pam { "outcome=admitted" } else { "outcome=refused" };
    assert_eq!(
        node.root(&format!("await \"{outcomes} | grep -q {expected}\"; {outcomes}")),
        expected
    );
    match node.mode() {
        Mode::Pam => assert_eq!(login.quiet(), "0"),
        _ => login.refused("PAM mode"),
    }
}
