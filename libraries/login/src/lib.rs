//! A login's part that needs no privilege: which job, what to tell the user, and what to log.
//!
//! It runs as the user, in a child of the process that stays root. That process believes none of
//! it: it takes a job's id, and checks that job itself.

mod choice;
mod connection;
mod effects;
pub mod environment;
mod greeting;
mod journal;
pub mod pam_options;
mod placement;
pub mod queue;
mod refusal;
pub mod selector;
pub mod servers;

pub use choice::{Choice, Hints, Why};
pub use connection::Connection;
pub use effects::Login;
pub use journal::Visitor;
pub use placement::{Placement, variables_for};
pub use refusal::Refusal;

/// By this variable PAM's account phase tells the session phase that it admitted the user for a job,
/// and passes on its options. Under keyboard-interactive, nothing else comes back from sshd's child.
pub const ADMITTED: &str = "GPUGUARD_ADMITTED";
