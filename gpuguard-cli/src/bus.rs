//! Keeping a job's processes in the job. tmux and podman ask the user's own systemd for a scope,
//! and that asks the system's, over the system bus, to move their processes there.

use std::os::unix::process::CommandExt;
use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_core::Settings;
use gpuguard_host::{Check, Findings, SET_UP, system};

pub const POLICY: &str = "/etc/dbus-1/system.d/gpuguard.conf";
pub const PODMAN_SETTINGS: &str = "/etc/containers/containers.conf.d/gpuguard.conf";
/// With its default, podman would not start a container that it cannot move.
pub const PODMAN_LINES: &str = "[engine]\ncgroup_manager = \"cgroupfs\"\n";

const SYSTEMD: &str = "org.freedesktop.systemd1";
const MOVES: [(&str, &str); 3] = [
    ("Manager", "AttachProcessesToUnit"),
    ("Service", "AttachProcesses"),
    ("Scope", "AttachProcesses"),
];
const NOBODY: u32 = 65534;

/// The whole file. Setup has checked that the exempt names need no escaping.
pub fn policy(settings: &Settings) -> String {
    let section = |whose: String, verdict: &str| {
        let rule = |(interface, method): &(&str, &str)| {
            format!(
                "    <{verdict} send_destination=\"{SYSTEMD}\" send_interface=\"{SYSTEMD}.{interface}\" send_member=\"{method}\"/>\n"
            )
        };
        format!("  <policy {whose}>\n{}  </policy>\n", MOVES.iter().map(rule).collect::<String>())
    };
    let users = settings.exempt_users.iter().map(String::as_str).chain(["root"]);
    let groups = settings.exempt_groups.iter().map(|name| format!("group=\"{name}\""));
    let exempt = users.map(|name| format!("user=\"{name}\"")).chain(groups);
    let allowed: String = exempt.map(|whose| section(whose, "allow")).collect();
    let rules = section("context=\"default\"".into(), "deny") + &allowed;
    format!("<busconfig>\n{}</busconfig>\n", marked::xml_block(&rules))
}

/// A bus that is not running will read its files when it starts.
pub fn reload() {
    let (bus, path) = ("org.freedesktop.DBus", "/org/freedesktop/DBus");
    let _ = system::run("busctl", &["call", bus, path, bus, "ReloadConfig"]);
}

/// It is advice, since a process that leaves gains no GPU, and an upgrade must not drain a node.
pub fn examine(report: &mut Findings) {
    if lets_users_move_processes() {
        let message = "users can have systemd move processes out of their jobs, so tmux panes and containers lose their GPUs";
        report.advice(Check::Bus, message, SET_UP);
    } else if Path::new("/usr/bin/podman").exists() && !Path::new(PODMAN_SETTINGS).exists() {
        let message =
            format!("{PODMAN_SETTINGS} is missing, so podman may start no container in a job");
        report.advice(Check::Bus, message, SET_UP);
    }
}

/// Asks to move no process to a unit that does not exist. Only systemd's own refusal names the unit.
fn lets_users_move_processes() -> bool {
    let (unit, (interface, method)) = ("gpuguard-probe.scope", MOVES[0]);
    let mut busctl = system::program("busctl");
    busctl.uid(NOBODY).gid(NOBODY);
    busctl.args(["--timeout=10", "call", SYSTEMD, "/org/freedesktop/systemd1"]);
    busctl.args([&format!("{SYSTEMD}.{interface}"), method, "ssau", unit, "", "0"]);
    busctl.output().is_ok_and(|run| String::from_utf8_lossy(&run.stderr).contains(unit))
}
