//! Host lists, MIG UUIDs, `slurmd -G`, squeue and `scontrol show job`.
#![no_main]

use gpuguard_core::{Gpu, Idx, Inventory};
use gpuguard_login::selector;
use gpuguard_slurm::controller::JobReport;
use gpuguard_slurm::{DIALECT, gres_report, hostlist, queue, variables};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (hostlist::expand(text), hostlist::idx_set(text), gres_report::parse(text, |_| None));

    let jobs: Vec<_> = text.lines().filter_map(queue::parse).collect();
    let _ = (
        selector::matches(&jobs, text.lines().next_back().unwrap_or_default(), &DIALECT),
        selector::list(&jobs),
    );

    let mut gpus = [Gpu { mig: true, ..Gpu::new(Idx(0), Vec::new()) }];
    variables::learn_mig_uuids(&mut gpus, &[Idx(0)].into(), text);

    // As a job's name and comment, the text must never add a GPU.
    let report = format!(
        "JobId=7 JobName={text}\n JobState=RUNNING\n Nodes=n1 GRES=gpu:1(IDX:3)\n Comment={text}\n"
    );
    let report = JobReport::fetch_with(&7.into(), |_| Ok(report.clone()));
    if let Ok(verdict) = report.and_then(|report| report.gpus_on("n1", &Inventory::default())) {
        assert!(verdict.gpus.iter().all(|&idx| idx == Idx(3)));
    }
});
