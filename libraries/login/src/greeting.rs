//! The one line that an interactive login gets where its user has several jobs.

use gpuguard_core::{Store, printable};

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
        if self.why == Why::NoJob && servers.is_empty() {
            return None;
        }
        let servers: String = servers.iter().map(|clause| format!("; {clause}")).collect();
        let told = format!("gpuguard: you are {}{servers}.", self.place);
        let how = match hears_client {
            _ if self.why == Why::Asked => return Some(printable(&told)),
            true => format!("log in with `ssh -o SetEnv={}=JOB`", selector::VARIABLE),
            false => "run `gpuguard use JOB` and log in again".into(),
        };
        Some(printable(&format!("{told} For another job, see `gpuguard status` and {how}.")))
    }
}
