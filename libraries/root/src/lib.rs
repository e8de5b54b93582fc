//! All that runs as root in a login. SECURITY.md gives the order in which to read it.
//!
//! Root takes a uid from the kernel or from PAM, and a job's id from a child that has given up
//! root. It reads only files that root alone can write, and talks only to root's processes.

pub mod cgroup;
pub mod error;
pub mod job;
mod namespaces;
pub mod outside;
pub mod record;
pub mod root_owned;
pub mod serve;
pub mod slurm;
pub mod supervisor;
#[allow(unsafe_code)]
pub mod sys;
