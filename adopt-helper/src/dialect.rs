//! The scheduler that this node's logins go by. Only the helper's unprivileged parts ask.

use gpuguard_core::Dialect;

pub fn dialect() -> &'static Dialect {
    Dialect::in_force([&gpuguard_pbs::DIALECT, &gpuguard_slurm::DIALECT])
}
