//! `gpuguard enter`: root's way into any job, as its owner and confined as a login is.
//!
//! The owner can trace whatever runs under their uid. So that part gets nothing of the
//! administrator's: no terminal, descriptor, variable, keyring or directory. Root relays the bytes.

use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Account, Cgroup, Context, JobRecord, Result, Settings, Store, Uid, fail};
use gpuguard_guard::events;
use gpuguard_host::{installed, sys, system};
use gpuguard_login::{Refusal, selector, variables_for};
use gpuguard_root::job::CheckedJob;
use rustix::termios::QueueSelector;

use crate::jobs;
use crate::relay::pump;

const SCRIPT: &str = "/usr/bin/script";

#[derive(clap::Args)]
pub struct Arguments {
    /// Any user's job on this node, by id or name
    #[arg(value_parser = jobs::argument)]
    job: String,
    /// What to run instead of the owner's shell
    #[arg(last = true)]
    command: Vec<String>,
    /// This is the second run, which the first has cut off from this administrator
    #[arg(long, hide = true, value_name = "ADMIN")]
    apart_from: Option<String>,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        system::require_root()?;
        let mut all = Store::of_this_node().readable_jobs()?;
        // Any user can give a job another's id for a name.
        if self.job.trim().starts_with(|c: char| c.is_ascii_digit()) {
            all.iter_mut().for_each(|job| job.name = None);
        }
        let job = match selector::matches(&all, &self.job, SCHEDULER.dialect).0[..] {
            [job] => job,
            _ => fail!(
                "{:?} does not name one job on this node, so choose among these: [{}]",
                self.job,
                selector::list(&all)
            ),
        };
        if job.unfiltered {
            fail!("audit mode confines no login, so there is no way into job {} yet", job.id);
        }
        if (SCHEDULER.dialect.is_in_a_task)(&Cgroup::all_of("self")?) {
            fail!("a process cannot leave a job step, so run this from outside any job");
        }
        let status = match &self.apart_from {
            Some(admin) => self.as_the_owner(job, admin)?,
            None => {
                let status = self.apart(job);
                // The terminal's answers to whatever the owner has asked it must not reach root's prompt.
                let _ = rustix::termios::tcflush(std::io::stdin(), QueueSelector::IFlush);
                status?
            }
        };
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
    }

    fn apart(&self, job: &JobRecord) -> Result<ExitStatus> {
        let program = installed::program().to_string_lossy().into_owned();
        let apart = format!("--apart-from={}", admin());
        let own = [&program, "enter", &apart, job.id.as_str(), "--"].map(str::to_owned);
        let words: Vec<&String> = own.iter().chain(&self.command).collect();
        let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let mut command = Command::new(if has_terminal { SCRIPT } else { &own[0] });
        command.env_clear().current_dir("/");
        command.envs(std::env::var_os("TERM").map(|kind| ("TERM", kind)));
        sys::leave_nothing_open(&mut command).cannot("start the shell")?;
        if has_terminal {
            // script(1) makes a terminal and a session of its own, and relays keys and the window's size.
            command.args(["-qefc", &format!("exec {}", shell_words::join(words)), "/dev/null"]);
            return command.status().cannot_at("run", SCRIPT);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.args(&words[1..]).spawn().cannot("start the shell")?;
        let (input, output, errors) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        // What is typed is for another program of the pipeline, such as a pager.
        let input = input.filter(|_| !std::io::stdin().is_terminal());
        std::thread::spawn(move || input.map(|input| pump(std::io::stdin(), input)));
        std::thread::scope(|scope| {
            scope.spawn(|| errors.map(|errors| pump(errors, std::io::stderr())));
            output.map(|output| pump(output, std::io::stdout()))
        });
        child.wait().cannot("wait for the shell")
    }

    fn as_the_owner(&self, job: &JobRecord, admin: &str) -> Result<ExitStatus> {
        let (owner, settings) = (Account::by_uid(job.owner)?, Settings::load()?);
        match std::io::stdin().is_terminal() {
            true => std::os::unix::fs::fchown(std::io::stdin(), Some(owner.uid.0), None),
            false => rustix::process::setsid().map(drop).map_err(Into::into),
        }
        .cannot("leave the administrator's terminal")?;
        if settings.oom_kills_logins_first {
            std::fs::write("/proc/self/oom_score_adj", "1000")
                .cannot("raise the shell's OOM score")?;
        }
        let user = owner.name.to_string_lossy();
        let mut fields = events::whose(&job.id, job.owner);
        fields.push(("ADMIN", admin.into()));
        let inside = CheckedJob::check(owner.uid.0, &job.id, settings.answer_wait())
            .and_then(|job| job.enter(true));
        let inside =
            inside.map_err(|failure| Refusal::from(failure).into_error(SCHEDULER.dialect))?;
        events::write(events::ENTER, &format!("{admin} entered job {} as {user}", job.id), &fields);
        system::become_user(&owner)
            .and_then(|()| sys::leave_keyring())
            .cannot("act as the job's owner")?;

        let mut reachable = job.gpus.clone();
        reachable.retain(|gpu| !inside.withheld.contains(&gpu.idx.0));
        let (_, variables) =
            variables_for(job, &reachable, None, SCHEDULER.dialect, settings.gpu_ids);
        let mut command =
            Command::new(self.command.first().map_or(owner.shell.clone(), Into::into));
        if self.command.is_empty() {
            command.arg0(owner.login_shells_name());
        }
        command.args(self.command.iter().skip(1)).envs(variables);
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", &owner.home);
        command.env("SHELL", &owner.shell).env("USER", &owner.name).env("LOGNAME", &owner.name);
        let _ = std::env::set_current_dir(&owner.home);
        // A child, since a job's pid namespace takes in only those.
        command.status().cannot_at("run", command.get_program())
    }
}

/// The kernel's record of who logged in outlasts su and sudo. Without one, sudo's word is taken.
fn admin() -> String {
    let login = system::read_text("/proc/self/loginuid".as_ref())
        .ok()
        .and_then(|uid| uid.trim().parse().ok());
    let login =
        login.filter(|uid| ![0, u32::MAX].contains(uid)).map(|uid| system::name_of(Uid(uid)));
    login.or(std::env::var("SUDO_USER").ok()).unwrap_or("root".into())
}
