//! What a login is to be told and given, once root has placed it.

use std::collections::BTreeSet;

use gpuguard_core::gpu::variables::{masks, masks_within, ordinal};
use gpuguard_core::{
    Dialect, Gpu, GpuIds, Inventory, JobId, JobRecord, Named, comma_list, now_ms, span,
};
use gpuguard_root::job::Inside;

use crate::{Choice, Why};

pub struct Placement {
    pub job: Option<JobId>,
    pub why: Why,
    /// Those that the variables name: the job's, or one step's.
    pub gpus: Vec<Gpu>,
    pub variables: Vec<(&'static str, String)>,
    /// The variables of the display that the scheduler forwards for the job, if it does.
    pub x11: Vec<(&'static str, String)>,
    /// The `CLONE_NEW*` flags of the namespaces that were joined.
    pub namespaces: Vec<i32>,
    /// One line for the user, where the login has fewer GPUs than the job.
    pub notice: Option<String>,
    pub(crate) place: String,
    pub(crate) among: usize,
}

impl Placement {
    pub(crate) fn inside(
        job: &JobRecord,
        choice: &Choice,
        inside: Inside,
        dialect: &Dialect,
        ids: GpuIds,
    ) -> Self {
        let mut reachable = job.gpus.clone();
        reachable.retain(|gpu| !inside.withheld.contains(&gpu.idx.0));
        let withheld = (reachable.len() < job.gpus.len()).then_some("the node denies some of them");
        let notice = job.shortfall.as_deref().or(withheld).map(|why| {
            let (id, way_in) = (&job.id, dialect.way_in);
            format!("gpuguard: this login may have fewer GPUs than job {id}, because {why}; {way_in} has them all.")
        });

        let (gpus, variables) =
            variables_for(job, &reachable, choice.step.as_deref(), dialect, ids);
        let mut x11 = Vec::new();
        if let Some((display, authority)) = inside.x11 {
            x11.push(("DISPLAY", format!("localhost:{display}.0")));
            x11.extend(authority.map(|path| ("XAUTHORITY", path)));
        }
        let step: String = choice.step.iter().map(|step| format!(", step {step},")).collect();
        let left = job.time_left_ms(now_ms()).map(|ms| format!("{} left and ", span(ms)));
        let numbered = numbered(&gpus, &reachable);
        let place =
            format!("in job {}{step} with {}{numbered}", job.label(), left.unwrap_or_default());
        let (job, why, among) = (Some(job.id.clone()), choice.why, choice.among);
        Self { job, why, gpus, variables, x11, namespaces: inside.namespaces, notice, place, among }
    }

    pub(crate) fn outside_jobs(choice: &Choice, inventory: &Inventory, ids: GpuIds) -> Self {
        Self {
            job: None,
            why: choice.why,
            gpus: Vec::new(),
            variables: masks(&[], &inventory.vendors(), ids),
            x11: Vec::new(),
            namespaces: Vec::new(),
            notice: None,
            place: "outside your jobs with no GPU".into(),
            among: choice.among,
        }
    }
}

/// The GPUs to name, out of those of the job's that a process reaches, and the variables that do.
pub fn variables_for(
    job: &JobRecord,
    reachable: &[Gpu],
    step: Option<&str>,
    dialect: &Dialect,
    ids: GpuIds,
) -> (Vec<Gpu>, Vec<(&'static str, String)>) {
    let step = step.and_then(|step| job.steps.get(step));
    let mut gpus = reachable.to_vec();
    gpus.retain(|gpu| step.is_none_or(|step| step.gpus.contains(&gpu.idx)));
    let mut variables = vec![(dialect.job_variable, job.id.to_string())];
    if !gpus.is_empty() {
        variables.push((dialect.gpus_variable, comma_list(gpus.iter().map(|gpu| gpu.idx))));
    }
    variables.extend(masks_within(reachable, &gpus, &job.node_vendors, ids));
    (gpus, variables)
}

/// The numbers that work in a mask. The scheduler's would invite the user to export those.
fn numbered(gpus: &[Gpu], reachable: &[Gpu]) -> String {
    let ordinals: BTreeSet<usize> = gpus.iter().map(|gpu| ordinal(gpu, reachable)).collect();
    match gpus.len() {
        0 => "no GPU".into(),
        1 => format!("1 GPU, numbered {}", comma_list(ordinals)),
        count => format!("{count} GPUs, numbered {}", comma_list(ordinals)),
    }
}

#[cfg(test)]
mod tests {
    use gpuguard_core::fixtures::{DIALECT, job};
    use gpuguard_core::{Idx, Step};

    use super::*;

    #[test]
    fn the_variables_name_what_can_be_reached() {
        let mut job = job(7, 0, &[5, 6, 7]);
        job.steps.insert("0".into(), Step { pid: 1, gpus: [Idx(7)].into() });
        for (step, withheld, idx, mask) in [
            (None, vec![], "5,6,7", "0,1,2"),
            (Some("0"), vec![], "7", "2"),
            (None, vec![5], "6,7", "0,1"),
            (Some("0"), vec![5], "7", "1"),
        ] {
            let choice = Choice { step: step.map(Into::into), ..Choice::outside_jobs(Why::Asked) };
            let inside = Inside { withheld: withheld.clone(), ..Inside::default() };
            let placed = Placement::inside(&job, &choice, inside, &DIALECT, GpuIds::Ordinal);
            let expected =
                [("BATCH_JOB", "7"), ("BATCH_GPUS", idx), ("CUDA_VISIBLE_DEVICES", mask)];
            assert_eq!(placed.variables, expected.map(|(name, value)| (name, value.to_owned())));
            assert!(placed.place.ends_with(&format!(", numbered {mask}")), "{}", placed.place);
            assert_eq!(placed.notice.is_some(), !withheld.is_empty());
        }
    }
}
