//! The files under /run/gpuguard.
//!
//! ```text
//! inventory.json        the node's GPUs
//! jobs/UID/JOB.json     the records; the owner may read them, through an ACL
//! private/              root's alone: locks, and what the prolog leaves for the job
//! ```

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result, if_present};
use crate::fail;
use crate::gpu::Inventory;
use crate::ids::{IdxSet, JobId, Uid};
use crate::record::{FORMAT, JobRecord};
use crate::trusted::{Links, TrustedDir};

const MAX_FILE_BYTES: u64 = 1 << 20;
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const INVENTORY: &str = "inventory.json";

pub struct Store {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// What the prolog saw, for the process that will publish the job's record.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub gpus: IdxSet,
    /// `CUDA_VISIBLE_DEVICES` for those GPUs, which names MIG instances by UUID.
    pub visible: String,
}

#[derive(Clone, Copy)]
enum Readers {
    Root,
    RootAnd(Uid),
    Everyone,
}

impl Store {
    pub fn of_this_node() -> Self {
        Self { root: "/run/gpuguard".into() }
    }

    /// Each of `owner`'s records, or what is wrong with it.
    pub fn jobs_of(&self, owner: Uid) -> Result<Vec<Result<JobRecord>>> {
        let Some(directory) = self.open(&["jobs", &owner.to_string()])? else {
            return Ok(Vec::new());
        };
        let names = directory.names()?;
        Ok(names
            .iter()
            .filter_map(|name| read_record(&directory, owner, name).transpose())
            .collect())
    }

    pub fn job(&self, owner: Uid, id: &JobId) -> Result<Option<JobRecord>> {
        match self.open(&["jobs", &owner.to_string()])? {
            Some(directory) => read_record(&directory, owner, &file_name(id)),
            None => Ok(None),
        }
    }

    /// The users who have records.
    pub fn owners(&self) -> Result<Vec<Uid>> {
        let names = self.open(&["jobs"])?.map(|jobs| jobs.names()).transpose()?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| name.parse().ok().map(Uid)).collect())
    }

    /// The right to change `owner`'s records. Readers need none, since files are replaced whole.
    pub fn lock(&self, owner: Uid) -> Result<OwnersRecords<'_>> {
        Ok(OwnersRecords { _lock: self.lock_named(&owner.to_string())?, store: self, owner })
    }

    /// The lock files are out of the users' reach, since a reader could hold the lock for ever.
    pub fn lock_named(&self, name: &str) -> Result<Lock> {
        let path = self.make_directory("private", Readers::Root)?.join(format!("{name}.lock"));
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        let file = file.cannot_at("open", &path)?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Err(error) = file.try_lock() {
            if Instant::now() > deadline {
                return Err(error).cannot_at("lock", &path);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(Lock(file))
    }

    pub fn inventory(&self) -> Result<Option<Inventory>> {
        self.open(&[])?.map_or(Ok(None), |root| read(&root, INVENTORY))
    }

    pub fn put_inventory(&self, inventory: &Inventory) -> Result<()> {
        replace(
            &self.make_directory("", Readers::Everyone)?,
            INVENTORY,
            inventory,
            Readers::Everyone,
        )
    }

    pub fn remove_inventory(&self) -> Result<()> {
        remove(&self.root.join(INVENTORY))
    }

    pub fn put_handover(&self, id: &JobId, handover: &Handover) -> Result<()> {
        // If the write fails, the GPUs from before a requeue must not be what is left.
        self.take_handover(id).ok();
        replace(
            &self.make_directory("private", Readers::Root)?,
            &file_name(id),
            handover,
            Readers::Root,
        )
    }

    pub fn take_handover(&self, id: &JobId) -> Result<Option<Handover>> {
        let Some(private) = self.open(&["private"])? else { return Ok(None) };
        let handover = read(&private, &file_name(id));
        remove(&private.path().join(file_name(id)))?;
        handover
    }

    pub fn clear_handovers(&self) -> Result<()> {
        let Some(private) = self.open(&["private"])? else { return Ok(()) };
        let names = private.names()?;
        names
            .iter()
            .filter(|name| name.ends_with(".json"))
            .try_for_each(|name| remove(&private.path().join(name)))
    }

    fn open(&self, components: &[&str]) -> Result<Option<TrustedDir>> {
        let root = TrustedDir::open(&self.root, Links::Refuse)?;
        components
            .iter()
            .try_fold(root, |parent, name| parent.map_or(Ok(None), |parent| parent.child(name)))
    }

    /// Makes what is missing of `relative`, and refuses what is there but is not root's alone.
    fn make_directory(&self, relative: &str, readers: Readers) -> Result<PathBuf> {
        let components: Vec<&str> = relative.split_terminator('/').collect();
        if let Some(directory) = self.open(&components)? {
            return Ok(directory.path().to_owned());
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

pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: the host may have forked, and its child shares the lock.
        let _ = self.0.unlock();
    }
}

pub struct OwnersRecords<'a> {
    store: &'a Store,
    owner: Uid,
    _lock: Lock,
}

impl OwnersRecords<'_> {
    pub fn put(&self, record: &JobRecord) -> Result<()> {
        let readers = Readers::RootAnd(self.owner);
        let directory = self.store.make_directory(&format!("jobs/{}", self.owner), readers)?;
        replace(&directory, &file_name(&record.id), record, readers)
    }

    /// Gives `false` where the job has no record.
    pub fn update(&self, id: &JobId, change: impl FnOnce(&mut JobRecord)) -> Result<bool> {
        let Some(mut record) = self.store.job(self.owner, id)? else { return Ok(false) };
        change(&mut record);
        self.put(&record).map(|()| true)
    }

    /// Removes every record, readable or not, whose job `keep` turns down.
    pub fn retain(&self, keep: impl Fn(&str) -> bool) -> Result<()> {
        let Some(directory) = self.store.open(&["jobs", &self.owner.to_string()])? else {
            return Ok(());
        };
        for name in directory.names()? {
            if !keep(name.trim_end_matches(".json")) {
                remove(&directory.path().join(name))?;
            }
        }
        match std::fs::remove_dir(directory.path()) {
            Err(error) if error.kind() == std::io::ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => removed.cannot_at("remove", directory.path()),
        }
    }
}

