//! Outside jobs, ordinary users open no GPU.

use gpuguard_lab::{Mode, Node, gpus, write};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(every_route_is_closed_through_reloads_and_restarts).neutral().both_modes(),
        scenario!(it_is_up_after_a_reboot).full_only(),
        scenario!(a_site_can_extend_it_and_take_it_down).full_only(),
        scenario!(setup_applies_a_changed_exemption).only(|cell| !cell.v1).full_only(),
        scenario!(a_user_with_no_job_can_be_admitted)
            .neutral()
            .modes(&[Mode::Pam, Mode::ForceCommand])
            .on_every_site(),
        scenario!(it_is_up_only_where_its_rules_hold).only(|cell| cell.v1),
    ]
}

const ALL: &str = "0,1,2,3,4,5,6,7";

/// What `user` reaches by each way of running code outside a job, as `route=gpus` lines.
fn routes(node: &Node, user: &str) -> String {
    let out = format!("/run/lab/out/{user}");
    node.undo_later(&format!(
        "rm -f /etc/cron.d/{user}; loginctl disable-linger {user}; rm -rf ~{user}/.config; sed -i '/lab.out/d' ~{user}/.bashrc ~{user}/.profile"
    ));
    // The fence must hold even for a process that systemd has been let move.
    node.undo_later("systemctl reload dbus");
    node.edit("/etc/dbus-1/system.d/gpuguard.conf", "rm -f $file; systemctl reload dbus");
    let home = if user == "root" { "/root".into() } else { format!("/home/{user}") };
    let service = format!(
        "[Service]\nExecStart=/bin/sh -c 'gpus >{out}/lingering'\n[Install]\nWantedBy=default.target\n"
    );
    let console = "[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin ".to_owned()
        + user
        + " %I\nType=simple\n";
    node.root(&format!(
        "rm -rf {out}; install -d -o {user} {out}; cd {home}
         {}{}
         mkdir -p .config/systemd/user/default.target.wants; ln -sf ../lab.service .config/systemd/user/default.target.wants
         loginctl disable-linger {user}; systemctl stop user@$(id -u {user}); loginctl enable-linger {user}
         sed -i '/lab.out/d' .bashrc .profile
         sed -i '1i [ -z \"$SSH_CLIENT\" ] || [ -e {out}/bashrc ] || gpus >{out}/bashrc' .bashrc
         sed -i '1i [ $(tty) != /dev/tty5 ] || gpus >{out}/console' .profile
         systemctl daemon-reload; systemctl restart getty@tty5
         echo '@reboot {user} /usr/local/bin/gpus >{out}/cron' >/etc/cron.d/{user}; rm -f /run/crond.reboot; systemctl restart cron
         runuser -u {user} -- at now <<<'gpus >{out}/at' 2>/dev/null
         await '[ -s {out}/lingering ]'",
        write(&format!("{home}/.config/systemd/user/lab.service"), &service),
        write("/run/systemd/system/getty@tty5.service.d/lab.conf", &console),
    ));
    // The last asks the system's manager to move the shell into the user's own unit.
    let by_systemd = format!(
        "systemd-run -q --user --wait sh -c 'gpus >{out}/service'; systemd-run -q --user --scope sh -c 'grep -q user@ /proc/self/cgroup && gpus' >{out}/scope
         busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
             AttachProcessesToUnit ssau user@$UID.service /init.scope 1 $$
         grep -q user@$UID.service /proc/self/cgroup && gpus >{out}/moved"
    );
    node.ssh(user, &by_systemd).ok();
    node.root(&format!(
        "cd {out}; await '[ -s cron ] && [ -s at ] && [ -s console ]'; systemctl stop getty@tty5; grep . * | tr : ="
    ))
}

#[track_caller]
fn assert_routes(node: &Node, user: &str, expected: &str) {
    let names = ["at", "bashrc", "console", "cron", "lingering", "moved", "scope", "service"];
    // On v1 systemd takes whatever it moves into the fenced user.slice, as docs/fence.md says.
    // Root's own manager makes a scope without the system's help, and leaves the devices cgroup alone.
    let is_moved = |route| route == "moved" || (route == "scope" && user != "root");
    let through = |route| if node.cell().v1 && is_moved(route) { "none" } else { expected };
    assert_eq!(
        routes(node, user),
        names.map(|route| format!("{route}={}", through(route))).join("\n"),
        "{user}"
    );
}

fn system_service_sees_all(node: &Node) {
    assert_eq!(
        node.root("systemd-run -q --wait --pipe -p User=daemon /usr/local/bin/gpus </dev/null"),
        ALL
    );
}

