//! Runs the caretaker in a thread of slurmd's, so that slurmd's start waits for nothing of ours.
//!
//! From 23.11 a reconfigured slurmd starts afresh and calls `init`. Before that it reloads in place
//! and tells no plugin, and the only sign is the time of loading, the first field of the public
//! `slurm_conf`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use gpuguard_core::slurm::caretaker::Caretaker;
use gpuguard_core::slurm::options::Options;
use gpuguard_core::store::Store;
use gpuguard_core::sys::thread;

use crate::{Outcome, harmless};

const FIRST_THAT_RESTARTS: u32 = 23 << 16 | 11 << 8;
/// Looking soon after a reload means that a later edit, not yet loaded, is not read instead.
const LOOK_FOR_RELOAD: Duration = Duration::from_secs(1);

/// Null where slurmd never reloads in place.
static LOADED_AT: AtomicPtr<libc::time_t> = AtomicPtr::new(std::ptr::null_mut());
static CARED_FOR: AtomicI64 = AtomicI64::new(0);
/// slurmd's children inherit the fork handler.
static SLURMD_PID: AtomicU32 = AtomicU32::new(0);
/// For a slurmd that detaches after `init`, and so loses its threads.
static BEFORE_DETACHING: OnceLock<Caretaker> = OnceLock::new();

pub fn start(store: &Store, slurm_version: u32) -> Outcome {
    let mut caretaker = Caretaker::begin(store)?;
    harmless(|store| Ok(store.clear_handovers()?))?;
    if slurm_version < FIRST_THAT_RESTARTS {
        if !Options::of_this_process().stays_in_foreground {
            caretaker.work(store);
            BEFORE_DETACHING.get_or_init(|| caretaker);
            return watch_for_reloads();
        }
        harmless(|_| watch_for_reloads())?;
    }
    keep_working(caretaker)
}

fn keep_working(mut caretaker: Caretaker) -> Outcome {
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

/// Each job starts with a fork, so none can start on an outdated inventory.
extern "C" fn before_fork() {
    let (own, known) = (std::process::id(), SLURMD_PID.load(SeqCst));
    // SAFETY: signal 0 only asks whether the process exists.
    if own != known && unsafe { libc::kill(known.cast_signed(), 0) } == 0 {
        return;
    }
    let _ = harmless(|store| {
        let is_outdated = loaded_at() != Some(CARED_FOR.load(SeqCst));
        let withdrawn = if is_outdated { store.begin_learning() } else { Ok(()) };
        // The first process has ended, and this child carries on as slurmd.
        if let Some(caretaker) =
            BEFORE_DETACHING.get().filter(|_| SLURMD_PID.swap(own, SeqCst) != own)
        {
            keep_working(caretaker.clone())?;
        }
        Ok(withdrawn?)
    });
}

fn loaded_at() -> Option<libc::time_t> {
    let field = LOADED_AT.load(SeqCst);
    // SAFETY: it is the address of a global of slurmd's, whose first field is a `time_t`. slurmd
    // may write it meanwhile, as one aligned word.
    (!field.is_null()).then(|| unsafe { field.read_volatile() })
}
