//! `gpuguard report`: what enforcing would break, from the journal of an audit week.

use std::collections::{BTreeMap, BTreeSet};

use gpuguard_core::{Result, comma_list};
use gpuguard_guard::events::{PAM, STRAY};
use gpuguard_host::output;
use serde::Serialize;

use crate::journal::{self, Entry, Source, time_argument};

#[derive(clap::Args)]
pub struct Arguments {
    /// From this time on
    #[arg(long, value_name = "TIME", value_parser = time_argument, default_value = "7 days ago")]
    since: u64,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = time_argument)]
    until: Option<u64>,
    #[command(flatten)]
    source: Source,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    verdict: Verdict,
    audited_logins: u64,
    nodes: BTreeSet<String>,
    /// Only those whom enforcing would stop.
    users: BTreeMap<String, User>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    #[default]
    NoData,
    Ready,
    NotReady,
}

#[derive(Default, Serialize)]
struct User {
    /// How often each reason would have refused a login.
    refused: BTreeMap<String, u64>,
    /// How often each `NODE:DEVICE` was found open in a process that did not hold it.
    gpus_not_held: BTreeMap<String, u64>,
    commands: BTreeSet<String>,
    nodes: BTreeSet<String>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let mut options = vec![
            journal::only_fields(&["EVENT", "USER", "COMMAND", "GPU_DEVICE"]),
            format!("--since=@{}", self.since / 1000),
        ];
        options.extend(self.until.map(|ms| format!("--until=@{}", ms / 1000)));
        let mut report = Report::default();
        let matches = [vec![journal::event(STRAY)], vec![journal::event(PAM)]];
        self.source.read(&options, &matches, |entry| {
            report.take_in(&entry);
            Ok(())
        })?;
        report.verdict = match (report.users.len(), report.audited_logins) {
            (0, 0) => Verdict::NoData,
            (0, _) => Verdict::Ready,
            _ => Verdict::NotReady,
        };
        if self.json {
            return output::print_json(&report);
        }
        report.print();
        Ok(())
    }
}

impl Report {
    fn take_in(&mut self, entry: &Entry) {
        let (node, line) = (entry.field("_HOSTNAME"), entry.login_line());
        let user = match line.filter(|line| line.outcome.starts_with("would-")) {
            Some(line) => {
                self.audited_logins += 1;
                (line.outcome == "would-refuse").then(|| {
                    let user = self.users.entry(line.user.into()).or_default();
                    *user.refused.entry(without_ids(line.reason)).or_default() += 1;
                    user
                })
            }
            None if entry.own("EVENT") == STRAY => {
                let user = self.users.entry(entry.own("USER").into()).or_default();
                let gpu = format!("{node}:{}", entry.own("GPU_DEVICE"));
                *user.gpus_not_held.entry(gpu).or_default() += 1;
                user.commands.insert(entry.own("COMMAND").into());
                Some(user)
            }
            None => return,
        };
        if let Some(user) = user {
            user.nodes.insert(node.into());
        }
        self.nodes.insert(node.into());
    }

    fn print(&self) {
        let some = |names: &mut dyn ExactSizeIterator<Item = &String>| match names.len() {
            many @ 6.. => format!("{} and {} more", comma_list(names.take(5)), many - 5),
            _ => comma_list(names),
        };
        for (name, user) in &self.users {
            output::say(&format!("{name}, on {}", some(&mut user.nodes.iter())));
            for (reason, count) in &user.refused {
                output::say(&format!("  Logins that would be refused: {count}. {reason}"));
            }
            if !user.gpus_not_held.is_empty() {
                let (gpus, commands) =
                    (some(&mut user.gpus_not_held.keys()), some(&mut user.commands.iter()));
                let count: u64 = user.gpus_not_held.values().sum();
                output::say(&format!(
                    "  Minutes on GPUs that they did not hold: {count}. {commands} on {gpus}"
                ));
            }
        }
        let (logins, nodes) = (self.audited_logins, self.nodes.len());
        output::say(&format!(
            "Audited logins: {logins}. Nodes: {nodes}. Users whom enforcing would stop: {}.",
            self.users.len()
        ));
        output::say(match self.verdict {
            Verdict::NoData => {
                "Verdict: no data. No login was audited in that time, so is the node in audit mode?"
            }
            Verdict::Ready => "Verdict: ready. Enforcing would have stopped nothing.",
            Verdict::NotReady => {
                "Verdict: not ready. Tell those users, or exempt them, before you enforce."
            }
        });
    }
}

/// So that one reason counts as one, whichever job it names.
fn without_ids(reason: &str) -> String {
    let words = reason
        .split(' ')
        .map(|word| if word.starts_with(|c: char| c.is_ascii_digit()) { "N" } else { word });
    words.collect::<Vec<_>>().join(" ")
}
