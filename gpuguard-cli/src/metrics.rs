//! `gpuguard metrics`: this node in Prometheus's text format. It asks the controller nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Context, Result, Store, comma_list};
use gpuguard_guard::events::{LOGIN, PAM};
use gpuguard_host::{output, system};
use serde::{Deserialize, Serialize};

use crate::journal::{self, Source};
use crate::replace::replace_file;
use crate::{doctor, setup, strays};

const COUNTED: &str = "logins-counted";

#[derive(clap::Args)]
pub struct Arguments {
    /// Replace this file at once instead of printing, as node_exporter's textfile collector needs
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// It is kept until the next boot, so that each run reads only what is new in the journal.
#[derive(Default, Serialize, Deserialize)]
struct Logins {
    cursor: Option<String>,
    by_outcome: BTreeMap<String, u64>,
}

type Sample = (Vec<(&'static str, String)>, u64);

impl Arguments {
    pub fn run(self) -> Result<()> {
        system::require_root()?;
        let (store, report) =
            (Store::of_this_node(), doctor::examine_as_set_up(&setup::AS_SAVED, false)?);
        let alone = |value: usize| vec![(Vec::new(), value as u64)];
        let mode = report.mode.map_or("none".into(), |mode| mode.to_string());
        let outcomes = count_logins(&store)?
            .into_iter()
            .map(|(outcome, count)| (vec![("outcome", outcome)], count));
        // A figure that cannot be had is left out, and never shown as 0.
        let if_known = |count: Result<usize>| {
            count.inspect_err(|error| output::warn(&error.0)).map_or(Vec::new(), alone)
        };
        let unrecorded = if_known((SCHEDULER.unrecorded_jobs)().map(|jobs| jobs.len()));
        let strays = if_known(strays::by_the_records().map(|all| all.len()));
        let [protected, healthy] =
            [report.is_protected(), report.is_healthy()].map(|is| alone(is.into()));
        let text = [
            family(
                "protected",
                "Whether gpuguard enforces here, and doctor finds no problem.",
                protected,
            ),
            family(
                "healthy",
                "Whether the node is soundly in its mode, audit mode included.",
                healthy,
            ),
            family("mode", "The node's mode.", vec![(vec![("mode", mode)], 1)]),
            family("gpu_job", "A job that holds a GPU.", holders(&store)?),
            family("logins_total", "Logins since the node booted.", outcomes.collect()),
            family("jobs_without_record", "Running jobs whose owners cannot log in.", unrecorded),
            family(
                "strays",
                "GPUs that are open in a process whose job does not hold them.",
                strays,
            ),
        ]
        .concat();
        match self.output {
            Some(file) => replace_file(&file, &text, 0o644)?,
            None => output::print(&text),
        }
        Ok(())
    }
}

/// `UUID` is spelled as dcgm-exporter does, and `job` would collide with Prometheus's own label.
fn holders(store: &Store) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for owner in store.owners()? {
        let user = system::name_of(owner);
        for job in store.readable_jobs_of(owner)? {
            for gpu in &job.gpus {
                let labels = vec![
                    ("idx", gpu.idx.to_string()),
                    ("UUID", gpu.uuid.clone().unwrap_or_default()),
                    ("job_id", job.id.to_string()),
                    ("user", user.clone()),
                ];
                samples.push((labels, 1));
            }
        }
    }
    Ok(samples)
}

fn count_logins(store: &Store) -> Result<BTreeMap<String, u64>> {
    let _alone = store.lock_named(COUNTED)?;
    let saved = store.take_note(COUNTED).and_then(|text| serde_json::from_str(&text).ok());
    let mut logins: Logins = saved.unwrap_or_default();
    let from =
        logins.cursor.as_ref().map_or("--boot".into(), |cursor| format!("--after-cursor={cursor}"));
    for outcome in ["admitted", "refused", "would-admit", "would-refuse"] {
        logins.by_outcome.entry(outcome.into()).or_default();
    }
    let matches = [vec![journal::event(LOGIN)], vec![journal::event(PAM)]];
    Source::default().read(&[journal::only_fields(&["EVENT"]), from], &matches, |entry| {
        // A login that enters a job has an event in both modes, and PAM's line in one.
        let outcome = match entry.login_line() {
            Some(line) => {
                Some(line.outcome).filter(|&outcome| outcome != "admitted" || line.job.is_none())
            }
            None => (entry.own("EVENT") == LOGIN).then_some("admitted"),
        };
        if let Some(count) = outcome.and_then(|outcome| logins.by_outcome.get_mut(outcome)) {
            *count += 1;
        }
        logins.cursor = Some(entry.field("__CURSOR").into());
        Ok(())
    })?;
    store.replace_note(COUNTED, &serde_json::to_string(&logins).cannot("encode the counts")?)?;
    Ok(logins.by_outcome)
}

fn family(name: &str, help: &str, samples: Vec<Sample>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let label = |(name, value): &(&str, String)| {
        format!(
            "{name}=\"{}\"",
            value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
        )
    };
    let line = |(labels, value): &Sample| match comma_list(labels.iter().map(label)) {
        none if none.is_empty() => format!("gpuguard_{name} {value}\n"),
        labels => format!("gpuguard_{name}{{{labels}}} {value}\n"),
    };
    format!(
        "# HELP gpuguard_{name} {help}\n# TYPE gpuguard_{name} {kind}\n{}",
        samples.iter().map(line).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::family;

    #[test]
    fn a_labels_value_stays_text() {
        let text = family("x", "Help.", vec![(vec![("user", "a\\b\"}\nc".into())], 1)]);
        assert!(text.ends_with(" gauge\ngpuguard_x{user=\"a\\\\b\\\"}\\nc\"} 1\n"), "{text}");
    }
}
