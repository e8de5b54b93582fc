//! Which job a login goes to. Whatever the user says only selects among that user's own records.
//! It has no effects of its own: all that it learns comes through [`Chooser`].

use gpuguard_core::store::Listing;
use gpuguard_core::{Dialect, JobId, JobRecord, Result, SavedChoice};
use gpuguard_root::job::Failure::Damaged;

use crate::{Connection, Refusal, selector};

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
    SavedChoice,
    OnlyJob,
    NewestWithGpus,
    Newest,
    NoJob,
}

pub struct Choice {
    /// `None` for a login outside every job.
    pub job: Option<JobRecord>,
    pub step: Option<String>,
    pub why: Why,
    /// How many jobs the user has here.
    pub among: usize,
}

pub enum Miss {
    Final(Refusal),
    /// A job that is starting may change the answer.
    ForNow(Refusal),
}

/// What costs too much to learn of every job beforehand.
pub trait Jobs {
    fn record(&self, id: &JobId) -> Result<Option<JobRecord>>;
    /// Whether root would let the login in. The job that passed last is the one that it can enter.
    fn check(&self, id: &JobId) -> Result<(), Refusal>;
    fn traced_caller(&self, connection: Connection) -> Option<String>;
}

pub struct Chooser<'a> {
    pub listing: &'a Listing,
    pub jobs: &'a dyn Jobs,
    pub hints: Hints<'a>,
    pub dialect: &'a Dialect,
    pub admits_without_job: bool,
    /// Whether there is time left to wait for a job that is starting.
    pub may_wait: bool,
    pub now_ms: u64,
}

