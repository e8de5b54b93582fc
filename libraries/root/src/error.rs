//! An [`Error`] is a sentence for the administrator, on which no code acts.

use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an [`Error`] made from a format string.
#[macro_export]
macro_rules! fail {
    ($($format:tt)*) => { return Err($crate::error::Error(format!($($format)*)).into()) };
}

pub trait Context<T>: Sized {
    /// Words a failure as "cannot ACTION: CAUSE".
    fn cannot(self, action: impl Display) -> Result<T>;

    /// Words a failure as "cannot VERB PATH: CAUSE".
    fn cannot_at(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.cannot(format_args!("{verb} {}", path.as_ref().display()))
    }
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error(format!("cannot {action}: {cause}")))
    }
}

/// Turns "no such file" into `None`, and keeps every other failure.
pub fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
