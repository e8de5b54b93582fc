//! The other programs' files that setup and doctor read and edit, apart so that they can be fuzzed.

pub mod files {
    pub mod access;
    pub mod marked;
    pub mod pam;
    pub mod sshd;
    pub mod unit;
}

use std::sync::{LazyLock, OnceLock};

use gpuguard_host::Scheduler;

/// Of two that are equally present, the later counts.
pub static SCHEDULERS: [&Scheduler; 2] = [&gpuguard_pbs::SCHEDULER, &gpuguard_slurm::SCHEDULER];
/// The one that an option has named. It must be set before [`SCHEDULER`] is first used.
pub static NAMED_SCHEDULER: OnceLock<&Scheduler> = OnceLock::new();

/// All that the commands know of this machine's scheduler.
pub static SCHEDULER: LazyLock<&Scheduler> = LazyLock::new(|| {
    let [first, later] = SCHEDULERS;
    NAMED_SCHEDULER
        .get_or_init(|| if (first.presence)() > (later.presence)() { first } else { later })
});
