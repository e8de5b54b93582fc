//! Each thing that doctor checks is broken in turn, and doctor must name it.

use gpuguard_lab::{Mode, Node, Output, PENALTY_EXEMPTIONS, gpus, write};
use serde_json::{Value, json};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(it_proves_what_logins_reach).both_modes().on_every_site(),
        scenario!(it_names_faults_of_sshd_the_helper_and_the_fence).quick_on_v1(),
        scenario!(a_process_called_slurmd_is_not_believed).quick_on_v1(),
        scenario!(its_advice_keeps_refusals_from_shutting_root_out)
            .only(|cell| cell.suite != "bookworm"),
        scenario!(it_names_a_second_pam_service).only(|cell| cell.suite != "bookworm").full_only(),
        scenario!(an_included_directory_is_no_fault).full_only(),
        scenario!(it_goes_by_the_setting_that_slurmd_loaded).unconstrained().full_only(),
        scenario!(it_names_faults_of_pam).modes(&[Mode::Pam]).full_only(),
        scenario!(it_names_faults_of_the_settings).full_only(),
        scenario!(it_names_a_systemd_that_moves_sessions).only(|cell| cell.v1).full_only(),
        scenario!(it_names_faults_of_slurm).full_only(),
    ]
}

const START_CONTROLLER: &str = "systemctl start slurmctld; await 'scontrol ping >/dev/null'";

/// Runs doctor between `damage` and `repair`. `expected` is `LEVEL CHECK: PART OF THE MESSAGE`.
#[track_caller]
fn assert_names(node: &Node, damage: &str, repair: &str, expected: &str) {
    let outcome = node.try_root(&format!("{{ {damage}\n}} >/dev/null; gpuguard doctor --json"));
    node.root(repair);
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let (kind, words) = expected.split_once(": ").unwrap();
    let is_it = |finding: &Value| {
        let text = |key: &str| finding[key].as_str().unwrap();
        format!("{} {}", text("level"), text("check")) == kind
            && text("message").contains(words)
            && !text("fix").is_empty()
    };
    assert!(
        report["findings"].as_array().unwrap().iter().any(is_it),
        "{expected} is not in {report}"
    );
    let is_advice = kind.starts_with("advice");
    assert_eq!(
        (outcome.status == 0, &report["protected"]),
        (is_advice, &json!(is_advice)),
        "{report}"
    );
}

/// The same for an edit of one file, which `script` finds in `$file`.
#[track_caller]
fn assert_names_edit(node: &Node, file: &str, script: &str, expected: &str) {
    let damage = format!(
        "file={file}; rm -f /var/tmp/sound; [ ! -e $file ] || cp -a $file /var/tmp/sound; {script}"
    );
    assert_names(
        node,
        &damage,
        &format!("rm -f {file}; [ ! -e /var/tmp/sound ] || mv /var/tmp/sound {file}"),
        expected,
    );
}

fn it_proves_what_logins_reach(node: &Node) {
    let [bob, alice] = start_bob_and_alice(node);
    let before = crate::setup::snapshot(node);
    let proved = node.root("env -i /usr/bin/gpuguard doctor --prove | tr -s ' '");
    let mode = if node.mode() == Mode::Pam { "pam" } else { "force-command" };
    let [his, hers] = ["nvidia0,nvidia1,nvidia2,nvidia3,nvidia4", "nvidia5,nvidia6,nvidia7"]
        .map(|files| format!("{files} {files}"));
    for line in [
        format!("{} bob {his}", bob.id),
        format!("{} alice {hers}", alice.id),
        format!("This node is protected, in {mode} mode."),
    ] {
        assert!(proved.lines().any(|said| said == line), "{proved}");
    }
    assert_eq!(crate::setup::snapshot(node), before);

    node.root(&format!(
        "sed -i s/step_extern/step_other/ /run/gpuguard/jobs/1000/{}.json",
        alice.id
    ));
    let failed = node.try_root("gpuguard doctor --prove");
    assert!(
        failed.status == 1
            && failed
                .stdout
                .contains(&format!("PROBLEM prove: a login to job {} is refused", alice.id)),
        "{failed:?}"
    );
    node.user("alice", "gpuguard doctor").refused("only root");
}

