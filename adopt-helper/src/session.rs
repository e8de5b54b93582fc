//! The helper once root is gone: it starts what its child has described.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use gpuguard_core::{Result, printable};
use gpuguard_login::Refusal;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::arguments::{self, Parsed};
use crate::as_root::Entered;
use crate::dialect::dialect;
use crate::launch::Launch;
use crate::{agent, motd, sys, tell, user_rc};

/// What the kernel cuts the stack limit down to when it starts a setuid program.
const SETUID_STACK_LIMIT: u64 = 8 << 20;

pub fn run(entered: Result<Entered>) -> ExitCode {
    let visitor = tell::begin();
    match (arguments::parse(std::env::args_os().skip(1)), entered) {
        (Ok(Parsed::Run(_)), Ok(Entered { served, parents_stack_limit, outer_root })) => {
            restore_stack_limit(parents_stack_limit);
            return match serde_json::from_str(&served.report) {
                Ok(launch) if served.confined != Some(false) => start(launch, outer_root),
                _ => ExitCode::FAILURE,
            };
        }
        (Ok(Parsed::Run(_)), Err(error)) => {
            tell::refused(&visitor, &error.into());
            return ExitCode::FAILURE;
        }
        (Ok(Parsed::Print(text)), _) => drop(writeln!(std::io::stdout(), "{text}")),
        (Ok(Parsed::HoldAgent { login }), entered) => {
            drop(entered);
            agent::hold_while_in_use(login);
        }
        (Err(error), _) => {
            let error = printable(&error.to_string());
            tell::user(&format!("gpuguard: {error:.200}; see gpuguard-adopt --help."));
            return 2.into();
        }
    }
    ExitCode::SUCCESS
}

/// Nothing refuses the login from here on.
fn start(mut launch: Launch, outer_root: Option<OwnedFd>) -> ExitCode {
    launch.log.iter().for_each(|line| log::info!("{line}"));
    if let Some(directory) = &launch.directory {
        let _ = std::env::set_current_dir(directory)
            .or_else(|_| std::env::set_current_dir(&launch.home));
    }
    if launch.shows_motd {
        motd::show(launch.home.as_ref());
    }
    launch.messages.iter().for_each(|line| tell::user(line));
    if let Some((outer_root, socket)) = outer_root.zip(launch.agent.as_ref()) {
        agent::bridge_if_hidden(outer_root, socket.as_ref(), &mut launch.environment)
            .unwrap_or_else(|error| {
                log::warn!("cannot bridge the ssh agent into the job: {error}")
            });
    }
    if launch.runs_user_rc {
        user_rc::run(&launch);
    }
    let mut command = Command::new(&launch.program);
    command.arg0(launch.arg0.as_ref().unwrap_or(&launch.program)).args(&launch.arguments);
    command.env_clear().envs(launch.environment.0);
    let outcome =
        if launch.needs_a_child { run_as_child(&mut command) } else { Err(command.exec()) };
    outcome.unwrap_or_else(|error| {
        let failure = Refusal::Request(format!("cannot run {:?}: {error}.", launch.program));
        tell::user(&failure.sentence(dialect()));
        ExitCode::FAILURE
    })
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

/// This process stays, and passes on the status.
fn run_as_child(command: &mut Command) -> std::io::Result<ExitCode> {
    let mut child = command.spawn()?;
    sys::ignore_keyboard_signals();
    let status = child.wait()?;
    sys::die_like(status);
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
}
