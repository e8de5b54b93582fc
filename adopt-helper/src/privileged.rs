//! All that the helper does as root, from top to bottom.
//!
//! Nothing here interprets the user's data. What must be read before the job's /tmp hides it is
//! opened with the user's rights, and is parsed only after root is gone.

use std::ffi::OsString;
use std::fs::OpenOptions;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use gpuguard_core::account::{Account, Exemptions};
use gpuguard_core::error::{Context, Error};
use gpuguard_core::filter::Filter;
use gpuguard_core::ids::{DeviceNumber, Uid};
use gpuguard_core::login::{Namespaces, OpenJob, Placement, Refusal};
use gpuguard_core::settings::{NoJobPolicy, Settings};
use gpuguard_core::slurm::stepd::X11;
use gpuguard_core::store::Store;
use gpuguard_core::sys::process::{open_descriptors, set_uids};
use gpuguard_core::trusted::read_at_most;

use crate::agent::AgentSocket;
use crate::arguments::Request;
use crate::sys;
use adopt_helper::environment::Environment;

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
    /// `None` for an exempt account, which is left where it is.
    pub placement: Option<Placement>,
    pub x11: Option<X11>,
    pub namespaces: Namespaces,
}

/// Root is given up for good on every way out. `user` is set to the caller's name for the log.
pub fn enter(request: &Request, user: &mut OsString) -> Result<Entered, Refusal> {
    let caller = sys::real_uid();
    let entered = enter_as_root(request, caller, user);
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

fn enter_as_root(request: &Request, caller: Uid, user: &mut OsString) -> Result<Entered, Refusal> {
    // With root's real uid too, the caller can no longer signal this process.
    become_root()?;
    let environment = start_clean().map_err(Refusal::Broken)?;
    let account = Account::by_uid(caller).map_err(Refusal::Broken)?;
    user.clone_from(&account.name);
    let settings = Settings::load().map_err(Refusal::Broken)?;

    set_uids(caller, caller, Uid::ROOT).cannot("act as the user").map_err(Refusal::Broken)?;
    let carried = carry(request, &environment);
    become_root()?;
    let carried = carried?;

    let parents_stack_limit = sys::parents_stack_limit();
    let place = match request {
        Request::SshLogin if Exemptions::cover(&account, &settings) => Place::default(),
        Request::SshLogin => confine(&account, None, &settings)?,
        Request::ByHand { job, .. } => confine(&account, Some(job), &settings)?,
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
    let auth_info = || {
        let path = environment.get("SSH_USER_AUTH")?;
        path.as_encoded_bytes()
            .strip_prefix(AUTH_INFO_PREFIX)
            .filter(|rest| !rest.contains(&b'/'))?;
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
        read_at_most(file, MAX_AUTH_INFO_BYTES).ok()
    };
    let missing = "sshd did not say how you logged in (ExposeAuthInfo is off, or /tmp is full)";
    let auth_info = match request {
        Request::SshLogin => Some(auth_info().ok_or(Refusal::Broken(Error(missing.into())))?),
        Request::ByHand { .. } => None,
    };
    let agent = environment.get("SSH_AUTH_SOCK").and_then(AgentSocket::hold);
    Ok(Carried { auth_info, agent, directory: std::env::current_dir().ok() })
}

fn confine(account: &Account, wanted: Option<&str>, settings: &Settings) -> Result<Place, Refusal> {
    refuse_gpus_on_standard_descriptors()?;
    let place = match OpenJob::find(account.uid, wanted, settings.stepd_timeout()) {
        Ok(mut job) => Place {
            placement: Some(job.adopt(settings)?),
            x11: job.x11()?,
            namespaces: job.enter_namespaces()?,
        },
        Err(refusal)
            if refusal.means_no_job()
                && wanted.is_none()
                && settings.no_job == NoJobPolicy::Admit =>
        {
            Place {
                placement: Some(Placement::outside_jobs(account, settings)?),
                ..Place::default()
            }
        }
        Err(refusal) => return Err(refusal),
    };
    place.placement.iter().for_each(|placement| placement.log(account));
    Ok(place)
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