fn it_names_faults_of_sshd_the_helper_and_the_fence(node: &Node) {
    // A socket-activated sshd has no such directory until its first connection.
    node.undo_later("mkdir -p /run/sshd");
    node.root("rmdir /run/sshd; gpuguard doctor");
    let in_sshd = |text: &str, expected: &str| {
        assert_names_edit(
            node,
            "/etc/ssh/sshd_config.d/0-site.conf",
            &write("$file", text),
            expected,
        )
    };
    in_sshd("Match User nobody\nForceCommand /bin/true\n", "problem sshd: nothing adopts logins");
    in_sshd("Match User bob\nForceCommand none\n", "problem sshd: another ForceCommand");
    in_sshd("Match User nobody\nExposeAuthInfo no\n", "problem sshd: ExposeAuthInfo is off");
    in_sshd(
        "AuthorizedKeysCommand /bin/true\nAuthorizedKeysCommandUser nobody\n",
        "problem keys: AuthorizedKeysCommand",
    );
    in_sshd("AuthorizedKeysFile /etc/keys/%u\n", "problem keys: `authorized_keys_files`");
    assert_names_edit(
        node,
        "/etc/ssh/sshd_config.d/gpuguard.conf",
        "touch $file",
        "problem sshd: has not read",
    );
    assert_names_edit(
        node,
        "/etc/gpuguard/gpuguard.toml",
        "echo 'x = 1' >$file",
        "problem settings: unknown field `x`",
    );

    let helper = "/usr/bin/gpuguard-adopt";
    assert_names_edit(node, helper, "chmod u-s $file", "problem helper: is not setuid root");
    assert_names(
        node,
        &format!("mount -o bind,nosuid {helper} {helper}"),
        &format!("umount {helper}"),
        "problem helper: nosuid",
    );
    assert_names(
        node,
        "gpuguard fence down",
        "systemctl reload gpuguard-fence",
        "problem fence: /user.slice",
    );
    let [disable, enable] =
        ["disable", "enable"].map(|verb| format!("systemctl -q --no-reload {verb} gpuguard-fence"));
    assert_names(node, &disable, &enable, "problem fence: after a reboot");
    let set_remove_ipc = |value: &str| {
        format!(
            "sed -i 's/^RemoveIPC=.*/RemoveIPC={value}/' /etc/systemd/logind.conf.d/gpuguard.conf; systemctl restart systemd-logind"
        )
    };
    assert_names(
        node,
        &set_remove_ipc("yes"),
        &set_remove_ipc("no"),
        "advice remove-ipc: shared memory",
    );
}

fn it_names_faults_of_the_settings(node: &Node) {
    let file = "/etc/gpuguard/gpuguard.toml";
    let expected = "advice settings: `exempt_users` has \"Carol\", and no account";
    assert_names_edit(
        node,
        file,
        "sed -i 's/^exempt_users.*/exempt_users = [\"Carol\"]/' $file",
        expected,
    );
    assert_names_edit(
        node,
        file,
        "sed -i 's/^exempt_groups = ./&\"staf\", /' $file",
        "advice settings: `exempt_groups` has \"staf\"",
    );
    assert_names_edit(
        node,
        file,
        "sed -i /^exempt_groups/d $file",
        "problem pam: can jump over our account line",
    );

    node.start("alice", gpus(0));
    node.edit(file, "sed -i '2i # Zo\\xeb' $file");
    let cause = "gpuguard.toml: line 2 is in another encoding; save the file as UTF-8";
    node.ssh("alice", "true").refused(cause);
    node.try_root("gpuguard setup").refused(cause);
}

/// No cell has such a systemd, so only its version stands in.
fn it_names_a_systemd_that_moves_sessions(node: &Node) {
    let old = "#!/bin/sh\n[ $1 != --version ] || exec echo 'systemd 239 (239-82.el8)'\nexec /usr/bin/systemctl \"$@\"\n";
    let install = write("$file", old) + "chmod +x $file";
    assert_names_edit(node, "/usr/sbin/systemctl", &install, "advice fence: back behind the fence");
}

