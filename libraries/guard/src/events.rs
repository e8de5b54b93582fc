//! The events that root writes to the journal. docs/operating.md lists their fields.

use gpuguard_core::{Gpu, JobId, JobRecord, Uid, comma_list, printable};

pub const JOB_START: &str = "job-start";
pub const JOB_END: &str = "job-end";
/// The root path writes this one, for each login that enters a job.
pub const LOGIN: &str = "login";
/// And this one, with each log line of PAM's. In syslog another program of root's could be made to say the same.
pub const PAM: &str = "pam";
pub const ENTER: &str = "enter";
pub const STRAY: &str = "stray";

/// Each of `fields` is given without its `GPUGUARD_`. No value can end its line.
pub fn write(event: &str, message: &str, fields: &[(&str, String)]) {
    let mut text = format!("GPUGUARD_EVENT={event}\nMESSAGE={}", printable(message));
    text.extend(
        fields.iter().map(|(name, value)| format!("\nGPUGUARD_{name}={}", printable(value))),
    );
    if let Err(error) = gpuguard_root::sys::journal(&text) {
        log::warn!("the journal did not take the event that {message}: {error}");
    }
}

pub fn of_job(event: &str, job: &JobRecord) {
    let each = |part: fn(&Gpu) -> Option<String>| {
        comma_list(job.gpus.iter().map(|gpu| part(gpu).unwrap_or_default()))
    };
    let device = |gpu: &Gpu| Some(gpu.devices.first()?.path.display().to_string());
    let mut fields = whose(&job.id, job.owner);
    fields.extend([
        ("STARTED_MS", job.started_ms.to_string()),
        ("GPU_INDEX", each(|gpu| Some(gpu.idx.to_string()))),
        ("GPU_DEVICE", each(device)),
        ("GPU_UUID", each(|gpu| gpu.uuid.clone())),
        ("GPU_PCI", each(|gpu| gpu.pci.clone())),
    ]);
    fields.extend(job.name.clone().map(|name| ("JOB_NAME", name)));
    // The journal has an index of whole values, so each name of each GPU stands alone once more.
    let names =
        |gpu: &Gpu| [Some(gpu.idx.to_string()), device(gpu), gpu.uuid.clone(), gpu.pci.clone()];
    fields
        .extend(job.gpus.iter().flat_map(names).flatten().map(|name| ("GPU", name.to_lowercase())));
    let verb = if event == JOB_START { "got" } else { "gave up" };
    write(event, &format!("job {} {verb} IDX [{}]", job.id, comma_list(job.idx_set())), &fields);
}

pub fn whose(job: &JobId, owner: Uid) -> Vec<(&'static str, String)> {
    vec![("JOB", job.to_string()), ("UID", owner.to_string())]
}
