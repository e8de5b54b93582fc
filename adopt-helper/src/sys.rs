//! The helper's `unsafe` once root is gone. It has one thread from start to end, which several of these rely on.

use std::io;
use std::process::ExitStatus;

/// Names this process's lines in the log, which would otherwise carry the caller's `argv[0]`.
pub fn name_the_log() {
    // SAFETY: `openlog` keeps the pointer, which is to a constant.
    unsafe { libc::openlog(c"gpuguard-adopt".as_ptr(), libc::LOG_PID, libc::LOG_AUTHPRIV) }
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
