//! One user's jobs at a glance, so that a login opens only the record that it needs.
//!
//! The records' names are the truth. The index spares opening them, and only ever orders them:
//! without it, a login beside a hundred jobs would parse a hundred records.

use std::cmp::Reverse;

use gpuguard_root::root_owned::RootOwned;
use serde::{Deserialize, Serialize};

use super::saved_choice::SavedChoice;
use super::{INDEX, Store, files, id_in_marker, id_in_name, read_record};
use crate::error::Result;
use crate::ids::{JobId, Uid};
use crate::record::{JobRecord, now_ms};

const MAX_ANNOUNCEMENTS: usize = 32;
/// sshd's default `LoginGraceTime`.
const ANNOUNCEMENT_LIFE_MS: u64 = 120_000;

#[derive(Debug, Default)]
pub struct Listing {
    /// Best first: those with GPUs before those without, and the newer first.
    pub jobs: Vec<Entry>,
    /// Jobs that are on their way, and have no record yet.
    pub starting: Vec<JobId>,
    pub saved_choice: Option<SavedChoice>,
    pub announcements: Vec<Announcement>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Row", into = "Row")]
pub struct Entry {
    pub id: JobId,
    pub started_ms: u64,
    pub has_gpus: bool,
    pub spans_nodes: bool,
}

/// Without field names, a hundred entries are read in half the time.
type Row = (JobId, u64, bool, bool);

/// A step of `job` said that a connection from this TCP port is meant for it. The port is all of a
/// connection that both the client and PAM know, since PAM runs before a client's variables arrive.
#[derive(Debug, Serialize, Deserialize)]
pub struct Announcement {
    pub job: JobId,
    pub port: u16,
    pub at_ms: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Index {
    jobs: Vec<Entry>,
    announcements: Vec<Announcement>,
}

impl Store {
    pub fn listing(&self, owner: Uid) -> Result<Listing> {
        self.directory_of(owner)?.map_or(Ok(Listing::default()), |jobs| Listing::of(&jobs, owner))
    }
}

impl Listing {
    pub(super) fn of(directory: &RootOwned, owner: Uid) -> Result<Self> {
        let names = files::names(directory)?;
        let mut ids: Vec<JobId> = names.iter().filter_map(|name| id_in_name(name)).collect();
        ids.sort_unstable();
        let Index { mut jobs, announcements } =
            files::read(directory, INDEX).ok().flatten().unwrap_or_default();
        jobs.retain(|entry| ids.binary_search(&entry.id).is_ok());
        if jobs.len() != ids.len() {
            let from_record = |id: &JobId| match read_record(directory, owner, id) {
                Ok(Some(record)) => Entry::of(&record),
                // It goes last, and whoever gets to it learns what is wrong.
                _ => (id.clone(), 0, false, false).into(),
            };
            jobs = ids.iter().map(from_record).collect();
            sort(&mut jobs);
        }
        let starting = names.iter().filter_map(|name| id_in_marker(name));
        Ok(Self {
            starting: starting.filter(|id| ids.binary_search(id).is_err()).collect(),
            saved_choice: SavedChoice::read(directory),
            jobs,
            announcements,
        })
    }

    pub fn announced_for(&self, port: u16, now_ms: u64) -> Option<&JobId> {
        let is_fresh = |at_ms: u64| now_ms.saturating_sub(at_ms) < ANNOUNCEMENT_LIFE_MS;
        let mut newest_first = self.announcements.iter().rev();
        newest_first.find(|said| said.port == port && is_fresh(said.at_ms)).map(|said| &said.job)
    }

    pub(super) fn index_with(mut self, record: &JobRecord) -> Index {
        self.jobs.retain(|entry| entry.id != record.id);
        self.jobs.push(Entry::of(record));
        sort(&mut self.jobs);
        Index { jobs: self.jobs, announcements: self.announcements }
    }

    pub(super) fn index_announcing(mut self, job: &JobId, port: u16) -> Index {
        self.announcements.push(Announcement { job: job.clone(), port, at_ms: now_ms() });
        self.announcements.drain(..self.announcements.len().saturating_sub(MAX_ANNOUNCEMENTS));
        Index { jobs: self.jobs, announcements: self.announcements }
    }
}

fn sort(jobs: &mut [Entry]) {
    jobs.sort_by_cached_key(|job| {
        Reverse((job.has_gpus, job.started_ms, job.id.as_str().len(), job.id.clone()))
    });
}

impl Entry {
    pub fn of(record: &JobRecord) -> Self {
        (record.id.clone(), record.started_ms, !record.gpus.is_empty(), record.spans_nodes).into()
    }
}

impl From<Row> for Entry {
    fn from((id, started_ms, has_gpus, spans_nodes): Row) -> Self {
        Self { id, started_ms, has_gpus, spans_nodes }
    }
}

impl From<Entry> for Row {
    fn from(entry: Entry) -> Self {
        (entry.id, entry.started_ms, entry.has_gpus, entry.spans_nodes)
    }
}
