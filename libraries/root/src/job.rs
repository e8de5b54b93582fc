//! The way into a job: check, adopt, verify, join.

use std::io::{self, ErrorKind::*};
use std::path::Path;
use std::time::Duration;

use rustix::fs::Access;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::adopter::Adopter;
use crate::cgroup::Cgroup;
use crate::error::{Error, Result};
use crate::record::{Gpu, JobId, Record};
use crate::{fail, namespaces};

/// Why root turned a request down.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Failure {
    Stale(JobId),
    Ending(JobId),
    Suspended(JobId),
    NoAnswer(JobId),
    Damaged(Error),
    NotConfined(JobId, Error),
    Unfenced,
}

/// A running job of the user's, whose supervisor has just answered.
pub struct CheckedJob {
    pub record: Record,
    supervisor: Box<dyn Adopter>,
}

/// What only a process inside the job can tell.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inside {
    /// The scheduler's index of each of the job's GPUs that some other rule of the node closes.
    pub withheld: Vec<u32>,
    pub x11: Option<(i32, Option<String>)>,
    /// The `CLONE_NEW*` flags of the namespaces that were joined.
    pub namespaces: Vec<i32>,
    pub warning: Option<Error>,
}

impl CheckedJob {
    /// The record is looked for among `owner`'s alone, and must name that owner.
    pub fn check(owner: u32, id: &JobId, patience: Duration) -> Result<Self, Failure> {
        let record = Record::load(owner, id).map_err(Failure::Damaged)?;
        let record = record.ok_or(Failure::Stale(id.clone()))?;
        let supervisor = record.supervisor.connect(patience).map_err(|error| failure(id, error))?;
        let mut job = Self { record, supervisor };
        job.check_running()?;
        let is_suspended = job.record.cgroups.adopted.iter().any(Cgroup::is_frozen);
        if is_suspended { Err(Failure::Suspended(job.record.id)) } else { Ok(job) }
    }

    /// Moves this process into the job, and proves that it is confined there.
    pub fn enter(mut self, joins_namespaces: bool) -> Result<Inside, Failure> {
        let (id, pid) = (self.record.id.clone(), std::process::id());
        let (failed, unconfined) = (|e| failure(&id, e), |e| Failure::NotConfined(id.clone(), e));
        self.supervisor.adopt(pid).map_err(failed)?;
        let moved = self.record.cgroups.joined.iter().try_for_each(|it| it.add_process(pid));
        // The job's processes are killed after its state changes. Still running now means that
        // this one will be killed too.
        self.check_running()?;
        moved.and_then(|()| verify(&self.record)).map_err(unconfined)?;

        let is_withheld = |gpu: &&Gpu| gpu.devices.iter().any(|file| is_closed(&file.path));
        let withheld = self.record.gpus.iter().filter(is_withheld).map(|gpu| gpu.idx).collect();
        let x11 = self.supervisor.x11().map_err(failed)?;
        // Last, since /proc may change with them.
        let own = if joins_namespaces { self.supervisor.namespaces() } else { Ok(Vec::new()) };
        let own = own.map_err(failed)?;
        let warning = namespaces::join(&own, self.record.owner).map_err(unconfined)?;
        Ok(Inside { withheld, x11, namespaces: own.iter().map(|it| it.0).collect(), warning })
    }

    fn check_running(&mut self) -> Result<(), Failure> {
        let id = &self.record.id;
        let is_running = self.supervisor.is_running().map_err(|error| failure(id, error))?;
        if is_running { Ok(()) } else { Err(Failure::Ending(id.clone())) }
    }
}

/// Asks the kernel, since a supervisor may report a move that it did not make.
fn verify(record: &Record) -> Result<()> {
    let own = Cgroup::all_of("self")?;
    let mut expected = record.cgroups.adopted.iter().chain(&record.cgroups.joined);
    if let Some(missed) = expected.find(|cgroup| !cgroup.holds(&own)) {
        fail!("the login did not arrive in {}", missed.directory().display());
    }
    match record.closed.iter().find(|device| !is_closed(&device.path)) {
        Some(device) => fail!("{} is still open", device.path.display()),
        None => Ok(()),
    }
}

/// Whether this process's cgroups deny the device at `path`, or there is no such file. Any other
/// error, such as SELinux's refusal of sshd, says nothing of what the user's shell will meet.
/// access(2) gives the verdict without waking the GPU.
pub fn is_closed(path: &Path) -> bool {
    let is_denied =
        |mode| matches!(rustix::fs::access(path, mode), Err(Errno::PERM | Errno::NOENT));
    is_denied(Access::READ_OK) && is_denied(Access::WRITE_OK)
}

fn failure(job: &JobId, error: io::Error) -> Failure {
    let (job, cause) = (job.clone(), format!("cannot talk to the job's supervisor: {error}"));
    match error.kind() {
        NotFound => Failure::Stale(job),
        WouldBlock | TimedOut => Failure::NoAnswer(job),
        UnexpectedEof | BrokenPipe | ConnectionReset => Failure::Ending(job),
        _ => Failure::NotConfined(job, Error(cause)),
    }
}
