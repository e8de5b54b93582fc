//! The helper's `unsafe`. It has one thread from start to end, which several of these rely on.

use std::io;
use std::os::fd::RawFd;
use std::process::ExitStatus;

use gpuguard_core::ids::Uid;

pub fn real_uid() -> Uid {
    Uid(rustix::process::getuid().as_raw())
}

/// Keeps the caller's variables from the C library and from NSS modules.
pub fn clear_environment() {
    // SAFETY: no other thread can be reading the environment.
    unsafe { libc::clearenv() };
}

/// Call it before this program has opened anything.
pub fn close_inherited(descriptors: impl Iterator<Item = RawFd>) {
    for fd in descriptors {
        // SAFETY: nothing in this program owns the descriptor.
        unsafe { libc::close(fd) };
    }
}

/// The soft stack limit of the parent process, if root may ask for it.
pub fn parents_stack_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: no new limit is given, and `limit` is a valid place for the old one.
    let status =
        unsafe { libc::prlimit(libc::getppid(), libc::RLIMIT_STACK, std::ptr::null(), &mut limit) };
    (status == 0).then_some(limit.rlim_cur)
}

/// Runs `work` in a grandchild, which the shell will never have to wait for.
pub fn detach(work: impl FnOnce()) -> io::Result<()> {
    // SAFETY: with one thread, a forked child may do whatever its parent could. Neither child
    // returns from here.
    unsafe {
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {
                if libc::fork() == 0 {
                    work();
                }
                libc::_exit(0);
            }
            child => libc::waitpid(child, std::ptr::null_mut(), 0),
        };
    }
    Ok(())
}

/// For a parent that only waits: the terminal's keys are meant for its child.
pub fn ignore_keyboard_signals() {
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Dies by the signal that killed a child, if one did, so that sshd reports the same.
pub fn die_like(status: ExitStatus) {
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        // SAFETY: no handler is installed.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
