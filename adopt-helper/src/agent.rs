//! Keeps a forwarded ssh agent within reach when the job's private /tmp hides its socket.
//!
//! A process of the user's holds the hidden socket, and `SSH_AUTH_SOCK` names it through that
//! process's /proc entry. Nothing is copied, and root mounts nothing.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpuguard_login::environment::Environment;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::process::Pid;

use crate::sys;

/// Gives `SSH_AUTH_SOCK` a new path, if its own no longer leads to `socket` under `outer_root`.
pub fn bridge_if_hidden(
    outer_root: OwnedFd,
    socket: &Path,
    environment: &mut Environment,
) -> io::Result<()> {
    let (inside, flags) =
        (socket.strip_prefix("/").unwrap_or(socket), OFlags::PATH | OFlags::CLOEXEC);
    let Ok(handle) = rustix::fs::openat(outer_root, inside, flags, Mode::empty()) else {
        return Ok(());
    };
    let held = rustix::fs::fstat(&handle)?;
    let seen = rustix::fs::stat(environment.get("SSH_AUTH_SOCK").unwrap_or_default());
    if FileType::from_raw_mode(held.st_mode) != FileType::Socket
        || seen.is_ok_and(|seen| (seen.st_dev, seen.st_ino) == (held.st_dev, held.st_ino))
    {
        return Ok(());
    }
    // A fresh program, since the user may look into the holder and this process has been root.
    // It keeps none of the session's streams, for whose end sshd waits.
    let mut holder = Command::new("/proc/self/exe");
    holder.arg0("gpuguard-adopt").arg(format!("--hold-agent={}", std::process::id()));
    holder.stdin(handle).stdout(Stdio::null()).stderr(Stdio::null());
    let (mut answer, mut tell) = io::pipe()?;
    sys::detach(move || {
        // Out of Ctrl-C's reach, and without the setuid bit, which would close its /proc entry.
        if rustix::process::setsid().is_ok() && rustix::thread::set_no_new_privs(true).is_ok() {
            let _ = write!(tell, "/proc/{}/fd/0", std::process::id());
            let _ = holder.exec();
        }
    })?;
    let mut path = String::new();
    answer.read_to_string(&mut path)?;
    if !path.is_empty() {
        environment.set("SSH_AUTH_SOCK", path);
    }
    Ok(())
}

/// The holder's whole life, with the socket as its standard input. sshd removes the socket with the
/// connection. From the job's own pid namespace the login cannot be seen, and that alone decides.
pub fn hold_while_in_use(login: i32) {
    let login_is_seen = || {
        Pid::from_raw(login.max(0))
            .is_some_and(|login| rustix::process::test_kill_process(login).is_ok())
    };
    let was_seen = login_is_seen();
    while rustix::fs::fstat(io::stdin()).is_ok_and(|socket| socket.st_nlink > 0)
        && (!was_seen || login_is_seen())
    {
        std::thread::sleep(Duration::from_secs(1));
    }
}
