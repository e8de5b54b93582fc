use gpuguard_core::fixtures::{ALICE, job, nvidia};
use gpuguard_core::{Error, comma_list};

use super::*;

fn step() -> ExternStep {
    ExternStep::at("/spool/n1_7.4294967292".into(), 99).unwrap()
}

fn inventory() -> Inventory {
    Inventory { gpus: (0..4).map(|idx| nvidia(idx, 9 - idx)).collect(), ..Default::default() }
}

/// `prolog` is its GPUs and its heterogeneous job, and `controller` is the controller's GPUs.
fn resolved(prolog: Option<[&str; 2]>, nodes: u32, controller: Option<&str>) -> StartingJob {
    let prolog = prolog.map(|[gpus, leader]| {
        let variable = |name: &str| if name == JOB_GPUS { gpus } else { leader }.to_owned();
        handover(&7.into(), variable).unwrap()
    });
    let show = |_: &str| {
        let idx = controller.ok_or(Error("down".into()))?;
        Ok(format!("JobId=7 JobName=run\n JobState=RUNNING\n Nodes=n1 GRES=gpu:1(IDX:{idx})\n"))
    };
    let ask = |id: &JobId| JobReport::fetch_with(id, show);
    StartingJob::resolve((step(), ALICE, Some(nodes)), Some(&inventory()), prolog, ask)
}

fn recorded(job: StartingJob) -> JobRecord {
    let stepds = Cgroup::parse_all("0::/s/job_7/step_extern/slurm");
    job.record(&inventory(), (Version::V2, stepds), 0).unwrap()
}

fn summary(job: &JobRecord) -> String {
    let flags = [(job.spans_nodes, " spans"), (job.shortfall.is_some(), " short")];
    let flags: String = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, word)| *word).collect();
    let labels: String = job.member.iter().chain(&job.name).map(|it| format!(" {it}")).collect();
    format!("[{}]{labels}{flags}", comma_list(job.idx_set()))
}

#[test]
fn a_record_has_what_the_prolog_or_else_the_controller_said() {
    for (prolog, nodes, controller, expected) in [
        (Some(["1-2", "0"]), 1, Some("3"), "[1,2]"),
        (Some(["", ""]), 2, Some("3"), "[] spans"),
        (Some(["0", "5"]), 1, None, "[0] 5+2 spans"),
        (Some(["3-4", ""]), 1, None, "[3] short"),
        (None, 1, Some("3"), "[3] run"),
        (None, 1, None, "[] short"),
    ] {
        assert_eq!(summary(&recorded(resolved(prolog, nodes, controller))), expected);
    }
}

#[test]
fn a_running_job_is_recorded_again_only_for_the_better() {
    let (whole, short) = (Some(["1", ""]), Some(["1,4", ""]));
    // The earlier record's prolog, whether it is from audit mode, and whether that mode is still on.
    for (prolog, unfiltered, is_auditing, controller, expected) in [
        (whole, false, false, Some("1-2"), None),
        (whole, true, true, Some("1-2"), None),
        (whole, true, false, Some("1-2"), Some("[1]")),
        (short, false, false, Some("1-2"), Some("[1,2] run")),
        (short, false, false, Some("2-3"), None),
        (short, true, false, None, Some("[1] short")),
    ] {
        let earlier = JobRecord { unfiltered, ..recorded(resolved(prolog, 1, None)) };
        let again = || resolved(None, 1, controller);
        let mended = StartingJob::mending(&step(), Some(earlier), is_auditing, again);
        assert_eq!(mended.map(|job| summary(&recorded(job))).as_deref(), expected);
    }
    let before_a_requeue = Some(job(7, 0, &[0]));
    let mended =
        StartingJob::mending(&step(), before_a_requeue, false, || resolved(None, 1, Some("3")));
    assert_eq!(summary(&recorded(mended.unwrap())), "[3] run");
}

#[test]
fn a_step_never_adds_a_gpu() {
    for (step, claimed, array, gpus, member) in [
        (BATCH_STEP, Some("0"), Some((5, 2)), "1,2", Some("5_2")),
        (BATCH_STEP, None, Some((0, NO_VALUE)), "1,2", None),
        (INTERACTIVE_STEP, None, None, "1,2", None),
        (0, Some("0-1,3"), Some((5, 2)), "1", None),
        (0, Some("$(x)"), None, "", None),
        (0, None, None, "", None),
    ] {
        let mut record = job(7, 0, &[1, 2]);
        let claims = StepClaims { step_gpus: claimed.map(Into::into), array, ..Default::default() };
        claims.add_to(&mut record, step, 1);
        assert_eq!(comma_list(&record.steps[&step_name(step)].gpus), gpus);
        assert_eq!((record.gpus, record.member.as_deref()), (job(7, 0, &[1, 2]).gpus, member));
    }
}
