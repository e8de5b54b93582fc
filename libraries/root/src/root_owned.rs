//! Reading files that only root can have written. Checks are made on the opened descriptor.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};

use crate::error::{Context, Result, if_present};
use crate::fail;

pub const ROOT: u32 = 0;
pub const SETTINGS: &str = "/etc/gpuguard/gpuguard.toml";
pub const MAX_SETTINGS_BYTES: u64 = 64 << 10;

/// An open file or directory that nobody but root can change.
pub struct RootOwned {
    pub file: File,
    pub path: PathBuf,
    rules: Rules,
}

#[derive(Clone, Copy)]
pub struct Rules {
    /// [`ROOT`], except in unit tests, which run as anyone.
    pub owner: u32,
    /// A link's target is checked like any other file.
    pub follows_links: bool,
}

impl RootOwned {
    /// Opens `path`, whose parents are the system's. Gives `None` where it does not exist.
    pub fn open(path: &Path, rules: Rules) -> Result<Option<Self>> {
        Self::open_at(CWD, path, path.to_owned(), rules)
    }

    pub fn child(&self, name: &str) -> Result<Option<Self>> {
        Self::open_at(&self.file, name.as_ref(), self.path.join(name), self.rules)
    }

    /// Opens and checks each of `names` inside the one before it.
    pub fn below(self, names: &[&str]) -> Result<Option<Self>> {
        names.iter().try_fold(Some(self), |found, name| found.map_or(Ok(None), |it| it.child(name)))
    }

    pub fn read(&self, max_bytes: u64) -> Result<Vec<u8>> {
        read_at_most(&self.file, max_bytes).cannot_at("read", &self.path)
    }

    fn open_at(at: impl AsFd, name: &Path, path: PathBuf, rules: Rules) -> Result<Option<Self>> {
        // NONBLOCK, so that a FIFO in a file's place is refused instead of waited on.
        let mut flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        flags.set(OFlags::NOFOLLOW, !rules.follows_links);
        let opened = if_present(rustix::fs::openat(at, name, flags, Mode::empty()));
        let Some(file) = opened.cannot_at("open", &path)?.map(File::from) else { return Ok(None) };
        let stat = file.metadata().cannot_at("examine", &path)?;
        if !stat.is_file() && !stat.is_dir() {
            fail!("{} is the wrong kind of file", path.display());
        }
        if stat.uid() != rules.owner || stat.mode() & 0o022 != 0 {
            fail!("{} must be owned by root and writable by root alone", path.display());
        }
        Ok(Some(Self { file, path, rules }))
    }
}

/// The bytes of gpuguard.toml, which may be for root's eyes alone. Root does not parse them.
pub fn settings() -> Result<Vec<u8>> {
    let rules = Rules { owner: ROOT, follows_links: true };
    let directory = RootOwned::open(&Path::new(SETTINGS).with_file_name(""), rules)?;
    let file = directory.map_or(Ok(None), |directory| directory.child("gpuguard.toml"))?;
    file.map_or(Ok(Vec::new()), |file| file.read(MAX_SETTINGS_BYTES))
}

/// Reads to the end, or fails as soon as there is more than `max_bytes`.
pub fn read_at_most(source: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    if source.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is over the limit of {max_bytes} bytes")));
    }
    Ok(bytes)
}
