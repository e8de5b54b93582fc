//! Small effects that several commands share.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use gpuguard_core::sys::passwd;
use gpuguard_core::{Account, Context, Result, Uid, fail};

use crate::command;

const PATIENCE: Duration = Duration::from_secs(120);
/// A scheduler's health check and cron give a short PATH, or none.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin";

pub fn require_root() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        fail!("only root can do this");
    }
    Ok(())
}

pub fn caller() -> Uid {
    Uid(rustix::process::getuid().as_raw())
}

/// For a process that has one thread, and nothing left to do as root.
pub fn become_user(account: &Account) -> std::io::Result<()> {
    use rustix::thread::{Gid, set_thread_gid, set_thread_groups};
    set_thread_groups(&Vec::from_iter(passwd::groups_of(account)?.into_iter().map(Gid::from_raw)))?;
    set_thread_gid(Gid::from_raw(account.gid))?;
    gpuguard_root::sys::give_up_root(account.uid.0)
}

pub fn name_of(user: Uid) -> String {
    Account::by_uid(user).map_or(user.to_string(), |account| account.name.to_string_lossy().into())
}

pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    run_patiently(program, arguments, PATIENCE)
}

pub fn run_patiently(name: &str, arguments: &[&str], patience: Duration) -> Result<String> {
    let mut program = program(name);
    program.args(arguments);
    command::output(program, patience)
}

pub fn program(name: &str) -> Command {
    let mut program = Command::new(name);
    program.env("PATH", SYSTEM_PATH);
    program
}

pub fn systemctl(arguments: &[&str]) -> Result<()> {
    run("systemctl", arguments).map(drop)
}

pub fn unit_property(unit: &str, property: &str) -> Result<String> {
    Ok(run("systemctl", &["show", "--value", "-p", property, unit])?.trim().to_owned())
}

/// False in a chroot or a container, such as a node's image is built in. A chroot may have its host's /run.
pub fn systemd_is_running() -> bool {
    Path::new("/run/systemd/system").is_dir() && run("systemd-detect-virt", &["--chroot"]).is_err()
}

/// In a chroot systemctl says yes to any `question`, such as `is-active`.
pub fn unit_is(unit: &str, question: &str) -> bool {
    systemd_is_running() && systemctl(&[question, unit]).is_ok()
}

pub fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", unit]).is_ok()
}

/// It works in a chroot too.
pub fn set_enabled(unit: &str, enabled: bool) -> Result<()> {
    if enabled == is_enabled(unit) {
        return Ok(());
    }
    systemctl(&["--no-reload", if enabled { "enable" } else { "disable" }, unit])
}

/// Starts or stops it as well, where systemd runs.
pub fn set_enabled_now(unit: &str, enabled: bool) -> Result<()> {
    set_enabled(unit, enabled)?;
    if !systemd_is_running() || enabled == unit_is(unit, "is-active") {
        return Ok(());
    }
    systemctl(&[if enabled { "start" } else { "stop" }, unit])
}

/// Tries `check` until it passes. If it never does, its last error is the cause.
pub fn wait_until(check: impl Fn() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE / 2;
    loop {
        match check() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

/// For a file that is only looked at, where a comment in another encoding does no harm.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).cannot_at("read", path)?).into_owned())
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    std::fs::metadata(path).and_then(|file| file.modified()).ok()
}
