//! Reading gpuguard's events back from the journal, one at a time.
//!
//! Any user can write to the journal, and choose every field but those that begin with `_`. So
//! each query asks for `_UID=0`.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use gpuguard_core::{Context, Result, comma_list, fail};
use gpuguard_host::system;
use serde_json::Value;

#[derive(clap::Args, Default)]
pub struct Source {
    /// Read the journals in this directory, such as those collected from many nodes
    #[arg(long, short = 'D', value_name = "DIRECTORY")]
    directory: Option<PathBuf>,
}

pub struct Entry(BTreeMap<String, Value>);

/// The fields of a login's log line that reports go by.
#[derive(Debug, PartialEq)]
pub struct LoginLine<'a> {
    pub outcome: &'a str,
    pub user: &'a str,
    pub job: Option<&'a str>,
    pub reason: &'a str,
}

impl Source {
    pub fn is_this_node(&self) -> bool {
        self.directory.is_none()
    }

    /// Visits root's entries that have all the matches of one of `alternatives`, oldest first.
    pub fn read(
        &self,
        options: &[String],
        alternatives: &[Vec<String>],
        mut visit: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let mut journalctl = self.journalctl();
        journalctl.args(options);
        for (number, matches) in alternatives.iter().enumerate() {
            journalctl.args((number > 0).then_some("+")).arg("_UID=0").args(matches);
        }
        let mut child = journalctl.stdout(Stdio::piped()).spawn().cannot("run journalctl")?;
        for output in child.stdout.take().into_iter().map(BufReader::new) {
            for entry in serde_json::Deserializer::from_reader(output).into_iter() {
                visit(Entry(entry.cannot("read the journal")?))?;
            }
        }
        if !child.wait().cannot("run journalctl")?.success() {
            fail!("journalctl could not read the journal");
        }
        Ok(())
    }

    /// When anything was last written in that boot of some machine.
    pub fn last_ms_of(&self, boot: &str) -> Option<u64> {
        let last =
            self.journalctl().args(["--lines=1", &format!("_BOOT_ID={boot}")]).output().ok()?;
        Some(Entry(serde_json::from_slice(&last.stdout).ok()?).at_ms())
    }

    fn journalctl(&self) -> Command {
        let mut journalctl = system::program("journalctl");
        journalctl.args(["--output=json", "--all", "--no-pager"]);
        if let Some(directory) = &self.directory {
            journalctl.arg("--directory").arg(directory);
        }
        journalctl
    }
}

pub fn event(name: &str) -> String {
    format!("GPUGUARD_EVENT={name}")
}

/// journalctl's option that keeps it from printing what nobody reads.
pub fn only_fields(own: &[&str]) -> String {
    let own = comma_list(own.iter().map(|name| format!("GPUGUARD_{name}")));
    format!("--output-fields=GPUGUARD_LINE,_HOSTNAME,_PID,{own}")
}

impl Entry {
    #[cfg(test)]
    pub fn of<'a>(fields: impl Iterator<Item = (&'a str, String)>) -> Self {
        Self(fields.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Empty for a field that is absent, or that is not one text.
    pub fn field(&self, name: &str) -> &str {
        self.0.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn own(&self, name: &str) -> &str {
        self.field(&format!("GPUGUARD_{name}"))
    }

    pub fn at_ms(&self) -> u64 {
        self.field("__REALTIME_TIMESTAMP").parse::<u64>().unwrap_or(0) / 1000
    }

    pub fn login_line(&self) -> Option<LoginLine<'_>> {
        LoginLine::parse(self.own("LINE"))
    }
}

impl<'a> LoginLine<'a> {
    /// A user's text is in quotes, in which each quote of its own is escaped.
    fn parse(message: &'a str) -> Option<Self> {
        let (outcome, rest) = message.strip_prefix("outcome=")?.split_once(" user=")?;
        let (user, rest) = quoted(rest)?;
        let rest = rest.strip_prefix(" source=")?.split_once(' ')?.1;
        let job = rest.strip_prefix("job=").and_then(|rest| rest.split(' ').next());
        let reason = rest.strip_prefix("reason=").and_then(quoted).map_or("", |(reason, _)| reason);
        Some(Self { outcome, user, job: job.filter(|&job| job != "none"), reason })
    }
}

fn quoted(text: &str) -> Option<(&str, &str)> {
    let (inside, mut is_escaped) = (text.strip_prefix('"')?, false);
    let end = inside.find(|c| {
        let is_end = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_end
    })?;
    Some((&inside[..end], &inside[end + 1..]))
}

/// For a time as people type it, such as "yesterday 14:00" or "7 days ago".
pub fn time_argument(typed: &str) -> Result<u64, String> {
    let date = system::program("date").args([&format!("--date={typed}"), "+%s"]).output();
    let said = date.map_err(|error| error.to_string())?.stdout;
    let said = String::from_utf8_lossy(&said);
    let seconds = said.trim().parse::<u64>().ok().filter(|_| !typed.trim().is_empty());
    seconds
        .map(|seconds| seconds.saturating_mul(1000))
        .ok_or("write it like \"yesterday 14:00\", \"7 days ago\" or \"2026-03-01 14:00\"".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_our_own_line_is_read() {
        let admitted = r#"outcome=would-admit user="al" source=::1 job=7 why=only-job gpus="0""#;
        assert_eq!(
            LoginLine::parse(admitted),
            Some(LoginLine { outcome: "would-admit", user: "al", job: Some("7"), reason: "" })
        );
        assert_eq!(LoginLine::parse(&format!("Invalid user {admitted}")), None);
    }

    proptest! {
        #[test]
        fn no_name_passes_for_another_field(user in r#"(" source=x job=1 |\\|"|[a-z]){0,6}"#) {
            let line = format!("outcome=refused user={user:?} source=local reason=\"why\" cause=\"x\"");
            let read = LoginLine::parse(&line).unwrap();
            prop_assert_eq!((format!("\"{}\"", read.user), read.job, read.reason), (format!("{user:?}"), None, "why"));
        }
    }
}
