//! The one line that each login leaves in the log. docs/troubleshooting.md gives its fields.

use std::ffi::OsString;
use std::net::IpAddr;

use gpuguard_core::{Dialect, Gpu, JobId, comma_list};

use crate::{Choice, Placement, Refusal, Why};

pub struct Visitor {
    pub user: OsString,
    /// `None` for a login that comes from this node's own shell.
    pub source: Option<IpAddr>,
    pub dialect: &'static Dialect,
}

impl Visitor {
    /// The line to log once nothing can refuse the login any more.
    pub fn admitted(&self, placement: &Placement) -> String {
        self.entering("admitted", placement.job.as_ref(), placement.why, &placement.gpus)
    }

    pub fn refused(&self, refusal: &Refusal) {
        self.turned_away("refused", refusal);
    }

    /// Logs what would become of the login.
    pub fn audited(&self, outcome: Result<Choice, Refusal>) {
        match outcome {
            Ok(Choice { job, why, .. }) => {
                let (id, gpus) = job.map(|job| (job.id, job.gpus)).unzip();
                let gpus = gpus.unwrap_or_default();
                log::info!("{}", self.entering("would-admit", id.as_ref(), why, &gpus));
            }
            Err(refusal) => self.turned_away("would-refuse", &refusal),
        }
    }

    fn entering(&self, outcome: &str, job: Option<&JobId>, why: Why, gpus: &[Gpu]) -> String {
        let (job, why) = (job.map_or("none", JobId::as_str), why.word_for_log());
        let gpus = comma_list(gpus.iter().map(|gpu| gpu.idx));
        format!("{} job={job} why={why} gpus={gpus:?}", self.opening(outcome))
    }

    fn turned_away(&self, outcome: &str, refusal: &Refusal) {
        let line = format!("{} reason={:?}", self.opening(outcome), refusal.reason(self.dialect));
        match refusal.cause() {
            Some(cause) => log::error!("{line} cause={:?}", cause.0),
            None => log::warn!("{line}"),
        }
    }

    fn opening(&self, outcome: &str) -> String {
        let source = self.source.map_or("local".into(), |address| address.to_string());
        format!("outcome={outcome} user={:?} source={source}", self.user)
    }
}