/// The helper takes the name of the link that started it, and has root's real uid while it waits.
fn a_process_called_slurmd_is_not_believed(node: &Node) {
    let job = node.start("alice", gpus(0)).id;
    let stepd = node.record(&job)["supervisor"]["pid"].to_string();
    node.set_settings("exempt_groups = ['gpuadmin']\nstepd_timeout_seconds = 60");
    node.undo_later(&format!("kill -CONT {stepd}"));
    let said = node.root(&format!(
        "kill -STOP {stepd}; ln -s /usr/bin/gpuguard-adopt /run/lab/out/slurmd; echo 1 >/proc/sys/kernel/ns_last_pid
         as alice SLURM_CONF=/run/lab/out/hers /run/lab/out/slurmd --job {job} true &>/dev/null </dev/null &
         await '[ $(pgrep -cxU root slurmd) = 2 ]'; gpuguard doctor"
    ));
    assert_eq!(said, "This node is protected, in force-command mode.");
}

fn its_advice_keeps_refusals_from_shutting_root_out(node: &Node) {
    let root_after_refusals = || {
        std::thread::scope(|scope| {
            for _ in 0..8 {
                let mut ssh = node.client("ssh");
                scope.spawn(move || Output::of(ssh.args(["carol@node", "true"]), &[]));
            }
        });
        node.ssh("root", "id -u")
    };
    assert_eq!(node.root("gpuguard doctor"), "This node is protected, in force-command mode.");
    assert_eq!(root_after_refusals().ok(), "0");

    node.undo_later("reload_sshd");
    node.edit(PENALTY_EXEMPTIONS, "rm $file; reload_sshd");
    assert!(node.root("gpuguard doctor").contains("PerSourcePenaltyExemptList"));
    assert_eq!(root_after_refusals().status, 255);
}

/// Audit mode's log would lack that user's logins, which is no reason to drain the node.
fn it_names_a_second_pam_service(node: &Node) {
    let health = || {
        let outcome = node.try_root("gpuguard doctor --health");
        (outcome.status, outcome.stdout.contains("another PAM service"))
    };
    assert_eq!(health(), (0, false));
    node.set_sshd("Match User carol\nPAMServiceName login\n");
    assert_eq!(health(), (1, true));
    node.taint();
    node.root("gpuguard setup --apply --mode audit");
    assert_eq!(health(), (0, true));
}

fn an_included_directory_is_no_fault(node: &Node) {
    node.edit("/etc/ssh/sshd_config.d/old.conf", "mkdir $file");
    node.edit("/etc/slurm/plugstack.conf", "sed -i '1i include /etc/s[s]h' $file");
    node.start("alice", gpus(1));
    node.root("sshd -t; gpuguard doctor --health");
    assert_eq!(node.view("alice"), "0 cuda=0");
}

fn it_goes_by_the_setting_that_slurmd_loaded(node: &Node) {
    let expected = "problem constrain-devices: is off";
    assert_names_edit(
        node,
        "/etc/slurm/cgroup.conf",
        "echo ConstrainDevices=yes >>$file",
        expected,
    );
    assert_names(node, "systemctl stop slurmctld", START_CONTROLLER, expected);
}

fn it_names_faults_of_pam(node: &Node) {
    node.root("gpuguard doctor");
    let in_stack = |edit: &str, expected: &str| {
        assert_names_edit(node, "/etc/pam.d/sshd", &format!("sed -i '{edit}' $file"), expected)
    };
    in_stack("$a session optional pam_systemd.so", "problem pam: runs after our session line");
    in_stack("1i session sufficient pam_permit.so", "problem pam: can end the session stack");
    in_stack(
        "1i account [success=done default=ignore] pam_permit.so",
        "problem pam: can admit users before",
    );
    in_stack(
        "/^session required pam_gpuguard/i session [success=1 default=ignore] pam_localuser.so",
        "problem pam: can jump over our session line",
    );
    in_stack("/^account required pam_gpuguard/d", "problem pam: no required account line");
    in_stack(
        "s/^session required pam_gpuguard/session optional pam_gpuguard/",
        "problem pam: is not required",
    );
    in_stack(
        "s/^account required pam_gpuguard.so/& ignore_root=0/",
        "problem pam: refuses the option",
    );
    in_stack("s/^session required pam_gpuguard.so/& service=login/", "problem pam: does not apply");
    assert_names_edit(
        node,
        "/etc/pam.d/common-account",
        "echo 'account required pam_slurm_adopt.so' >>$file",
        "problem pam: pam_slurm_adopt",
    );
    assert_names_edit(
        node,
        "/usr/lib/x86_64-linux-gnu/security/pam_gpuguard.so",
        "rm $file",
        "problem pam: is not among",
    );
    assert_names_edit(
        node,
        "/etc/ssh/sshd_config.d/0-site.conf",
        "echo UsePAM no >$file",
        "problem sshd: does not use PAM",
    );
    assert_names_edit(
        node,
        "/usr/bin/gpuguard-adopt",
        "chmod u+s $file",
        "advice helper: is setuid",
    );
}

