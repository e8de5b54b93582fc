//! The files under /run/gpuguard.
//!
//! ```text
//! inventory.json        the node's GPUs
//! learning              there while the scheduler is finding them out
//! jobs/UID/JOB.json     the records; the owner may read them, through an ACL
//! jobs/UID/.index.json  their order
//! jobs/UID/.JOB.starting  a job that will soon have a record
//! jobs/UID/.choice      the user's saved choice
//! notes/                root's alone: what one run of a program leaves for the next
//! private/              root's alone: locks, and what the prolog leaves for the job
//! ```

pub mod files;
mod listing;
mod lock;
mod saved_choice;

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use gpuguard_root::record::{STORE, STORE_RULES};
use gpuguard_root::root_owned::{RootOwned, Rules};
use serde::{Deserialize, Serialize};

use files::{Readers, grant, names, read, remove, replace};
pub use listing::{Announcement, Entry, Listing};
pub use lock::Lock;
pub use saved_choice::SavedChoice;

use crate::error::{Context, Result};
use crate::fail;
use crate::gpu::Inventory;
use crate::ids::{IdxSet, JobId, Uid};
use crate::record::JobRecord;

const INDEX: &str = ".index.json";
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LEARNING: &str = "learning";
/// Longer than a daemon takes to give up. An older marker is that of one which was killed.
const LEARNING_LIFE: Duration = Duration::from_secs(180);
const INVENTORY: &str = "inventory.json";

pub struct Store {
    root: PathBuf,
    rules: Rules,
}

/// What the prolog saw, for the process that will publish the job's record.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub gpus: IdxSet,
    /// `CUDA_VISIBLE_DEVICES` for those GPUs, which names MIG instances by UUID.
    pub visible: String,
    /// The job's place in a heterogeneous job.
    #[serde(default)]
    pub member: Option<String>,
    #[serde(default)]
    pub ends_ms: Option<u64>,
}

impl Store {
    pub fn of_this_node() -> Self {
        Self { root: STORE.into(), rules: STORE_RULES }
    }

    /// Each of `owner`'s records, or what is wrong with it, in the order in which logins prefer them.
    pub fn jobs_of(&self, owner: Uid) -> Result<Vec<Result<JobRecord>>> {
        let Some(directory) = self.directory_of(owner)? else { return Ok(Vec::new()) };
        let jobs = Listing::of(&directory, owner)?.jobs;
        let read = |job: &Entry| read_record(&directory, owner, &job.id).transpose();
        Ok(jobs.iter().filter_map(read).collect())
    }

    pub fn job(&self, owner: Uid, id: &JobId) -> Result<Option<JobRecord>> {
        self.directory_of(owner)?.map_or(Ok(None), |directory| read_record(&directory, owner, id))
    }

    /// Those of `owner`'s records that can be read.
    pub fn readable_jobs_of(&self, owner: Uid) -> Result<Vec<JobRecord>> {
        Ok(self.jobs_of(owner)?.into_iter().flatten().collect())
    }

    /// Everybody's. A user whose directory cannot be read has none.
    pub fn readable_jobs(&self) -> Result<Vec<JobRecord>> {
        let of_owner = |owner| self.readable_jobs_of(owner).unwrap_or_default();
        Ok(self.owners()?.into_iter().flat_map(of_owner).collect())
    }

