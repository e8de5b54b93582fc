//! `gpuguard fence`: the fence, and the drop-ins that put it back when a unit restarts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Subcommand;
use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Cgroup, Context, Exemptions, Result, Settings, Store, Version};
use gpuguard_guard::fence;
use gpuguard_guard::units::Unit;
use gpuguard_host::{installed, output, system};
use serde_json::json;

pub const SERVICE: &str = "gpuguard-fence.service";
const RUNTIME_UNITS: &str = "/run/systemd/system";
const DROP_IN: &str = "gpuguard-fence.conf";
const NAME_SERVICE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Command {
    /// Raise the fence until the next boot, or apply changed settings to it
    Up,
    /// Take the fence down until the next boot
    Down,
    /// List the running units that the fence should cover; fails if one is open
    Status {
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// Fence the units that are running now; each runs this as it starts
    #[command(hide = true)]
    Refresh {
        /// The unit that is starting, which is fenced even if the settings cannot be read
        unit: String,
    },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        system::require_root()?;
        let (mut plan, mistake) = Plan::load();
        match self {
            Self::Up if plan.settings.audit => take_down()?,
            Self::Refresh { .. } if plan.settings.audit => {}
            Self::Up => {
                // Settings that could not be read may have named more units, so those stay fenced.
                let removes = mistake.is_ok();
                let drop_ins =
                    set_drop_ins(&plan.units, removes).and_then(|()| start_slices(&plan.units));
                plan.raise().and(drop_ins)?;
                if removes {
                    // A scheduler's hook may have fenced its own daemon.
                    fence::lift_except(&plan.units, |name| {
                        name.starts_with(SCHEDULER.dialect.unit_prefix)
                    })?;
                }
            }
            Self::Refresh { unit } => {
                plan.units.push(Unit::parse(&unit, SCHEDULER.dialect)?);
                plan.raise()?;
            }
            Self::Down => return take_down().map(|()| ExitCode::SUCCESS),
            Self::Status { json } if !status(&plan.units, json)? => return Ok(ExitCode::FAILURE),
            Self::Status { .. } => {}
        }
        mistake.map(|()| ExitCode::SUCCESS)
    }
}

/// The units that the fence should cover.
pub fn units() -> Vec<Unit> {
    Plan::load().0.units
}

pub fn open_cgroups() -> Vec<Cgroup> {
    // A unit that is just starting has a cgroup before its fence, and no process of a user's yet.
    let open =
        || fence::cgroups_of(&units()).into_iter().filter(|cgroup| !fence::is_fenced(cgroup));
    if open().next().is_some() {
        std::thread::sleep(Duration::from_millis(500));
    }
    open().collect()
}

pub fn is_enabled() -> bool {
    system::is_enabled(SERVICE)
}

/// A fence that is up already is reloaded, since the settings may exempt other accounts by now.
pub fn set_service(enabled: bool) -> Result<()> {
    system::set_enabled(SERVICE, enabled)?;
    match enabled {
        true => system::systemctl(&["reload-or-restart", SERVICE]),
        false if system::systemd_is_running() => {
            system::systemctl(&["stop", SERVICE]).and(take_down())
        }
        false => Ok(()),
    }
}

fn take_down() -> Result<()> {
    set_drop_ins(&[], true).and_then(|()| fence::lift_except(&[], |_| false))
}

struct Plan {
    units: Vec<Unit>,
    settings: Settings,
}

impl Plan {
    /// A mistake in the settings is reported after the rest is done: it must not leave GPUs open.
    fn load() -> (Self, Result<()>) {
        let (settings, mut mistake) = match Settings::load() {
            Ok(settings) => (settings, Ok(())),
            Err(error) => (Settings::default(), Err(error)),
        };
        let mut units = Unit::built_in();
        for name in &settings.fence_units {
            match Unit::parse(name, SCHEDULER.dialect) {
                Ok(unit) => units.push(unit),
                Err(error) => mistake = Err(error),
            }
        }
        (Self { units, settings }, mistake)
    }

