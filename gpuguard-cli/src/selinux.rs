//! The policy module that lets sshd adopt logins where SELinux is on.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuguard_core::{Context, Result};
use gpuguard_host::{Disk, Files, installed, output, system};
use gpuguard_root::record::STORE;

use crate::replace::replace_file;

const ENFORCE: &str = "/sys/fs/selinux/enforce";
const CONFIGURATION: &str = "/etc/selinux/config";
const SSHD: &str = "system_u:system_r:sshd_t:s0";
/// semodule compiles the system's whole policy anew.
const PATIENCE: Duration = Duration::from_secs(900);

/// A kernel may show SELinux's files with no policy loaded, and a chroot may have its host's.
pub fn is_enabled() -> bool {
    let has_context =
        || std::fs::read("/proc/self/attr/current").is_ok_and(|context| context.contains(&b':'));
    Path::new(ENFORCE).exists() && Path::new(CONFIGURATION).exists() && has_context()
}

/// For an image that is being built, where it is not on yet.
pub fn is_on_at_boot() -> bool {
    let configuration = system::read_text(CONFIGURATION.as_ref()).unwrap_or_default();
    let turns_it_on =
        |line: &str| ["SELINUX=enforcing", "SELINUX=permissive"].contains(&line.trim());
    !system::systemd_is_running() && configuration.lines().any(turns_it_on)
}

pub fn is_enforcing() -> bool {
    std::fs::read(ENFORCE).is_ok_and(|state| state.starts_with(b"1"))
}

/// The kernel takes only a context whose type its policy has.
pub fn is_in_force() -> bool {
    std::fs::write("/sys/fs/selinux/context", "system_u:object_r:gpuguard_state_t:s0").is_ok()
}

/// Whether the policy in force, ours or a site's own, lets sshd connect to the processes of `pid`'s domain.
pub fn lets_sshd_reach(pid: u32) -> Result<bool> {
    let ask = || -> std::io::Result<Option<bool>> {
        let read = |path: String| {
            std::fs::read_to_string(path).map(|text| text.trim_end_matches(['\0', '\n']).to_owned())
        };
        let class = |file: &str| read(format!("/sys/fs/selinux/class/unix_stream_socket/{file}"));
        let (domain, bit) =
            (read(format!("/proc/{pid}/attr/current"))?, class("perms/connectto")?.parse::<u32>());
        // The answer comes on the descriptor that asked. Its first word is the allowed bits, and its
        // sixth says whether the domain is permissive.
        let (mut access, mut answer) =
            (File::options().read(true).write(true).open("/sys/fs/selinux/access")?, String::new());
        access.write_all(format!("{SSHD} {domain} {}", class("index")?).as_bytes())?;
        access.read_to_string(&mut answer)?;
        let allowed = answer.split(' ').next().and_then(|word| u32::from_str_radix(word, 16).ok());
        let is_permissive = answer.split(' ').nth(5) == Some("1");
        Ok(allowed
            .zip(bit.ok())
            .map(|(allowed, bit)| is_permissive || allowed >> (bit - 1) & 1 == 1))
    };
    Ok(ask().cannot("ask SELinux what sshd may do")? == Some(true))
}

pub fn is_loaded_by_setup() -> bool {
    loaded_copy().exists() && (is_in_force() || !is_enabled())
}

pub fn load() -> Result<()> {
    let (file, copy) = (installed::selinux_module(), loaded_copy());
    let policy = system::read_text(&file)?;
    if is_in_force() && Disk.exact_text(&copy)?.as_ref() == Some(&policy) {
        return Ok(());
    }
    output::say("Loading the SELinux module, which can take a minute.");
    semodule(&["--install", &file.to_string_lossy()])?;
    installed::make_state_directory()?;
    replace_file(&copy, &policy, 0o644)?;
    relabel_own_files();
    Ok(())
}

/// A module that somebody loaded by hand stays.
pub fn unload() -> Result<()> {
    if !loaded_copy().exists() {
        return Ok(());
    }
    let is_listed = |modules: String| modules.split_whitespace().any(|name| name == "gpuguard");
    if is_in_force() && is_enabled() || semodule(&["--list-modules"]).is_ok_and(is_listed) {
        // No policy has a label for this place in /run, and without its type it would have none.
        if is_enabled() && Path::new(STORE).exists() {
            system::run("chcon", &["-R", "--reference=/run", STORE])?;
        }
        semodule(&["--remove", "gpuguard"])?;
        relabel_own_files();
    }
    std::fs::remove_file(loaded_copy()).cannot_at("remove", loaded_copy())
}

/// Gives each of `paths`, and all below it, the label that the policy has for it.
pub fn relabel(paths: &[&Path]) {
    if is_enabled() {
        let paths = paths.iter().filter_map(|path| path.to_str());
        let arguments: Vec<&str> = ["-R", "-i"].into_iter().chain(paths).collect();
        system::run("restorecon", &arguments).map_or_else(|error| output::warn(&error.0), drop);
    }
}

/// The helper runs in its caller's domain, and a confined one cannot change its uid.
pub fn keeps_users_from_the_helper() -> Option<String> {
    let configuration =
        system::read_text(CONFIGURATION.as_ref()).ok().filter(|_| is_enforcing())?;
    let kind =
        configuration.lines().rev().find_map(|line| line.trim().strip_prefix("SELINUXTYPE="))?;
    let logins = system::read_text(&Path::new("/etc/selinux").join(kind).join("seusers")).ok()?;
    let user =
        logins.lines().find_map(|line| line.strip_prefix("__default__:")?.split(':').next())?;
    (user != "unconfined_u")
        .then(|| format!("SELinux confines ordinary users as {user}, which cannot run the helper"))
}

fn relabel_own_files() {
    relabel(&[STORE.as_ref(), installed::STATE.as_ref()]);
}

fn semodule(arguments: &[&str]) -> Result<String> {
    system::run_patiently("semodule", arguments, PATIENCE)
}

/// What setup last loaded, by which it knows that an upgrade has brought another.
fn loaded_copy() -> PathBuf {
    Path::new(installed::STATE).join("gpuguard.cil")
}
