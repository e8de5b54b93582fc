//! /etc/gpuguard/gpuguard.toml, which is optional.

use std::path::PathBuf;
use std::time::Duration;

pub use gpuguard_root::root_owned::SETTINGS as PATH;
use serde::Deserialize;

use crate::error::{Context, Error, Result};
use crate::{fail, text};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Log what would happen, and refuse, move and fence nobody.
    pub audit: bool,
    pub no_job: NoJobPolicy,
    pub gpu_ids: GpuIds,
    /// How long a job's supervisor has for each answer.
    #[serde(rename = "stepd_timeout_seconds")]
    pub answer_seconds: u64,
    start_wait_seconds: u64,
    caller_wait_seconds: u64,
    pub oom_kills_logins_first: bool,
    /// How long before a job's time limit its terminals are warned. With 0 they are not.
    warning_minutes: u64,
    pub exempt_users: Vec<String>,
    pub exempt_groups: Vec<String>,
    pub fence_units: Vec<String>,
    pub sftp_server: Option<PathBuf>,
    pub authorized_keys_files: Vec<String>,
    pub trusted_user_ca_keys: Option<String>,
    pub authorized_principals_file: Option<String>,
    pub permit_user_rc: bool,
    pub expose_auth_info: bool,
    pub print_motd: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoJobPolicy {
    Refuse,
    Admit,
}

/// How whole GPUs are named in `CUDA_VISIBLE_DEVICES` and its kin.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuIds {
    Ordinal,
    Uuid,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            audit: false,
            no_job: NoJobPolicy::Refuse,
            gpu_ids: GpuIds::Ordinal,
            answer_seconds: 5,
            start_wait_seconds: 5,
            caller_wait_seconds: 1,
            oom_kills_logins_first: true,
            warning_minutes: 5,
            exempt_users: Vec::new(),
            exempt_groups: Vec::new(),
            fence_units: Vec::new(),
            sftp_server: None,
            authorized_keys_files: [".ssh/authorized_keys", ".ssh/authorized_keys2"]
                .map(String::from)
                .into(),
            trusted_user_ca_keys: None,
            authorized_principals_file: None,
            permit_user_rc: true,
            expose_auth_info: false,
            print_motd: true,
        }
    }
}

impl Settings {
    pub fn load() -> Result<Self> {
        Self::from_bytes(gpuguard_root::root_owned::settings()?)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::parse(&text::exact(bytes).cannot_at("read", PATH)?).cannot_at("use", PATH)
    }

    /// Keys and keywords may have any letter case; names and paths keep theirs.
    pub fn parse(text: &str) -> Result<Self> {
        let typed: toml::Table = text.parse().map_err(|error| syntax_error(text, &error))?;
        let mut table = toml::Table::new();
        for (key, mut value) in typed {
            let key = key.to_lowercase();
            if let ("no_job" | "gpu_ids", toml::Value::String(word)) = (key.as_str(), &mut value) {
                *word = word.trim().to_lowercase();
            }
            if table.insert(key.clone(), value).is_some() {
                fail!("`{key}` is set twice");
            }
        }
        let settings: Self = table
            .try_into()
            .map_err(|error: toml::de::Error| Error(error.to_string().trim().replace('\n', " ")))?;
        for (key, value, least, most) in [
            ("stepd_timeout_seconds", settings.answer_seconds, 1, 60),
            ("start_wait_seconds", settings.start_wait_seconds, 0, 60),
            ("caller_wait_seconds", settings.caller_wait_seconds, 1, 60),
            ("warning_minutes", settings.warning_minutes, 0, 1440),
        ] {
            if !(least..=most).contains(&value) {
                fail!("`{key}` must be from {least} to {most}");
            }
        }
        if settings.sftp_server.as_ref().is_some_and(|path| !path.is_absolute()) {
            fail!("`sftp_server` must be an absolute path");
        }
        Ok(settings)
    }

    /// Whether `text` says who needs no job, be it nobody.
    pub fn speaks_of_exemptions(text: &str) -> bool {
        let keys = text.parse::<toml::Table>().unwrap_or_default();
        keys.keys().any(|key| key.to_lowercase().starts_with("exempt_"))
    }

    /// Settings that cannot be read never turn the guard off.
    pub fn is_auditing() -> bool {
        Self::load().is_ok_and(|settings| settings.audit)
    }

    pub fn start_wait(&self) -> Duration {
        Duration::from_secs(if self.audit { 0 } else { self.start_wait_seconds })
    }

    pub fn caller_wait(&self) -> Duration {
        Duration::from_secs(self.caller_wait_seconds)
    }

    pub fn warning_ms(&self) -> u64 {
        self.warning_minutes * 60_000
    }

    pub fn answer_wait(&self) -> Duration {
        Duration::from_secs(self.answer_seconds)
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let line = text::line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
    Error(format!("line {line}: {}", error.message().trim()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn error(text: &str) -> String {
        Settings::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn the_example_shows_the_defaults() {
        let example = include_str!("../../../slurm-conf-examples/gpuguard.toml");
        let expected = Settings { exempt_groups: vec!["gpuadmin".into()], ..Settings::default() };
        assert_eq!(Settings::parse(example).unwrap(), expected);
    }

    #[test]
    fn mistakes_are_named() {
        assert!(error("no_jobs = 'admit'").contains("unknown field `no_jobs`"));
        assert!(error("no_job = 'allow'").contains("`refuse` or `admit` in `no_job`"));
        assert!(error("exempt_users = 'ops'").contains("in `exempt_users`"));
        assert!(error("\n\nno_job = admit").starts_with("line 3: "));
        assert_eq!(error("no_job = 'admit'\nNO_JOB = 'refuse'"), "`no_job` is set twice");
        assert!(error("stepd_timeout_seconds = 0").contains("from 1 to 60"));
        assert!(error("start_wait_seconds = 61").contains("from 0 to 60"));
        assert!(error("caller_wait_seconds = 0").contains("from 1 to 60"));
        assert!(error("warning_minutes = 1441").contains("from 0 to 1440"));
        assert!(error("sftp_server = 'sftp-server'").contains("absolute"));
    }

    proptest! {
        #[test]
        fn typing_habits_change_nothing(
            bom in "\u{feff}?", key in "(?i-u)no_job", word in "(?i-u)admit",
            gap in "[ \t]{0,3}", end in "( # note)?(\r?\n){1,3}",
        ) {
            let text = format!("{bom}{gap}{key}{gap}={gap}\"{word}\"{end}exempt_users = ['Ops']");
            let settings = Settings::parse(&text).unwrap();
            prop_assert_eq!(settings.no_job, NoJobPolicy::Admit);
            prop_assert_eq!(settings.exempt_users, ["Ops"]);
        }
    }
}
