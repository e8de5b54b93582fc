//! Runs the caretaker and the watcher in threads of slurmd's, so that its start waits for nothing of ours.
//!
//! From 23.11 a reconfigured slurmd starts afresh and calls `init`. Before that it reloads in place
//! and tells no plugin, and the only sign is the time of loading, the first field of the public
//! `slurm_conf`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use gpuguard_core::Store;
use gpuguard_core::sys::thread;
use gpuguard_slurm::options::Options;

use crate::caretaker::Caretaker;
use crate::harmless::{Outcome, harmless};
use crate::watcher::{self, Watcher};

const FIRST_THAT_RESTARTS: u32 = 23 << 16 | 11 << 8;
const FIRST_THAT_DETACHES_BEFORE_INIT: u32 = 24 << 16 | 11 << 8;
/// Looking soon after a reload means that a later edit, not yet loaded, is not read instead.
const LOOK_FOR_RELOAD: Duration = Duration::from_secs(1);

/// Null where slurmd never reloads in place.
static LOADED_AT: AtomicPtr<libc::time_t> = AtomicPtr::new(std::ptr::null_mut());
static CARED_FOR: AtomicI64 = AtomicI64::new(0);
/// slurmd's children inherit the fork handler.
static SLURMD_PID: AtomicU32 = AtomicU32::new(0);
/// For a slurmd that detaches after `init`, and would lose a thread: with the forks until then.
static UNTIL_DETACHED: Mutex<Option<(u8, Caretaker)>> = Mutex::new(None);

pub fn start(store: &Store, slurm_version: u32) -> Outcome {
    let caretaker = Caretaker::begin(store)?;
    harmless(|store| Ok(store.clear_handovers()?))?;
    if slurm_version < FIRST_THAT_RESTARTS {
        harmless(|_| watch_for_reloads())?;
    }
    let stays = Options::of_this_process().stays_in_foreground
        || std::env::var_os("SLURMD_RECONF").is_some();
    if stays || slurm_version >= FIRST_THAT_DETACHES_BEFORE_INIT {
        return keep_working(caretaker);
    }
    *UNTIL_DETACHED.lock()? = Some((2, caretaker));
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Ok(())
}

/// slurmd detaches by forking twice, while it still has one thread. The second child carries on.
extern "C" fn in_child() {
    let waiting = UNTIL_DETACHED.try_lock().ok().and_then(|mut waiting| match waiting.take()? {
        (1, caretaker) => Some(caretaker),
        (forks, caretaker) => waiting.replace((forks - 1, caretaker)).and(None),
    });
    if let Some(caretaker) = waiting {
        SLURMD_PID.store(std::process::id(), SeqCst);
        let _ = harmless(|_| keep_working(caretaker));
    }
}

fn keep_working(mut caretaker: Caretaker) -> Outcome {
    harmless(|_| keep_watching())?;
    Ok(thread::spawn(move || {
        loop {
            let mut pause = LOOK_FOR_RELOAD;
            let _ = harmless(|store| {
                let loaded_at = loaded_at();
                if let Some(time) = loaded_at.filter(|&time| time != CARED_FOR.load(SeqCst)) {
                    caretaker = Caretaker::begin(store)?;
                    CARED_FOR.store(time, SeqCst);
                }
                let until_next_round = caretaker.work(store);
                pause = loaded_at.map_or(until_next_round, |_| LOOK_FOR_RELOAD);
                Ok(())
            });
            std::thread::sleep(pause);
        }
    })?)
}

fn keep_watching() -> Outcome {
    Ok(thread::spawn(|| {
        let mut watcher = Watcher::default();
        loop {
            let _ = harmless(|store| {
                watcher.work(store);
                Ok(())
            });
            std::thread::sleep(watcher::ROUND);
        }
    })?)
}

fn watch_for_reloads() -> Outcome {
    // SAFETY: the name is a C string.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"slurm_conf".as_ptr()) };
    LOADED_AT.store(symbol.cast(), SeqCst);
    let unseen = "cannot follow reconfiguration: restart slurmd after editing gres.conf";
    CARED_FOR.store(loaded_at().ok_or(unseen)?, SeqCst);
    SLURMD_PID.store(std::process::id(), SeqCst);
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), None, None) };
    Ok(())
}

/// Each job starts with a fork, so none can start on an outdated inventory. No hook comes between
/// a reload and the next job, and looking each second would leave that second open.
extern "C" fn before_fork() {
    if std::process::id() == SLURMD_PID.load(SeqCst) && loaded_at() != Some(CARED_FOR.load(SeqCst))
    {
        let _ = harmless(|store| Ok(store.begin_learning()?));
    }
}

fn loaded_at() -> Option<libc::time_t> {
    let field = LOADED_AT.load(SeqCst);
    // SAFETY: it is the address of a global of slurmd's, whose first field is a `time_t`. slurmd
    // may write it meanwhile, as one aligned word.
    (!field.is_null()).then(|| unsafe { field.read_volatile() })
}
