//! Slurm's variables: those that a login gets, and those that it learns from.

use gpuguard_core::{Gpu, IdxSet};

pub const JOB_GPUS: &str = "SLURM_JOB_GPUS";
/// In a step's environment: an ssh connection from this TCP port is meant for the step's job.
pub const ANNOUNCED_PORT: &str = "GPUGUARD_FROM_PORT";

/// Whether a variable, in a process that comes from a job, describes that job or its step.
pub fn describes_a_job(name: &str) -> bool {
    const SETTINGS: [&str; 6] = [
        "SLURM_CONF",
        "SLURM_CONF_SERVER",
        "SLURM_CLUSTERS",
        "SLURM_JWT",
        "SLURM_SACK_SOCKET",
        "SLURM_TIME_FORMAT",
    ];
    let is_slurms = name.starts_with("SLURM_") || name.starts_with("SLURMD_");
    is_slurms && !SETTINGS.contains(&name) || ["ENVIRONMENT", "SRUN_DEBUG"].contains(&name)
}

/// Slurm 22.05 tells MIG UUIDs only in `CUDA_VISIBLE_DEVICES`, one for each of `listed` in turn.
/// A UUID is a label: a wrong one opens nothing.
pub fn learn_mig_uuids(gpus: &mut [Gpu], listed: &IdxSet, visible: &str) {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-/".contains(&byte);
    let is_uuid = |id: &str| id.starts_with("MIG-") && id.len() <= 96 && id.bytes().all(is_plain);
    if visible.split(',').count() == listed.len() {
        for (idx, id) in listed.iter().zip(visible.split(',')).filter(|(_, id)| is_uuid(id)) {
            if let Some(gpu) = gpus.iter_mut().find(|gpu| gpu.idx == *idx && gpu.mig) {
                gpu.uuid.get_or_insert_with(|| id.to_owned());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use gpuguard_core::Idx;
    use gpuguard_core::fixtures::nvidia;

    proptest! {
        #[test]
        fn only_a_plain_uuid_in_its_own_place_is_learned(uuid in "MIG-[0-9a-f-]{1,36}", odd in "(MIG-)?[ \n$;]{1,3}") {
            let learned = |visible: String| {
                let mut gpus = [2, 5].map(|idx| Gpu { mig: true, ..nvidia(idx, 0) });
                learn_mig_uuids(&mut gpus, &[Idx(2), Idx(5)].into(), &visible);
                gpus.map(|gpu| gpu.uuid)
            };
            prop_assert_eq!(learned(format!("{odd},{uuid}")), [None, Some(uuid.clone())]);
            prop_assert_eq!(learned(uuid), [None, None]);
        }
    }
}
