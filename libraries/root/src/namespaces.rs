//! Joining a job's namespaces, such as its private /tmp, without losing /run/user/UID.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::CWD;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, OpenTreeFlags as Tree};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use crate::error::{Context, Error, Result};

/// Gives a warning where the runtime directory could not be brought along.
pub fn join(namespaces: &[(i32, OwnedFd)], owner: u32) -> Result<Option<Error>> {
    // The path comes from the uid, never from XDG_RUNTIME_DIR, and its parent is root's.
    let path = format!("/run/user/{owner}");
    let flags = Tree::OPEN_TREE_CLONE | Tree::OPEN_TREE_CLOEXEC | Tree::AT_SYMLINK_NOFOLLOW;
    let has_mounts = namespaces.iter().any(|&(kind, _)| kind == libc::CLONE_NEWNS);
    let runtime = has_mounts.then(|| mount::open_tree(CWD, &path, flags).ok()).flatten();
    for (kind, fd) in namespaces {
        let kind = ThreadNameSpaceType::from_bits_retain(kind.cast_unsigned());
        move_into_thread_name_spaces(fd.as_fd(), kind).cannot("enter the job's namespace")?;
    }
    let action = format!("show {path} inside the job");
    Ok(runtime.and_then(|runtime| carry_in(&runtime, &path).cannot(action).err()))
}

/// logind mounts the directory at login, which a namespace made earlier may not see. The mount
/// goes into a copy of the job's namespace, so that the job's own stays as it is.
fn carry_in(runtime: &OwnedFd, path: &str) -> std::io::Result<()> {
    if rustix::fs::lstat(path)?.st_dev == rustix::fs::fstat(runtime)?.st_dev {
        return Ok(());
    }
    crate::sys::copy_mount_namespace()?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(mount::move_mount(runtime, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
