//! What is done between a job's events: each minute by the hook, and for a new terminal by systemd.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use gpuguard_core::{
    Account, Cgroup, Exemptions, Filter, Inventory, JobRecord, Process, Result, Settings, Store,
    Tree, Uid, Version, devices_root, now_ms,
};
use gpuguard_guard::terminals::Terminal;
use gpuguard_guard::{fence, notices, v2};
use gpuguard_host::{command, installed, system};
use gpuguard_pbs::claim::Claim;
use gpuguard_pbs::installation::{Installation, is_enabled};
use gpuguard_pbs::{DIALECT, cards, doctor, queue};

use super::end;

const PATIENCE: Duration = Duration::from_secs(10);
/// What runs in the same unit on a node that is the server too.
const DATABASE: [&str; 2] = ["postgres", "pbs_ds_monitor"];
const GREETER: &str = "gpuguard-greeter";

pub fn tend(store: &Store, listed: Option<&[String]>) -> Result<()> {
    let (pbs, inventory) = (Installation::find()?, cards::inventory());
    store.lock_named(end::LOCK).map(|_alone| end::sweep(store, &pbs, listed))?;
    keep_inventory(store, &inventory)?;
    fence_pbs_mom(&pbs, &inventory)?;
    let (settings, terminals, mut is_any_exempt) = (Settings::load()?, Terminal::all(), false);
    for owner in store.owners()?.into_iter().filter(|_| !settings.audit) {
        let account = Account::by_uid(owner)?;
        is_any_exempt |= Exemptions::cover(&account, &settings);
        for job in store.readable_jobs_of(owner)?.into_iter().filter(|job| !job.is_abandoned()) {
            let tended = match job.unfiltered {
                true => gpuguard_guard::publish(store, job, &inventory, &DIALECT),
                false => warn_in_time(store, &job, &terminals, &settings)
                    .and(attach(&pbs, &job, &account)),
            };
            tended.unwrap_or_else(|error| log::warn!("{error}"));
        }
    }
    if !is_any_exempt && is_watching_terminals() {
        system::run_patiently("systemctl", &["stop", &format!("{GREETER}.path")], PATIENCE)?;
    }
    Ok(())
}

pub fn keep_inventory(store: &Store, inventory: &Inventory) -> Result<()> {
    // A job from before setup was undone still has its events, and must not make the node look set up.
    if !is_enabled() || store.inventory().ok().flatten().as_ref() == Some(inventory) {
        return Ok(());
    }
    store.put_inventory(inventory).and_then(|()| fence::catch_up_with(inventory))
}

/// PBS starts a task even if the hook has died, which a job can bring about with a tight `pvmem`.
/// Such a task stays in pbs_mom's cgroup, and must find the GPUs closed there.
///
/// It waits while an older job runs in that cgroup. On v1 a filter would bind PBS's own root too.
pub fn fence_pbs_mom(pbs: &Installation, inventory: &Inventory) -> Result<()> {
    if Version::of_this_node() == Version::V1
        || !fence::is_fenced(&devices_root().child("user.slice"))
    {
        return Ok(());
    }
    // Such a job may have no process here just now, and start one later.
    let is_audited = |claim: &Claim| claim.is_running() && !claim.tasks().exists();
    if !doctor::jobs_from_before(pbs).is_empty() || Claim::all().iter().any(is_audited) {
        return Ok(());
    }
    let is_a_users =
        |process: Process| process.uid != Uid::ROOT && !DATABASE.contains(&&*process.name);
    let is_open =
        |unit: &&Cgroup| unit.name().starts_with(DIALECT.unit_prefix) && !fence::is_fenced(unit);
    match Cgroup::all_of(pbs.mom_pid()?)?.iter().find(is_open) {
        Some(unit) if !unit.pids().into_iter().filter_map(Process::with_pid).any(is_a_users) => {
            let only_root = Exemptions::resolve(&Settings::default());
            v2::apply(unit, &Filter::deny_all_gpus(inventory), &only_root)
        }
        _ => Ok(()),
    }
}

/// The server is asked only near the end that is known, since qalter may have moved it.
fn warn_in_time(
    store: &Store,
    job: &JobRecord,
    all: &[Terminal],
    settings: &Settings,
) -> Result<()> {
    let is_near = |end: &u64| settings.warning_ms() > 0 && *end <= now_ms() + settings.warning_ms();
    let mut terminals = Terminal::of_logins(job, all);
    if terminals.is_empty() || !job.ends_ms.as_ref().is_some_and(is_near) {
        return Ok(());
    }
    let learned = queue::walltime_of(&job.id, PATIENCE);
    let end =
        learned.map_or(job.ends_ms, |limit| limit.map(|seconds| job.started_ms + seconds * 1000));
    if let Some(end) = end.filter(|end| is_near(end) && *end > now_ms()) {
        terminals.retain(|terminal| terminal.is_news("limit", end));
        notices::warn(job, &terminals, end.saturating_sub(now_ms()));
    }
    if end != job.ends_ms {
        store.lock(job.owner)?.update(&job.id, |record| record.ends_ms = end)?;
    }
    Ok(())
}

/// PBS charges a job for the sessions that it knows, and the stock hook for all in its cgroups.
///
/// A session with a terminal is left out, since PBS would kill it before it could be told why.
fn attach(pbs: &Installation, job: &JobRecord, owner: &Account) -> Result<()> {
    if job.cgroups.joined.iter().any(|cgroup| cgroup.has_controller("cpuacct")) {
        return Ok(());
    }
    let logins = job.cgroups.adopted.iter().flat_map(Tree::pids).filter_map(Process::with_pid);
    for leader in
        logins.filter(|it| it.uid == owner.uid && it.leads_a_new_session_without_terminal())
    {
        let mut attach = pbs.command("pbs_attach");
        attach.uid(owner.uid.0).gid(owner.gid).current_dir("/").env_clear();
        attach.envs(std::env::var_os("PBS_CONF_FILE").map(|file| ("PBS_CONF_FILE", file)));
        attach.args(["-j", job.id.as_str(), "-p", &leader.pid.to_string()]);
        // It fails for a session that an earlier round has attached.
        let _ = command::output(attach, PATIENCE);
    }
    Ok(())
}

/// A minute would be too late to tell an exempt account that it is outside its job.
pub fn watch_terminals_if_exempt(owner: &Account) -> Result<()> {
    let settings = Settings::load()?;
    if settings.audit || !Exemptions::cover(owner, &settings) || is_watching_terminals() {
        return Ok(());
    }
    let (unit, program) = (format!("--unit={GREETER}"), installed::program());
    let options = [
        "--collect",
        &unit,
        "--path-property=PathChanged=/dev/pts",
        "--property=StartLimitIntervalSec=0",
    ];
    let command = [&*program.to_string_lossy(), "pbs-greet"];
    system::run_patiently("systemd-run", &[&options[..], &command].concat(), PATIENCE).map(drop)
}

fn is_watching_terminals() -> bool {
    Path::new("/run/systemd/transient").join(GREETER).with_extension("path").exists()
}

/// It stays until each new terminal has its shell.
pub fn greet_exempt_logins(store: &Store) -> Result<()> {
    let (settings, mut settled) = (Settings::load()?, Vec::new());
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let mut new = Terminal::all();
        new.retain(|terminal| terminal.is_new() && !settled.contains(terminal));
        if new.is_empty() {
            return Ok(());
        }
        for terminal in new {
            let jobs = store.readable_jobs_of(terminal.owner)?;
            settled.extend(
                notices::tell_if_exempt(terminal, &jobs, &settings, &DIALECT).then_some(terminal),
            );
        }
    }
}
