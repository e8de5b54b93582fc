//! The variables that the user's shell will get.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpuguard_core::Dialect;
use gpuguard_core::gpu::variables::MASKS;
use serde::{Deserialize, Serialize};

use crate::{ADMITTED, selector};

pub const ORIGINAL_COMMAND: &str = "SSH_ORIGINAL_COMMAND";
pub const AUTH_INFO: &str = "SSH_USER_AUTH";

/// It has each name once.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment(pub Vec<(OsString, OsString)>);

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
        let entries: BTreeMap<_, _> =
            block.split(|&byte| byte == 0).rev().filter_map(pair).collect();
        Self(entries.into_iter().collect())
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.iter().find(|(its, _)| its == name).map(|(_, value)| value.as_os_str())
    }

    /// The variable as text, unless it is empty.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_string_lossy().into_owned()).filter(|text| !text.trim().is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.take(name);
        self.0.push((name.into(), value.into()));
    }

    pub fn take(&mut self, name: &str) -> Option<OsString> {
        Some(self.0.remove(self.0.iter().position(|(its, _)| its == name)?).1)
    }

    /// Replaces whatever spoke of GPUs, or of the job that the caller came from.
    pub fn describe(&mut self, variables: &[(&'static str, String)], dialect: &Dialect) {
        if self.get(dialect.job_variable).is_some() {
            self.0.retain(|(name, _)| !name.to_str().is_some_and(dialect.describes_a_job));
        }
        MASKS
            .iter()
            .chain(&[dialect.gpus_variable, ADMITTED, selector::VARIABLE])
            .for_each(|name| drop(self.take(name)));
        variables.iter().for_each(|(name, value)| self.set(name, value));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn another_jobs_variables_do_not_come_along() {
        let mut environment = Environment::parse(
            b"BATCH_JOB=1\0BATCH_PROCID=3\0BATCH_CONF=/c\0ROCR_VISIBLE_DEVICES=5\0A=b\0",
        );
        environment.describe(&[("BATCH_JOB", "2".into())], &gpuguard_core::fixtures::DIALECT);
        assert_eq!(environment, Environment::parse(b"A=b\0BATCH_CONF=/c\0BATCH_JOB=2\0"));
    }

    proptest! {
        #[test]
        fn any_value_is_kept_and_the_first_entry_wins(value in prop::collection::vec(1..=255u8, 0..40)) {
            let environment = Environment::parse(&[b"junk\0=x\0A=", &value[..], b"\0A=second\0"].concat());
            prop_assert_eq!(environment.0, [("A".into(), OsStr::from_bytes(&value).to_owned())]);
        }
    }
}
