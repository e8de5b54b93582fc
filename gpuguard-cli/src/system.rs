//! Small effects that several commands share.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use gpuguard_core::error::Result;
use gpuguard_core::fail;
use gpuguard_core::slurm::command;

pub fn require_root() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        fail!("only root can do this");
    }
    Ok(())
}

pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let mut program = Command::new(program);
    program.args(arguments);
    command::output(program, Duration::from_secs(120))
}

/// A reader that has gone away, as after `| head`, is no error.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}
