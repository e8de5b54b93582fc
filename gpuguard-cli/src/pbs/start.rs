//! A job's begin, which gives it cards and cgroups, and the launch of each of its tasks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuguard_core::gpu::variables::{MASKS, masks};
use gpuguard_core::{
    Account, Cgroup, Cgroups, Context, End, Filter, Gpu, Inventory, JobRecord, Result, Settings,
    Store, Tree, Version, comma_list, fail, now_ms,
};
use gpuguard_host::output;
use gpuguard_pbs::claim::Claim;
use gpuguard_pbs::event::{Event, seconds};
use gpuguard_pbs::installation::Installation;
use gpuguard_pbs::stock_hook::StockHook;
use gpuguard_pbs::{DIALECT, cards};

use super::{end, tend};

/// For the last job's processes to die. pbs_mom does nothing else meanwhile.
const PATIENCE: Duration = Duration::from_secs(15);
/// The hook holds a job for any failure that does not end in these words.
const PASSING: &str = "PBS will try again";

/// Audit mode refuses no job.
pub fn begin(store: &Store, event: &Event) -> Result<()> {
    match claim_and_record(store, event).cannot(format_args!("confine the job on {}", event.node)) {
        Err(error) if Settings::is_auditing() => log::warn!("{error}"),
        outcome => outcome?,
    }
    Ok(())
}

fn claim_and_record(store: &Store, event: &Event) -> Result<()> {
    let (job, owner, run) =
        (event.job()?, Account::by_name(&event.euser)?, event.run().unwrap_or(0));
    let (pbs, inventory) = (Installation::find()?, cards::inventory());
    let stock = StockHook::if_enabled(&pbs)?.filter(|_| Version::of_this_node() == Version::V1);
    let stocks = |hierarchy: &str| stock.as_ref()?.cgroup(hierarchy, &job);

    let alone = store.lock_named(end::LOCK)?;
    for earlier in Claim::all().iter().filter(|claim| claim.job == job) {
        if earlier.run == run && earlier.is_running() && !earlier.tasks().pids().is_empty() {
            return Ok(());
        }
        end::end(store, earlier, End::Requeued).unwrap_or_else(|error| log::warn!("{error}"));
    }
    let gpus = match (&stock, stocks("devices")) {
        (Some(stock), Some(_)) => stock.gpus(&job, &inventory)?,
        _ => free_cards(store, &pbs, &inventory, event.gpus_promised()?)?,
    };
    let (started_ms, idx) = (now_ms(), gpus.iter().map(|gpu| gpu.idx).collect());
    let claim =
        Claim { job: job.clone(), run, owner: owner.uid, started: started_ms / 1000, gpus: idx };
    // Until `running` is there, the next sweep takes it for a job that has ended.
    claim.logins().create()?;
    if Version::of_this_node() == Version::V1 && stocks("devices").is_none() {
        claim.devices().create()?;
        gpuguard_guard::put_up(&Filter::for_job(&inventory, &gpus), &claim.devices(), &gpus)?;
    }
    // A job that begins in audit mode has no such cgroup, and its tasks are never moved.
    if !Settings::is_auditing() {
        claim.tasks().create()?;
        if Version::of_this_node() == Version::V2 {
            gpuguard_guard::put_up(&Filter::for_job(&inventory, &gpus), &claim.tasks(), &gpus)?;
        }
        tend::fence_pbs_mom(&pbs, &inventory)?;
    }
    claim.running().create()?;
    drop(alone);

    let join = |moms: Cgroup| match &*moms.hierarchy {
        _ if Version::of_this_node() == Version::V2 => None,
        "freezer" => None,
        "devices" => stocks("devices").or(Some(claim.devices())),
        // systemd moves a process back to the controllers of the unit that it tracks it in.
        "" | "name=systemd" => stocks(&moms.hierarchy).or(Some(moms)),
        other => stocks(other),
    };
    let joined = Cgroup::all_of("self")?.into_iter().filter_map(join).collect();
    let mut record = JobRecord {
        id: job.clone(),
        owner: owner.uid,
        name: None,
        started_ms,
        supervisor: claim.supervisor(),
        cgroups: Cgroups { adopted: vec![claim.logins()], joined },
        gpus,
        shortfall: None,
        node_vendors: inventory.vendors(),
        closed: Vec::new(),
        steps: BTreeMap::new(),
        member: None,
        spans_nodes: event.spans_nodes(),
        unfiltered: false,
        ends_ms: seconds(&event.walltime).map(|limit| started_ms + limit * 1000),
    };
    record.offer_name(Some(&event.name));
    // The job is confined by now, and runs even if its owner cannot log in.
    gpuguard_guard::publish(store, record, &inventory, &DIALECT)
        .and(tend::keep_inventory(store, &inventory))
        .and(tend::watch_terminals_if_exempt(&owner))
        .unwrap_or_else(|error| log::warn!("{error}"));
    Ok(())
}

fn free_cards(
    store: &Store,
    pbs: &Installation,
    inventory: &Inventory,
    count: usize,
) -> Result<Vec<Gpu>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        end::sweep(store, pbs, None);
        let mut holders = Claim::all();
        holders.retain(|claim| !claim.gpus.is_empty());
        let is_free = |gpu: &&Gpu| holders.iter().all(|claim| !claim.gpus.contains(&gpu.idx));
        let free = || inventory.gpus.iter().filter(is_free);
        if let Some(picked) = cards::pick(free().map(|gpu| (gpu.idx, cards::numa_node(gpu))), count)
        {
            return Ok(inventory.gpus_among(&picked));
        }
        if Instant::now() > deadline || count > inventory.gpus.len() {
            // A later hook has refused such a job, without an event. A sweep will soon free its cards.
            let is_void = |claim: &Claim| {
                claim.tasks().pids().is_empty()
                    && claim.logins().pids().is_empty()
                    && pbs.jobs().is_some_and(|jobs| !jobs.contains(&claim.job))
            };
            let (free, all) = (free().count(), inventory.gpus.len());
            let void: usize = holders.iter().filter(|it| is_void(it)).map(|it| it.gpus.len()).sum();
            if count <= free + void {
                fail!("its GPUs are still set aside for a job that did not start; {PASSING}");
            }
            let held = comma_list(holders.iter().map(|claim| &claim.job));
            fail!(
                "it needs {count} of the {all} GPUs there and {free} are free; the jobs that hold some are [{held}]"
            );
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// Moves the task's starter in, and prints its masks as JSON. It goes by the claim, so it needs no record.
pub fn launch(claim: &Claim, starter: u32) -> Result<()> {
    if !claim.tasks().exists() {
        return Ok(());
    }
    claim.tasks().add_process(starter)?;
    if Version::of_this_node() == Version::V1 {
        // The stock hook has confined the task, and has set its mask.
        if !claim.devices().exists() {
            return Ok(());
        }
        claim.devices().add_process(starter)?;
    }
    let inventory = cards::inventory();
    let gpus = inventory.gpus_among(&claim.gpus);
    let mut variables: BTreeMap<&str, Option<String>> = MASKS.map(|name| (name, None)).into();
    let own = masks(&gpus, &inventory.vendors(), Settings::load().unwrap_or_default().gpu_ids);
    variables.extend(own.into_iter().map(|(name, value)| (name, Some(value))));
    output::print_json(&variables)
}