/// Alice's job has no GPU, so whatever she reaches is not hers, wherever her code ends up.
fn every_route_is_closed_through_reloads_and_restarts(node: &Node) {
    node.start("alice", gpus(0));
    node.root("systemctl daemon-reload; systemctl restart ssh cron atd; systemctl daemon-reexec");
    assert_routes(node, "alice", "none");
    assert_routes(node, if node.mode() == Mode::Pam { "root" } else { "admin" }, ALL);
    system_service_sees_all(node);
    assert_eq!(node.start("bob", gpus(2)).batch_gpus, "0,1");

    // A reload must not take a login out of its job, nor an administrator's into the fence.
    let wait_then_look =
        |user: &str| format!("touch /run/lab/out/{user}.in; read; gpus >/run/lab/out/{user}.after");
    let mut logins =
        ["bob", "admin"].map(|user| node.ssh_in_background(user, &wait_then_look(user)));
    node.root("await '[ -e /run/lab/out/bob.in ] && [ -e /run/lab/out/admin.in ]'; systemctl daemon-reload");
    logins.iter_mut().for_each(|login| assert!(login.wait().unwrap().success()));
    assert_eq!(node.root("cat /run/lab/out/{bob,admin}.after"), format!("0,1\n{ALL}"));
}

fn it_is_up_after_a_reboot(node: &Node) {
    node.undo_later("rm -f /etc/cron.d/early");
    node.root("echo '@reboot alice /usr/local/bin/gpus >/run/lab/out/early' >/etc/cron.d/early");
    node.reboot();
    assert_eq!(node.root("await '[ -s /run/lab/out/early ]'; cat /run/lab/out/early"), "none");
    node.root("systemctl start slurmctld slurmd; await '[ $(sinfo -h -p gpu -o %t) = idle ]'");
    let [_, bob] = node.start_all([("alice", gpus(0)), ("bob", gpus(2))]);
    assert_routes(node, "alice", "none");
    assert_eq!([bob.batch_gpus, node.view("bob")], ["0,1", "0,1 cuda=0,1"]);
    system_service_sees_all(node);
}

fn a_site_can_extend_it_and_take_it_down(node: &Node) {
    node.undo_later("rm /run/systemd/system/hub.service; systemctl restart gpuguard-fence");
    let hub =
        "[Service]\nType=oneshot\nUser=alice\nExecStart=/bin/sh -c 'gpus >/run/lab/out/hub'\n";
    node.root(&write("/run/systemd/system/hub.service", hub));
    let hub_sees = || node.root("systemctl start hub; cat /run/lab/out/hub");
    assert_eq!(hub_sees(), ALL);

    node.set_settings("fence_units = ['hub', 'slurmd.service']");
    let mistake = node.try_root("gpuguard fence up");
    assert!(
        mistake.status == 1 && mistake.stderr.contains("would take the GPUs from Slurm's jobs"),
        "{mistake:?}"
    );
    assert_eq!(hub_sees(), "none");

    node.root("echo 'fence_unitz = []' >/etc/gpuguard/gpuguard.toml; ! gpuguard fence up");
    assert_eq!(hub_sees(), "none");
    node.set_settings("");

    let in_user_slice = "systemd-run -q --wait --pipe --slice=user.slice -p User=alice /usr/local/bin/gpus </dev/null";
    assert_eq!(node.root(in_user_slice), "none");
    node.root("gpuguard fence down");
    assert!(node.try_root("gpuguard fence status").stdout.contains("OPEN   /user.slice"));
    assert_eq!([hub_sees(), node.root(in_user_slice)], [ALL, ALL]);
}

/// On v1 the fence has no list of accounts.
fn setup_applies_a_changed_exemption(node: &Node) {
    node.undo_later("gpuguard setup --apply");
    let carol_sees = |settings: &str| {
        node.set_settings(settings);
        node.root("gpuguard setup --apply >/dev/null
            systemd-run -q --wait --pipe --slice=user.slice -p User=carol /usr/local/bin/gpus </dev/null")
    };
    assert_eq!([carol_sees("exempt_users = ['carol']"), carol_sees("")], [ALL, "none"]);
}

fn a_user_with_no_job_can_be_admitted(node: &Node) {
    node.undo_later("gpuguard fence up");
    node.ssh("carol", "gpus").refused("you have no running job");
    node.set_settings("no_job = 'admit'");
    assert_eq!(node.view("carol"), "none cuda=");
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");

    node.root("gpuguard fence down");
    node.ssh("carol", "gpus").refused("cannot keep GPUs from a login outside a job");

    // A file's mode can change at any time, so it is no fence.
    node.undo_later("chgrp root /dev/nvidia[0-7]; chmod 666 /dev/nvidia[0-7]");
    node.root("chgrp video /dev/nvidia[0-7]; chmod 660 /dev/nvidia[0-7]");
    node.ssh("carol", "gpus").refused("cannot keep GPUs from a login outside a job");
    node.root("gpuguard fence up");
    assert_eq!(node.view("carol"), "none cuda=");
}

fn it_is_up_only_where_its_rules_hold(node: &Node) {
    node.undo_later("gpuguard fence up");
    let slice = "/sys/fs/cgroup/devices/user.slice";
    // One rule is lost, and then a fence is begun and gets no further.
    for damage in [
        format!("echo 'c 195:3 w' >{slice}/devices.allow"),
        format!("gpuguard fence down; mkdir {slice}/gpuguard-fence"),
    ] {
        node.root(&format!("gpuguard fence up; gpuguard fence status; {damage}"));
        assert!(
            node.try_root("gpuguard fence status").stdout.contains("OPEN   /user.slice"),
            "{damage}"
        );
    }
}
