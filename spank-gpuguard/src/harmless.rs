//! Every hook and thread of ours runs its work through here, so that Slurm never sees it fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpuguard_core::Store;

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Logs a failure or a panic, and reports success. A panic that reached slurm-spank would poison
/// its locks, and every later hook of that process would fail.
pub fn harmless(work: impl FnOnce(&Store) -> Outcome) -> Outcome {
    if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| work(&Store::of_this_node()))) {
        log::error!("{error}");
    }
    Ok(())
}
