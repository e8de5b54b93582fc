//! A job's extern step as seen from outside: its socket, its node's name and its cgroups.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuguard_core::{
    Cgroup, Cgroups, Context, Error, JobId, JobRecord, Process, Result, Supervisor, Tree, Uid,
    Version, fail, own_devices_cgroups, paths_in,
};
use gpuguard_root::adopter::Adopter;
use gpuguard_root::slurm::Address;

pub const STEP_ID: u32 = 0xffff_fffc;
const CGROUP_NAME: &str = "step_extern";
const OWNER_REQUEST: i32 = 20;

#[derive(Debug, Clone, PartialEq)]
pub struct ExternStep {
    pub job: JobId,
    /// Slurm's name for this node, which need not be the host name.
    pub node: String,
    pub stepd: Address,
}

impl ExternStep {
    /// For the plugin inside the step's own slurmstepd.
    pub fn own() -> Result<Self> {
        let sockets = gpuguard_host::sys::own_socket_paths().cannot("list slurmstepd's sockets")?;
        let found = sockets.into_iter().find_map(|socket| Self::at(socket, std::process::id()));
        found.ok_or(Error("slurmstepd has no socket of an extern step".into()))
    }

    /// Every extern step that is running on this machine.
    pub fn all() -> Result<Vec<Self>> {
        Ok(supervisors()?.into_iter().filter_map(|step| Self::at(step.socket, step.pid)).collect())
    }

    pub fn at(socket: PathBuf, pid: u32) -> Option<Self> {
        socket.extension().filter(|step| **step == *STEP_ID.to_string())?;
        let (node, job) = node_and_job(&socket)?;
        Some(Self { job, node, stepd: Address { pid, socket } })
    }

    pub fn supervisor(&self) -> Supervisor {
        Supervisor::Slurm(self.stepd.clone())
    }

    pub fn started_ms(&self) -> Result<u64> {
        let socket =
            std::fs::metadata(&self.stepd.socket).cannot_at("examine", &self.stepd.socket)?;
        Ok((socket.mtime() * 1000 + socket.mtime_nsec() / 1_000_000).cast_unsigned())
    }

    /// The devices cgroup that logins enter on v1 where Slurm makes none.
    fn own_devices_cgroup(&self) -> Cgroup {
        own_devices_cgroups().child(format!("job_{}_{}", self.job, self.stepd.pid))
    }

    /// Where logins belong, given the cgroups that the step's slurmstepd is in.
    pub fn login_cgroups(&self, version: Version, stepds: Vec<Cgroup>) -> Result<Cgroups> {
        let mut cgroups = Cgroups::default();
        for cgroup in stepds {
            let step = cgroup.path.ancestors().find(|path| path.ends_with(CGROUP_NAME));
            match (version, step) {
                (Version::V2, Some(step)) => {
                    cgroups.adopted.push(Cgroup::new("", step.join("user")))
                }
                (Version::V1, Some(step)) => {
                    cgroups.adopted.push(Cgroup::new(&cgroup.hierarchy, step))
                }
                // The stepd stays above its step's freezer, so as not to be suspended with it.
                (Version::V1, None)
                    if cgroup.has_controller("freezer")
                        && cgroup.path.ends_with(format!("job_{}", self.job)) =>
                {
                    cgroups.adopted.push(cgroup.child(CGROUP_NAME))
                }
                (Version::V1, None) if cgroup.has_controller("devices") => {
                    cgroups.joined.push(self.own_devices_cgroup())
                }
                // systemd moves a process back to the controllers of the unit that it tracks it
                // in, so a login must leave its session's unit for slurmd's, as the job's steps do.
                (Version::V1, None)
                    if ["", "name=systemd"].contains(&cgroup.hierarchy.as_str()) =>
                {
                    cgroups.joined.push(cgroup)
                }
                (_, None) => {}
            }
        }
        let tracks = |cgroup: &Cgroup| version == Version::V2 || cgroup.has_controller("freezer");
        if !cgroups.adopted.iter().any(tracks) {
            fail!("Slurm does not track the job in a cgroup: set ProctrackType=proctrack/cgroup");
        }
        Ok(cgroups)
    }
}

