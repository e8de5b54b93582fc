//! Which job a login goes to. Whatever the user says only selects among that user's own records.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use super::{Connection, OpenJob, Refusal, selector};
use crate::account::Account;
use crate::ids::JobId;
use crate::record::{JobRecord, now_ms};
use crate::settings::{NoJobPolicy, Settings};
use crate::slurm::callerid;
use crate::store::{Listing, StandingChoice, Store};

const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// A job tells its name with its first step, or the controller is asked for it a little later.
const NAMELESS_MS: u64 = 15_000;

#[derive(Debug, Clone, Copy, Default)]
pub struct Hints<'a> {
    /// The job that the user asks for. No other will do.
    pub wanted: Option<&'a str>,
    /// The id of the job that the client says it is in.
    pub calling_job: Option<&'a str>,
    /// Where the client can say nothing: its connection, by which the calling job may be found.
    pub connection: Option<Connection>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Why {
    Asked,
    CallingJob,
    StandingChoice,
    OnlyJob,
    NewestWithGpus,
    Newest,
    NoJob,
}

pub struct Choice {
    /// `None` for a login outside every job.
    pub job: Option<OpenJob>,
    pub step: Option<String>,
    pub why: Why,
    /// How many jobs the user has here.
    pub among: usize,
}

enum Miss {
    Final(Refusal),
    /// A job that is starting may change the answer.
    ForNow(Refusal),
}

struct Chooser<'a> {
    store: Store,
    account: &'a Account,
    settings: &'a Settings,
    hints: Hints<'a>,
    traced_caller: OnceCell<Option<String>>,
}

/// Waits for a job that is starting, but only where there is one.
pub fn choose(account: &Account, hints: Hints<'_>, settings: &Settings) -> Result<Choice, Refusal> {
    if hints.wanted.is_some_and(|wanted| wanted.len() > selector::MAX_BYTES) {
        let limit = selector::MAX_BYTES;
        return Err(Refusal::Request(format!("a job's id or name takes at most {limit} bytes.")));
    }
    let store = Store::of_this_node();
    let chooser = Chooser { store, account, settings, hints, traced_caller: OnceCell::new() };
    let deadline = Instant::now() + settings.start_wait();
    loop {
        let listing = chooser.store.listing(account.uid).map_err(Refusal::Damaged)?;
        let may_wait = Instant::now() < deadline;
        match chooser.among(&listing, may_wait) {
            Ok(choice) => return Ok(Choice { among: listing.jobs.len(), ..choice }),
            Err(Miss::ForNow(_)) if may_wait => std::thread::sleep(LOOK_AGAIN),
            Err(Miss::ForNow(refusal) | Miss::Final(refusal)) => return Err(refusal),
        }
    }
}

