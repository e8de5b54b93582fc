//! What a scenario asks of the scheduler, in words that any scheduler can serve.

use crate::quote;

#[derive(Debug, Clone, Copy, Default)]
pub struct Ask<'a> {
    gpus: u32,
    name: Option<&'a str>,
    minutes: Option<u32>,
    slurm_options: &'a str,
}

/// A job with this many GPUs.
pub fn gpus<'a>(count: u32) -> Ask<'a> {
    Ask { gpus: count, ..Ask::default() }
}

/// A job that only Slurm can run, as sbatch's options.
pub fn slurm_job(options: &str) -> Ask<'_> {
    Ask { slurm_options: options, ..Ask::default() }
}

impl<'a> Ask<'a> {
    pub fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub fn for_minutes(self, minutes: u32) -> Self {
        Self { minutes: Some(minutes), ..self }
    }

    /// For sbatch and salloc.
    pub(crate) fn options(&self) -> String {
        let options = [
            (self.gpus > 0).then(|| format!("--gres=gpu:{}", self.gpus)),
            self.name.map(|name| format!("-J {}", quote(name))),
            self.minutes.map(|minutes| format!("-t {minutes}")),
            Some(self.slurm_options.into()),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}