fn file_name(id: &JobId) -> String {
    format!("{id}.json")
}

fn read_record(directory: &TrustedDir, owner: Uid, name: &str) -> Result<Option<JobRecord>> {
    match read::<JobRecord>(directory, name)? {
        Some(record) if record.owner != owner || file_name(&record.id) != name => {
            fail!("{} describes another job", directory.path().join(name).display())
        }
        record => Ok(record),
    }
}

fn read<T: DeserializeOwned>(directory: &TrustedDir, name: &str) -> Result<Option<T>> {
    let text = directory.read(name, MAX_FILE_BYTES, Links::Refuse)?;
    text.map(|text| decode(&text).cannot_at("read", directory.path().join(name))).transpose()
}

/// Reads the format number first, so that a later format is never taken for damage or misread.
pub fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let damaged = |error: serde_json::Error| Error(format!("it is damaged: {error}"));
    match serde_json::from_str::<Header>(text).map_err(damaged)?.format {
        FORMAT => serde_json::from_str(text).map_err(damaged),
        other => fail!("it has format {other}, and this release of gpuguard reads format {FORMAT}"),
    }
}

/// Writes beside the file and renames, so that a reader sees the old content or the new.
fn replace(directory: &Path, name: &str, content: &impl Serialize, readers: Readers) -> Result<()> {
    let (path, draft) = (directory.join(name), directory.join(format!(".{name}")));
    let mut bytes =
        serde_json::to_vec(&Versioned { format: FORMAT, content }).cannot_at("encode", &path)?;
    bytes.push(b'\n');
    if bytes.len() as u64 > MAX_FILE_BYTES {
        fail!("{} would be over the limit of {MAX_FILE_BYTES} bytes", path.display());
    }
    remove(&draft)?;
    let written =
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft).and_then(
            |mut file| {
                file.write_all(&bytes)?;
                grant(&file, readers, 0o4)?;
                std::fs::rename(&draft, &path)
            },
        );
    if written.is_err() {
        remove(&draft)?;
    }
    written.cannot_at("write", &path)
}

fn remove(path: &Path) -> Result<()> {
    if_present(std::fs::remove_file(path)).cannot_at("remove", path).map(drop)
}

/// Gives `readers` the permission bits `access`. One user gets them by ACL, because a group could
/// be shared with others and an owner could write.
fn grant(file: &File, readers: Readers, access: u16) -> std::io::Result<()> {
    let owner = access | 0o2;
    match readers {
        Readers::Root => Ok(()),
        Readers::Everyone => {
            file.set_permissions(Permissions::from_mode((owner << 6 | access << 3 | access).into()))
        }
        Readers::RootAnd(uid) => {
            // The kernel's form: a version, then tag, permissions and id for the file's owner,
            // one named user, the group, the mask and others.
            let entries = [
                (0x01u16, owner, !0),
                (0x02, access, uid.0),
                (0x04, 0, !0),
                (0x10, access, !0),
                (0x20, 0, !0),
            ];
            let mut acl = 2u32.to_le_bytes().to_vec();
            for (tag, permissions, id) in entries {
                acl.extend([tag.to_le_bytes(), permissions.to_le_bytes()].concat());
                acl.extend(id.to_le_bytes());
            }
            let flags = rustix::fs::XattrFlags::empty();
            if let Err(error) = rustix::fs::fsetxattr(file, "system.posix_acl_access", &acl, flags)
            {
                tracing::warn!(
                    "uid {uid} cannot read its own records, for want of an ACL: {error}"
                );
            }
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests;
