//! The line between root and the rest of a login.
//!
//! A child gives up root, and does all the reading, choosing and wording. This process stays root
//! and answers its requests, which are lines of JSON. It is this process that enters the job.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::job::{CheckedJob, Failure, Inside};
use crate::record::JobId;
use crate::sys::{self, Child, User};
use crate::{fail, outside};

/// For all requests together. The largest environment that a program can have fits.
const MAX_BYTES: u64 = 64 << 20;
/// More than the longest waits that the settings allow.
const MAX_SILENT_SECONDS: u64 = 150;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Whether the settings exempt the account. It counts only as the first request, which PAM's
    /// child always makes before it reads anything of the user's. It gets no reply.
    Exempt(bool),
    /// Is this a running job of the user's? Its supervisor has `seconds` for each answer.
    Check { job: JobId, seconds: u64 },
    /// Enter the job that was checked last.
    Enter { job: JobId, namespaces: bool },
    /// Enter no job, if the fence closes these files.
    StayOutside { gpu_files: Vec<PathBuf> },
    /// The child's last word, for the helper or the PAM module.
    Report(Result<String>),
}

pub type Reply = Result<Inside, Failure>;

#[derive(Debug, Default, PartialEq)]
pub struct Served {
    pub exempt: bool,
    /// `Some(false)` ends the login, whatever the report says.
    pub confined: Option<bool>,
    pub report: String,
}

/// What the child has of this process.
pub struct Root<'a> {
    pub socket: &'a UnixStream,
    /// The kernel lets the child raise it. Had root raised it, the user could never lower it again.
    pub oom_score: Option<File>,
}

/// Runs `unprivileged` in a child as `user`, and serves it until it has returned its report.
pub fn serve(user: User, unprivileged: impl FnOnce(Root<'_>) -> String) -> Result<Served> {
    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    let child = Child::start(MAX_SILENT_SECONDS, |socket| {
        let became = sys::become_untraceable(user).cannot("act as the user");
        let report = became.map(|()| unprivileged(Root { socket, oom_score }));
        let _ = send(socket, &Request::Report(report));
    });
    answer_all(user, &child.cannot("start the login's own process")?.socket)
}

pub fn answer_all(user: User, socket: &UnixStream) -> Result<Served> {
    let (mut served, mut checked) = (Served::default(), None);
    for (number, line) in BufReader::new(socket.take(MAX_BYTES)).lines().enumerate() {
        let request = line.and_then(|line| Ok(serde_json::from_str(&line)?));
        let answer: Reply = match request.cannot("hear the login's own process")? {
            Request::Report(report) => return Ok(Served { report: report?, ..served }),
            Request::Exempt(exempt) => {
                served.exempt |= exempt && number == 0;
                continue;
            }
            _ if served.confined.is_some() => fail!("a login is placed only once"),
            Request::Check { job, seconds } => {
                let job = CheckedJob::check(user.uid, &job, Duration::from_secs(seconds.min(60)));
                job.map(|job| checked = Some(job)).map(|()| Inside::default())
            }
            Request::Enter { job, namespaces } => {
                let checked = checked.take().filter(|checked| checked.record.id == job);
                let (uid, said) = (user.uid, "GPUGUARD_EVENT=login\nMESSAGE=a login entered job");
                let event = format!("{said} {job}\nGPUGUARD_JOB={job}\nGPUGUARD_UID={uid}");
                let entered = checked.map_or(Err(Failure::Stale(job)), |job| job.enter(namespaces));
                served.confined = Some(entered.is_ok());
                entered.inspect(|_| drop(sys::journal(&event)))
            }
            Request::StayOutside { gpu_files } => {
                let is_fenced = *served.confined.insert(outside::is_fenced(user, &gpu_files)?);
                is_fenced.then(Inside::default).ok_or(Failure::Unfenced)
            }
        };
        send(socket, &answer).cannot("answer the login's own process")?;
    }
    fail!("the login's own process ended early")
}

pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    sys::send(socket, (serde_json::to_string(message)? + "\n").as_bytes())
}

/// Whether a PAM line with these arguments acts in `service`, which libpam gives in lower case.
/// A `fence` line, which only lets exempt accounts out of the fence, acts in every service.
pub fn pam_line_applies(arguments: &[String], service: &str) -> bool {
    let words: Vec<String> = arguments.iter().map(|word| word.to_lowercase()).collect();
    let named = words.iter().rev().find_map(|word| word.strip_prefix("service="));
    words.contains(&"fence".into()) || ["*", "", service].contains(&named.unwrap_or("sshd"))
}
