//! The command line. It names no path and no setting: only which of the caller's jobs, and what
//! to run there once root has been given up.

use std::ffi::OsString;

use gpuguard_login::selector::{MAX_BYTES as MAX_JOB_BYTES, means_outside_jobs};
use lexopt::Arg::{Long, Short, Value};
use lexopt::ValueExt;

const HELP: &str = "\
Usage: gpuguard-adopt                     as sshd's ForceCommand
       gpuguard-adopt --job JOB [-- COMMAND...]

Enters one of your jobs on this node, where only that job's GPUs can be opened,
and runs your shell or COMMAND there. JOB is an id, such as 42, 42_3 or 42+1, or
a job's name. JOB.STEP narrows the GPU variables to those of one step.";

#[derive(Debug, PartialEq)]
pub enum Request {
    SshLogin,
    ByHand { job: String, command: Vec<OsString> },
}

#[derive(Debug, PartialEq)]
pub enum Parsed {
    Run(Request),
    Print(&'static str),
    /// Only the helper itself asks for this; see `agent`.
    HoldAgent {
        login: i32,
    },
}

pub fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Parsed, lexopt::Error> {
    let mut parser = lexopt::Parser::from_args(arguments);
    let (mut job, mut command) = (None, Vec::new());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("job") => job = Some(parser.value()?),
            Long("hold-agent") => return Ok(Parsed::HoldAgent { login: parser.value()?.parse()? }),
            Short('h') | Long("help") => return Ok(Parsed::Print(HELP)),
            Short('V') | Long("version") => {
                return Ok(Parsed::Print(concat!("gpuguard-adopt ", env!("CARGO_PKG_VERSION"))));
            }
            Value(program) => {
                command = std::iter::once(program).chain(parser.raw_args()?).collect()
            }
            other => return Err(other.unexpected()),
        }
    }
    match job {
        Some(job) if job.len() > MAX_JOB_BYTES => {
            Err(format!("--job takes at most {MAX_JOB_BYTES} bytes").into())
        }
        Some(job) if job.to_str().is_some_and(means_outside_jobs) => {
            Err("a shell cannot leave its job, so `none` is only for a new ssh login".into())
        }
        Some(job) => Ok(Parsed::Run(Request::ByHand { job: job.string()?, command })),
        None if command.is_empty() => Ok(Parsed::Run(Request::SshLogin)),
        None => Err("a command needs --job".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Parsed, String> {
        parse(line.split_whitespace().map(Into::into)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_commands_own_options_are_left_alone() {
        let command = ["ls", "--job", "-h"].map(Into::into).into();
        assert_eq!(
            parsed("--job 7 -- ls --job -h"),
            Ok(Parsed::Run(Request::ByHand { job: "7".into(), command }))
        );
        assert_eq!(parsed(""), Ok(Parsed::Run(Request::SshLogin)));
    }

    #[test]
    fn mistakes_are_named() {
        assert_eq!(parsed("ls"), Err("a command needs --job".into()));
        assert_eq!(parsed("--config x"), Err("invalid option '--config'".into()));
        assert_eq!(
            parsed(&format!("--job {}", "7".repeat(1025))),
            Err("--job takes at most 1024 bytes".into())
        );
    }
}
