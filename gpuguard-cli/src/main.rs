//! `gpuguard`: the commands for users and administrators. It is never setuid.

mod fence;
mod system;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpuguard_core::log::printable;

/// Keeps each ssh login to the GPUs of its owner's Slurm job.
#[derive(Parser)]
#[command(name = "gpuguard", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Keep GPUs from ordinary users outside jobs
    #[command(subcommand)]
    Fence(fence::Command),
}

fn main() -> ExitCode {
    gpuguard_core::log::install(|level, line| {
        if level <= tracing::Level::WARN {
            let _ = writeln!(std::io::stderr(), "gpuguard: {line}");
        }
    });
    let outcome = match Arguments::parse().command {
        Command::Fence(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "gpuguard: {}", printable(&error.0));
        ExitCode::FAILURE
    })
}
