//! All that runs as root in a login. SECURITY.md gives the order in which to read it.

pub mod adopter;
pub mod cgroup;
pub mod error;
pub mod job;
mod namespaces;
pub mod outside;
pub mod pbs;
pub mod record;
pub mod root_owned;
pub mod serve;
pub mod slurm;
pub mod supervisor;
#[allow(unsafe_code)]
pub mod sys;
