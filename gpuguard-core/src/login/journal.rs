//! The one line that each login leaves in the log. docs/troubleshooting.md gives its fields.

use std::ffi::OsString;
use std::net::IpAddr;

use super::{Choice, Hints, Placement, Refusal, Why, choose};
use crate::account::Account;
use crate::gpu::Gpu;
use crate::ids::{JobId, comma_list};
use crate::settings::Settings;

pub struct Visitor {
    pub user: OsString,
    /// `None` for a login that comes from this node's own shell.
    pub source: Option<IpAddr>,
}

impl Visitor {
    pub fn admitted(&self, placement: &Placement) {
        self.entering("admitted", placement.job.as_ref(), placement.why, &placement.gpus);
    }

    pub fn refused(&self, refusal: &Refusal) {
        self.turned_away("refused", refusal);
    }

    /// Logs what would become of the login, and changes nothing.
    pub fn audit(&self, account: &Account, hints: Hints<'_>, settings: &Settings) {
        match choose(account, hints, settings) {
            Ok(Choice { job: Some(job), why, .. }) => {
                self.entering("would-admit", Some(&job.record.id), why, &job.record.gpus);
            }
            Ok(Choice { job: None, why, .. }) => self.entering("would-admit", None, why, &[]),
            Err(refusal) => self.turned_away("would-refuse", &refusal),
        }
    }

    fn entering(&self, outcome: &str, job: Option<&JobId>, why: Why, gpus: &[Gpu]) {
        let (job, why) = (job.map_or("none", JobId::as_str), why.word_for_log());
        let gpus = comma_list(gpus.iter().map(|gpu| gpu.idx));
        tracing::info!(%outcome, user = ?self.user, source = %self.source(), %job, %why, gpus);
    }

    fn turned_away(&self, outcome: &str, refusal: &Refusal) {
        let (user, source, reason) = (&self.user, self.source(), refusal.to_string());
        match refusal.cause() {
            Some(cause) => tracing::error!(%outcome, ?user, %source, reason, cause = cause.0),
            None => tracing::warn!(%outcome, ?user, %source, reason),
        }
    }

    fn source(&self) -> String {
        self.source.map_or("local".into(), |address| address.to_string())
    }
}
