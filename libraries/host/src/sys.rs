//! What needs `unsafe`: the descriptors of a daemon that we run inside, what our children may take
//! from it, and the C library's time zones.

use std::ffi::CString;
use std::fs::OpenOptions;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuguard_root::sys::{copy_mount_namespace, further_descriptors};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Keeps the host's descriptors from `command`, since the host may not have marked them all, and
/// ends it with the host. A child that had a daemon's port would keep its successor from starting.
pub fn leave_nothing_open(command: &mut Command) -> io::Result<()> {
    let inherited = further_descriptors()?;
    // SAFETY: between fork and exec the child makes only system calls, on memory prepared before.
    unsafe {
        command.pre_exec(move || {
            for &fd in &inherited {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    Ok(())
}

/// Moves `command` by the `cgroup.procs` at `entrance`, lets it use every CPU there, and gives it
/// mounts of its own, in which it cannot change the directories `read_only`.
pub fn set_apart(
    command: &mut Command,
    entrance: Option<&Path>,
    read_only: &[PathBuf],
) -> io::Result<()> {
    let entrance = entrance.map(|path| OpenOptions::new().write(true).open(path)).transpose()?;
    let read_only = read_only.iter().map(|path| CString::new(path.as_os_str().as_bytes()));
    let (read_only, mut every_cpu) = (read_only.collect::<Result<Vec<_>, _>>()?, CpuSet::new());
    (0..CpuSet::MAX_CPU).for_each(|cpu| every_cpu.set(cpu));
    // SAFETY: between fork and exec the child makes only system calls, on memory prepared before.
    unsafe {
        command.pre_exec(move || {
            entrance.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop))?;
            sched_setaffinity(None, &every_cpu)?;
            copy_mount_namespace()?;
            mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            for directory in &read_only {
                mount::mount_bind_recursive(&**directory, &**directory)?;
                mount::mount_remount(&**directory, MountFlags::BIND | MountFlags::RDONLY, c"")?;
            }
            Ok(())
        });
    }
    Ok(())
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
    Ok(further_descriptors()?.into_iter().filter_map(path_of).collect())
}

/// `2026-03-01 14:00:00`, in this machine's time zone.
pub fn local_time(ms: u64) -> String {
    let seconds = (ms / 1000).cast_signed();
    // SAFETY: all zeroes are a valid `tm`, and both pointers are to live values.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut time);
        time
    };
    format!(
        "{}-{:02}-{tm_mday:02} {tm_hour:02}:{tm_min:02}:{tm_sec:02}",
        tm_year + 1900,
        tm_mon + 1
    )
}

/// Leaves the session's keyring, whose keys any process that has it can use, for an empty one.
pub fn leave_keyring() -> io::Result<()> {
    let no_name = std::ptr::null::<libc::c_char>();
    // SAFETY: this operation takes one name, which may be null.
    let joined =
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, no_name) };
    gpuguard_root::sys::check(joined).map(drop)
}
