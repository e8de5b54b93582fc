//! Learning the node's GPUs from `slurmd -G`, without disturbing the slurmd that is running.
//!
//! That command starts like a daemon. Left alone, it takes over the credential socket of
//! `auth/slurm`, rewrites the topology in the spool, and clears the limits of its cgroup.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpuguard_core::gpu::driver::Drivers;
use gpuguard_core::{Cgroup, Context, Device, Error, Inventory, Result, Tree, Version};
use gpuguard_host::{command, sys};

use crate::gres_report;
use crate::installation::Installation;
use crate::keys::{Keys, with_includes};
use crate::options::Options;

/// AutoDetect can take several seconds for each GPU that the driver must wake.
const PATIENCE: Duration = Duration::from_secs(120);
const USUAL_SPOOL: &str = "/var/spool/slurmd";
const OWN_CGROUP: &str = "gpuguard-report_";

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
    // With the first it opens no credential socket, and with the second it stays in the cgroup that it is given.
    report.env("SLURM_CONFIG_FETCH", "1").env("INVOCATION_ID", "gpuguard");
    let directories =
        [spool(configuration)?, "/run/slurm".into()].into_iter().filter(|path| path.exists());
    let cgroup = cgroup_with_every_cpu()?;
    let entrance = cgroup.as_ref().map(|cgroup| cgroup.directory().join("cgroup.procs"));
    sys::set_apart(&mut report, entrance.as_deref(), &Vec::from_iter(directories))
        .cannot("prepare slurmd -G")?;

    let printed = command::both_streams(report, PATIENCE);
    cgroup
        .iter()
        .filter(|cgroup| cgroup.name().starts_with(OWN_CGROUP))
        .for_each(Cgroup::remove_subtree);
    // The report is slurmd's log, so this alone is read from standard error.
    let [_, log] = printed.cannot("learn the GPUs from slurmd -G")?;
    let mut inventory = gres_report::parse(&log, Device::at)?;
    Drivers::of_this_node().describe(&mut inventory.gpus);
    Ok(inventory)
}

/// The lines of Slurm's files that decide which GPU each IDX means.
pub fn gres_lines(configuration: &Path) -> Result<String> {
    let settings = |file: &Path| -> Result<Vec<String>> {
        let text = with_includes(file)?;
        let lines = text
            .lines()
            .filter_map(|line| line.split('#').next())
            .map(|line| line.trim().to_owned());
        Ok(lines.filter(|line| !line.is_empty()).collect())
    };
    let mut lines = settings(configuration)?;
    lines.retain(|line| Keys::parse(line).get("gres").is_some());
    Ok([settings(&configuration.with_file_name("gres.conf"))?, lines].concat().join("\n"))
}

/// Where the path has the node's name, as `%n` or `%h`, it is the directory above that.
fn spool(configuration: &Path) -> Result<PathBuf> {
    let keys = Keys::parse(&with_includes(configuration)?);
    let path = Path::new(keys.get("slurmdspooldir").unwrap_or(USUAL_SPOOL));
    Ok(path.iter().take_while(|name| !name.as_encoded_bytes().contains(&b'%')).collect())
}

/// slurmd found its GPUs before `CoreSpecCount` narrowed it. From fewer CPUs, AutoDetect could
/// disagree with `Cores=` and drop a card, which would shift every later IDX.
fn cgroup_with_every_cpu() -> Result<Option<Cgroup>> {
    if Version::of_this_node() == Version::V1 {
        return Ok(Some(Cgroup::new("cpuset", "/")).filter(|top| top.exists()));
    }
    // Beside our unit, it has the same controllers and none of the limits.
    let Some(own) = Cgroup::all_of("self")?.into_iter().find(|cgroup| cgroup.hierarchy.is_empty())
    else {
        return Ok(None);
    };
    let slice =
        own.path.ancestors().find(|path| path.extension().is_some_and(|kind| kind == "slice"));
    let slice = Cgroup::new("", slice.unwrap_or(Path::new("/")));
    slice.remove_orphans(OWN_CGROUP);
    let beside = slice.child(format!("{OWN_CGROUP}{}", std::process::id()));
    beside.create().map(|()| Some(beside))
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
