//! What root gives the module's child, and what it gets back.

use serde::{Deserialize, Serialize};

/// What libpam has said.
pub struct Call {
    pub user: String,
    pub arguments: Vec<String>,
    pub is_session: bool,
    pub connection: Option<String>,
    pub admitted: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Verdict {
    pub answer: Answer,
    /// `NAME=VALUE` sets a variable, and `NAME` removes it.
    pub variables: Vec<String>,
    pub messages: Vec<String>,
    pub log: Vec<(i32, String)>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Admit,
    Ignore,
    #[default]
    Refuse,
}