impl Chooser<'_> {
    fn among(&self, listing: &Listing, may_wait: bool) -> Result<Choice, Miss> {
        if let Some(wanted) = self.hints.wanted {
            return self.asked_for(wanted, listing);
        }
        if let Some(caller) = self.calling_job(listing) {
            if let Some(id) = listing.starting.iter().find(|id| may_wait && id.as_str() == caller) {
                return Err(Miss::ForNow(Refusal::Starting(id.clone())));
            }
            if let Some(job) = self.open_hinted(self.part_of(&caller, listing))? {
                return Ok(Choice::of(job, None, Why::CallingJob));
            }
        }
        if let Some(standing) = listing.standing_choice {
            if standing == StandingChoice::OUTSIDE_JOBS && self.admits_without_job() {
                return Ok(Choice::outside_jobs(Why::StandingChoice));
            }
            let entry = listing.jobs.iter().find(|job| standing.is_job(&job.id, job.started_ms));
            if let Some(job) = self.open_hinted(entry.and_then(|entry| self.record(&entry.id)))? {
                let step = job.record.steps.keys().find(|step| standing.is_step(step)).cloned();
                return Ok(Choice::of(job, step, Why::StandingChoice));
            }
        }
        match (self.newest(listing), listing.starting.first()) {
            (Err(refusal), Some(starting)) if refusal.means_no_job() => {
                if !may_wait && self.admits_without_job() {
                    return Ok(Choice::outside_jobs(Why::NoJob));
                }
                Err(Miss::ForNow(Refusal::Starting(starting.clone())))
            }
            (Err(refusal), None) if refusal.means_no_job() && self.admits_without_job() => {
                Ok(Choice::outside_jobs(Why::NoJob))
            }
            (outcome, _) => outcome.map_err(Miss::Final),
        }
    }

    fn asked_for(&self, wanted: &str, listing: &Listing) -> Result<Choice, Miss> {
        if selector::means_outside_jobs(wanted) {
            return match self.admits_without_job() {
                true => Ok(Choice::outside_jobs(Why::Asked)),
                false => Err(Miss::Final(Refusal::OnlyInJobs)),
            };
        }
        if let Some(id) = listing.starting.iter().find(|id| id.as_str() == wanted.trim()) {
            return Err(Miss::ForNow(Refusal::Starting(id.clone())));
        }
        let by_id = listing.jobs.iter().find(|job| job.id.as_str() == wanted);
        let (mut records, mut damage) = (Vec::new(), None);
        for entry in by_id.map_or(&listing.jobs[..], std::slice::from_ref) {
            match self.store.job(self.account.uid, &entry.id) {
                Ok(record) => records.extend(record),
                Err(error) => damage = Some(Refusal::Damaged(error)),
            }
        }
        let is_over = |job: &JobRecord| self.open(job.clone()).is_err_and(|why| why.means_no_job());
        let chosen = selector::select(&records, wanted, is_over).and_then(|(record, step)| {
            Ok(Choice::of(self.open(record.clone())?, step, Why::Asked))
        });
        let will_be_named = |job: &JobRecord| {
            job.name.is_none() && now_ms().saturating_sub(job.started_ms) < NAMELESS_MS
        };
        chosen.map_err(|refusal| {
            if !(matches!(refusal, Refusal::NotYours { .. }) || refusal.means_no_job()) {
                Miss::Final(refusal)
            } else if by_id.is_none()
                && (!listing.starting.is_empty() || records.iter().any(will_be_named))
            {
                Miss::ForNow(damage.unwrap_or(refusal))
            } else {
                Miss::Final(damage.unwrap_or(refusal))
            }
        })
    }

    fn calling_job(&self, listing: &Listing) -> Option<String> {
        let Some(connection) = self.hints.connection else {
            return self.hints.calling_job.map(str::to_owned);
        };
        if let Some(job) = listing.announced_for(connection.from.port()) {
            return Some(job.to_string());
        }
        // A job that is on this node alone has no process that could call from another.
        let may_have_called = connection.is_local()
            || !listing.starting.is_empty()
            || listing.jobs.iter().any(|job| job.spans_nodes);
        if listing.jobs.len() + listing.starting.len() < 2 || !may_have_called {
            return None;
        }

        self.traced_caller
            .get_or_init(|| callerid::ask(self.account, connection, self.settings.caller_wait()))
            .clone()
    }

    /// The job with this id, or this node's part of the heterogeneous job that has it.
    fn part_of(&self, caller: &str, listing: &Listing) -> Option<JobRecord> {
        if let Some(entry) = listing.jobs.iter().find(|job| job.id.as_str() == caller) {
            return self.record(&entry.id);
        }
        let is_part = |job: &JobRecord| {
            job.member.as_deref().and_then(|member| member.split_once('+')).map(|(whole, _)| whole)
                == Some(caller)
        };
        let spanning = listing.jobs.iter().filter(|job| job.spans_nodes);
        spanning.filter_map(|entry| self.record(&entry.id)).find(is_part)
    }

    /// The best job that can be entered. If none can, the reason is the best one's.
    fn newest(&self, listing: &Listing) -> Result<Choice, Refusal> {
        let (mut damage, mut first_refusal) = (None, None);
        for entry in &listing.jobs {
            match self.store.job(self.account.uid, &entry.id).map(|job| Some(self.open(job?))) {
                Ok(Some(Ok(job))) => {
                    damage.iter().for_each(|error| tracing::error!("{error}"));
                    let why = match listing.jobs.len() {
                        1 => Why::OnlyJob,
                        _ if entry.has_gpus => Why::NewestWithGpus,
                        _ => Why::Newest,
                    };
                    return Ok(Choice::of(job, None, why));
                }
                Ok(Some(Err(refusal))) if refusal.lets_another_job_serve() => {
                    first_refusal = first_refusal.or(Some(refusal));
                }
                Ok(Some(Err(refusal))) => return Err(refusal),
                Ok(None) => {}
                Err(error) => damage = Some(error),
            }
        }
        Err(damage.map(Refusal::Damaged).or(first_refusal).unwrap_or(Refusal::NoJob))
    }

    /// A hint that names no job which is running counts for nothing.
    fn open_hinted(&self, record: Option<JobRecord>) -> Result<Option<OpenJob>, Miss> {
        match record.map(|record| self.open(record)).transpose() {
            Err(refusal) if refusal.lets_another_job_serve() => Ok(None),
            outcome => outcome.map_err(Miss::Final),
        }
    }

    fn open(&self, record: JobRecord) -> Result<OpenJob, Refusal> {
        OpenJob::open(record, self.settings.stepd_timeout())
    }

    fn record(&self, id: &JobId) -> Option<JobRecord> {
        self.store.job(self.account.uid, id).ok().flatten()
    }

    fn admits_without_job(&self) -> bool {
        self.settings.no_job == NoJobPolicy::Admit
    }
}

impl Choice {
    fn of(job: OpenJob, step: Option<String>, why: Why) -> Self {
        Self { job: Some(job), step, why, among: 0 }
    }

    pub fn outside_jobs(why: Why) -> Self {
        Self { job: None, step: None, why, among: 0 }
    }
}

impl Why {
    pub fn word_for_log(self) -> &'static str {
        match self {
            Self::Asked => "asked",
            Self::CallingJob => "calling-job",
            Self::StandingChoice => "use",
            Self::OnlyJob => "only-job",
            Self::NewestWithGpus => "newest-with-gpus",
            Self::Newest => "newest",
            Self::NoJob => "no-job",
        }
    }
}
