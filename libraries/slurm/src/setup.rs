//! Setup's part for Slurm: what it must be running with, the plugin's line, and restarting slurmd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuguard_core::{Context, Error, Result, Store, Version, fail};
use gpuguard_host::{Files, Needs, output, system};

use crate::keys::{Keys, with_includes};
use crate::site::{Site, Slurmd, USUAL_CONFIGURATION, release_of};
use crate::{doctor, plugin, running};

const LEARNING_PATIENCE: Duration = Duration::from_secs(150);
const DELEGATE_DROP_IN: &str = "/etc/systemd/system/slurmd.service.d/gpuguard-delegate.conf";
const DELEGATE: &str = "[Service]\nDelegate=yes\n";
/// statfs's numbers for ext, XFS, Btrfs, F2FS, ZFS, tmpfs, ramfs and overlay.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
];

pub fn needs(files: &dyn Files) -> Result<Needs> {
    let site = Site::of_this_node(true).cannot("set up a node on which nobody could log in")?;
    let running = site.settings.as_ref().cannot("learn Slurm's settings")?;
    let unmet =
        doctor::unmet_requirements(running).map(|(message, fix)| format!("{message}; {fix}"));
    let mut needs = Needs { obstacles: unmet.collect(), ..Needs::default() };
    let plugin = plugin::for_release(&release_of(&site.slurmd.program)?);
    needs.obstacles.extend(plugin.err().map(|error| error.0));
    if Version::of_this_node() == Version::V1
        && system::unit_property("slurmd", "KillMode")? != "process"
    {
        let why = "restarting slurmd would kill its jobs; give slurmd.service KillMode=process";
        needs.obstacles.push(why.into());
    }
    // Without it, systemd may move a job's processes out of their v1 devices cgroup at any reload.
    if Path::new(DELEGATE_DROP_IN).exists()
        || Version::of_this_node() == Version::V1 && !doctor::slurmd_is_delegated()?
    {
        needs.drop_in = Some((DELEGATE_DROP_IN.into(), DELEGATE));
    }

    match plugin_line(files, &site.plugstack(), site.is_configless)? {
        Ok(line) => needs.hook_line = line,
        Err(what_to_do) => needs.obstacles.push(what_to_do),
    }
    Ok(needs)
}

/// The image's slurm.conf may be a placeholder, so what it lacks is left for doctor to find.
pub fn needs_offline(files: &dyn Files) -> Result<Needs> {
    let drop_in = Some((DELEGATE_DROP_IN.into(), DELEGATE));
    let main = PathBuf::from(std::env::var_os("SLURM_CONF").unwrap_or(USUAL_CONFIGURATION.into()));
    if !main.exists() {
        let remark = format!(
            "There is no {} yet. If it is there when slurmd starts, the plugin's line is added then. If it comes from the controller, add this line to plugstack.conf there: {}",
            main.display(),
            own_line()
        );
        return Ok(Needs { remark: Some(remark), drop_in, ..Needs::default() });
    }
    let settings = Keys::parse(&with_includes(&main)?);
    let plugstack =
        main.with_file_name("").join(settings.get("plugstackconfig").unwrap_or("plugstack.conf"));
    Ok(match plugin_line(files, &plugstack, false)? {
        Ok(hook_line) => Needs { hook_line, drop_in, ..Needs::default() },
        Err(what_to_do) => Needs { remark: Some(what_to_do), drop_in, ..Needs::default() },
    })
}

/// The line to add and its file, if one is needed; or what the administrator must do instead.
type PluginLine = Result<Option<(PathBuf, String)>, String>;

fn plugin_line(files: &dyn Files, file: &Path, is_configless: bool) -> Result<PluginLine> {
    if plugin::is_listed(files, file)? {
        return Ok(Ok(None));
    }
    let target =
        plugin::drop_in(file, &files.text(file)?.unwrap_or_default()).unwrap_or(file.into());
    let (reason, and_then) = match is_configless {
        true => (Some("comes from the controller"), " and run scontrol reconfigure"),
        false => (why_not_ours(&target), ""),
    };
    Ok(match reason {
        None => Ok(Some((target, own_line() + "\n"))),
        Some(reason) => Err(format!(
            "Slurm's configuration in {} {reason}. Add this line to plugstack.conf at its source{and_then}, then run setup again: {}",
            file.parent().unwrap_or(file).display(),
            own_line()
        )),
    })
}

fn own_line() -> String {
    format!("optional {}", plugin::link().display())
}

pub fn start_recording(has_new_files: bool) -> Result<()> {
    let store = Store::of_this_node();
    plugin::select()?;
    store.wait_while_learning(LEARNING_PATIENCE);
    if !has_new_files && plugin_is_at_work().is_ok() {
        return Ok(());
    }
    let before = system::modified(&store.inventory_path());
    restart_slurmd()?;
    store.wait_while_learning(LEARNING_PATIENCE);
    system::wait_until(|| match system::modified(&store.inventory_path()) > before {
        true => plugin_is_at_work(),
        false => Err(Error("the plugin did not learn this node's GPUs; see slurmd's log".into())),
    })
}

/// A slurmd that we brought down comes back, and one that its owner stopped stays so.
pub fn restore() -> Result<()> {
    let is_wanted = Slurmd::running().is_ok() || system::unit_is("slurmd", "is-failed");
    let restarted = if is_wanted { restart_slurmd() } else { Ok(()) };
    let restarted = restarted
        .cannot("bring slurmd back (to go on without it, run systemctl reset-failed slurmd)");
    // With no plugin to keep it true, the inventory would only make the node look set up.
    match Slurmd::running().is_ok_and(|slurmd| slurmd.loaded_plugin().is_some()) {
        true => restarted,
        false => restarted.and(Store::of_this_node().forget_inventory()),
    }
}

fn restart_slurmd() -> Result<()> {
    output::say("Restarting slurmd; the jobs keep running.");
    system::systemctl(&["restart", "slurmd"])
}

fn plugin_is_at_work() -> Result<()> {
    if Slurmd::running()?.loaded_plugin().is_none() || Store::of_this_node().inventory()?.is_none()
    {
        fail!("slurmd has not loaded the plugin; see its log");
    }
    match running::unrecorded_jobs(0)?.first() {
        Some(job) => fail!("job {job} did not get a record; see slurmd's log"),
        None => Ok(()),
    }
}

/// Other nodes would load the plugin from a shared file, with or without the package.
fn why_not_ours(file: &Path) -> Option<&'static str> {
    let existing = file.ancestors().find(|path| path.exists())?;
    if rustix::fs::statvfs(existing).ok()?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Some("is read-only");
    }
    let kind = rustix::fs::statfs(existing).ok()?.f_type as u32;
    (!LOCAL_FILE_SYSTEMS.contains(&kind)).then_some("is on a shared file system")
}
