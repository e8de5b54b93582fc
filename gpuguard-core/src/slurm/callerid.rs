//! Asking the slurmd at a connection's other end which job made it.
//!
//! The question carries a credential to whatever address the client has, so it is the user's own.

use std::time::Duration;

use super::command;
use super::installation::Installation;
use crate::account::Account;
use crate::login::Connection;
use crate::sys::child::run_as;

/// The answer comes through a process of the user's, so it is a hint and no more.
pub fn ask(account: &Account, connection: Connection, patience: Duration) -> Option<String> {
    let mut scontrol = Installation::recorded().ok()??.command("scontrol");
    scontrol.current_dir("/").arg("callerid");
    for end in [connection.from, connection.to] {
        scontrol.args([end.ip().to_string(), end.port().to_string()]);
    }
    scontrol.arg(if connection.from.is_ipv4() { "4" } else { "6" });
    run_as(&mut scontrol, account).ok()?;
    let answer = command::output(scontrol, patience)
        .inspect_err(|error| tracing::debug!("the calling job is unknown: {error}"))
        .ok()?;
    Some(answer.lines().next_back()?.split(' ').next()?.to_owned())
}