/// The owner of the step that this slurmstepd runs, and its own cgroups, unless the step is ending.
pub fn describe_if_running(
    address: &Address,
    patience: Duration,
) -> Result<Option<(Uid, Vec<Cgroup>)>> {
    let ask = || -> std::io::Result<_> {
        let mut stepd = address.connect(patience)?;
        let cgroups = Cgroup::all_of(address.pid).map_err(std::io::Error::other)?;
        let owner = Uid(stepd.ask(&[OWNER_REQUEST])?.cast_unsigned());
        Ok(stepd.is_running()?.then_some((owner, cgroups)))
    };
    ask().cannot_at("ask", &address.socket)
}

/// The slurmstepd of every step on this machine.
pub fn supervisors() -> Result<Vec<Address>> {
    let sockets = socket_table()?;
    // Anyone can give a setuid program this name, but `Address::connect` checks who made the socket.
    let stepds = Process::all()
        .filter(|process| process.name.starts_with("slurmstepd") && process.uid == Uid::ROOT);
    let with_socket = |Process { pid, .. }| {
        Some(Address { pid, socket: only_bound_path(&sockets, &socket_inodes(pid))? })
    };
    Ok(stepds.filter_map(with_socket).collect())
}

/// A cheap first look: every extern step's socket is among these, but any user can add more.
pub fn likely_sockets() -> Result<BTreeSet<PathBuf>> {
    let (table, ending) = (socket_table()?, format!(".{STEP_ID}"));
    Ok(table.lines().filter(|line| line.ends_with(&ending)).filter_map(bound_path).collect())
}

