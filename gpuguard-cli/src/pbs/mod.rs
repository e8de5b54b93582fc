//! `gpuguard pbs-hook`, which installs the hook, and `gpuguard pbs-event`, which that hook runs as root.

mod end;
mod start;
mod tend;

use std::path::PathBuf;

use gpuguard_core::{Result, Store, fail};
use gpuguard_host::{installed, output, system};
use gpuguard_pbs::claim::Claim;
use gpuguard_pbs::event::{Event, Kind};
use gpuguard_pbs::hooks;
use gpuguard_pbs::installation::{Installation, is_enabled};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the commands that install the hook on a PBS server: gpuguard pbs-hook | qmgr
    #[command(name = "pbs-hook")]
    Hook,
    /// For that hook. A server's hook may be of another release, so these arguments never change
    #[command(name = "pbs-event", hide = true)]
    Event {
        file: PathBuf,
        /// At a launch, the process that is about to become the job's
        starter: u32,
    },
    /// For setup: the hook's periodic work, now
    #[command(name = "pbs-tend", hide = true)]
    Tend,
    /// For systemd, when a terminal has been opened
    #[command(name = "pbs-greet", hide = true)]
    Greet,
}

impl Command {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let store = Store::of_this_node();
        match self {
            Self::Hook => print_hook_commands(),
            Self::Event { .. } if !is_enabled() && Claim::all().is_empty() => Ok(()),
            Self::Event { file, starter } => {
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                handle(&store, &Event::parse(&name, &system::read_text(&file)?)?, starter)
            }
            Self::Tend => tend::tend(&store, None),
            Self::Greet => tend::greet_exempt_logins(&store),
        }
    }
}

fn print_hook_commands() -> Result<()> {
    let hooks = Installation::find()?.server_hooks();
    if !hooks.is_dir() {
        fail!("there is no {}, so run this on the PBS server", hooks.display());
    }
    output::print(&hooks::installing(&hooks, &installed::pbs_hook()));
    Ok(())
}

/// A failure at a job's begin or launch refuses the job. A job that has a claim is seen to its end,
/// also where setup has been undone since.
fn handle(store: &Store, event: &Event, starter: u32) -> Result<()> {
    let mut its = Claim::all();
    its.retain(|claim| {
        claim.job.as_str() == event.id && event.run().is_none_or(|run| claim.run <= run)
    });
    match (event.kind, its.iter().find(|claim| claim.is_running())) {
        (Kind::Begin, _) if is_enabled() => start::begin(store, event),
        (Kind::Launch, Some(claim)) => start::launch(claim, starter),
        (Kind::Launch, None) if !its.is_empty() => fail!("job {} is ending", event.id),
        (Kind::Suspend, Some(claim)) => end::freeze_logins(claim, true),
        (Kind::Resume, Some(claim)) => end::freeze_logins(claim, false),
        (Kind::End, _) => {
            its.iter().try_for_each(|claim| end::end(store, claim, end::reason(event)))
        }
        (Kind::Periodic, _) => tend::tend(store, Some(&event.jobs)),
        _ => Ok(()),
    }
}
