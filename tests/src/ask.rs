//! What a scenario asks of the scheduler, in words that any scheduler can serve.

use crate::quote;

#[derive(Debug, Clone, Copy, Default)]
pub struct Ask<'a> {
    gpus: u32,
    name: Option<&'a str>,
    minutes: Option<u32>,
    megabytes: Option<u32>,
    own_options: &'a str,
}

/// A job with this many GPUs.
pub fn gpus<'a>(count: u32) -> Ask<'a> {
    Ask { gpus: count, ..Ask::default() }
}

/// A job that only Slurm can run, as sbatch's options.
pub fn slurm_job(options: &str) -> Ask<'_> {
    Ask { own_options: options, ..Ask::default() }
}

/// A job that only PBS can run, as qsub's options, which have a `select`.
pub fn pbs_job(options: &str) -> Ask<'_> {
    slurm_job(options)
}

impl<'a> Ask<'a> {
    pub fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub fn for_minutes(self, minutes: u32) -> Self {
        Self { minutes: Some(minutes), ..self }
    }

    pub fn with_megabytes(self, megabytes: u32) -> Self {
        Self { megabytes: Some(megabytes), ..self }
    }

    /// For qsub. Memory is left to the stock hook's default, or unlimited.
    pub(crate) fn pbs_options(&self) -> String {
        let options = [
            self.own_options.is_empty().then(|| format!("-l select=1:ncpus=1:ngpus={}", self.gpus)),
            self.name.map(|name| format!("-N {}", quote(name))),
            self.minutes.map(|minutes| format!("-l walltime={minutes}:00")),
            Some(self.own_options.into()),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// For sbatch and salloc.
    pub(crate) fn options(&self) -> String {
        let options = [
            (self.gpus > 0).then(|| format!("--gres=gpu:{}", self.gpus)),
            self.name.map(|name| format!("-J {}", quote(name))),
            self.minutes.map(|minutes| format!("-t {minutes}")),
            self.megabytes.map(|megabytes| format!("--mem={megabytes}")),
            Some(self.own_options.into()),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}
