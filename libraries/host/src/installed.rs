//! Where gpuguard's own files are. They follow this program, whatever PREFIX it was installed to.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuguard_core::{Context, Result};

pub const HELPER: &str = "gpuguard-adopt";
/// What outlasts a reboot. Login nodes have it too.
pub const STATE: &str = "/var/lib/gpuguard";
const SETUID: u32 = 0o4000;

pub fn program() -> PathBuf {
    std::env::current_exe().unwrap_or("/usr/bin/gpuguard".into())
}

pub fn helper() -> PathBuf {
    program().with_file_name(HELPER)
}

pub fn helper_is_setuid() -> bool {
    std::fs::metadata(helper()).is_ok_and(|file| file.mode() & SETUID != 0 && file.uid() == 0)
}

pub fn helper_is_on_nosuid_mount() -> bool {
    rustix::fs::statvfs(helper())
        .is_ok_and(|mount| mount.f_flag.contains(rustix::fs::StatVfsMountFlags::NOSUID))
}

pub fn set_helper_setuid(setuid: bool) -> Result<()> {
    if helper_is_setuid() == setuid {
        return Ok(());
    }
    let mode = std::fs::Permissions::from_mode(if setuid { SETUID | 0o755 } else { 0o755 });
    std::fs::set_permissions(helper(), mode).cannot_at("change the mode of", helper())
}

/// PAM loads its modules from the directory that has its own.
pub fn pam_module_exists(module: &str) -> bool {
    let places = ["/usr/lib/*/security", "/lib/*/security", "/usr/lib*/security", "/lib*/security"];
    let own = places
        .iter()
        .flat_map(|place| glob::glob(&format!("{place}/pam_unix.so")).into_iter().flatten());
    own.flatten().any(|own| own.with_file_name(module).exists())
}

/// Every user's commands must be able to follow the plugin's link in it.
pub fn make_state_directory() -> Result<()> {
    std::fs::create_dir_all(STATE)
        .and_then(|()| std::fs::set_permissions(STATE, std::fs::Permissions::from_mode(0o755)))
        .cannot_at("create", STATE)
}

pub fn selinux_module() -> PathBuf {
    under_prefix("share/selinux/packages/gpuguard.cil")
}

pub fn pbs_hook() -> PathBuf {
    library().join("pbs_hook.py")
}

pub fn library() -> PathBuf {
    under_prefix("lib/gpuguard")
}

fn under_prefix(path: &str) -> PathBuf {
    program().ancestors().nth(2).unwrap_or(Path::new("/usr")).join(path)
}
