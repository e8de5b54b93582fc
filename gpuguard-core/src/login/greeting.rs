//! The one line that an interactive login gets when there was something to choose.

use super::selector::{self, Named};
use super::{Placement, Why};
use crate::ids::{Uid, comma_list};
use crate::log::printable;
use crate::servers;
use crate::store::Store;

/// Each job's record is read to look for servers, which a login should not pay for hundreds of.
const MAX_JOBS_SEARCHED: usize = 16;

impl Placement {
    /// Call it before the job's namespaces are entered, which may hide other jobs' processes.
    /// `hears_client` tells whether a client's variables arrive in this mode.
    pub fn greeting(&self, owner: Uid, hears_client: bool) -> Option<String> {
        if self.among <= usize::from(self.job.is_some()) {
            return None;
        }
        let mut servers = Vec::new();
        if self.among <= MAX_JOBS_SEARCHED {
            let jobs: Vec<_> =
                Store::of_this_node().jobs_of(owner).ok()?.into_iter().flatten().collect();
            servers = servers::elsewhere(owner, &jobs, self.job.as_ref());
        }
        if matches!(self.why, Why::Asked | Why::NoJob) && servers.is_empty() {
            return None;
        }
        let place =
            self.label.as_ref().map_or("outside your jobs".into(), |job| format!("in job {job}"));
        let gpus = match comma_list(self.gpus.iter().map(|gpu| gpu.idx)) {
            list if list.is_empty() => "no GPU".into(),
            list => format!("GPU IDX {list}"),
        };
        let servers: String = servers.iter().map(|clause| format!("; {clause}")).collect();
        let how = match hears_client {
            true => format!("log in with `ssh -o SetEnv={}=JOB`", selector::VARIABLE),
            false => "run `gpuguard use JOB` and log in again".into(),
        };
        Some(printable(&format!(
            "gpuguard: you are {place} with {gpus}{servers}. For another job, see `gpuguard status` and {how}."
        )))
    }

    pub(super) fn label_of(job: &impl Named, step: Option<&str>) -> String {
        step.map_or(job.label(), |step| format!("{}, step {step},", job.label()))
    }
}
