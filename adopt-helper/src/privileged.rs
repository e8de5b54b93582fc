//! All that the helper does as root, from top to bottom.
//!
//! Nothing here interprets the user's data. What must be read before the job's /tmp hides it is
//! opened with the user's rights, and is parsed only after root is gone.

use std::fs::OpenOptions;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use gpuguard_core::account::{Account, Exemptions};
use gpuguard_core::cgroup::Cgroup;
use gpuguard_core::error::{Context, Error, if_present};
use gpuguard_core::filter::Filter;
use gpuguard_core::ids::{DeviceNumber, Uid};
use gpuguard_core::login::{
    Connection, Hints, Namespaces, Placement, Refusal, Visitor, choose, selector,
};
use gpuguard_core::settings::Settings;
use gpuguard_core::slurm::extern_step;
use gpuguard_core::slurm::stepd::X11;
use gpuguard_core::slurm::variables::JOB_ID;
use gpuguard_core::store::Store;
use gpuguard_core::sys::process::{open_descriptors, set_uids};
use gpuguard_core::trusted::read_at_most;

use crate::agent::AgentSocket;
use crate::arguments::Request;
use crate::sys;
use adopt_helper::environment::{AUTH_INFO, Environment, ORIGINAL_COMMAND};

/// sshd's name for the file. If it is missing, a client's own `SSH_USER_AUTH` could get through.
const AUTH_INFO_PREFIX: &[u8] = b"/tmp/sshauth.";
const MAX_AUTH_INFO_BYTES: u64 = 256 * 1024;

/// A process that is confined, and is the user's for good.
pub struct Entered {
    pub account: Account,
    pub settings: Settings,
    pub environment: Environment,
    pub carried: Carried,
    pub place: Place,
    pub parents_stack_limit: Option<u64>,
}

/// What the user could reach before the job's namespaces were entered.
pub struct Carried {
    /// How sshd authenticated the user. Every ssh login has it.
    pub auth_info: Option<Vec<u8>>,
    pub agent: Option<AgentSocket>,
    pub directory: Option<PathBuf>,
}

#[derive(Default)]
pub struct Place {
    /// `None` for an exempt account and in audit mode, where the login is left as it is.
    pub placement: Option<Placement>,
    pub greeting: Option<String>,
    pub x11: Option<X11>,
    pub namespaces: Namespaces,
}

/// Root is given up for good on every way out. `visitor` is filled in for the log.
pub fn enter(request: &Request, visitor: &mut Visitor) -> Result<Entered, Refusal> {
    let caller = sys::real_uid();
    let entered = enter_as_root(request, caller, visitor);
    become_for_good(caller).and(entered)
}

pub fn give_up_root() -> Result<(), Refusal> {
    become_for_good(sys::real_uid())
}

fn become_for_good(caller: Uid) -> Result<(), Refusal> {
    set_uids(caller, caller, caller).cannot("give up root").map_err(Refusal::Broken)?;
    if caller != Uid::ROOT && set_uids(caller, Uid::ROOT, caller).is_ok() {
        return Err(Refusal::Broken(Error("root could be regained".into())));
    }
    Ok(())
}

fn enter_as_root(
    request: &Request,
    caller: Uid,
    visitor: &mut Visitor,
) -> Result<Entered, Refusal> {
    // With root's real uid too, the caller can no longer signal this process.
    become_root()?;
    let environment = start_clean().map_err(Refusal::Broken)?;
    let account = Account::by_uid(caller).map_err(Refusal::Broken)?;
    visitor.user.clone_from(&account.name);
    let connection =
        environment.text(Connection::VARIABLE).filter(|_| *request == Request::SshLogin);
    visitor.source = connection.and_then(|text| Some(Connection::parse(&text)?.from.ip()));
    let settings = Settings::load().map_err(Refusal::Broken)?;

    set_uids(caller, caller, Uid::ROOT).cannot("act as the user").map_err(Refusal::Broken)?;
    let carried = carry(request, &environment);
    become_root()?;
    let carried = carried?;

    let parents_stack_limit = sys::parents_stack_limit();
    let (asked, calling_job) = (environment.text(selector::VARIABLE), environment.text(JOB_ID));
    let hints =
        Hints { wanted: asked.as_deref(), calling_job: calling_job.as_deref(), connection: None };
    let place = match request {
        Request::SshLogin if settings.audit || Exemptions::cover(&account, &settings) => {
            Place::default()
        }
        Request::SshLogin => {
            let greets =
                environment.get(ORIGINAL_COMMAND).is_none() && std::io::stderr().is_terminal();
            confine(&account, hints, &settings, greets)?
        }
        Request::ByHand { job, .. } => {
            confine(&account, Hints { wanted: Some(job), ..hints }, &settings, false)?
        }
    };

    Ok(Entered { account, settings, environment, carried, place, parents_stack_limit })
}

