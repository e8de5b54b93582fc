//! PBS's side: its daemon, our hook, the stock hook, the count of GPUs and the records.

use std::time::Duration;

use gpuguard_core::{JobId, Result, Store, Version, comma_list, now_ms};
use gpuguard_host::{Check, Findings, SET_UP, installed, system};

use crate::claim::Claim;
use crate::hooks::{EVENTS, Hook, OURS};
use crate::installation::{Installation, is_enabled};
use crate::stock_hook::StockHook;
use crate::{cards, queue};

const PBS: Check = Check::Scheduler("pbs");
const INSTALL: &str = "on the PBS server, run: gpuguard pbs-hook | qmgr";
const SERVER_PATIENCE: Duration = Duration::from_secs(20);
/// A health check must not take a job that is just starting for a fault.
const GRACE_SECONDS: u64 = 30;

pub fn examine(report: &mut Findings, may_ask_server: bool) {
    report.attempt(PBS, |report| {
        let pbs = Installation::find()?;
        examine_what_setup_needs(report, &pbs)?;
        if may_ask_server {
            examine_count(report, &pbs);
        }
        if !is_enabled() {
            report.problem(Check::Plugin, "the hook does nothing on this node", SET_UP);
        }
        let settings =
            system::read_text(&pbs.mom_priv().join("config")).unwrap_or_default().to_lowercase();
        let restricts = |line: &str| {
            matches!(
                line.split_whitespace().collect::<Vec<_>>()[..],
                ["$restrict_user", "true" | "on" | "yes" | "1"]
            )
        };
        if settings.lines().any(restricts) {
            let message =
                "pbs_mom has $restrict_user on, and kills the logins that it does not know";
            let fix = "turn it off in mom_priv/config, since gpuguard does its work";
            report.advice(PBS, message, fix);
        }
        examine_jobs(report, &pbs);
        Ok(())
    });
}

pub fn examine_what_setup_needs(report: &mut Findings, pbs: &Installation) -> Result<()> {
    if let Err(error) = pbs.mom_pid() {
        report.problem(PBS, error.0, "run systemctl start pbs");
    }
    let stock = StockHook::if_enabled(pbs)?;
    examine_hook(report, pbs, stock.as_ref());
    if stock.is_some() && Version::of_this_node() == Version::V2 {
        let message = "the pbs_cgroups hook is on, and holds every job on a node with cgroup v2";
        report.problem(PBS, message, "disable that hook, or add this node to its exclude_hosts");
    }
    if stock.as_ref().is_some_and(|stock| !stock.confines_devices())
        && !cards::inventory().gpus.is_empty()
    {
        let message = "the pbs_cgroups hook has its devices off, and so refuses every job that asks for ngpus";
        report.problem(PBS, message, "turn its devices on, or disable that hook");
    }
    if let Some(rule) = stock.and_then(|stock| stock.loose_rule()) {
        let message = format!(
            "the pbs_cgroups hook allows {rule}, which confines nothing: every job can open another's GPU"
        );
        let fix = "list only the devices that every job needs, or disable that hook and let gpuguard pick the cards";
        report.problem(PBS, message, fix);
    }
    Ok(())
}

pub fn examine_count(report: &mut Findings, pbs: &Installation) {
    let (node, cards) = (pbs.node_name(), cards::inventory().gpus.len());
    let fix = format!(
        "run qmgr -c 'set node {node} resources_available.ngpus = {cards}', as docs/pbs.md says"
    );
    match queue::gpus_offered(&node, SERVER_PATIENCE) {
        Ok(offered) if offered == cards => {}
        Ok(0) => report.problem(
            Check::IdxMap,
            "PBS has no ngpus for this node, so no job could have a GPU",
            fix,
        ),
        Ok(offered) => report.advice(
            Check::IdxMap,
            format!("PBS offers {offered} GPUs here, and the node has {cards}"),
            fix,
        ),
        Err(error) => report.advice(
            PBS,
            format!("the count of GPUs was not checked: {error}"),
            "start the PBS server",
        ),
    }
}

fn examine_hook(report: &mut Findings, pbs: &Installation, stock: Option<&StockHook>) {
    let directory = pbs.mom_priv().join("hooks");
    let Some(hook) = Hook::read(&directory, OURS).filter(Hook::is_enabled) else {
        let message = "this node does not have gpuguard's hook, or it is disabled";
        return report.problem(Check::Plugin, message, INSTALL);
    };
    let events = hook.get("event").unwrap_or_default();
    if let Some(missing) = EVENTS.iter().find(|event| !events.contains(*event)) {
        let message = format!("gpuguard's hook does not run at {missing}");
        report.problem(Check::Plugin, message, INSTALL);
    }
    if stock.is_some_and(|stock| stock.order >= hook.order()) {
        report.problem(Check::Plugin, "gpuguard's hook does not run after pbs_cgroups", INSTALL);
    }
    if hook.get("fail_action").is_some_and(|action| action != "none") {
        let message = "gpuguard's hook has a fail_action, which can take this node offline";
        report.advice(Check::Plugin, message, INSTALL);
    }
    if std::fs::read(directory.join(format!("{OURS}.PY"))).ok()
        != std::fs::read(installed::pbs_hook()).ok()
    {
        let message = "the hook is not the one that this node's gpuguard ships";
        report.advice(Check::Plugin, message, INSTALL);
    }
}

fn examine_jobs(report: &mut Findings, pbs: &Installation) {
    let unconfined = jobs_from_before(pbs);
    if !unconfined.is_empty() {
        report.advice(Check::Records, what_they_get(&unconfined), "let them end");
    }
    for claim in Claim::all().iter().filter(|claim| is_settled(claim)) {
        let (job, gpus) = (&claim.job, comma_list(&claim.gpus));
        if !claim.is_running() {
            let message = format!(
                "job {job} has ended, and its processes have not yet given up IDX [{gpus}]"
            );
            let fix = "if that lasts, look for a process that is stuck in the kernel";
            report.advice(Check::Records, message, fix);
        } else if !has_record(claim) {
            let message = format!(
                "job {job} is confined but has no usable record, so its owner cannot log in"
            );
            let fix = "check that /run has room, and see pbs_mom's log";
            report.advice(Check::Records, message, fix);
        }
    }
}

pub fn unrecorded_jobs() -> Result<Vec<JobId>> {
    let mut claims = Claim::all();
    claims.retain(|claim| is_settled(claim) && claim.is_running() && !has_record(claim));
    Ok(claims
        .into_iter()
        .map(|claim| claim.job)
        .chain(jobs_from_before(&Installation::find()?))
        .collect())
}

fn is_settled(claim: &Claim) -> bool {
    claim.started + GRACE_SECONDS < now_ms() / 1000
}

fn has_record(claim: &Claim) -> bool {
    matches!(Store::of_this_node().job(claim.owner, &claim.job), Ok(Some(_)))
}

pub fn jobs_from_before(pbs: &Installation) -> Vec<JobId> {
    // In this order, since a job has its claim first and loses it first.
    let (before, mut jobs, after) = (Claim::all(), pbs.jobs().unwrap_or_default(), Claim::all());
    jobs.retain(|job| before.iter().chain(&after).all(|claim| claim.job != *job));
    jobs.sort();
    jobs
}

pub fn what_they_get(jobs: &[JobId]) -> String {
    format!(
        "the jobs [{}] began without gpuguard, so they run on as they are, can open every GPU, and admit no new login",
        comma_list(jobs)
    )
}