impl Chooser<'_> {
    pub fn choose(&self) -> Result<Choice, Miss> {
        let choice =
            self.hints.wanted.map_or_else(|| self.unasked(), |typed| self.asked_for(typed));
        Ok(Choice { among: self.listing.jobs.len(), ..choice? })
    }

    fn unasked(&self) -> Result<Choice, Miss> {
        let Listing { jobs, starting, saved_choice, .. } = self.listing;
        if let Some(caller) = self.calling_job() {
            if let Some(id) = starting.iter().find(|id| self.may_wait && id.as_str() == caller) {
                return Err(Miss::ForNow(Refusal::Starting(id.clone())));
            }
            if let Some(job) = self.if_running(self.part_of(&caller))? {
                return Ok(Choice::of(job, None, Why::CallingJob));
            }
        }
        if let Some(saved) = *saved_choice {
            if saved == SavedChoice::OUTSIDE_JOBS && self.admits_without_job {
                return Ok(Choice::outside_jobs(Why::SavedChoice));
            }
            let entry = jobs.iter().find(|job| saved.is_job(&job.id, job.started_ms));
            if let Some(job) = self.if_running(entry.and_then(|entry| self.record(&entry.id)))? {
                let step = job.steps.keys().find(|step| saved.is_step(step)).cloned();
                return Ok(Choice::of(job, step, Why::SavedChoice));
            }
        }
        match (self.newest(), starting.first()) {
            (Err(refusal), Some(starting))
                if refusal.means_no_job() && (self.may_wait || !self.admits_without_job) =>
            {
                Err(Miss::ForNow(Refusal::Starting(starting.clone())))
            }
            (Err(refusal), _) if refusal.means_no_job() && self.admits_without_job => {
                Ok(Choice::outside_jobs(Why::NoJob))
            }
            (outcome, _) => outcome.map_err(Miss::Final),
        }
    }

    fn asked_for(&self, wanted: &str) -> Result<Choice, Miss> {
        let Listing { jobs, starting, .. } = self.listing;
        if selector::means_outside_jobs(wanted) {
            let outside = self.admits_without_job.then(|| Choice::outside_jobs(Why::Asked));
            return outside.ok_or(Miss::Final(Refusal::OnlyInJobs));
        }
        if let Some(id) = starting.iter().find(|id| id.as_str() == wanted.trim()) {
            return Err(Miss::ForNow(Refusal::Starting(id.clone())));
        }
        let by_id = jobs.iter().find(|job| job.id.as_str() == wanted);
        let (mut records, mut damage) = (Vec::new(), None);
        for entry in by_id.map_or(&jobs[..], std::slice::from_ref) {
            match self.jobs.record(&entry.id) {
                Ok(record) => records.extend(record),
                Err(error) => damage = Some(Damaged(error).into()),
            }
        }
        let is_over = |job: &JobRecord| match self.jobs.check(&job.id) {
            Err(why) if why.lets_another_job_serve() => Ok(why.means_no_job()),
            checked => checked.map(|()| false),
        };
        let chosen =
            selector::select(&records, wanted, self.dialect, is_over).and_then(|(job, step)| {
                self.jobs.check(&job.id).map(|()| Choice::of(job.clone(), step, Why::Asked))
            });
        let will_be_named = |job: &JobRecord| {
            job.name.is_none() && self.now_ms.saturating_sub(job.started_ms) < NAMELESS_MS
        };
        chosen.map_err(|refusal| {
            if !(matches!(refusal, Refusal::NotYours { .. }) || refusal.means_no_job()) {
                Miss::Final(refusal)
            } else if by_id.is_none() && (!starting.is_empty() || records.iter().any(will_be_named))
            {
                Miss::ForNow(damage.unwrap_or(refusal))
            } else {
                Miss::Final(damage.unwrap_or(refusal))
            }
        })
    }

    fn calling_job(&self) -> Option<String> {
        let Listing { jobs, starting, .. } = self.listing;
        let Some(connection) = self.hints.connection else {
            return self.hints.calling_job.map(str::to_owned);
        };
        if let Some(job) = self.listing.announced_for(connection.from.port(), self.now_ms) {
            return Some(job.to_string());
        }
        // A job that is on this node alone has no process that could call from another.
        let may_have_called =
            connection.is_local() || !starting.is_empty() || jobs.iter().any(|job| job.spans_nodes);
        let is_worth_asking = jobs.len() + starting.len() > 1 && may_have_called;
        is_worth_asking.then(|| self.jobs.traced_caller(connection)).flatten()
    }

    /// The job with this id, or this node's part of the heterogeneous job that has it.
    fn part_of(&self, caller: &str) -> Option<JobRecord> {
        if let Some(entry) = self.listing.jobs.iter().find(|job| job.id.as_str() == caller) {
            return self.record(&entry.id);
        }
        let is_part = |job: &JobRecord| {
            job.member.as_deref().and_then(|member| member.split_once('+')).map(|(whole, _)| whole)
                == Some(caller)
        };
        let spanning = self.listing.jobs.iter().filter(|job| job.spans_nodes);
        spanning.filter_map(|entry| self.record(&entry.id)).find(is_part)
    }

    /// The best job that can be entered. If none can, the reason is the best one's.
    fn newest(&self) -> Result<Choice, Refusal> {
        let (mut damage, mut first_refusal) = (None, None);
        for entry in &self.listing.jobs {
            let record = self.jobs.record(&entry.id).map_err(|error| damage = Some(error));
            let Ok(Some(job)) = record else { continue };
            match self.jobs.check(&job.id) {
                Ok(()) => {
                    damage.iter().for_each(|error| log::error!("{error}"));
                    let why = match self.listing.jobs.len() {
                        1 => Why::OnlyJob,
                        _ if entry.has_gpus => Why::NewestWithGpus,
                        _ => Why::Newest,
                    };
                    return Ok(Choice::of(job, None, why));
                }
                Err(why) if why.lets_another_job_serve() => {
                    first_refusal = first_refusal.or(Some(why))
                }
                Err(refusal) => return Err(refusal),
            }
        }
        Err(damage.map(|error| Damaged(error).into()).or(first_refusal).unwrap_or(Refusal::NoJob))
    }

    /// A hint that names no job which is running counts for nothing.
    fn if_running(&self, record: Option<JobRecord>) -> Result<Option<JobRecord>, Miss> {
        match record.map(|job| self.jobs.check(&job.id).map(|()| job)).transpose() {
            Err(refusal) if refusal.lets_another_job_serve() => Ok(None),
            outcome => outcome.map_err(Miss::Final),
        }
    }

    fn record(&self, id: &JobId) -> Option<JobRecord> {
        self.jobs.record(id).ok().flatten()
    }
}

impl Choice {
    fn of(job: JobRecord, step: Option<String>, why: Why) -> Self {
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
            Self::SavedChoice => "use",
            Self::OnlyJob => "only-job",
            Self::NewestWithGpus => "newest-with-gpus",
            Self::Newest => "newest",
            Self::NoJob => "no-job",
        }
    }
}

#[cfg(test)]
mod tests;
