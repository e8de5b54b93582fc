//! `pam_gpuguard.so`. Its account phase decides who may log in. Its session phase adopts the whole
//! connection, or with the option `fence` lets exempt accounts out of the fence.
//!
//! The move waits for the session phase because that runs in sshd's lasting process for every way
//! of authenticating, and can come after pam_systemd, which would undo an earlier move.

#[allow(unsafe_code)]
mod as_root;
mod as_user;
mod verdict;

static DIALECTS: [&gpuguard_core::Dialect; 2] = [&gpuguard_pbs::DIALECT, &gpuguard_slurm::DIALECT];
