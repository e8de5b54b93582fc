//! The scheduler that this node's logins go by. Only the helper's unprivileged parts ask.

use gpuguard_core::dialect::Dialect;

pub fn dialect() -> &'static Dialect {
    Dialect::in_force([&gpuguard_pbs::DIALECT, &gpuguard_slurm::DIALECT])
}
