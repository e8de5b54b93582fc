//! Learning the node's GPUs from `slurmd -G`, without disturbing the slurmd that is running.
//!
//! That command starts like a daemon. Left alone, it takes over the credential socket of
//! `auth/slurm`, rewrites the topology in the spool, and clears the limits of its cgroup.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::installation::Installation;
use super::options::Options;
use super::site::{Keys, with_includes};
use super::{command, gres_report};
use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::gpu::driver::Drivers;
use crate::gpu::{Device, Inventory};
use crate::sys::child;

/// AutoDetect can take several seconds for each GPU that the driver must wake.
const PATIENCE: Duration = Duration::from_secs(120);
const USUAL_SPOOL: &str = "/var/spool/slurmd";
/// `CoreSpecCount` and `MemSpecLimit` on cgroup v2.
const LIMITS: [&str; 3] = ["cpuset.cpus", "cpuset.mems", "memory.max"];

pub fn ask_for_inventory(
    slurmd: &Path,
    options: &Options,
    installation: &Installation,
    configuration: &Path,
) -> Result<Inventory> {
    let mut report = Command::new(slurmd);
    // Slurm tells its programs apart by this name, which Debian's file does not have.
    report.arg0("slurmd").args(&options.of_the_node).args(["-G", "-v", "-L", "/dev/null", "-f"]);
    report.arg(configuration);
    if options.is_future_node {
        report.args(["-N", &name_given_by_controller(installation)?]);
    }
    for (name, _) in std::env::vars_os() {
        let is_slurmds_own = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if ["SLURMD_RECONF", "SACK_RECONFIG", "NOTIFY_SOCKET"].iter().any(is_slurmds_own) {
            report.env_remove(name);
        }
    }
    // With the first it opens no credential socket, and with the second it stays in its cgroup.
    report.env("SLURM_CONFIG_FETCH", "1").env("INVOCATION_ID", "gpuguard");
    let present =
        |paths: Vec<PathBuf>| Vec::from_iter(paths.into_iter().filter(|path| path.exists()));
    let directories = present(vec![spool(configuration)?, "/run/slurm".into()]);
    child::shield(&mut report, &directories, &present(own_limits()?))
        .cannot("prepare slurmd -G")?;

    // The report is slurmd's log, so this alone is read from standard error.
    let [_, log] =
        command::both_streams(report, PATIENCE).cannot("learn the GPUs from slurmd -G")?;
    let mut inventory = gres_report::parse(&log, Device::at)?;
    Drivers::of_this_node().describe(&mut inventory.gpus);
    Ok(inventory)
}

/// The lines of Slurm's files that decide which GPU each IDX means.
pub fn gres_lines(configuration: &Path) -> Result<String> {
    let slurm_conf = with_includes(configuration)?.to_lowercase();
    let relevant = slurm_conf.lines().filter(|line| line.contains("gres"));
    Ok(with_includes(&configuration.with_file_name("gres.conf"))? + &relevant.collect::<String>())
}

/// Where the path has the node's name, as `%n` or `%h`, it is the directory above that.
fn spool(configuration: &Path) -> Result<PathBuf> {
    let keys = Keys::parse(&with_includes(configuration)?);
    let path = Path::new(keys.get("slurmdspooldir").unwrap_or(USUAL_SPOOL));
    Ok(path.iter().take_while(|name| !name.as_encoded_bytes().contains(&b'%')).collect())
}

fn own_limits() -> Result<Vec<PathBuf>> {
    let own = Cgroup::all_of("self")?.into_iter().filter(|cgroup| cgroup.hierarchy.is_empty());
    Ok(own.flat_map(|cgroup| LIMITS.map(|control| cgroup.directory().join(control))).collect())
}

/// Passing `-F` on would register the child as a node.
fn name_given_by_controller(installation: &Installation) -> Result<String> {
    let mut sinfo = installation.command("sinfo");
    sinfo.args(["--noheader", "--all", "--Node", "--format=%n %N"]);
    let nodes = command::output(sinfo, Duration::from_secs(15))?;
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut pairs = nodes.lines().filter_map(|line| line.split_once(' '));
    let own = pairs.find(|(its_host, _)| its_host.split('.').next() == host.split('.').next());
    own.map(|(_, node)| node.to_owned())
        .ok_or(Error(format!("the controller has no node on {host}")))
}
