//! Starts what sshd would have started. All of it runs as the user.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use adopt_helper::environment::{AUTH_INFO, Environment, ORIGINAL_COMMAND};
use adopt_helper::keys::{self, KeySources, Login};
use adopt_helper::sftp::{internal_sftp_arguments, is_sftp};
use gpuguard_core::account::Account;
use gpuguard_core::error::Error;
use gpuguard_core::login::{Refusal, Visitor};
use gpuguard_core::settings::Settings;
use gpuguard_core::slurm::variables::JOB_ID;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::arguments::Request;
use crate::privileged::{Entered, Place};
use crate::{motd, sys, user_rc};

const SFTP_SERVERS: [&str; 3] = [
    "/usr/lib/openssh/sftp-server",
    "/usr/libexec/openssh/sftp-server",
    "/usr/libexec/ssh/sftp-server",
];
/// What the kernel cuts the stack limit down to when it starts a setuid program.
const SETUID_STACK_LIMIT: u64 = 8 << 20;

struct Start {
    command: Command,
    /// sshd leaves these two out under any ForceCommand.
    shows_motd: bool,
    runs_user_rc: bool,
}

pub fn run(request: &Request, entered: Entered, visitor: &Visitor) -> Result<ExitCode, Refusal> {
    let Entered { account, settings, mut environment, carried, place, parents_stack_limit } =
        entered;
    if place.namespaces.mount {
        let _ = carried
            .directory
            .iter()
            .chain([&account.home])
            .any(|path| std::env::set_current_dir(path).is_ok());
    }
    let Start { mut command, shows_motd, runs_user_rc } = match request {
        Request::SshLogin => {
            let auth_info = carried.auth_info.unwrap_or_default();
            ssh_start(&auth_info, &account, &settings, &mut environment)?
        }
        Request::ByHand { command, .. } => {
            let command = match command.split_first() {
                Some((program, arguments)) => with_arguments(Command::new(program), arguments),
                None => Command::new(&account.shell),
            };
            Start { command, shows_motd: false, runs_user_rc: false }
        }
    };
    // Nothing refuses the login from here on.
    place.placement.iter().for_each(|placement| visitor.admitted(placement));
    if shows_motd {
        motd::show(&account.home);
    }
    let forwards_x11 = environment.get("DISPLAY").is_some();
    describe(&place, &mut environment);
    match carried.agent.map(|agent| agent.bridge_if_hidden()) {
        Some(Ok(Some(path))) => environment.set("SSH_AUTH_SOCK", path),
        Some(Err(error)) => tracing::warn!("cannot bridge the ssh agent into the job: {error}"),
        _ => {}
    }
    restore_stack_limit(parents_stack_limit);
    if runs_user_rc {
        user_rc::run(&account, &environment, forwards_x11);
    }
    command.env_clear().envs(environment.0);
    let error = if place.namespaces.pid {
        match run_as_child(&mut command) {
            Ok(status) => return Ok(status),
            Err(error) => error,
        }
    } else {
        command.exec()
    };
    let failure = Refusal::Request(format!("cannot run {:?}: {error}.", command.get_program()));
    let _ = writeln!(std::io::stderr(), "{}", failure.sentence());
    Ok(ExitCode::FAILURE)
}

/// A key's own command comes before the client's, as it would without ForceCommand.
fn ssh_start(
    auth_info: &[u8],
    account: &Account,
    settings: &Settings,
    environment: &mut Environment,
) -> Result<Start, Refusal> {
    let login = Login { name: &account.name, uid: account.uid.0, home: &account.home };
    let sources = KeySources {
        authorized_keys_files: &settings.authorized_keys_files,
        trusted_user_ca_keys: settings.trusted_user_ca_keys.as_deref(),
        authorized_principals_file: settings.authorized_principals_file.as_deref(),
    };
    let key = keys::restrictions(auth_info, &login, &sources)
        .map_err(|error| Refusal::Request(error.to_string()))?;
    // Both were only for us.
    environment.take(JOB_ID);
    if !settings.expose_auth_info {
        environment.take(AUTH_INFO);
    }
    let text = key.command.or_else(|| environment.take(ORIGINAL_COMMAND));
    let mut command = Command::new(&account.shell);
    let shell_name = account.shell.file_name().unwrap_or_default();
    match text.as_deref().map(|text| (text, internal_sftp_arguments(text))) {
        Some((_, Some(arguments))) => {
            command = with_arguments(Command::new(sftp_server(settings)?), &arguments);
        }
        Some((text, None)) => _ = command.arg0(shell_name).arg("-c").arg(text),
        None => _ = command.arg0(OsStr::from_bytes(&[b"-", shell_name.as_bytes()].concat())),
    }
    Ok(Start {
        command,
        shows_motd: settings.print_motd && text.is_none(),
        runs_user_rc: settings.permit_user_rc
            && !key.no_user_rc
            && !text.as_deref().is_some_and(is_sftp),
    })
}

fn sftp_server(settings: &Settings) -> Result<PathBuf, Refusal> {
    let usual =
        || SFTP_SERVERS.iter().map(Path::new).find(|path| path.exists()).map(Path::to_owned);
    let missing = "sftp-server was not found and `sftp_server` is not set in gpuguard.toml";
    settings.sftp_server.clone().or_else(usual).ok_or(Refusal::Broken(Error(missing.into())))
}

fn with_arguments(mut command: Command, arguments: &[OsString]) -> Command {
    command.args(arguments);
    command
}

fn describe(place: &Place, environment: &mut Environment) {
    if let Some(placement) = &place.placement {
        environment.describe(&placement.variables);
        if let Some(greeting) = &place.greeting {
            let _ = writeln!(std::io::stderr(), "{greeting}");
        }
        if let Some(notice) = &placement.notice {
            let _ = writeln!(std::io::stderr(), "gpuguard: {notice}");
        }
    }
    // A display that this very connection forwards is the one in front of the user.
    if let Some(x11) = place.x11.as_ref().filter(|_| environment.get("DISPLAY").is_none()) {
        environment.set("DISPLAY", &x11.display);
        x11.authority.iter().for_each(|path| environment.set("XAUTHORITY", path));
    }
}

/// Many sites set an unlimited stack, which the parent, sshd or a shell, still has.
fn restore_stack_limit(parents: Option<u64>) {
    let own = getrlimit(Resource::Stack);
    if let Some(parents) = parents
        .filter(|&limit| own.current == Some(SETUID_STACK_LIMIT) && limit > SETUID_STACK_LIMIT)
    {
        let _ = setrlimit(
            Resource::Stack,
            Rlimit { current: Some(parents.min(own.maximum.unwrap_or(u64::MAX))), ..own },
        );
    }
}

/// A pid namespace takes in only children, so here this process stays and passes on the status.
fn run_as_child(command: &mut Command) -> std::io::Result<ExitCode> {
    let mut child = command.spawn()?;
    sys::ignore_keyboard_signals();
    let status = child.wait()?;
    sys::die_like(status);
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
}
