//! A job's start: its filter goes up, and then its record appears, so that no login gets in ahead.

use gpuguard_core::{
    Cgroup, Dialect, Error, Exemptions, Filter, Gpu, Inventory, JobRecord, Result, Settings, Store,
    Tree, Version, comma_list,
};

use crate::{ending, events, v1, v2};

/// Call it once the scheduler has set its own device rules. It fills in `closed` and `unfiltered`.
pub fn publish(
    store: &Store,
    mut job: JobRecord,
    inventory: &Inventory,
    dialect: &Dialect,
) -> Result<()> {
    let mut filter = Filter::for_job(inventory, &job.gpus);
    if job.shortfall.is_some() {
        filter = filter.reopenable();
    }
    job.unfiltered = Settings::is_auditing();
    if !job.unfiltered {
        put_up(&filter, deciding_cgroup(&job)?, &job.gpus)?;
    }
    job.closed = filter.closed_files(inventory);

    let records = store.lock(job.owner)?;
    let earlier = store.job(job.owner, &job.id).ok().flatten();
    let is_known = earlier
        .as_ref()
        .is_some_and(|it| it.supervisor == job.supervisor && it.idx_set() == job.idx_set());
    if let Some(earlier) = earlier {
        carry_over(earlier, &mut job, dialect);
    }
    records.put(&job)?;
    if !is_known {
        events::of_job(events::JOB_START, &job);
    }
    let (id, owner, gpus) = (&job.id, job.owner, comma_list(job.idx_set()));
    match &job.shortfall {
        None => log::info!("job {id} of uid {owner} holds IDX [{gpus}]"),
        Some(why) => log::error!("logins to job {id} get only IDX [{gpus}], because {why}"),
    }
    Ok(())
}

/// The one of the logins' cgroups that decides on devices.
fn deciding_cgroup(job: &JobRecord) -> Result<&Cgroup> {
    let is_v2 = Version::of_this_node() == Version::V2;
    let mut all = job.cgroups.adopted.iter().chain(&job.cgroups.joined);
    let found = all.find(|cgroup| is_v2 || cgroup.has_controller("devices"));
    found.ok_or(Error("the devices controller of cgroup v1 is not mounted".into()))
}

/// Binds `cgroup` by the filter of a job that holds `gpus`.
pub fn put_up(filter: &Filter, cgroup: &Cgroup, gpus: &[Gpu]) -> Result<()> {
    if Version::of_this_node() == Version::V2 {
        v2::keep_inherited(cgroup)?;
        return v2::apply(cgroup, filter, &Exemptions::default());
    }
    if ending::is_ours(cgroup) {
        cgroup.create()?;
    }
    v1::apply(cgroup, filter)?;
    let own = gpus.iter().flat_map(Gpu::all_devices).map(|device| device.number);
    v1::reopen(cgroup, own.chain(filter.mig_monitor().filter(|&file| !filter.denies(file))));
    Ok(())
}

/// Keeps what the job's steps told an earlier record of this run, which may have had fewer GPUs.
fn carry_over(earlier: JobRecord, job: &mut JobRecord, dialect: &Dialect) {
    if earlier.supervisor != job.supervisor {
        return;
    }
    for gpu in job.gpus.iter_mut().filter(|gpu| gpu.uuid.is_none()) {
        let same = earlier.gpus.iter().find(|old| old.devices == gpu.devices);
        gpu.uuid = same.and_then(|old| old.uuid.clone());
    }
    job.name = earlier.name.or(job.name.take());
    job.member = job.member.take().or(earlier.member);
    job.ends_ms = earlier.ends_ms.or(job.ends_ms);
    job.steps = earlier.steps;
    let all = job.idx_set();
    for &whole in dialect.named_steps {
        job.steps.entry(whole.into()).and_modify(|step| step.gpus.clone_from(&all));
    }
}

#[cfg(test)]
mod tests {
    use gpuguard_core::fixtures::{DIALECT, job};
    use gpuguard_core::{Idx, Step};

    use super::*;

    #[test]
    fn only_a_record_of_the_same_run_is_carried_over() {
        let mut earlier = JobRecord { name: Some("first".into()), ..job(7, 0, &[5]) };
        earlier.gpus[0].uuid = Some("MIG-a".into());
        let step = Step { pid: 1, gpus: [Idx(5)].into() };
        earlier.steps = [("script".into(), step.clone()), ("0".into(), step)].into();
        let fresh = JobRecord { name: Some("second".into()), ..job(7, 0, &[5, 6]) };

        let mut again = fresh.clone();
        carry_over(earlier.clone(), &mut again, &DIALECT);
        assert_eq!((&again.name, &again.gpus[0]), (&earlier.name, &earlier.gpus[0]));
        assert_eq!(["script", "0"].map(|step| again.steps[step].gpus.len()), [2, 1]);

        earlier.supervisor = serde_json::from_str(r#"{"pid":2,"socket":"/nonexistent"}"#).unwrap();
        let mut requeued = fresh.clone();
        carry_over(earlier, &mut requeued, &DIALECT);
        assert_eq!(requeued, fresh);
    }
}
