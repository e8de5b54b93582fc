//! Keeps a forwarded ssh agent within reach when the job's private /tmp hides its socket.
//!
//! A process of the user's holds the hidden socket, and `SSH_AUTH_SOCK` names it through that
//! process's /proc entry. Nothing is copied, and root mounts nothing.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::process::Pid;

use crate::sys;

pub struct AgentSocket {
    path: PathBuf,
    handle: OwnedFd,
}

impl AgentSocket {
    pub fn hold(path: &OsStr) -> Option<Self> {
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let is_socket =
            FileType::from_raw_mode(rustix::fs::fstat(&handle).ok()?.st_mode) == FileType::Socket;
        is_socket.then(|| Self { path: path.into(), handle })
    }

    /// A new path for the socket, if the old one no longer leads to it.
    pub fn bridge_if_hidden(self) -> io::Result<Option<String>> {
        let held = rustix::fs::fstat(&self.handle)?;
        if rustix::fs::stat(&self.path)
            .is_ok_and(|seen| (seen.st_dev, seen.st_ino) == (held.st_dev, held.st_ino))
        {
            return Ok(None);
        }
        // A fresh program, since the user may look into the holder and this process has been root.
        // It keeps none of the session's streams, for whose end sshd waits.
        let mut holder = Command::new("/proc/self/exe");
        holder.arg0("gpuguard-adopt").arg(format!("--hold-agent={}", std::process::id()));
        holder.stdin(self.handle).stdout(Stdio::null()).stderr(Stdio::null());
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
        Ok(Some(path).filter(|path| !path.is_empty()))
    }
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
