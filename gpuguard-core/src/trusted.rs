//! Reading files that only root can have written. Checks are made on the opened descriptor.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags};

use crate::error::{Context, Result, if_present};
use crate::fail;

/// An open directory that nobody but root can change.
pub struct TrustedDir {
    fd: OwnedFd,
    path: PathBuf,
}

/// Whether a symbolic link in a trusted directory may be followed. Its target is checked too.
#[derive(Clone, Copy)]
pub enum Links {
    Follow,
    Refuse,
}

impl TrustedDir {
    /// Opens `path`, whose parents are the system's. Gives `None` where it does not exist.
    pub fn open(path: &Path, links: Links) -> Result<Option<Self>> {
        let fd = open_checked(CWD, path, path, FileType::Directory, links)?;
        Ok(fd.map(|fd| Self { fd, path: path.to_owned() }))
    }

    pub fn child(&self, name: &str) -> Result<Option<Self>> {
        let path = self.path.join(name);
        let fd = open_checked(&self.fd, name.as_ref(), &path, FileType::Directory, Links::Refuse)?;
        Ok(fd.map(|fd| Self { fd, path }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What lstat(2) says of an entry, whoever owns it.
    pub fn examine(&self, name: &str) -> Option<rustix::fs::Stat> {
        rustix::fs::statat(&self.fd, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.fd).cannot_at("list", &self.path)? {
            let entry = entry.cannot_at("list", &self.path)?;
            let name = entry.file_name().to_string_lossy();
            if name != "." && name != ".." {
                names.push(name.into_owned());
            }
        }
        Ok(names)
    }

    pub fn read(&self, name: &str, max_bytes: u64, links: Links) -> Result<Option<String>> {
        let path = self.path.join(name);
        match open_checked(&self.fd, name.as_ref(), &path, FileType::RegularFile, links)? {
            None => Ok(None),
            Some(fd) => {
                let bytes = read_at_most(File::from(fd), max_bytes).cannot_at("read", &path)?;
                as_text(bytes).cannot_at("read", &path).map(Some)
            }
        }
    }
}

pub fn as_text(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).or_else(|error| {
        let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
        let line = 1 + valid.filter(|&&byte| byte == b'\n').count();
        fail!("line {line} is in another encoding; save the file as UTF-8")
    })
}

/// Reads to the end, or fails as soon as there is more than `max_bytes`.
pub fn read_at_most(source: impl Read, max_bytes: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    source.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(std::io::Error::other(format!("it is over the limit of {max_bytes} bytes")));
    }
    Ok(bytes)
}

fn open_checked(
    parent: impl std::os::fd::AsFd,
    name: &Path,
    shown: &Path,
    expected: FileType,
    links: Links,
) -> Result<Option<OwnedFd>> {
    // NONBLOCK, so that a FIFO in a file's place is refused instead of waited on.
    let mut flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    flags.set(OFlags::NOFOLLOW, matches!(links, Links::Refuse));
    let opened = if_present(rustix::fs::openat(parent, name, flags, Mode::empty()));
    let Some(fd) = opened.cannot_at("open", shown)? else { return Ok(None) };
    let stat = rustix::fs::fstat(&fd).cannot_at("examine", shown)?;
    let shown = shown.display();
    if FileType::from_raw_mode(stat.st_mode) != expected {
        fail!("{shown} is the wrong kind of file");
    }
    if stat.st_uid != trusted_owner() || stat.st_mode & 0o022 != 0 {
        fail!("{shown} must be owned by root and writable by root alone");
    }
    Ok(Some(fd))
}

/// Unit tests run as anyone. No shipped program can change this.
fn trusted_owner() -> u32 {
    if cfg!(test) { rustix::process::geteuid().as_raw() } else { 0 }
}
