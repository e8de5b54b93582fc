//! Children of a host such as sshd or slurmd, and what they may take from it.

use std::ffi::CString;
use std::fs::OpenOptions;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Signal, set_parent_process_death_signal};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::check;
use super::process::{copy_mount_namespace, open_descriptors};
use crate::account::Account;

/// Keeps the host's descriptors from `command`, since the host may not have marked them all, and
/// ends it with the host. A child that had slurmd's port would keep the next slurmd from starting.
pub fn leave_nothing_open(command: &mut Command) -> io::Result<()> {
    let inherited: Vec<RawFd> = open_descriptors()?.into_iter().filter(|&fd| fd > 2).collect();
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

/// Makes `command` run as `account`, who can then look into that process.
pub fn run_as(command: &mut Command, account: &Account) -> io::Result<()> {
    leave_nothing_open(command.uid(account.uid.0).gid(account.gid))
}

/// Moves `command` by the `cgroup.procs` at `entrance`, lets it use every CPU there, and gives it
/// mounts of its own, in which it cannot change the directories `read_only`.
pub fn set_apart(
    command: &mut Command,
    entrance: Option<&Path>,
    read_only: &[PathBuf],
) -> io::Result<()> {
    let entrance = entrance.map(|path| OpenOptions::new().write(true).open(path)).transpose()?;
    let (read_only, mut every_cpu) = (c_strings(read_only)?, CpuSet::new());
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

/// Whether this process's cgroups close each of `paths` to `account`, whatever the files' modes say
/// today. A child asks, so that the caller, which may be sshd, never takes the user's identity.
pub fn all_closed_to(account: &Account, paths: &[&Path]) -> io::Result<bool> {
    let (paths, uid, gid) = (c_strings(paths)?, account.uid.0, account.gid);
    let (verdict_in, verdict_out) = io::pipe()?;
    // SAFETY: between fork and _exit the child makes only system calls, on memory prepared before.
    // Its saved id stays root and it is not dumpable, so the user cannot trace it.
    let child = unsafe {
        let child = check(libc::fork())?;
        if child == 0 {
            // A filter goes by the real ids. Root's capabilities stay, to get past a file's mode.
            let closed = libc::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP) == 0
                && libc::setresgid(gid, gid, gid) == 0
                && libc::setresuid(uid, 0, 0) == 0
                && paths.iter().all(|path| crate::gpu::is_closed(&**path));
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
    verdict.map(|()| closed == [1])
}

fn c_strings(paths: &[impl AsRef<Path>]) -> io::Result<Vec<CString>> {
    paths.iter().map(|path| Ok(CString::new(path.as_ref().as_os_str().as_bytes())?)).collect()
}
