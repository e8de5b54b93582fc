//! Keeps the inventory in step with a slurmd that reloads gres.conf in place.
//!
//! From 23.11 a reconfigured slurmd starts afresh and calls `init`. Before that it tells no plugin,
//! and the only sign is the time of loading, the first field of the public `slurm_conf`.

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use gpuguard_core::slurm::slurmd;

const FIRST_THAT_RESTARTS: u32 = 23 << 16 | 11 << 8;

static LOADED_AT: AtomicPtr<libc::time_t> = AtomicPtr::new(std::ptr::null_mut());
static INVENTORY_OF: Mutex<libc::time_t> = Mutex::new(0);
/// slurmd's children inherit the fork handler, and perhaps a lock that nobody there will release.
static SLURMD_PID: AtomicU32 = AtomicU32::new(0);

thread_local!(static REFRESHING: Cell<bool> = const { Cell::new(false) });

pub fn watch(slurm_version: u32) -> io::Result<()> {
    if slurm_version >= FIRST_THAT_RESTARTS {
        return Ok(());
    }
    // SAFETY: the name is a C string.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"slurm_conf".as_ptr()) };
    if symbol.is_null() {
        return Err(io::Error::other(
            "cannot follow reconfiguration: restart slurmd after editing gres.conf",
        ));
    }
    LOADED_AT.store(symbol.cast(), Ordering::SeqCst);
    SLURMD_PID.store(std::process::id(), Ordering::SeqCst);
    *INVENTORY_OF.lock().unwrap_or_else(PoisonError::into_inner) = loaded_at();
    // Each job starts with a fork, so none can start on an outdated inventory.
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(refresh_if_reloaded), None, None) };
    // Looking soon after the reload means that a later edit, not yet loaded, is not read instead.
    crate::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            refresh_if_reloaded();
        }
    })
}

extern "C" fn refresh_if_reloaded() {
    if !is_slurmd() || REFRESHING.replace(true) {
        return;
    }
    let mut inventory_of = INVENTORY_OF.lock().unwrap_or_else(PoisonError::into_inner);
    let loaded_at = loaded_at();
    if *inventory_of != loaded_at {
        *inventory_of = loaded_at;
        let _ = crate::harmless(|store| Ok(slurmd::refresh_inventory(store)?));
    }
    REFRESHING.set(false);
}

/// Without `-D`, slurmd detaches after `init`: its first process ends, and a child carries on.
fn is_slurmd() -> bool {
    let (own, known) = (std::process::id(), SLURMD_PID.load(Ordering::SeqCst));
    // SAFETY: signal 0 only asks whether the process exists.
    let is_slurmd = own == known || unsafe { libc::kill(known.cast_signed(), 0) } != 0;
    if is_slurmd {
        SLURMD_PID.store(own, Ordering::SeqCst);
    }
    is_slurmd
}

fn loaded_at() -> libc::time_t {
    // SAFETY: `watch` stored the address of a global of slurmd's, whose first field is a `time_t`.
    // slurmd may write it meanwhile, as one aligned word.
    unsafe { LOADED_AT.load(Ordering::SeqCst).read_volatile() }
}
