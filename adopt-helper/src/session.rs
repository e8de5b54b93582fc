//! Starts what sshd would have started. All of it runs as the user.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use adopt_helper::keys::{self, KeySources, Login};
use adopt_helper::sftp::internal_sftp_arguments;
use gpuguard_core::account::Account;
use gpuguard_core::error::Error;
use gpuguard_core::login::Refusal;
use gpuguard_core::settings::Settings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::arguments::Request;
use crate::privileged::{Entered, Place};
use crate::sys;
use adopt_helper::environment::Environment;

const ORIGINAL_COMMAND: &str = "SSH_ORIGINAL_COMMAND";
const SFTP_SERVERS: [&str; 3] = [
    "/usr/lib/openssh/sftp-server",
    "/usr/libexec/openssh/sftp-server",
    "/usr/libexec/ssh/sftp-server",
];
/// What the kernel cuts the stack limit down to when it starts a setuid program.
const SETUID_STACK_LIMIT: u64 = 8 << 20;

pub fn run(request: &Request, entered: Entered) -> Result<ExitCode, Refusal> {
    let Entered { account, settings, mut environment, carried, place, parents_stack_limit } =
        entered;
    if place.namespaces.mount {
        let _ = carried
            .directory
            .iter()
            .chain([&account.home])
            .any(|path| std::env::set_current_dir(path).is_ok());
    }
    let mut command = match request {
        Request::SshLogin => {
            let auth_info = carried.auth_info.unwrap_or_default();
            ssh_command(&auth_info, &account, &settings, &mut environment)?
        }
        Request::ByHand { command, .. } => match command.split_first() {
            Some((program, arguments)) => with_arguments(Command::new(program), arguments),
            None => Command::new(&account.shell),
        },
    };

    describe(&place, &mut environment);
    match carried.agent.map(|agent| agent.bridge_if_hidden()) {
        Some(Ok(Some(path))) => environment.set("SSH_AUTH_SOCK", path),
        Some(Err(error)) => tracing::warn!("cannot bridge the ssh agent into the job: {error}"),
        _ => {}
    }
    restore_stack_limit(parents_stack_limit);
    command.env_clear().envs(environment.0);
    let error = if place.namespaces.pid {
        match run_as_child(&mut command) {
            Ok(status) => return Ok(status),
            Err(error) => error,
        }
    } else {
        command.exec()
    };
    Err(Refusal::Request(format!("cannot run {:?}: {error}.", command.get_program())))
}

/// A key's own command comes before the client's, as it would without ForceCommand.
fn ssh_command(
    auth_info: &[u8],
    account: &Account,
    settings: &Settings,
    environment: &mut Environment,
) -> Result<Command, Refusal> {
    let login = Login { name: &account.name, uid: account.uid.0, home: &account.home };
    let sources = KeySources {
        authorized_keys_files: &settings.authorized_keys_files,
        trusted_user_ca_keys: settings.trusted_user_ca_keys.as_deref(),
        authorized_principals_file: settings.authorized_principals_file.as_deref(),
    };
    let forced = keys::forced_command(auth_info, &login, &sources)
        .map_err(|error| Refusal::Request(error.to_string()))?;
    let mut shell = Command::new(&account.shell);
    let shell_name = account.shell.file_name().unwrap_or_default();
    match forced.or_else(|| environment.take(ORIGINAL_COMMAND)) {
        Some(text) => match internal_sftp_arguments(&text) {
            Some(arguments) => {
                return Ok(with_arguments(Command::new(sftp_server(settings)?), &arguments));
            }
            None => shell.arg0(shell_name).arg("-c").arg(text),
        },
        None => shell.arg0(OsStr::from_bytes(&[b"-", shell_name.as_bytes()].concat())),
    };
    Ok(shell)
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
        environment.describe(placement);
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
