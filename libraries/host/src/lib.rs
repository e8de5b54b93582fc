//! The machine around gpuguard, as the commands and a scheduler's crate both need it: its programs,
//! units and files. [`scheduler::Scheduler`] is all that the commands know of a scheduler.

pub mod command;
pub mod files;
pub mod findings;
pub mod installed;
pub mod output;
pub mod retry;
pub mod scheduler;
#[allow(unsafe_code)]
pub mod sys;
pub mod system;
