//! Slurm's variables in a login.

use crate::gpu::Gpu;
use crate::ids::{JobId, comma_list};

pub const JOB_ID: &str = "SLURM_JOB_ID";
pub const JOB_GPUS: &str = "SLURM_JOB_GPUS";

/// Only the job's own. A task's or a step's would make Lightning and JAX wait for peers that do
/// not exist, and would be inherited by a nested sbatch.
pub fn of_job(id: &JobId, gpus: &[Gpu]) -> Vec<(&'static str, String)> {
    let mut variables = vec![(JOB_ID, id.to_string())];
    if !gpus.is_empty() {
        variables.push((JOB_GPUS, comma_list(gpus.iter().map(|gpu| gpu.idx))));
    }
    variables
}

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
    (name.starts_with("SLURM_") || name.starts_with("SLURMD_")) && !SETTINGS.contains(&name)
}
