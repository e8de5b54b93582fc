//! What doctor finds. docs/troubleshooting.md lists the checks.

use std::fmt::Display;

use gpuguard_core::Result;
use serde::Serialize;

use crate::output;

pub const SET_UP: &str = "run gpuguard setup --apply";

#[derive(Default, Serialize)]
pub struct Findings(pub Vec<Finding>);

#[derive(Serialize)]
pub struct Finding {
    pub check: Check,
    pub level: Level,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Setup,
    Settings,
    Audit,
    ConstrainDevices,
    Release,
    Plugin,
    IdxMap,
    Records,
    Sshd,
    Keys,
    Pam,
    Helper,
    Fence,
    Bus,
    RemoveIpc,
    Selinux,
    Prove,
    /// The scheduler's own settings, under its name in lower case.
    #[serde(untagged)]
    Scheduler(&'static str),
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Problem,
    Advice,
}

impl Findings {
    pub fn add(&mut self, check: Check, level: Level, message: impl Display, fix: impl Display) {
        self.0.push(Finding { check, level, message: message.to_string(), fix: fix.to_string() });
    }

    pub fn problem(&mut self, check: Check, message: impl Display, fix: impl Display) {
        self.add(check, Level::Problem, message, fix);
    }

    pub fn advice(&mut self, check: Check, message: impl Display, fix: impl Display) {
        self.add(check, Level::Advice, message, fix);
    }

    /// What cannot be checked does not count as sound.
    pub fn attempt(&mut self, check: Check, examine: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = examine(self) {
            self.problem(check, error.0, "mend that, and run gpuguard doctor again");
        }
    }
}

impl Finding {
    pub fn is_problem(&self) -> bool {
        self.level == Level::Problem
    }

    pub fn print(&self) {
        let check = serde_json::json!(self.check);
        let level = if self.is_problem() { "PROBLEM" } else { "advice " };
        output::say(&format!("{level} {}: {}.", check.as_str().unwrap_or_default(), self.message));
        output::say(&format!("        Fix: {}", self.fix));
    }
}
