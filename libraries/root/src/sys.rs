//! Identities, children and sockets. This crate has no other `unsafe`.

use std::io::{Error, Result};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};
use rustix::thread::{self, Gid, Uid};

#[derive(Clone, Copy)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// Whether this process's other groups are the user's. If not, a child does without.
    pub owns_groups: bool,
}

/// Gives up root for good, and proves it. The process must have one thread.
pub fn give_up_root(uid: u32) -> Result<()> {
    let uid = Uid::from_raw(uid);
    thread::set_thread_res_uid(uid, uid, uid)?;
    let regained = !uid.is_root() && thread::set_thread_res_uid(uid, Uid::ROOT, uid).is_ok();
    if regained { Err(Error::other("root could be regained")) } else { Ok(()) }
}

/// For a [`Child`], whose memory may be sshd's. The user can stop or kill it, but not look into it:
/// it is not dumpable, and its saved group is not the user's even before that is set.
pub fn become_untraceable(user: User) -> Result<()> {
    if process::geteuid().is_root() {
        if !user.owns_groups {
            thread::set_thread_groups(&[])?;
        }
        let gid = Gid::from_raw(user.gid);
        thread::set_thread_res_gid(gid, gid, Gid::from_raw(65534 - u32::from(user.gid == 65534)))?;
        give_up_root(user.uid)?;
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// A forked child. It answers by socket, since the host may ignore SIGCHLD or reap children itself.
pub struct Child {
    pid: Pid,
    pub socket: UnixStream,
}

impl Child {
    /// Its user can stop it, so a read gives up after `seconds`.
    pub fn start(seconds: u64, work: impl FnOnce(&UnixStream)) -> Result<Self> {
        let (socket, childs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(Duration::from_secs(seconds)))?;
        // SAFETY: the helper and PAM's hosts have one thread, so the child may do what they could.
        if let Some(pid) = Pid::from_raw(check(unsafe { libc::fork() })?) {
            return Ok(Self { pid, socket });
        }
        drop(socket);
        // SAFETY: `all` is filled before it is read. With signals blocked and with `_exit`, none
        // of the host's code runs in the child.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
            let _ = catch_unwind(AssertUnwindSafe(|| work(&childs)));
            libc::_exit(0)
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Only a child that nobody has reaped still owns its pid.
        if let Ok(None) = process::waitpid(Some(self.pid), WaitOptions::NOHANG) {
            let _ = process::kill_process(self.pid, Signal::KILL);
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
            let _ = retry_on_intr(|| process::waitpid(Some(self.pid), WaitOptions::empty()));
        }
    }
}

/// Raises no SIGPIPE, which would be the host's to handle.
pub fn send(socket: &UnixStream, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        let flags = rustix::net::SendFlags::NOSIGNAL;
        bytes = &bytes[retry_on_intr(|| rustix::net::send(socket, bytes, flags))?..];
    }
    Ok(())
}

/// The pid and uid of the listener. The pid is 0 where it is outside this pid namespace.
pub fn peer_of(socket: &UnixStream) -> Result<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (fd, place, mut size) = (socket.as_raw_fd(), &raw mut peer, size_of_val(&peer) as u32);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: `place` has the size that is given.
    check(unsafe { libc::getsockopt(fd, level, name, place.cast(), &mut size) })?;
    Ok((peer.pid.cast_unsigned(), peer.uid))
}

/// This process's descriptors above the standard three. One of them served the listing.
pub fn further_descriptors() -> Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?.collect::<Result<Vec<_>>>()?;
    let numbers = entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(numbers.filter(|&fd| fd > 2).collect())
}

pub fn copy_mount_namespace() -> Result<()> {
    // SAFETY: a plain number, and this flag leaves the descriptor table shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) }).map(drop)
}

/// Writes to the authpriv log.
pub fn syslog(priority: i32, line: &str) {
    let line = std::ffi::CString::new(line).unwrap_or_default();
    // SAFETY: the format takes exactly the one C string that is passed.
    unsafe { libc::syslog(libc::LOG_AUTHPRIV | priority & 7, c"%s".as_ptr(), line.as_ptr()) }
}

/// Writes lines of `NAME=VALUE` to the journal. It never waits, so a stuck journal loses them.
pub fn journal(fields: &str) -> Result<usize> {
    let (socket, path) = (UnixDatagram::unbound()?, "/run/systemd/journal/socket");
    socket.set_nonblocking(true)?;
    socket.send_to(format!("SYSLOG_IDENTIFIER=gpuguard\n{fields}\n").as_bytes(), path)
}

/// Turns the C convention of -1 and `errno` into a `Result`.
pub fn check<T: PartialEq + From<i8>>(result: T) -> Result<T> {
    if result == T::from(-1) { Err(Error::last_os_error()) } else { Ok(result) }
}
