//! The model and the logic behind gpuguard's plugin, helper, PAM module and command.
//!
//! Only [`slurm`] knows the scheduler. The rest knows "a job": an id, an owner, cgroups, devices
//! and a supervisor process that adopts logins.

pub mod account;
pub mod cgroup;
pub mod error;
pub mod fence;
pub mod filter;
pub mod gpu;
pub mod ids;
pub mod log;
pub mod login;
pub mod processes;
pub mod record;
pub mod servers;
pub mod settings;
pub mod slurm;
pub mod store;
#[allow(unsafe_code)]
pub mod sys;
pub mod trusted;

#[cfg(test)]
mod fixtures;