fn socket_table() -> Result<String> {
    let bytes = std::fs::read("/proc/net/unix").cannot_at("read", "/proc/net/unix")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn bound_path(line: &str) -> Option<PathBuf> {
    Some(line.get(line.find(" /")? + 1..)?.into())
}

/// The cgroups that track the logins of `job`, found with neither its record nor its slurmstepd.
/// From 26.05 a job's cgroup on v2 goes by its `unique_id`.
pub fn search_for_logins(owner: Uid, job: &JobId, unique_id: Option<&str>) -> Vec<Cgroup> {
    let by_id = format!("job_{job}");
    if Version::of_this_node() == Version::V1 {
        let slurms = Cgroup::new("freezer", "/").children_called("slurm").into_iter();
        let slurms = slurms.map(|top| top.child(format!("uid_{owner}/{by_id}/{CGROUP_NAME}")));
        return slurms.chain(own_devices_cgroups().children_called(&format!("{by_id}_"))).collect();
    }
    let unique_id = unique_id
        .filter(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    let scopes = Cgroup::new("", "/").find_units(&|name| name.ends_with("slurmstepd.scope"));
    let names = || unique_id.into_iter().chain([&*by_id]);
    scopes
        .iter()
        .flat_map(|scope| names().map(|name| scope.child(format!("{name}/{CGROUP_NAME}/user"))))
        .collect()
}

/// That of the job's extern step, unless the job is another scheduler's.
pub fn socket_of(job: &JobRecord) -> Option<&Path> {
    let Supervisor::Slurm(stepd) = &job.supervisor else { return None };
    Some(&stepd.socket)
}

/// A step's socket is called `NODE_JOB.STEP`.
pub fn node_and_job(socket: &Path) -> Option<(String, JobId)> {
    let (node, step) = socket.file_name()?.to_str()?.rsplit_once('_')?;
    Some((node.to_owned(), step.split_once('.')?.0.parse::<u32>().ok()?.into()))
}

/// Whether these are the cgroups of a process in a step that runs tasks.
pub fn is_another_step(cgroups: &[Cgroup]) -> bool {
    let mut names = cgroups.iter().flat_map(|cgroup| &cgroup.path);
    names.any(|name| name.as_encoded_bytes().starts_with(b"step_") && name != CGROUP_NAME)
}

/// The cgroup that has all of a job's processes, given those of one of its steps or slurmstepds.
pub fn job_cgroup(steps: &[Cgroup]) -> Option<Cgroup> {
    let is_called = |path: &Path, prefix: &str| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    let above_step = |cgroup: &Cgroup| {
        let step = cgroup.path.ancestors().find(|path| is_called(path, "step_"));
        let job =
            step.map_or(Some(&*cgroup.path).filter(|path| is_called(path, "job_")), Path::parent);
        Some(Cgroup::new(&cgroup.hierarchy, job?))
    };
    steps.iter().filter(|cgroup| cgroup.tracks_jobs()).find_map(above_step)
}

fn socket_inodes(pid: u32) -> BTreeSet<String> {
    let inode = |link: PathBuf| {
        Some(link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
    };
    paths_in(format!("/proc/{pid}/fd")).filter_map(|fd| inode(fd.read_link().ok()?)).collect()
}

/// The one path that /proc/net/unix gives for these sockets. A user can add lines to that table
/// through a socket's name, but cannot hide the true line, so two answers are none.
pub fn only_bound_path(table: &str, inodes: &BTreeSet<String>) -> Option<PathBuf> {
    let is_its =
        |line: &&str| line.split_whitespace().nth(6).is_some_and(|inode| inodes.contains(inode));
    let mut paths: BTreeSet<PathBuf> =
        table.lines().filter(is_its).filter_map(bound_path).collect();
    paths.pop_first().filter(|_| paths.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn step() -> ExternStep {
        ExternStep::at("/spool/gpu_a_7.4294967292".into(), 99).unwrap()
    }

    #[test]
    fn logins_go_where_the_stepd_is_and_no_path_is_computed() {
        let v2 = step()
            .login_cgroups(Version::V2, Cgroup::parse_all("0::/x.scope/s2P5/step_extern/slurm"))
            .unwrap();
        assert_eq!(v2.adopted, [Cgroup::new("", "/x.scope/s2P5/step_extern/user")]);

        assert_eq!(job_cgroup(&v2.adopted), Some(Cgroup::new("", "/x.scope/s2P5")));

        let stepds =
            "4:freezer:/s/job_7\n3:devices:/slurmd\n2:pids:/slurmd\n1:name=systemd:/slurmd";
        let v1 = step().login_cgroups(Version::V1, Cgroup::parse_all(stepds)).unwrap();
        assert_eq!(v1.adopted, [Cgroup::new("freezer", "/s/job_7/step_extern")]);
        assert_eq!(
            v1.joined,
            [Cgroup::new("devices", "/gpuguard/job_7_99"), Cgroup::new("name=systemd", "/slurmd")]
        );

        for cgroups in [v1.adopted, Cgroup::parse_all(stepds)] {
            assert_eq!(job_cgroup(&cgroups), Some(Cgroup::new("freezer", "/s/job_7")));
        }

        let untracked =
            step().login_cgroups(Version::V1, Cgroup::parse_all("3:devices:/s/job_7/step_extern"));
        assert!(untracked.unwrap_err().0.contains("proctrack/cgroup"));
    }

    proptest! {
        #[test]
        fn the_socket_names_the_node_and_the_job(node in "[a-z0-9_.-]{1,12}", job: u32) {
            let at = |step: u32| ExternStep::at(format!("/spool/{node}_{job}.{step}").into(), 99);
            prop_assert_eq!(at(STEP_ID).map(|step| (step.node, step.job)), Some((node.clone(), job.into())));
            prop_assert_eq!(at(STEP_ID - 1), None);
        }

        #[test]
        fn a_forged_line_never_becomes_the_path(forged in "(0: 2 0 1 1 1 (41|42|43) /[a-z_ ]{1,9}|[ -~]{0,30})") {
            let table = format!("0: 2 0 1 1 1 42 /spool/true\n0: 2 0 1 1 1 50 /tmp/x\n{forged}\n");
            let found = only_bound_path(&table, &["41".into(), "42".into()].into());
            let is_contested = forged.contains(" 41 /") || forged.contains(" 42 /");
            prop_assert_eq!(found, (!is_contested).then(|| "/spool/true".into()));
        }
    }
}
