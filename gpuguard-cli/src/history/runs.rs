//! From events in their order to the runs of jobs, each with its logins.

use std::collections::BTreeMap;

use gpuguard_guard::events::{ENTER, JOB_END, JOB_START, LOGIN};
use serde::Serialize;

use crate::journal::Entry;

#[derive(Debug, Serialize)]
pub struct Run {
    pub node: String,
    pub job: String,
    pub name: Option<String>,
    pub uid: u32,
    pub user: String,
    pub started_ms: u64,
    /// For an end that was lost, the latest that it can have been.
    pub ended_ms: Option<u64>,
    pub end: End,
    pub gpus: Vec<Gpu>,
    pub logins: Vec<Login>,
    #[serde(skip)]
    boot: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    Recorded,
    Lost,
    NotYet,
}

#[derive(Debug, Serialize)]
pub struct Gpu {
    pub idx: u32,
    pub device: Option<String>,
    pub uuid: Option<String>,
    pub pci: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Login {
    pub at_ms: u64,
    pub pid: u32,
    pub admin: Option<String>,
}

pub struct Runs<F> {
    /// Each node's boot, and its runs that have not ended, by job.
    nodes: BTreeMap<String, (String, BTreeMap<String, Run>)>,
    last_ms_of_boot: F,
}

impl<F: Fn(&str) -> Option<u64>> Runs<F> {
    pub fn new(last_ms_of_boot: F) -> Self {
        Self { nodes: BTreeMap::new(), last_ms_of_boot }
    }

    /// Gives the runs that are over by this entry.
    pub fn take_in(&mut self, entry: &Entry) -> Vec<Run> {
        let (boot, open) = self.nodes.entry(entry.field("_HOSTNAME").into()).or_default();
        let mut over = Vec::new();
        if boot != entry.field("_BOOT_ID") {
            let last_ms = (!open.is_empty()).then(|| (self.last_ms_of_boot)(boot)).flatten();
            over.extend(std::mem::take(open).into_values().map(|run| run.lost(last_ms)));
            *boot = entry.field("_BOOT_ID").into();
        }
        let would_enter = entry
            .login_line()
            .filter(|line| line.outcome == "would-admit")
            .and_then(|line| line.job);
        let (event, job) =
            would_enter.map_or((entry.own("EVENT"), entry.own("JOB")), |job| (LOGIN, job));
        match event {
            JOB_START | JOB_END => {
                let mut run = Run::of(entry);
                match open.remove(job) {
                    Some(same) if same.started_ms == run.started_ms => run.logins = same.logins,
                    earlier => over.extend(earlier.map(|it| it.lost(Some(run.started_ms)))),
                }
                match event {
                    JOB_START => drop(open.insert(job.into(), run)),
                    _ => {
                        over.push(Run { ended_ms: Some(entry.at_ms()), end: End::Recorded, ..run })
                    }
                }
            }
            LOGIN | ENTER => open.get_mut(job).into_iter().for_each(|run| {
                let pid = entry.field("_PID").parse().unwrap_or(0);
                let admin = known(entry.own("ADMIN"));
                run.logins.push(Login { at_ms: entry.at_ms(), pid, admin });
            }),
            _ => {}
        }
        over
    }

    /// The runs whose end was not read. `is_gone` tells those that are certainly over.
    pub fn finish(self, is_gone: impl Fn(&Run) -> bool) -> Vec<Run> {
        let settle = |run: Run| match is_gone(&run).then(|| (self.last_ms_of_boot)(&run.boot)) {
            Some(last_ms) => run.lost(last_ms),
            None => run,
        };
        let mut runs: Vec<Run> =
            self.nodes.into_values().flat_map(|(_, open)| open.into_values()).map(settle).collect();
        runs.sort_by_key(|run| run.started_ms);
        runs
    }
}

impl Run {
    fn of(entry: &Entry) -> Self {
        let part = |name: &str, place: usize| entry.own(name).split(',').nth(place).and_then(known);
        let gpu = |(place, idx): (usize, &str)| {
            let [device, uuid, pci] =
                ["GPU_DEVICE", "GPU_UUID", "GPU_PCI"].map(|name| part(name, place));
            Some(Gpu { idx: idx.parse().ok()?, device, uuid, pci })
        };
        Self {
            node: entry.field("_HOSTNAME").into(),
            job: entry.own("JOB").into(),
            name: known(entry.own("JOB_NAME")),
            uid: entry.own("UID").parse().unwrap_or(u32::MAX),
            user: String::new(),
            started_ms: entry.own("STARTED_MS").parse().unwrap_or(entry.at_ms()),
            ended_ms: None,
            end: End::NotYet,
            gpus: entry.own("GPU_INDEX").split(',').enumerate().filter_map(gpu).collect(),
            logins: Vec::new(),
            boot: entry.field("_BOOT_ID").into(),
        }
    }

    fn lost(self, ended_ms: Option<u64>) -> Self {
        Self { ended_ms, end: End::Lost, ..self }
    }
}

fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event is `NODE BOOT EVENT JOB STARTED`, and they are a second apart.
    fn summary(events: &[&str]) -> Vec<String> {
        let mut runs = Runs::new(|_| Some(77));
        let mut over = Vec::new();
        for (second, event) in events.iter().enumerate() {
            let names =
                ["_HOSTNAME", "_BOOT_ID", "GPUGUARD_EVENT", "GPUGUARD_JOB", "GPUGUARD_STARTED_MS"];
            let at = ("__REALTIME_TIMESTAMP", format!("{second}000000"));
            let fields = names.into_iter().zip(event.split(' ').map(str::to_owned)).chain([at]);
            over.extend(runs.take_in(&Entry::of(fields)));
        }
        over.extend(runs.finish(|run| run.job == "gone"));
        over.iter()
            .map(|it| {
                format!("{} {} {:?} {:?} {}", it.node, it.job, it.end, it.ended_ms, it.logins.len())
            })
            .collect()
    }

    #[test]
    fn each_run_gets_its_own_logins_and_end() {
        let events = [
            "a 1 job-start 7 0",
            "b 2 job-start 7 0",
            "a 1 login 7",
            "a 1 job-start 7 0",
            "a 1 job-end 7 0",
            "a 1 login 7",
        ];
        assert_eq!(summary(&events), ["a 7 Recorded Some(4000) 1", "b 7 NotYet None 0"]);
    }

    #[test]
    fn a_reboot_a_requeue_or_a_missing_record_shows_a_lost_end() {
        let events =
            ["a 1 job-start 7 0", "a 2 job-start 8 1", "a 2 job-start 8 2", "a 2 job-start gone 3"];
        let expected = [
            "a 7 Lost Some(77) 0",
            "a 8 Lost Some(2) 0",
            "a 8 NotYet None 0",
            "a gone Lost Some(77) 0",
        ];
        assert_eq!(summary(&events), expected);
    }
}
