//! What a terminal is told after its login has begun. docs/users.md shows these lines.

use std::sync::mpsc::channel;
use std::time::Duration;

use gpuguard_core::sys::thread;
use gpuguard_core::{
    Account, Dialect, End, Exemptions, JobRecord, Named, Process, Settings, processes, span,
};

use crate::terminals::{Terminal, tell};

const WRITING_PATIENCE: Duration = Duration::from_secs(1);
/// For sshd to pass the line on. In PAM mode sshd is in the job, and the first signal ends it.
const DELIVERY: Duration = Duration::from_secs(1);

pub fn warn(job: &JobRecord, terminals: &[Terminal], left_ms: u64) {
    let (job, left) = (job.label(), span(left_ms));
    tell(
        terminals,
        &format!("job {job} reaches its time limit in {left}, and this login will end with it."),
    );
}

/// Call it before the logins are signalled. It returns within two seconds, whatever they do.
pub fn say_why_it_ends(job: &JobRecord, end: End) {
    let happened = match end {
        End::TimeLimit => "has reached its time limit",
        End::Cancelled => "was cancelled",
        End::Preempted => "was preempted",
        End::Requeued => "was requeued",
        End::NodeFailure => "has lost a node",
        End::Failed => "has failed",
        End::Finished => "has finished",
        End::Unexplained => "has ended",
    };
    let sentence = format!("job {} {happened}, and this login ends with it.", job.label());
    let (job, (done, outcome)) = (job.clone(), channel());
    let _ = thread::spawn(move || {
        let _ = done.send(tell(&Terminal::of_logins(&job, &Terminal::all()), &sentence));
    });
    if outcome.recv_timeout(WRITING_PATIENCE) == Ok(true) {
        std::thread::sleep(DELIVERY);
    }
}

/// An exempt account's login runs no code of ours, so that it works when gpuguard does not. This
/// tells it afterwards. Gives whether `terminal` needs no further look.
pub fn tell_if_exempt(
    terminal: Terminal,
    jobs: &[JobRecord],
    settings: &Settings,
    dialect: &Dialect,
) -> bool {
    let is_sshd = |process: &Process| process.name.starts_with("sshd");
    let is_the_login = |process: &Process| {
        terminal.is_input_of(process.pid)
            && !is_sshd(process)
            && Process::with_pid(process.parent).is_some_and(|parent| is_sshd(&parent))
    };
    let is_exempt =
        Account::by_uid(terminal.owner).is_ok_and(|it| Exemptions::cover(&it, settings));
    let Some(job) = jobs.first().filter(|_| is_exempt) else { return true };
    let Some(login) = Process::of_user(terminal.owner).find(is_the_login) else { return false };
    // sshd puts a dash before the name of a shell that has no command.
    if processes::text(login.pid, "cmdline").is_some_and(|words| words.starts_with('-'))
        && dialect.job_of(&login.cgroups(), jobs).is_none()
        && terminal.is_news("exempt", login.pid.into())
    {
        let sentence = format!(
            "your account is exempt, so you are outside your job {}, and every GPU is open to you. To enter the job, run `gpuguard shell {}`.",
            job.label(),
            job.id
        );
        tell(&[terminal], &sentence);
    }
    true
}