    /// The users who have records.
    pub fn owners(&self) -> Result<Vec<Uid>> {
        let names = self.open(&["jobs"])?.as_ref().map(names).transpose()?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| name.parse().ok().map(Uid)).collect())
    }

    /// The right to change `owner`'s records. Readers need none, since files are replaced whole.
    pub fn lock(&self, owner: Uid) -> Result<OwnersRecords<'_>> {
        Ok(OwnersRecords { _lock: self.lock_named(&owner.to_string())?, store: self, owner })
    }

    /// The lock files are out of the users' reach, since a reader could hold the lock for ever.
    pub fn lock_named(&self, name: &str) -> Result<Lock> {
        let path = self.make_directory("private", Readers::Root)?.join(format!("{name}.lock"));
        Lock::take(&path, LOCK_PATIENCE).cannot_at("lock", &path)
    }

    /// Gives what the note said before, which is empty for a new one.
    pub fn replace_note(&self, name: &str, text: &str) -> Result<String> {
        let path = self.make_directory("notes", Readers::Root)?.join(name);
        let before = std::fs::read_to_string(&path).unwrap_or_default();
        std::fs::write(&path, text).cannot_at("write", &path).map(|()| before)
    }

    pub fn take_note(&self, name: &str) -> Option<String> {
        let path = self.root.join("notes").join(name);
        std::fs::read_to_string(&path).ok().inspect(|_| drop(remove(&path)))
    }

    pub fn inventory(&self) -> Result<Option<Inventory>> {
        self.open(&[])?.map_or(Ok(None), |root| read(&root, INVENTORY))
    }

    pub fn inventory_path(&self) -> PathBuf {
        self.root.join(INVENTORY)
    }

    pub fn put_inventory(&self, inventory: &Inventory) -> Result<()> {
        let root = self.make_directory("", Readers::Everyone)?;
        replace(&root, INVENTORY, inventory, Readers::Everyone)
    }

    pub fn forget_inventory(&self) -> Result<()> {
        remove(&self.inventory_path())
    }

    /// Removes the inventory, since an older map could name somebody else's card.
    pub fn begin_learning(&self) -> Result<()> {
        let marked = self.make_directory("", Readers::Everyone).and_then(|root| {
            File::create(root.join(LEARNING)).cannot_at("create", root.join(LEARNING))
        });
        self.forget_inventory().and(marked.map(drop))
    }

    pub fn end_learning(&self) -> Result<()> {
        remove(&self.root.join(LEARNING))
    }

    pub fn is_learning(&self) -> bool {
        let since = std::fs::metadata(self.root.join(LEARNING)).and_then(|file| file.modified());
        since.is_ok_and(|since| since.elapsed().unwrap_or_default() < LEARNING_LIFE)
    }

    pub fn wait_while_learning(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.is_learning() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    /// When a job on this node last began or ended, or one of `owner`'s began or ended a step.
    pub fn last_activity(&self, owner: Uid) -> Option<SystemTime> {
        let changed = |name: &str| std::fs::metadata(self.root.join(name)).ok()?.modified().ok();
        changed("private").max(changed(&format!("jobs/{owner}")))
    }

    pub fn is_starting(&self, owner: Uid, id: &JobId) -> bool {
        self.marker_path(owner, id).exists()
    }

    pub fn unmark_starting(&self, owner: Uid, id: &JobId) -> Result<()> {
        remove(&self.marker_path(owner, id))
    }

    fn marker_path(&self, owner: Uid, id: &JobId) -> PathBuf {
        self.root.join(format!("jobs/{owner}/{}", marker_name(id)))
    }

    pub fn put_handover(&self, id: &JobId, handover: &Handover) -> Result<()> {
        // If the write fails, the GPUs from before a requeue must not be what is left.
        self.take_handover(id).ok();
        let private = self.make_directory("private", Readers::Root)?;
        replace(&private, &file_name(id), handover, Readers::Root)
    }

    pub fn take_handover(&self, id: &JobId) -> Result<Option<Handover>> {
        let Some(private) = self.open(&["private"])? else { return Ok(None) };
        let handover = read(&private, &file_name(id));
        remove(&private.path.join(file_name(id)))?;
        handover
    }

    pub fn clear_handovers(&self) -> Result<()> {
        let Some(private) = self.open(&["private"])? else { return Ok(()) };
        let mut handovers = names(&private)?.into_iter().filter(|name| id_in_name(name).is_some());
        handovers.try_for_each(|name| remove(&private.path.join(name)))
    }

    fn directory_of(&self, owner: Uid) -> Result<Option<RootOwned>> {
        self.open(&["jobs", &owner.to_string()])
    }

    fn open(&self, components: &[&str]) -> Result<Option<RootOwned>> {
        let root = RootOwned::open(&self.root, self.rules)?;
        root.map_or(Ok(None), |root| root.below(components))
    }

    /// Makes what is missing of `relative`, and refuses what is there but is not root's alone.
    fn make_directory(&self, relative: &str, readers: Readers) -> Result<PathBuf> {
        let components: Vec<&str> = relative.split_terminator('/').collect();
        if let Some(directory) = self.open(&components)? {
            return Ok(directory.path);
        }
        let path = match components.split_last() {
            Some((name, parent)) => {
                self.make_directory(&parent.join("/"), Readers::Everyone)?.join(name)
            }
            None => self.root.clone(),
        };
        DirBuilder::new().recursive(true).mode(0o700).create(&path).cannot_at("create", &path)?;
        File::open(&path)
            .and_then(|directory| grant(&directory, readers, 0o5))
            .cannot_at("set up", &path)?;
        Ok(path)
    }
}

