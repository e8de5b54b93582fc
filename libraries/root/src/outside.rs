//! Logins that enter no job. The fence is the filter that closes the GPUs outside jobs.

use std::io::Read;
use std::path::PathBuf;

use rustix::thread::{self, CapabilitiesSecureBits, Gid, Uid};

use crate::cgroup::Cgroup;
use crate::error::{Context, Result};
use crate::sys::{Child, User, send};

/// On cgroup v1, each cgroup that the fence covers has an empty child of this name.
pub const FENCE_PIN: &str = "gpuguard-fence";

/// Whether the fence closes each of `files` to `user`, whatever the files' modes say today.
/// A child asks, so that the caller, which may be sshd, never takes the user's identity.
pub fn is_fenced(user: User, files: &[PathBuf]) -> Result<bool> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let probe = Child::start(5, |socket| {
        // A filter goes by the real ids. Root's capabilities stay, to get past a file's mode, and
        // so does its saved id, so that the user cannot trace this process.
        let closed = thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)
            .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| thread::set_thread_res_uid(uid, Uid::ROOT, Uid::ROOT))
            .is_ok_and(|()| files.iter().all(|file| crate::job::is_closed(file)));
        let _ = send(socket, &[closed.into()]);
    });
    let mut closed = [0];
    probe.and_then(|probe| (&probe.socket).read_exact(&mut closed)).cannot("probe the GPUs")?;
    Ok(closed == [1])
}

/// Lets a process of an exempt account out of the fence, which on v1 binds everybody. A process
/// that is in some other cgroup, such as a job's, stays there. On v2 there is nothing to do.
pub fn release(pid: u32) -> Result<()> {
    for own in Cgroup::all_of(pid)?.iter().filter(|cgroup| cgroup.has_controller("devices")) {
        if own.directory().ancestors().any(|above| above.join(FENCE_PIN).exists()) {
            Cgroup::new("devices", "/").add_process(pid)?;
        }
    }
    Ok(())
}
