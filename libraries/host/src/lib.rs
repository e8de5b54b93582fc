//! The machine around gpuguard, as the commands and a scheduler's crate both need it: its programs,
//! units and files. [`Scheduler`] is all that the commands know of a scheduler.

pub mod command;
pub mod files;
mod findings;
#[cfg(any(test, feature = "fixtures"))]
mod fixtures;
pub mod installed;
pub mod output;
mod retry;
mod scheduler;
#[allow(unsafe_code)]
pub mod sys;
pub mod system;

pub use files::{Disk, Files};
pub use findings::{Check, Finding, Findings, Level, SET_UP};
pub use retry::Retry;
pub use scheduler::{Needs, Presence, RunningJob, Scheduler};