    fn raise(&self) -> Result<()> {
        // sshd's start waits for this, so a name service that hangs must not.
        let (settings, (sender, resolved)) = (self.settings.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || sender.send(Exemptions::resolve(&settings)));
        let exempt = resolved.recv_timeout(NAME_SERVICE_PATIENCE).unwrap_or_else(|_| {
            log::error!("the name service is silent, so only root is exempt until a reload");
            Exemptions::resolve(&Settings::default())
        });
        // Units start side by side at boot. A lock that cannot be had must not stop the fence.
        let _lock = Store::of_this_node().lock_named("fence");
        fence::raise(&self.units, &exempt)
    }
}

fn status(units: &[Unit], json: bool) -> Result<bool> {
    let cgroups = fence::cgroups_of(units).into_iter();
    let all: Vec<_> = cgroups.map(|cgroup| (fence::is_fenced(&cgroup), cgroup.path)).collect();
    let is_up = all.iter().all(|(is_fenced, _)| *is_fenced);
    if json {
        let each: Vec<_> = all
            .iter()
            .map(|(fenced, path)| json!({ "cgroup": path.to_string_lossy(), "fenced": fenced }))
            .collect();
        output::print_json(&json!({ "up": is_up, "enabled": is_enabled(), "units": each }))?;
        return Ok(is_up);
    }
    for (is_fenced, path) in &all {
        let state = if *is_fenced { "fenced" } else { "OPEN  " };
        output::print(&format!("{state} {}\n", path.display()));
    }
    Ok(is_up)
}

/// A slice has no command that could fence it as it starts, so it is started now and stays.
fn start_slices(units: &[Unit]) -> Result<()> {
    let is_absent =
        |unit: &&Unit| unit.is_slice() && fence::cgroups_of(std::slice::from_ref(unit)).is_empty();
    units.iter().filter(is_absent).try_for_each(|slice| system::systemctl(&["start", slice.name()]))
}

/// Gives the services among `units` a drop-in, and reloads systemd if that changed a file.
fn set_drop_ins(units: &[Unit], removes_others: bool) -> Result<()> {
    let text = drop_in_text();
    let path_of =
        |unit: &Unit| Path::new(RUNTIME_UNITS).join(format!("{}.d", unit.name())).join(DROP_IN);
    let services = units.iter().filter(|unit| !unit.is_slice());
    let wanted = BTreeMap::from_iter(services.map(|unit| (path_of(unit), text.clone())));
    let entries = std::fs::read_dir(RUNTIME_UNITS).cannot_at("list", RUNTIME_UNITS)?.flatten();
    let present: BTreeMap<PathBuf, String> = entries
        .map(|entry| entry.path().join(DROP_IN))
        .filter(|path| removes_others || wanted.contains_key(path))
        .filter_map(|path| std::fs::read_to_string(&path).ok().map(|text| (path, text)))
        .collect();
    if present == wanted {
        return Ok(());
    }
    for path in present.keys().filter(|path| !wanted.contains_key(*path)) {
        std::fs::remove_file(path).cannot_at("remove", path)?;
        let _ = path.parent().map(std::fs::remove_dir);
    }
    for (path, text) in &wanted {
        path.parent()
            .map_or(Ok(()), std::fs::create_dir_all)
            .and_then(|()| std::fs::write(path, text))
            .cannot_at("write", path)?;
    }
    system::systemctl(&["daemon-reload"])
}

fn drop_in_text() -> String {
    let program = installed::program();
    // "-": sshd starts even if gpuguard is broken. "+": as root, whatever the unit's User=.
    let mut text =
        format!("[Service]\nExecStartPre=-+\"{}\" fence refresh %n\n", program.display());
    if Version::of_this_node() == Version::V1 {
        // Without this, the unit may have no devices cgroup of its own.
        text.push_str("Delegate=devices\n");
    }
    text
}
