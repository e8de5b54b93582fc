//! The one line that an interactive login gets when there was something to choose.

use gpuguard_core::ids::comma_list;
use gpuguard_core::store::Store;
use gpuguard_core::text::printable;

use crate::{Login, Placement, Why, selector, servers};

/// Each job's record is read to look for servers, which a login should not pay for hundreds of.
const MAX_JOBS_SEARCHED: usize = 16;

impl Placement {
    /// `hears_client` tells whether a client's variables arrive in this mode.
    pub fn greeting(&self, login: &Login<'_>, hears_client: bool) -> Option<String> {
        if self.among <= usize::from(self.job.is_some()) {
            return None;
        }
        let mut servers = Vec::new();
        if self.among <= MAX_JOBS_SEARCHED {
            let owner = login.account.uid;
            let jobs = Store::of_this_node().readable_jobs_of(owner).ok()?;
            servers = servers::elsewhere(owner, &jobs, self.job.as_ref(), login.dialect);
        }
        if matches!(self.why, Why::Asked | Why::NoJob) && servers.is_empty() {
            return None;
        }
        let place = &self.place;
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
}
