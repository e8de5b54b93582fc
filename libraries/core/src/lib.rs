//! The model that all of gpuguard shares. It knows a job by its id, owner, cgroups and GPUs, and
//! it names no scheduler and runs no program.

pub mod account;
pub mod cgroup;
pub mod dialect;
pub mod filter;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod gpu;
pub mod ids;
pub mod logging;
pub mod processes;
pub mod queue;
pub mod record;
pub mod settings;
pub mod store;
#[allow(unsafe_code)]
pub mod sys;
pub mod text;

pub use gpuguard_root::{error, fail};
