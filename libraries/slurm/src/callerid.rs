//! Asking the slurmd at a connection's other end which job made it.
//!
//! The question carries a credential to whatever address the client has, so it is the user's own.

use std::net::SocketAddr;
use std::time::Duration;

use gpuguard_host::{command, sys};

use crate::installation::Installation;

/// It runs as the user, so the answer is a hint and no more.
pub fn ask(ends: [SocketAddr; 2], patience: Duration) -> Option<String> {
    let mut scontrol = Installation::recorded().ok()??.command("scontrol");
    scontrol.current_dir("/").arg("callerid");
    for end in ends {
        scontrol.args([end.ip().to_string(), end.port().to_string()]);
    }
    scontrol.arg(if ends[0].is_ipv4() { "4" } else { "6" });
    // The user can trace it, so it must not start with a descriptor of sshd's.
    sys::leave_nothing_open(&mut scontrol).ok()?;
    let answer = command::output(scontrol, patience)
        .inspect_err(|error| log::debug!("the calling job is unknown: {error}"))
        .ok()?;
    Some(answer.lines().next_back()?.split(' ').next()?.to_owned())
}
