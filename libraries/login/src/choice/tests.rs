//! Each row is a node, what the client says, and the outcome.

use std::cell::RefCell;

use gpuguard_core::fixtures::{DIALECT, job};
use gpuguard_core::store::{Announcement, Entry};
use gpuguard_core::{Error, Step};
use gpuguard_root::job::Failure;

use super::*;

/// The jobs, best first, as `ID:TRAIT:TRAIT`. A job has GPUs and runs, unless a trait says otherwise.
struct Node<'a> {
    jobs: &'a str,
    traced: Option<&'a str>,
    passed_last: RefCell<Option<JobId>>,
}

impl Node<'_> {
    fn has(&self, id: &JobId, wanted: &str) -> bool {
        let mut jobs = self.jobs.split(' ').map(|job| job.split(':'));
        jobs.any(|mut words| words.next() == Some(id.as_str()) && words.any(|it| it == wanted))
    }

    fn whole(&self, id: u32) -> JobRecord {
        let has = |word| self.has(&id.into(), word);
        JobRecord {
            name: (!has("nameless")).then(|| if has("sweep") { "sweep" } else { "other" }.into()),
            member: has("part").then(|| "20+1".into()),
            spans_nodes: has("part") || has("wide"),
            steps: [("0".into(), Step { pid: 1, gpus: [].into() })].into(),
            ..job(id, 0, if has("cpu") { &[] } else { &[0] })
        }
    }
}

impl Jobs for Node<'_> {
    fn record(&self, id: &JobId) -> Result<Option<JobRecord>> {
        let whole = self.whole(id.as_str().parse().unwrap());
        if self.has(id, "damaged") { Err(Error("cut".into())) } else { Ok(Some(whole)) }
    }

    fn check(&self, id: &JobId) -> Result<(), Refusal> {
        let failures = [
            ("gone", Failure::Stale(id.clone())),
            ("suspended", Failure::Suspended(id.clone())),
            ("silent", Failure::NoAnswer(id.clone())),
        ];
        if let Some((_, failure)) = failures.into_iter().find(|(word, _)| self.has(id, word)) {
            return Err(failure.into());
        }
        self.passed_last.replace(Some(id.clone()));
        Ok(())
    }

    fn traced_caller(&self, _: Connection) -> Option<String> {
        self.traced.map(Into::into)
    }
}

fn outcome(jobs: &str, case: &str) -> String {
    let value = |key: &str| case.split(' ').find_map(|word| word.strip_prefix(key));
    let node = Node { jobs, traced: value("traced="), passed_last: RefCell::default() };
    let mut listing = Listing::default();
    for id in jobs.split(' ').filter_map(|job| job.split(':').next()?.parse::<u32>().ok()) {
        match node.has(&id.into(), "starting") {
            true => listing.starting.push(id.into()),
            false => listing.jobs.push(Entry::of(&node.whole(id))),
        }
    }
    let id = |text: &str| JobId::try_from(text.to_owned()).unwrap();
    listing.saved_choice = value("use=").map(|typed| match typed.split_once('.') {
        None if typed == "none" => SavedChoice::OUTSIDE_JOBS,
        None => SavedChoice::of(&id(typed), 0, None),
        Some((job, step)) => SavedChoice::of(&id(job), 0, Some(step)),
    });
    let announcement =
        value("announced=").map(|job| Announcement { job: id(job), port: 9, at_ms: 0 });
    listing.announcements.extend(announcement);
    let connection = value("traced=").and(Connection::parse("10.0.0.2 9 10.0.0.1 22"));
    let chooser = Chooser {
        listing: &listing,
        jobs: &node,
        hints: Hints { wanted: value("asks="), calling_job: value("from="), connection },
        dialect: &DIALECT,
        admits_without_job: value("admit").is_some(),
        may_wait: value("late").is_none(),
        now_ms: value("now=").map_or(0, |ms| ms.parse().unwrap()),
    };
    let kind = |refusal: Refusal| {
        let text = format!("{refusal:?}").replace("Failed(", "");
        text.split(['(', ' ']).next().unwrap().to_owned()
    };
    match chooser.choose() {
        Ok(Choice { job, step, why, .. }) => {
            let id = job.map(|job| job.id);
            assert!(id.is_none() || id == node.passed_last.take(), "root would refuse {id:?}");
            let step: String = step.iter().map(|step| format!(".{step}")).collect();
            format!("{}{step} {}", id.as_ref().map_or("outside", JobId::as_str), why.word_for_log())
        }
        Err(Miss::ForNow(refusal)) => format!("wait {}", kind(refusal)),
        Err(Miss::Final(refusal)) => kind(refusal),
    }
}

