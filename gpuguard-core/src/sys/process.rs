//! This process's identity, descriptors and namespaces.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::check;
use crate::account::Account;
use crate::ids::Uid;

/// Sets the real, effective and saved user ids, and reads them back.
pub fn set_uids(real: Uid, effective: Uid, saved: Uid) -> io::Result<()> {
    let mut now = [u32::MAX; 3];
    let [real_now, effective_now, saved_now] = &mut now;
    // SAFETY: plain numbers in, and three valid places for the numbers out.
    unsafe {
        check(libc::setresuid(real.0, effective.0, saved.0))?;
        check(libc::getresuid(real_now, effective_now, saved_now))?;
    }
    if now != [real.0, effective.0, saved.0] {
        return Err(io::Error::other("the user ids did not change"));
    }
    Ok(())
}

/// The numbers of this process's open descriptors. Some may be closed by the time they are used.
pub fn open_descriptors() -> io::Result<Vec<RawFd>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
    }
    Ok(numbers)
}

/// The paths that this process's Unix sockets are bound to.
pub fn own_socket_paths() -> io::Result<Vec<PathBuf>> {
    let path_of = |fd: RawFd| {
        // SAFETY: the descriptor is only asked for its name. If another thread has closed it,
        // the call fails or names some other socket, and the caller looks for one exact name.
        let address = rustix::net::getsockname(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
        let address = rustix::net::SocketAddrUnix::try_from(address).ok()?;
        Some(PathBuf::from(std::ffi::OsStr::from_bytes(address.path_bytes()?)))
    };
    Ok(open_descriptors()?.into_iter().filter_map(path_of).collect())
}

/// The pid is 0 where the peer is outside this process's pid namespace.
pub fn peer_of(socket: &UnixStream) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `peer` has the size that is given.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut size,
        )
    })?;
    Ok(peer)
}

pub fn enter_namespace(namespace: BorrowedFd<'_>, kind: i32) -> io::Result<()> {
    // SAFETY: plain numbers. The kernel refuses a change that would confuse another thread.
    check(unsafe { libc::setns(namespace.as_raw_fd(), kind) }).map(drop)
}

/// Moves this process into a copy of its mount namespace.
pub fn copy_mount_namespace() -> io::Result<()> {
    // SAFETY: a plain number, and this flag leaves the descriptor table shared.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) }).map(drop)
}

/// Makes `command` run as `account`. The user can look into that process, so none of this one's
/// descriptors goes with it: the host may be sshd, and not have marked them all.
pub fn run_as(command: &mut Command, account: &Account) -> io::Result<()> {
    let inherited: Vec<RawFd> = open_descriptors()?.into_iter().filter(|&fd| fd > 2).collect();
    command.uid(account.uid.0).gid(account.gid);
    // SAFETY: between fork and exec the child makes only system calls, on memory prepared before.
    unsafe {
        command.pre_exec(move || {
            for &fd in &inherited {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        });
    }
    Ok(())
}

/// Whether `account` could open any of `paths` from this process's cgroups. A child asks, so that
/// the caller, which may be sshd, never takes the user's identity.
pub fn any_reachable_as(account: &Account, paths: &[&Path]) -> io::Result<bool> {
    let paths: Vec<CString> = paths
        .iter()
        .map(|path| CString::new(path.as_os_str().as_bytes()))
        .collect::<Result<_, _>>()?;
    let (uid, gid) = (account.uid.0, account.gid);
    // sshd gives a login its own groups only after PAM has run, and PAM may have given others.
    let mut groups = super::passwd::groups_of(account)?;
    groups.extend(rustix::process::getgroups()?.iter().map(|group| group.as_raw()));
    let (verdict_in, verdict_out) = io::pipe()?;
    // SAFETY: between fork and _exit the child makes only system calls, on memory prepared before.
    // Its saved id stays root and it is not dumpable, so the user cannot trace it.
    let child = unsafe {
        let child = check(libc::fork())?;
        if child == 0 {
            let closed = libc::setgroups(groups.len(), groups.as_ptr()) == 0
                && libc::setresgid(gid, gid, gid) == 0
                && libc::setresuid(uid, uid, 0) == 0
                && paths.iter().all(|path| {
                    libc::access(path.as_ptr(), libc::R_OK) != 0
                        && libc::access(path.as_ptr(), libc::W_OK) != 0
                });
            let _ = rustix::io::write(&verdict_out, &[u8::from(closed)]);
            libc::_exit(0);
        }
        child
    };
    drop(verdict_out);
    // The verdict comes by pipe, since the host may ignore SIGCHLD or reap children itself.
    let mut wait = [rustix::event::PollFd::new(&verdict_in, rustix::event::PollFlags::IN)];
    let patience = rustix::event::Timespec { tv_sec: 5, tv_nsec: 0 };
    let answered = rustix::io::retry_on_intr(|| rustix::event::poll(&mut wait, Some(&patience)));
    let mut closed = [0];
    let verdict = match answered {
        Ok(1) => io::Read::read_exact(&mut &verdict_in, &mut closed),
        _ => Err(io::ErrorKind::TimedOut.into()),
    };
    // SAFETY: plain numbers. A child that has not answered has not exited, so its pid is its own.
    unsafe {
        if answered != Ok(1) {
            libc::kill(child, libc::SIGKILL);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    verdict.map(|()| closed != [1])
}
