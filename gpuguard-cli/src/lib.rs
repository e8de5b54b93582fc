//! The other programs' files that setup and doctor read and edit, apart so that they can be fuzzed.

pub mod files {
    pub mod access;
    pub mod marked;
    pub mod pam;
    pub mod sshd;
    pub mod unit;
}

/// All that the commands know of the scheduler.
pub static SCHEDULER: &gpuguard_host::scheduler::Scheduler = &gpuguard_slurm::SCHEDULER;
