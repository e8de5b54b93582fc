//! `gpuguard connect`: the ProxyCommand that finds a job's node anew for each connection.

use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Context, Error, Named, Phase, QueuedJob, Result, fail};
use gpuguard_host::output;
use gpuguard_login::queue;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::jobs;
use crate::relay::pump;

/// Between two questions to the controller.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's id or name
    #[arg(value_parser = jobs::argument)]
    job: String,
    /// sshd's port on the node
    #[arg(default_value_t = 22)]
    port: u16,
    /// If the job is pending, show why, and wait until it runs
    #[arg(long)]
    wait: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let jobs = if self.wait { wait_for(&self.job)? } else { jobs::in_the_cluster()? };
        let job = queue::find(&jobs, &self.job, SCHEDULER.dialect)?;
        let node = node_of(job)?;
        let address = (SCHEDULER.address_of)(node)?;
        let stream = TcpStream::connect((address.as_str(), self.port))
            .cannot(format_args!("connect to {address}, port {}", self.port))?;
        // In PAM mode the node hears no variable, and would pick among several jobs by itself.
        let mut others = jobs.iter().filter(|other| other.id != job.id && !other.has_ended());
        if others.any(|other| other.nodes.iter().any(|its| its == node)) {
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

/// The job's node, if a login can reach it there.
pub fn node_of(job: &QueuedJob) -> Result<&str> {
    job.first_node
        .as_deref()
        .filter(|_| job.has_its_nodes())
        .ok_or_else(|| Error(job.whereabouts()))
}

/// Gives the caller's jobs once the named one has stopped waiting, for better or worse.
fn wait_for(typed: &str) -> Result<Vec<QueuedJob>> {
    let (mut jobs, mut pause, mut said) = (jobs::in_the_cluster()?, FIRST_PAUSE, String::new());
    loop {
        let job = queue::find(&jobs, typed, SCHEDULER.dialect)?;
        let state = match &job.phase {
            Phase::Waiting(state) => state,
            Phase::Starting => "starting",
            Phase::Running | Phase::Ended(_) => return Ok(jobs),
        };
        if state != said {
            output::warn(&format!("job {} is {state}; waiting for it to run", job.label()));
            (said, pause) = (state.to_owned(), FIRST_PAUSE);
        }
        sleep_while_ssh_waits(pause)?;
        pause = (pause + pause / 2).min(LONGEST_PAUSE);
        // A wait of hours outlasts a controller's restart.
        match jobs::in_the_cluster() {
            Ok(now) => jobs = now,
            Err(error) => output::warn(&format!("{error}; still waiting")),
        }
    }
}

/// Through another machine's ssh, no signal tells that the user has given up.
fn sleep_while_ssh_waits(pause: Duration) -> Result<()> {
    let (input, pause) = (std::io::stdin(), Timespec::try_from(pause).cannot("wait")?);
    match poll(&mut [PollFd::new(&input, PollFlags::RDHUP)], Some(&pause)) {
        Ok(1..) => fail!("standard input has closed, so nobody waits for the job any more"),
        _ => Ok(()),
    }
}

/// Ends when the node closes the connection.
fn relay(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let upstream = stream.try_clone()?;
    std::thread::spawn(move || {
        let _ = pump(std::io::stdin(), &upstream);
        let _ = upstream.shutdown(Shutdown::Write);
    });
    match pump(stream, std::io::stdout()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}
