//! This process's identity, descriptors and namespaces.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::check;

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