fn check(rows: &[(&str, &str, &str)]) {
    for (jobs, case, expected) in rows {
        assert_eq!(outcome(jobs, case), *expected, "jobs [{jobs}] and [{case}]");
    }
}

#[test]
fn with_no_hint_the_best_job_that_runs_is_chosen() {
    check(&[
        ("", "", "NoJob"),
        ("", "admit", "outside no-job"),
        ("7", "", "7 only-job"),
        ("8 7", "", "8 newest-with-gpus"),
        ("8:cpu 7:cpu", "", "8 newest"),
        ("9:gone 8:suspended 7", "", "7 newest-with-gpus"),
        ("8:damaged 7", "", "7 newest-with-gpus"),
        ("8:silent 7", "admit", "NoAnswer"),
        ("8:suspended 7:gone", "admit", "Suspended"),
        ("8:gone 7:damaged", "admit", "Damaged"),
        ("7:gone", "admit", "outside no-job"),
    ]);
}

#[test]
fn a_job_that_is_asked_for_is_the_only_one_that_will_do() {
    check(&[
        ("8 7", "asks=7 from=8 use=8", "7 asked"),
        ("8 7", "asks=7.0", "7.0 asked"),
        ("8 7", "asks=7.1", "NoStep"),
        ("8 7", "asks=6 admit", "NotYours"),
        ("8 7:gone", "asks=7 admit", "Stale"),
        ("8 7:damaged", "asks=sweep", "Damaged"),
        ("8:sweep 7:sweep", "asks=sweep", "Ambiguous"),
        ("8:sweep 7:sweep:gone", "asks=sweep", "8 asked"),
        ("8:sweep:suspended 7:sweep", "asks=sweep", "Ambiguous"),
        ("8:sweep:silent 7:sweep:silent", "asks=sweep", "NoAnswer"),
        ("7", "asks=none", "OnlyInJobs"),
        ("7", "asks=None admit", "outside asked"),
    ]);
}

#[test]
fn the_calling_job_comes_before_a_saved_choice_and_both_only_while_they_run() {
    check(&[
        ("9 8 7", "from=7 use=8", "7 calling-job"),
        ("9 8 7:gone", "from=7 use=8.0", "8.0 use"),
        ("9 8:suspended", "from=1 use=8", "9 newest-with-gpus"),
        ("9 8:silent", "from=8", "NoAnswer"),
        ("22 21:part", "from=20", "21 calling-job"),
        ("7", "use=none admit", "outside use"),
        ("7", "use=none", "7 only-job"),
    ]);
}

#[test]
fn a_connection_is_traced_only_where_a_job_may_have_made_it() {
    check(&[
        ("8 7:wide", "traced=7", "7 calling-job"),
        ("8 7", "traced=7", "8 newest-with-gpus"),
        ("7:wide", "traced=7", "7 only-job"),
        ("8 7", "traced=8 announced=7", "7 calling-job"),
        ("8 7", "traced=8 announced=7 now=120000", "8 newest-with-gpus"),
    ]);
}

#[test]
fn a_login_waits_only_for_a_job_that_could_be_its_own() {
    check(&[
        ("7:starting", "admit", "wait Starting"),
        ("7:starting", "late", "wait Starting"),
        ("7:starting", "admit late", "outside no-job"),
        ("8:starting 7", "", "7 only-job"),
        ("8:starting 7", "from=8", "wait Starting"),
        ("8:starting 7", "from=8 late", "7 only-job"),
        ("8:starting 7", "asks=8", "wait Starting"),
        ("8:starting 7", "asks=sweep", "wait NotYours"),
        ("7:nameless", "asks=sweep", "wait NotYours"),
        ("7:nameless", "asks=sweep now=15000", "NotYours"),
    ]);
}
