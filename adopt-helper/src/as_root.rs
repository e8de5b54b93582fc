//! All that the helper does as root. It looks at no argument and at no variable.

use std::os::fd::OwnedFd;

use gpuguard_root::error::{Context, Result};
use gpuguard_root::serve::{Root, Served, serve};
use gpuguard_root::sys::{self, User};
use gpuguard_root::{fail, root_owned};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Uid, getgid, getuid};

/// The user's part gets the environment and the settings as bytes, and gives its report.
type Unprivileged = fn(Root<'_>, &[u8], Result<Vec<u8>>) -> String;

/// What the rest of the helper could not get once root is gone.
pub struct Entered {
    pub served: Served,
    pub parents_stack_limit: Option<u64>,
    /// `/` as it was before the job's namespaces, in which the user's ssh agent listens.
    pub outer_root: Option<OwnedFd>,
}

/// It returns as the user, whatever has happened.
pub fn run(unprivileged: Unprivileged) -> Result<Entered> {
    let user = User { uid: getuid().as_raw(), gid: getgid().as_raw(), owns_groups: true };
    let entered = enter(user, unprivileged);
    if sys::give_up_root(user.uid).is_err() {
        sys::syslog(libc::LOG_ERR, "gpuguard-adopt cannot give up root");
        std::process::exit(1);
    }
    entered
}

fn enter(user: User, unprivileged: Unprivileged) -> Result<Entered> {
    // With root's real uid too, the caller can no longer signal this process.
    if rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).is_err() {
        fail!(
            "gpuguard-adopt lacks its setuid bit, or runs on a nosuid mount or under no_new_privs"
        );
    }
    // SAFETY: there is no other thread. This keeps the caller's variables from the C library.
    unsafe { libc::clearenv() };
    // The kernel checks a device when it is opened, so an open GPU would outlast the move.
    for descriptor in sys::further_descriptors().cannot("list descriptors")? {
        // SAFETY: nothing in this program owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    let environment = std::fs::read("/proc/self/environ").cannot("read the environment")?;
    let (settings, parents_stack_limit) = (root_owned::settings(), parents_stack_limit());
    let outer_root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    let served = serve(user, |root| unprivileged(root, &environment, settings))?;
    Ok(Entered { served, parents_stack_limit, outer_root })
}

fn parents_stack_limit() -> Option<u64> {
    let (mut limit, no_change) = (libc::rlimit { rlim_cur: 0, rlim_max: 0 }, std::ptr::null());
    // SAFETY: no new limit is given, and `limit` is a valid place for the old one.
    let status =
        unsafe { libc::prlimit(libc::getppid(), libc::RLIMIT_STACK, no_change, &mut limit) };
    (status == 0).then_some(limit.rlim_cur)
}
