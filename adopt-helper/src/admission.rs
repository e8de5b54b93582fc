//! The helper's child, which runs as the user. It chooses the job, has root enter it, and works
//! out what to start there.

use std::fs::OpenOptions;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use gpuguard_core::{
    Account, Cgroup, DeviceNumber, Error, Exemptions, Filter, Result, Store, Uid, if_present,
};
use gpuguard_login::environment::{AUTH_INFO, Environment, ORIGINAL_COMMAND};
use gpuguard_login::{Connection, Hints, Login, Placement, Refusal, Visitor, queue, selector};
use gpuguard_root::root_owned::read_at_most;
use gpuguard_root::serve::Root;

use crate::arguments::{self, Parsed, Request};
use crate::dialect::dialect;
use crate::launch::Launch;
use crate::tell;

/// sshd's name for the file. If it is missing, a client's own `SSH_USER_AUTH` could get through.
const AUTH_INFO_PREFIX: &[u8] = b"/tmp/sshauth.";
const MAX_AUTH_INFO_BYTES: u64 = 256 * 1024;

/// Gives a [`Launch`] as JSON, or nothing once the user has been told why not.
pub fn decide(root: Root<'_>, environment: &[u8], settings: Result<Vec<u8>>) -> String {
    let Ok(Parsed::Run(request)) = arguments::parse(std::env::args_os().skip(1)) else {
        return String::new();
    };
    let mut visitor = tell::begin();
    admit(root, request, Environment::parse(environment), settings, &mut visitor)
        .map(|launch| serde_json::to_string(&launch).unwrap_or_default())
        .inspect_err(|refusal| tell::refused(&visitor, refusal))
        .unwrap_or_default()
}

fn admit(
    root: Root<'_>,
    request: Request,
    environment: Environment,
    settings: Result<Vec<u8>>,
    visitor: &mut Visitor,
) -> Result<Launch, Refusal> {
    let account = Account::by_uid(Uid(rustix::process::getuid().as_raw()))?;
    visitor.user.clone_from(&account.name);
    let connection =
        environment.text(Connection::VARIABLE).filter(|_| request == Request::SshLogin);
    visitor.source = connection.and_then(|text| Some(Connection::parse(&text)?.from.ip()));
    let login = Login::new(root, dialect(), account, settings)?;
    let (asked, caller) =
        (environment.text(selector::VARIABLE), environment.text(dialect().job_variable));
    let hints =
        Hints { wanted: asked.as_deref(), calling_job: caller.as_deref(), connection: None };

    let (mut launch, placement) = match request {
        Request::ByHand { job, command } => {
            let placement = confine(&login, Hints { wanted: Some(&job), ..hints })?;
            (Launch::by_hand(command, &login.account, environment), placement)
        }
        Request::SshLogin => {
            let auth_info = auth_info(&environment)?;
            if login.settings.audit || Exemptions::cover(&login.account, &login.settings) {
                return Launch::for_ssh(&auth_info, &login, environment);
            }
            let placement = confine(&login, hints)?;
            let greets =
                environment.get(ORIGINAL_COMMAND).is_none() && std::io::stderr().is_terminal();
            let mut launch = Launch::for_ssh(&auth_info, &login, environment)?;
            launch.messages.extend(greets.then(|| placement.greeting(&login, true)).flatten());
            (launch, placement)
        }
    };
    launch.log = Some(visitor.admitted(&placement));
    Ok(launch.placed(placement))
}

fn confine(login: &Login<'_>, hints: Hints<'_>) -> Result<Placement, Refusal> {
    // An ending step waits for its tasks and their output. The scheduler cannot kill what has left
    // the step's cgroup, and would drain the node.
    if (dialect().is_in_a_task)(&Cgroup::all_of("self")?) {
        let way_across = dialect().way_across;
        let why = format!("a process cannot leave a job step, so use {way_across} from here.");
        return Err(Refusal::Request(why));
    }
    refuse_gpus_on_standard_descriptors()?;
    let choice = login.choose(hints).map_err(|refusal| match std::io::stderr().is_terminal() {
        true => queue::explained(refusal, login.account.uid, dialect()),
        false => refusal,
    });
    login.enter(choice?, true)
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
        let inventory = Store::of_this_node().inventory()?.unwrap_or_default();
        let filter = Filter::deny_all_gpus(&inventory);
        if unusual.any(|number| filter.denies(number)) {
            return Err(Refusal::Request(
                "a GPU is open as standard input or output, so close it and try again.".into(),
            ));
        }
    }
    Ok(())
}
