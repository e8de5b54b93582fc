//! Entering a job's namespaces without losing the user's runtime directory.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::CWD;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use crate::error::{Context, Result};
use crate::ids::Uid;
use crate::slurm::stepd::Namespace;
use crate::sys::process;

/// Which kinds were entered.
#[derive(Debug, Clone, Copy, Default)]
pub struct Namespaces {
    /// The working directory is now `/`, and /tmp may be another.
    pub mount: bool,
    /// Only this process's children will be inside.
    pub pid: bool,
}

pub fn enter(namespaces: &[Namespace], owner: Uid) -> Result<Namespaces> {
    let has = |kind: i32| namespaces.iter().any(|namespace| namespace.kind == kind);
    let entered = Namespaces { mount: has(libc::CLONE_NEWNS), pid: has(libc::CLONE_NEWPID) };
    // The path comes from the uid, never from XDG_RUNTIME_DIR, and its parent is root's.
    let runtime_directory = format!("/run/user/{owner}");
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let runtime_mount =
        entered.mount.then(|| mount::open_tree(CWD, &runtime_directory, flags).ok()).flatten();

    for namespace in namespaces {
        process::enter_namespace(namespace.fd.as_fd(), namespace.kind)
            .cannot("enter the job's namespace")?;
    }
    if let Some(runtime_mount) = runtime_mount
        && let Err(error) = carry_in(&runtime_mount, &runtime_directory)
    {
        tracing::warn!("cannot show {runtime_directory} inside the job: {error}");
    }
    Ok(entered)
}

/// logind mounts the directory at login, which a namespace made earlier may not see. The mount
/// goes into a copy of the job's namespace, so that the job's own stays as it is.
fn carry_in(runtime_mount: &OwnedFd, path: &str) -> std::io::Result<()> {
    if rustix::fs::lstat(path)?.st_dev == rustix::fs::fstat(runtime_mount)?.st_dev {
        return Ok(());
    }
    process::copy_mount_namespace()?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(mount::move_mount(runtime_mount, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
