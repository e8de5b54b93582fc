//! Telling the user and the log. Both of the helper's processes do it, and neither as root.

use std::io::Write;

use gpuguard_core::logging;
use gpuguard_login::{Refusal, Visitor};

use crate::dialect::dialect;
use crate::sys;

/// Gives the caller as the log knows them before their account has been looked up.
pub fn begin() -> Visitor {
    sys::name_the_log();
    logging::install(|level, line| {
        logging::priority(level).into_iter().for_each(|it| gpuguard_root::sys::syslog(it, line));
    });
    let user = format!("uid {}", rustix::process::getuid().as_raw()).into();
    Visitor { user, source: None, dialect: dialect() }
}

pub fn refused(visitor: &Visitor, refusal: &Refusal) {
    visitor.refused(refusal);
    user(&refusal.sentence(dialect()));
}

pub fn user(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
