//! `gpuguard history`: who had which GPU, and when. docs/operating.md describes its JSON.

mod runs;

use std::collections::{BTreeMap, BTreeSet};

use gpuguard_core::{Account, Context, Result, Store, Uid, comma_list};
use gpuguard_guard::events::{ENTER, JOB_END, JOB_START, LOGIN, PAM};
use gpuguard_host::{output, sys, system};

use crate::journal::{self, Source, event, time_argument};
use runs::{End, Run, Runs};

const MAX_JOBS_NAMED: usize = 200;
const FIELDS: &[&str] = &[
    "EVENT",
    "JOB",
    "JOB_NAME",
    "UID",
    "STARTED_MS",
    "GPU_INDEX",
    "GPU_DEVICE",
    "GPU_UUID",
    "GPU_PCI",
    "ADMIN",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A GPU's IDX, device file, UUID or PCI address, also as the kernel's "PCI:0000:3b:00"
    #[arg(long)]
    gpu: Option<String>,
    /// A job's id
    #[arg(long)]
    job: Option<String>,
    /// A user's name or uid
    #[arg(long)]
    user: Option<String>,
    /// Only the jobs that ran at this time, such as "yesterday 14:00"
    #[arg(long, value_name = "TIME", value_parser = time_argument, conflicts_with_all = ["since", "until"])]
    at: Option<u64>,
    /// Only those that ran after this time
    #[arg(long, value_name = "TIME", value_parser = time_argument)]
    since: Option<u64>,
    /// Only those that ran before this time
    #[arg(long, value_name = "TIME", value_parser = time_argument)]
    until: Option<u64>,
    #[command(flatten)]
    source: Source,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// Each job is printed as its end is read, so that only those which overlap are in memory.
    pub fn run(self) -> Result<()> {
        let (mut names, mut count) = (BTreeMap::new(), 0);
        let jobs = match &self.job {
            Some(job) => Some([job.trim().to_owned()].into()),
            None => self.few_jobs()?,
        };
        if jobs.as_ref().is_none_or(|jobs| !jobs.is_empty()) {
            self.each_run(&self.matches(&jobs.unwrap_or_default())?, |mut run| {
                let name = names.entry(run.uid).or_insert_with(|| system::name_of(Uid(run.uid)));
                run.user.clone_from(name);
                let before = if count == 0 { "{\"jobs\": [" } else { "," };
                match self.json {
                    true => output::print(&format!(
                        "{before}\n{}",
                        serde_json::to_string(&run).cannot("encode a job")?
                    )),
                    false => print(&run),
                }
                count += 1;
                Ok(())
            })?;
        }
        match (self.json, count) {
            (true, 0) => output::print("{\"jobs\": []}\n"),
            (true, _) => output::print("\n]}\n"),
            (false, 0) => output::say("The journal has no such job."),
            (false, _) => {}
        }
        Ok(())
    }

    /// A login's event names no GPU. So for a question about a GPU and a time, a first reading finds
    /// the jobs, and spares the second every other job's logins.
    fn few_jobs(&self) -> Result<Option<BTreeSet<String>>> {
        if self.gpu.is_none() || self.at.or(self.since).or(self.until).is_none() {
            return Ok(None);
        }
        let mut jobs = BTreeSet::new();
        self.each_run(&self.matches(&BTreeSet::new())?[..1], |run| {
            jobs.extend((jobs.len() <= MAX_JOBS_NAMED).then_some(run.job));
            Ok(())
        })?;
        Ok((jobs.len() <= MAX_JOBS_NAMED).then_some(jobs))
    }

    fn each_run(
        &self,
        matches: &[Vec<String>],
        mut visit: impl FnMut(Run) -> Result<()>,
    ) -> Result<()> {
        let since = self.at.or(self.since).unwrap_or(0);
        // A time is given to the second.
        let until = self.at.or(self.until).map_or(u64::MAX, |ms| ms.saturating_add(999));
        let is_in_time =
            |run: &Run| run.started_ms <= until && run.ended_ms.is_none_or(|ended| ended >= since);
        let mut runs = Runs::new(|boot| self.source.last_ms_of(boot));
        self.source.read(&[journal::only_fields(FIELDS)], matches, |entry| {
            runs.take_in(&entry).into_iter().filter(is_in_time).try_for_each(&mut visit)
        })?;
        let unended = runs.finish(|run| self.source.is_this_node() && !is_running_here(run));
        unended.into_iter().filter(is_in_time).try_for_each(visit)
    }

    /// For the jobs' own events, and then for their logins. With no `jobs` it is for all.
    fn matches(&self, jobs: &BTreeSet<String>) -> Result<[Vec<String>; 3]> {
        let uid = |user: &String| {
            user.parse().map(Uid).or_else(|_| Account::by_name(user).map(|it| it.uid))
        };
        let mut whose: Vec<String> = jobs.iter().map(|job| format!("GPUGUARD_JOB={job}")).collect();
        whose.extend(
            self.user.as_ref().map(uid).transpose()?.map(|uid| format!("GPUGUARD_UID={uid}")),
        );
        let gpu = self.gpu.iter().map(|typed| format!("GPUGUARD_GPU={}", gpu_name(typed)));
        let own = [event(JOB_START), event(JOB_END)].into_iter().chain(whose.clone());
        Ok([
            own.chain(gpu).collect(),
            [event(LOGIN), event(ENTER)].into_iter().chain(whose).collect(),
            // In audit mode a login enters no job, and has only PAM's line.
            vec![event(PAM)],
        ])
    }
}