fn it_names_faults_of_slurm(node: &Node) {
    node.taint();
    let job = node.start("alice", gpus(1)).id;
    node.root("gpuguard doctor");
    assert_names_edit(
        node,
        "/etc/slurm/cgroup.conf",
        "echo 'constraindevices = No' >>$file",
        "problem constrain-devices: is off",
    );
    assert_names_edit(
        node,
        "/etc/slurm/plugstack.conf",
        "rm $file",
        "problem plugin: does not load",
    );
    assert_names_edit(
        node,
        "/etc/slurm/gres.conf",
        "touch $file",
        "advice idx-map: gres.conf has changed",
    );
    node.pause_slurmd();
    assert_names_edit(
        node,
        "/run/gpuguard/inventory.json",
        "rm $file",
        "problem idx-map: has not reported",
    );
    assert_names_edit(
        node,
        "/dev/nvidia3",
        "rm $file; node $file=195:30",
        "problem idx-map: IDX 3 was /dev/nvidia3",
    );
    assert_names_edit(
        node,
        "/dev/nvidia8",
        "node $file=195:8",
        "advice idx-map: /dev/nvidia8 is not in gres.conf",
    );
    let link = "/var/lib/gpuguard/spank_gpuguard.so";
    assert_names_edit(
        node,
        link,
        "ln -sf /usr/lib/gpuguard/plugins/23.02/spank_gpuguard.so $file",
        "problem release: is not the one in place",
    );

    let record = format!("/run/gpuguard/jobs/1000/{job}.json");
    assert_names_edit(node, &record, "truncate -s 9 $file", "problem records: no usable record");
    let stale =
        format!("sed 's/\"id\":\"{job}\"/\"id\":\"999\"/; s/_{job}\\./_999./' {record} >$file");
    assert_names_edit(
        node,
        "/run/gpuguard/jobs/1000/999.json",
        &stale,
        "advice records: job 999 is stale",
    );

    node.resume_slurmd();
    let unload = "mv /etc/slurm/plugstack.conf /var/tmp; systemctl restart slurmd; await 'scontrol show slurmd'; mv /var/tmp/plugstack.conf /etc/slurm";
    assert_names(node, unload, "systemctl restart slurmd", "problem plugin: has not loaded");
    assert_names(
        node,
        "systemctl stop slurmd",
        "systemctl start slurmd; await 'gpuguard doctor >/dev/null'",
        "problem slurm: no slurmd",
    );
    // Only the controller knows whether these files are meant to be elsewhere.
    assert_names(
        node,
        "systemctl stop slurmctld; mv /etc/slurm/{cgroup,plugstack}.conf /var/tmp",
        &format!("mv /var/tmp/{{cgroup,plugstack}}.conf /etc/slurm; {START_CONTROLLER}"),
        "advice slurm: were not checked",
    );
    node.end_jobs();
    let without = |key: &str| {
        format!(
            "sed -i /^{key}/d /etc/slurm/slurm.conf; systemctl stop slurmctld; {START_CONTROLLER}"
        )
    };
    assert_names(
        node,
        &without("TaskPlugin"),
        "",
        "problem constrain-devices: without task/cgroup",
    );
    assert_names(node, &without("PrologFlags"), "", "problem slurm: without PrologFlags=Contain");
}
