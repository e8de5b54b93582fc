//! Asking the slurmd at a connection's other end which job made it.
//!
//! The question carries a credential to whatever address the client has, so it is the user's own.

use std::path::Path;
use std::time::Duration;

use super::command;
use crate::account::Account;
use crate::login::Connection;
use crate::record::Supervisor;
use crate::sys::process::run_as;

const PATIENCE: Duration = Duration::from_secs(1);

/// The answer comes through a process of the user's, so it is a hint and no more.
pub fn ask(account: &Account, connection: Connection, any_job: &Supervisor) -> Option<String> {
    let stepd = Path::new("/proc").join(any_job.pid.to_string()).join("exe");
    let mut scontrol = command::beside(&std::fs::read_link(stepd).ok()?, "scontrol");
    scontrol.env_clear().current_dir("/").arg("callerid");
    for end in [connection.from, connection.to] {
        scontrol.args([end.ip().to_string(), end.port().to_string()]);
    }
    scontrol.arg(if connection.from.is_ipv4() { "4" } else { "6" });
    run_as(&mut scontrol, account).ok()?;
    let answer = command::output(scontrol, PATIENCE)
        .inspect_err(|error| tracing::debug!("the calling job is unknown: {error}"))
        .ok()?;
    Some(answer.lines().next_back()?.split(' ').next()?.to_owned())
}