/// As the events have it. The kernel leaves out a PCI function, and nvidia-smi has a longer domain.
fn gpu_name(typed: &str) -> String {
    let name = typed.trim().to_lowercase();
    let address = name.trim_start_matches("pci:");
    let function = if address.contains('.') { "" } else { ".0" };
    match address.split(':').collect::<Vec<_>>()[..] {
        [bus, device] => format!("0000:{bus}:{device}{function}"),
        [domain, bus, device] => {
            format!("{:0>4}:{bus}:{device}{function}", domain.trim_start_matches('0'))
        }
        _ => name,
    }
}

fn is_running_here(run: &Run) -> bool {
    let record =
        run.job.clone().try_into().and_then(|id| Store::of_this_node().job(Uid(run.uid), &id));
    // Only root and the job's owner can tell.
    record.map_or(true, |record| record.is_some_and(|record| record.started_ms == run.started_ms))
}

fn print(run: &Run) {
    let name: String = run.name.iter().map(|name| format!(" \"{name}\"")).collect();
    let ended = run.ended_ms.map(sys::local_time).unwrap_or_default();
    let end = match run.end {
        End::Recorded => format!("to {ended}"),
        End::Lost if ended.is_empty() => "until an end that was lost".into(),
        End::Lost => format!("until an end that was lost, as in a crash, by {ended}"),
        End::NotYet => "and still running".into(),
    };
    let (job, user, node, started) =
        (&run.job, &run.user, &run.node, sys::local_time(run.started_ms));
    output::say(&format!("Job {job}{name} of {user} on {node}, from {started} {end}"));
    for gpu in &run.gpus {
        let known = [&gpu.device, &gpu.uuid, &gpu.pci].into_iter().flatten();
        output::say(&format!("  GPU {}: {}", gpu.idx, comma_list(known).replace(',', "  ")));
    }
    for login in &run.logins {
        let admin = login.admin.iter().map(|admin| format!(", by {admin} with gpuguard enter"));
        let (at, whose) = (sys::local_time(login.at_ms), admin.collect::<String>());
        output::say(&format!("  Login at {at}, pid {}{whose}", login.pid));
    }
}

#[cfg(test)]
mod tests {
    use super::gpu_name;

    #[test]
    fn a_gpu_is_found_by_each_way_of_writing_it() {
        let typed = ["PCI:0000:3B:00", "00000000:3B:00.0", "3b:00.0", " 0000:3b:00.0 "];
        assert_eq!(typed.map(gpu_name), ["0000:3b:00.0"; 4]);
        assert_eq!(["3", "GPU-5C", "/dev/nvidia3"].map(gpu_name), ["3", "gpu-5c", "/dev/nvidia3"]);
    }
}
