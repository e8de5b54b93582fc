//! `gpuguard`: the commands for users and administrators. It is never setuid.

mod bus;
mod connect;
mod doctor;
mod enter;
mod fence;
mod history;
mod host_keys;
mod jobs;
mod journal;
mod metrics;
mod mode;
mod pbs;
mod relay;
mod replace;
mod report;
mod selinux;
mod setup;
mod shell;
mod ssh_config;
mod sshd;
mod status;
mod strays;
mod use_job;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gpuguard_core::Result;
use gpuguard_host::output;

/// Keeps each ssh login to the GPUs of its owner's job.
#[derive(Parser)]
#[command(name = "gpuguard", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show your jobs on this node and their GPUs; root sees everybody's
    Status(status::Arguments),
    /// Choose the job that your next logins to this node enter
    Use(use_job::Arguments),
    /// Start a shell or a command in a job, with its working directory and environment
    Shell(shell::Arguments),
    /// Print a Host block that reaches a job on whichever node it runs
    SshConfig(ssh_config::Arguments),
    /// Connect standard input and output to sshd on a job's node, as a ProxyCommand
    Connect(connect::Arguments),
    /// Show, apply or undo the changes that protect this node
    Setup(setup::Arguments),
    /// Check that this node is protected; exits 0 only if it is
    Doctor(doctor::Arguments),
    /// List the processes that hold a GPU which their job does not
    Strays(strays::Arguments),
    /// Check a candidate gpuguard.toml
    CheckSettings { file: std::path::PathBuf },
    /// Sum up what enforcing would stop, from the journal of audit mode
    Report(report::Arguments),
    /// Show which jobs held which GPUs, and their logins
    History(history::Arguments),
    /// Print this node's metrics for Prometheus
    Metrics(metrics::Arguments),
    /// Start a shell or a command in any job, as its owner
    Enter(enter::Arguments),
    /// Keep GPUs from ordinary users outside jobs
    #[command(subcommand)]
    Fence(fence::Command),
    /// Put the plugin for the scheduler's installed release in place; its unit runs this
    SelectPlugin,
    #[command(flatten)]
    Pbs(pbs::Command),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// For the package's scripts
    #[command(subcommand, hide = true)]
    Package(setup::PackageHook),
    /// For the block that `ssh-config` prints
    #[command(hide = true)]
    HostKeys(host_keys::Arguments),
    /// For `doctor --prove`
    #[command(hide = true)]
    Probe(doctor::ProbeArguments),
}

fn main() -> ExitCode {
    gpuguard_core::logging::install(|level, line| {
        if level <= log::Level::Warn {
            output::warn(line);
        }
    });
    run(Arguments::parse().command).unwrap_or_else(|error| {
        output::warn(&error.0);
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Doctor(arguments) => return arguments.run(&setup::AS_SAVED),
        Command::Setup(arguments) => return arguments.run(),
        Command::Enter(arguments) => return arguments.run(),
        Command::Fence(command) => return command.run(),
        Command::Status(arguments) => arguments.run()?,
        Command::Use(arguments) => arguments.run()?,
        Command::Shell(arguments) => arguments.run()?,
        Command::HostKeys(arguments) => arguments.run()?,
        Command::SshConfig(arguments) => arguments.run()?,
        Command::Connect(arguments) => arguments.run()?,
        Command::CheckSettings { file } => setup::check_settings(&file)?,
        Command::Report(arguments) => arguments.run()?,
        Command::History(arguments) => arguments.run()?,
        Command::Metrics(arguments) => arguments.run()?,
        Command::Strays(arguments) => arguments.run()?,
        Command::SelectPlugin => setup::select_hook()?,
        Command::Pbs(command) => command.run()?,
        Command::Package(hook) => hook.run()?,
        Command::Probe(arguments) => arguments.run()?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpuguard", &mut script);
            output::print(&String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}