pub struct OwnersRecords<'a> {
    store: &'a Store,
    owner: Uid,
    _lock: Lock,
}

impl OwnersRecords<'_> {
    pub fn put(&self, record: &JobRecord) -> Result<()> {
        let directory = self.directory()?;
        let index = self.store.listing(self.owner)?.index_with(record);
        // Logins can do without these two, so the record is written whatever becomes of them.
        saved_choice::provide(&directory, self.owner)
            .and(replace(&directory, INDEX, &index, self.readers()))
            .unwrap_or_else(|error| log::error!("{error}"));
        replace(&directory, &file_name(&record.id), record, self.readers())
    }

    /// Gives `false` where the job has no record.
    pub fn update(&self, id: &JobId, change: impl FnOnce(&mut JobRecord)) -> Result<bool> {
        let Some(mut record) = self.store.job(self.owner, id)? else { return Ok(false) };
        change(&mut record);
        replace(&self.directory()?, &file_name(id), &record, self.readers()).map(|()| true)
    }

    /// Lets logins wait for the job's record.
    pub fn mark_starting(&self, id: &JobId) -> Result<()> {
        let path = self.directory()?.join(marker_name(id));
        let marker = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        marker.cannot_at("create", &path).map(drop)
    }

    pub fn announce(&self, id: &JobId, port: u16) -> Result<()> {
        let index = self.store.listing(self.owner)?.index_announcing(id, port);
        replace(&self.directory()?, INDEX, &index, self.readers())
    }

    pub fn remove_record(&self, id: &JobId) -> Result<()> {
        let Some(directory) = self.store.directory_of(self.owner)? else { return Ok(()) };
        remove(&directory.path.join(file_name(id)))
    }

    /// Removes what there is, readable or not, of every job that `keep` turns down.
    pub fn retain(&self, keep: impl Fn(&JobId) -> bool) -> Result<()> {
        let Some(directory) = self.store.directory_of(self.owner)? else { return Ok(()) };
        let (mut others, mut any_kept) = (Vec::new(), false);
        for name in names(&directory)? {
            match id_in_name(&name).or_else(|| id_in_marker(&name)) {
                Some(id) if keep(&id) => any_kept = true,
                Some(_) => remove(&directory.path.join(name))?,
                None => others.push(directory.path.join(name)),
            }
        }
        if !any_kept {
            others.iter().try_for_each(|path| remove(path))?;
            std::fs::remove_dir(&directory.path).cannot_at("remove", &directory.path)?;
        }
        Ok(())
    }

    fn directory(&self) -> Result<PathBuf> {
        self.store.make_directory(&format!("jobs/{}", self.owner), self.readers())
    }

    fn readers(&self) -> Readers {
        Readers::RootAnd(self.owner)
    }
}

fn file_name(id: &JobId) -> String {
    format!("{id}.json")
}

fn id_in_name(name: &str) -> Option<JobId> {
    name.strip_suffix(".json")?.to_owned().try_into().ok()
}

fn marker_name(id: &JobId) -> String {
    format!(".{id}.starting")
}

fn id_in_marker(name: &str) -> Option<JobId> {
    name.strip_prefix('.')?.strip_suffix(".starting")?.to_owned().try_into().ok()
}

fn read_record(directory: &RootOwned, owner: Uid, id: &JobId) -> Result<Option<JobRecord>> {
    let name = file_name(id);
    match read::<JobRecord>(directory, &name)? {
        Some(record) if record.owner != owner || record.id != *id => {
            fail!("{} describes another job", directory.path.join(name).display())
        }
        record => Ok(record),
    }
}

#[cfg(test)]
mod tests;
