//! Finding the terminals of a job's logins, and writing a line to them as root.
//!
//! A user chooses what their processes have open. So nothing is opened through /proc: only a file
//! of the node's own /dev/pts, and it is written to only if it is that user's.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use gpuguard_core::{JobRecord, Store, Uid, now_ms, paths_in, printable};
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use crate::ending;

const DIRECTORY: &str = "/dev/pts";
/// Another writer has a terminal for a moment. A stopped or full one stays so.
const TRIES: u32 = 10;
const PAUSE: Duration = Duration::from_millis(10);
const NEW_FOR_SECONDS: i64 = 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terminal {
    number: u32,
    pub owner: Uid,
    /// When it was given to its owner, in seconds since the epoch. Numbers are used again.
    given_at: i64,
    /// Its file system and inode. A container has terminals of its own, with the same numbers.
    file: (u64, u64),
}

impl Terminal {
    pub fn all() -> Vec<Self> {
        let describe = |path: PathBuf| {
            let number = path.file_name()?.to_str()?.parse().ok()?;
            Some(Self::described(number, &path.symlink_metadata().ok()?))
        };
        paths_in(DIRECTORY).filter_map(describe).collect()
    }

    /// Those of `all` that are the job owner's, and the standard input of a login's process.
    pub fn of_logins(job: &JobRecord, all: &[Self]) -> Vec<Self> {
        let inputs: BTreeSet<_> =
            ending::login_pids(job).into_iter().filter_map(input_of).collect();
        let is_a_logins = |it: &Self| it.owner == job.owner && inputs.contains(&it.file);
        all.iter().copied().filter(is_a_logins).collect()
    }

    /// Whether it may still be waiting for its shell.
    pub fn is_new(&self) -> bool {
        (now_ms() / 1000).cast_signed() - self.given_at < NEW_FOR_SECONDS
    }

    /// Whether it has yet to hear this `version` of a line on `topic`. From now on it counts as told.
    pub fn is_news(&self, topic: &str, version: u64) -> bool {
        let (name, said) =
            (format!("{}.{topic}", self.number), format!("{} {version}", self.given_at));
        Store::of_this_node().replace_note(&name, &said).is_ok_and(|before| before != said)
    }

    pub fn is_input_of(&self, pid: u32) -> bool {
        input_of(pid) == Some(self.file)
    }

    fn described(number: u32, file: &std::fs::Metadata) -> Self {
        let (owner, given_at) = (Uid(file.uid()), file.ctime());
        Self { number, owner, given_at, file: (file.dev(), file.ino()) }
    }

    fn write(&self, bytes: &[u8]) -> std::io::Result<()> {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let path = format!("{DIRECTORY}/{}", self.number);
        let mut file = File::options().write(true).custom_flags(flags).open(path)?;
        if Self::described(self.number, &file.metadata()?) != *self {
            return Err(ErrorKind::NotFound.into());
        }
        file.write(bytes).map(drop)
    }
}

/// Writes `sentence` on a line of its own. Gives whether any of the terminals took it.
pub fn tell(terminals: &[Terminal], sentence: &str) -> bool {
    // An editor or tmux has turned off the terminal's own carriage returns.
    let line = format!("\r\ngpuguard: {}\r\n", printable(sentence));
    let (mut busy, mut is_told) = (terminals.to_vec(), false);
    for _ in 0..TRIES {
        busy.retain(|terminal| {
            let written = terminal.write(line.as_bytes());
            is_told |= written.is_ok();
            written.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
        if busy.is_empty() {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    is_told
}

/// It does not wait for a file server, which the file's user could keep from answering.
fn input_of(pid: u32) -> Option<(u64, u64)> {
    let path = format!("/proc/{pid}/fd/0");
    let file = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some((makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino))
}
