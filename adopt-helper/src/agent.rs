//! Keeps a forwarded ssh agent within reach when the job's private /tmp hides its socket.
//!
//! A process of the user's holds the hidden socket, and `SSH_AUTH_SOCK` names it through that
//! process's /proc entry. Nothing is copied, and root mounts nothing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::process::{DumpableBehavior, Pid};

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
        let login = rustix::process::getpid();
        let (mut answer, mut holder) = io::pipe()?;
        sys::detach(move || {
            if self.become_holder().and_then(|path| holder.write_all(path.as_bytes())).is_ok() {
                drop(holder);
                self.hold_while_in_use(login);
            }
        })?;
        let mut path = String::new();
        answer.read_to_string(&mut path)?;
        Ok(Some(path).filter(|path| !path.is_empty()))
    }

    /// sshd removes the socket with the connection. From the job's own pid namespace the login
    /// cannot be seen, and the socket alone decides.
    fn hold_while_in_use(&self, login: Pid) {
        let login_is_seen = || rustix::process::test_kill_process(login).is_ok();
        let was_seen = login_is_seen();
        while rustix::fs::fstat(&self.handle).is_ok_and(|socket| socket.st_nlink > 0)
            && (!was_seen || login_is_seen())
        {
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    fn become_holder(&self) -> io::Result<String> {
        // sshd waits for every holder of the session's streams, and Ctrl-C is not meant for us.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        rustix::process::setsid()?;
        // Opens this process's /proc entry to its owner. Its memory has only what the user may read.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        Ok(format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_raw_fd()))
    }
}
