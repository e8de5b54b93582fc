//! `gpuguard connect`: the ProxyCommand that finds a job's node anew for each connection.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::error::{Context, Error, Result};
use gpuguard_core::fail;
use gpuguard_core::record::Named;
use gpuguard_host::scheduler::QueuedJob;
use gpuguard_host::{output, system};
use gpuguard_login::selector;

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's id or name
    #[arg(value_parser = job_argument)]
    job: String,
    /// sshd's port on the node
    #[arg(default_value_t = 22)]
    port: u16,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let jobs = (SCHEDULER.jobs_of)(system::caller())?;
        let job = find(&jobs, &self.job)?;
        let node = node_of(job)?;
        let address = (SCHEDULER.address_of)(node)?;
        let stream = TcpStream::connect((address.as_str(), self.port))
            .cannot(format_args!("connect to {address}, port {}", self.port))?;
        // In PAM mode the node hears no variable, and would pick among several jobs by itself.
        if jobs.iter().any(|other| other.id != job.id && other.nodes.iter().any(|its| its == node))
        {
            let port = stream.local_addr().cannot("find the connection's port")?.port();
            if let Err(error) = (SCHEDULER.announce)(&job.id, node, port) {
                output::warn(&format!(
                    "{node} may choose another of your jobs than {}: {error}",
                    job.id
                ));
            }
        }
        relay(&stream).cannot(format_args!("keep up the connection to {address}"))
    }
}

pub fn job_argument(typed: &str) -> std::result::Result<String, String> {
    match typed.len() <= selector::MAX_BYTES {
        true => Ok(typed.to_owned()),
        false => Err(format!("a job's id or name takes at most {} bytes", selector::MAX_BYTES)),
    }
}

/// A running job comes before its successors in the queue, which often have its name.
pub fn find<'a>(jobs: &'a [QueuedJob], typed: &str) -> Result<&'a QueuedJob> {
    let (mut found, _) = selector::matches(jobs, typed, SCHEDULER.dialect);
    if found.len() > 1 {
        found.retain(|job| !job.is_later_part);
    }
    let running: Vec<&QueuedJob> =
        found.iter().copied().filter(|job| job.not_running.is_none()).collect();
    match (running.as_slice(), found.first()) {
        ([job], _) | ([], Some(job)) => Ok(job),
        ([], None) => fail!(
            "{typed:?} is not one of your jobs, so choose among yours: [{}]",
            selector::list(jobs)
        ),
        _ => fail!(
            "{typed:?} names several of your running jobs, so choose one by its id: [{}]",
            selector::list(running)
        ),
    }
}

pub fn node_of(job: &QueuedJob) -> Result<&str> {
    job.first_node.as_deref().filter(|_| job.not_running.is_none()).ok_or_else(|| {
        let state = job.not_running.as_deref().unwrap_or("running");
        Error(format!("job {} is {state}, and can be reached once it runs", job.label()))
    })
}

/// Ends when the node closes the connection.
fn relay(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let upstream = stream.try_clone()?;
    std::thread::spawn(move || {
        let _ = pump(std::io::stdin(), &upstream);
        let _ = upstream.shutdown(Shutdown::Write);
    });
    // Rust's own standard output would hold back whatever follows the last line break.
    match pump(stream, File::from(std::io::stdout().as_fd().try_clone_to_owned()?)) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Not `io::copy`, whose splice(2) locks a pipe against its reader while it waits on the socket.
fn pump(mut from: impl Read, mut to: impl Write) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}
