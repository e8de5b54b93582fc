//! The variables that the user's shell will get.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpuguard_core::gpu::variables::MASKS;
use gpuguard_core::login::{ADMITTED, selector};
use gpuguard_core::slurm::variables::{JOB_GPUS, JOB_ID, describes_a_job};

pub const ORIGINAL_COMMAND: &str = "SSH_ORIGINAL_COMMAND";
pub const AUTH_INFO: &str = "SSH_USER_AUTH";

#[derive(Debug, Default, PartialEq)]
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    /// Reads /proc/self/environ, which still has what glibc takes from a setuid program, such as
    /// `TMPDIR` and `LD_LIBRARY_PATH`. As with getenv, the first of two entries counts.
    pub fn parse(block: &[u8]) -> Self {
        let pair = |entry: &[u8]| {
            let mut halves = entry
                .splitn(2, |&byte| byte == b'=')
                .map(|half| OsStr::from_bytes(half).to_owned());
            Some((halves.next().filter(|name| !name.is_empty())?, halves.next()?))
        };
        Self(block.split(|&byte| byte == 0).rev().filter_map(pair).collect())
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// The variable as text, unless it is empty.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_string_lossy().into_owned()).filter(|text| !text.trim().is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn take(&mut self, name: &str) -> Option<OsString> {
        self.0.remove(OsStr::new(name))
    }

    /// Replaces whatever spoke of GPUs, or of the job that the caller came from.
    pub fn describe(&mut self, variables: &[(&'static str, String)]) {
        if self.get(JOB_ID).is_some() {
            self.0.retain(|name, _| !name.to_str().is_some_and(describes_a_job));
        }
        MASKS
            .iter()
            .chain(&[JOB_GPUS, ADMITTED, selector::VARIABLE])
            .for_each(|name| drop(self.take(name)));
        variables.iter().for_each(|(name, value)| self.set(name, value));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn another_jobs_variables_do_not_come_along() {
        let mut environment = Environment::parse(
            b"SLURM_JOB_ID=1\0SLURM_PROCID=3\0SLURM_CONF=/c\0ROCR_VISIBLE_DEVICES=5\0A=b\0",
        );
        environment.describe(&[("SLURM_JOB_ID", "2".into())]);
        assert_eq!(environment, Environment::parse(b"SLURM_JOB_ID=2\0SLURM_CONF=/c\0A=b\0"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(195), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_value_is_kept_and_the_first_entry_wins(value in prop::collection::vec(1..=255u8, 0..40)) {
            let environment = Environment::parse(&[b"junk\0=x\0A=", &value[..], b"\0A=second\0"].concat());
            prop_assert_eq!(environment.0, [("A".into(), OsStr::from_bytes(&value).to_owned())].into());
        }
    }
}
