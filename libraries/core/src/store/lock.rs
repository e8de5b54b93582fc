//! A lock between processes, whose waiters sleep in the kernel and give up in time.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

pub struct Lock(File);

impl Lock {
    pub(super) fn take(path: &Path, patience: Duration) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        if file.try_lock().is_ok() {
            return Ok(Self(file));
        }
        // flock(2) has no deadline, and signals are the host's. So a thread waits, and drops the
        // lock at once if it comes too late.
        let (sender, taken) = mpsc::channel();
        crate::sys::thread::spawn(move || drop(sender.send(file.lock().map(|()| Self(file)))))?;
        taken.recv_timeout(patience).map_err(|_| io::Error::other("its holder is stuck"))?
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: the host may have forked, and its child shares the lock.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_that_gave_up_keeps_nobody_out() {
        let directory = tempfile::tempdir().unwrap();
        let take = |ms| Lock::take(&directory.path().join("lock"), Duration::from_millis(ms));
        let holder = take(0).unwrap();
        assert_eq!(take(20).err().unwrap().to_string(), "its holder is stuck");
        drop(holder);
        assert!(take(600_000).is_ok());
    }
}
