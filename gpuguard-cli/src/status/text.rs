//! The status as people read it.

use gpuguard_core::comma_list;

use super::{Job, Login, Pending, Report, ShownGpu, Step};
use gpuguard_host::output::{print_table, say};

const MAX_PENDING_SHOWN: usize = 20;

pub fn print(report: &Report) {
    if report.jobs.is_empty() {
        say("No job to show on this node.");
    }
    for job in &report.jobs {
        print_job(job);
        say("");
    }
    if !report.pending.is_empty() {
        let row = |job: &Pending| {
            let id = job.member.clone().unwrap_or(job.id.clone());
            [id, format!("{:.40}", job.name), job.state.clone()]
        };
        let (shown, more) = report.pending.split_at(report.pending.len().min(MAX_PENDING_SHOWN));
        print_table(["WAITING", "NAME", "STATE"], shown.iter().map(row));
        if !more.is_empty() {
            say(&format!("and {} more", more.len()));
        }
        say("");
    }
    if !report.logins.is_empty() {
        let row = |login: &Login| {
            let job = login.job.as_ref().map_or("not adopted".into(), ToString::to_string);
            [login.user.clone(), login.pid.to_string(), login.command.clone(), job]
        };
        print_table(["LOGIN", "PID", "COMMAND", "JOB"], report.logins.iter().map(row));
    }
    report.warnings.iter().for_each(|warning| say(&format!("Warning: {warning}")));
}

fn print_job(job: &Job) {
    let member = job.member.as_ref().map_or(String::new(), |member| format!(" ({member})"));
    let name = job.name.as_ref().map_or(String::new(), |name| format!(" \"{name}\""));
    let left = job.time_left.as_deref().unwrap_or("unknown");
    let here = if job.current { "  <- you are here" } else { "" };
    let chosen = if job.chosen { "  (gpuguard use)" } else { "" };
    say(&format!("Job {}{member}{name} of {}, time left {left}{here}{chosen}", job.id, job.user));

    let known = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let row = |gpu: &ShownGpu| {
        let files = comma_list(gpu.devices.iter().map(|path| path.display()));
        let [kind, uuid, pci] = [&gpu.kind, &gpu.uuid, &gpu.pci].map(known);
        [format!("  {}", gpu.idx), files, gpu.ordinal.to_string(), kind, uuid, pci]
    };
    match job.gpus.is_empty() {
        true => say("  No GPU."),
        false => print_table(
            ["  IDX", "DEVICE", "CUDA", "TYPE", "UUID", "PCI"],
            job.gpus.iter().map(row),
        ),
    }
    let step = |Step { id, gpus }: &Step| match gpus.is_empty() {
        true => id.clone(),
        false => format!("{id} (IDX {})", comma_list(gpus)),
    };
    if !job.steps.is_empty() {
        say(&format!("  Steps: {}", job.steps.iter().map(step).collect::<Vec<_>>().join(", ")));
    }
    job.notes.iter().for_each(|note| say(&format!("  Note: {note}.")));
}