fn become_root() -> Result<(), Refusal> {
    let cause =
        "gpuguard-adopt lacks its setuid bit, or runs on a nosuid mount or under no_new_privs";
    set_uids(Uid::ROOT, Uid::ROOT, Uid::ROOT).map_err(|_| Refusal::Broken(Error(cause.into())))
}

/// Leaves nothing of the caller's in force but the three standard descriptors.
fn start_clean() -> Result<Environment, Error> {
    sys::clear_environment();
    // The kernel checks a device when it is opened, so an open GPU would outlast the move.
    sys::close_inherited(
        open_descriptors().cannot("list descriptors")?.into_iter().filter(|&fd| fd > 2),
    );
    let block = std::fs::read("/proc/self/environ").cannot_at("read", "/proc/self/environ")?;
    Ok(Environment::parse(&block))
}

/// Runs with the user's rights, since the user names these paths.
fn carry(request: &Request, environment: &Environment) -> Result<Carried, Refusal> {
    let auth_info = (*request == Request::SshLogin).then(|| auth_info(environment)).transpose()?;
    let agent = environment.get("SSH_AUTH_SOCK").and_then(AgentSocket::hold);
    Ok(Carried { auth_info, agent, directory: std::env::current_dir().ok() })
}

fn auth_info(environment: &Environment) -> Result<Vec<u8>, Refusal> {
    let silent = "sshd did not say how you logged in (ExposeAuthInfo is off, or /tmp is full)";
    let silent = Refusal::Broken(Error(silent.into()));
    let is_sshds = |path: &&std::ffi::OsStr| {
        path.as_encoded_bytes()
            .strip_prefix(AUTH_INFO_PREFIX)
            .is_some_and(|rest| !rest.contains(&b'/'))
    };
    let Some(path) = environment.get(AUTH_INFO).filter(is_sshds) else { return Err(silent) };
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    match if_present(OpenOptions::new().read(true).custom_flags(flags).open(path)) {
        Ok(Some(file)) => read_at_most(file, MAX_AUTH_INFO_BYTES).map_err(|_| silent),
        Ok(None) => Err(Refusal::Request(
            "sshd's note of this connection was deleted from /tmp, so close the shared connection (ssh -O exit) and log in again.".into(),
        )),
        Err(_) => Err(silent),
    }
}

fn confine(
    account: &Account,
    hints: Hints<'_>,
    settings: &Settings,
    greets: bool,
) -> Result<Place, Refusal> {
    refuse_inside_a_step()?;
    refuse_gpus_on_standard_descriptors()?;
    let mut choice = choose(account, hints, settings)?;
    let placement = choice.enter(account, settings)?;
    let greeting = greets.then(|| placement.greeting(account.uid, true)).flatten();
    let mut place = Place { placement: Some(placement), greeting, ..Place::default() };
    if let Some(mut job) = choice.job {
        place.x11 = job.x11()?;
        place.namespaces = job.enter_namespaces()?;
    }
    Ok(place)
}

/// An ending step waits for its tasks and their output. Slurm cannot kill what has left the step's
/// cgroup, and would drain the node.
fn refuse_inside_a_step() -> Result<(), Refusal> {
    if extern_step::is_another_step(&Cgroup::all_of("self").map_err(Refusal::Broken)?) {
        return Err(Refusal::Request(
            "a process cannot leave a job step, so use srun --overlap --jobid JOB from here."
                .into(),
        ));
    }
    Ok(())
}

fn refuse_gpus_on_standard_descriptors() -> Result<(), Refusal> {
    let (stdin, stdout, stderr) = (std::io::stdin(), std::io::stdout(), std::io::stderr());
    let devices = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
        .map(|fd| DeviceNumber::of(&rustix::fs::fstat(fd).ok()?));
    // The usual ones, /dev/null and terminals, need no look at the inventory.
    let mut unusual = devices
        .into_iter()
        .flatten()
        .filter(|number| !matches!(number.major, 1 | 4 | 5 | 136..=143))
        .peekable();
    if unusual.peek().is_some() {
        let inventory =
            Store::of_this_node().inventory().map_err(Refusal::Broken)?.unwrap_or_default();
        let filter = Filter::deny_all_gpus(&inventory);
        if unusual.any(|number| filter.denies(number)) {
            return Err(Refusal::Request(
                "a GPU is open as standard input or output, so close it and try again.".into(),
            ));
        }
    }
    Ok(())
}
