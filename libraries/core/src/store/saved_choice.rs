//! The choice that `gpuguard use` leaves for later logins.
//!
//! It must be writable without privilege, and a file or directory of the user's would let anyone
//! fill /run. So it is a socket inode, which holds no data, and the choice is its two timestamps:
//! fingerprints of a job and of a step. A login only compares them with the
//! fingerprints of that user's own jobs.

use std::path::Path;

use gpuguard_root::root_owned::RootOwned;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};

use super::Store;
use crate::error::{Context, Result};
use crate::ids::{JobId, Uid};

const NAME: &str = ".choice";

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SavedChoice {
    job: i64,
    step: i64,
}

impl SavedChoice {
    pub const NOTHING: Self = Self { job: 0, step: 0 };
    pub const OUTSIDE_JOBS: Self = Self { job: 1, step: 0 };

    /// The start is part of it, so that the choice ends with this run of the job.
    pub fn of(job: &JobId, started_ms: u64, step: Option<&str>) -> Self {
        Self { job: fingerprint(&format!("{job} {started_ms}")), step: step.map_or(0, fingerprint) }
    }

    pub fn is_job(self, job: &JobId, started_ms: u64) -> bool {
        self.job == Self::of(job, started_ms, None).job
    }

    pub fn is_step(self, step: &str) -> bool {
        self.step == fingerprint(step)
    }

    pub(super) fn read(directory: &RootOwned) -> Option<Self> {
        let stat = rustix::fs::statat(&directory.file, NAME, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some(Self { job: stat.st_mtime, step: stat.st_atime }).filter(|&set| set != Self::NOTHING)
    }

    fn write(self, path: &Path) -> rustix::io::Result<()> {
        let time = |tv_sec| Timespec { tv_sec, tv_nsec: 0 };
        let times = Timestamps { last_access: time(self.step), last_modification: time(self.job) };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
    }
}

impl Store {
    /// Runs as `owner`, who must have a job here.
    pub fn set_saved_choice(&self, owner: Uid, choice: SavedChoice) -> Result<()> {
        let path = self.root.join(format!("jobs/{owner}/{NAME}"));
        choice.write(&path).cannot_at("keep the choice in", &path)
    }
}

pub(super) fn provide(directory: &Path, owner: Uid) -> Result<()> {
    let path = directory.join(NAME);
    match rustix::fs::mknodat(CWD, &path, FileType::Socket, Mode::empty(), 0) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => made
            .and_then(|()| SavedChoice::NOTHING.write(&path))
            .map_err(std::io::Error::from)
            .and_then(|()| std::os::unix::fs::lchown(&path, Some(owner.0), None))
            .cannot_at("create", &path),
    }
}

/// FNV-1a, which no release may change, cut to a time that any file system of /run can hold.
fn fingerprint(text: &str) -> i64 {
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    2 + ((hash ^ hash >> 32) % ((1 << 31) - 2)).cast_signed()
}
