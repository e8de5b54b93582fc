//! What a user types to name a job: an id, a member of an array or of a heterogeneous job, or a
//! name, perhaps with `.STEP`.

use super::Refusal;
use crate::record::JobRecord;

/// The variable by which a client names its job.
pub const VARIABLE: &str = "GPUGUARD_JOB";
pub const MAX_BYTES: usize = 1024;
const MAX_LISTED: usize = 20;

pub trait Named {
    fn id(&self) -> &str;
    /// `ARRAY_TASK` or `LEADER+OFFSET`.
    fn member(&self) -> Option<&str>;
    fn name(&self) -> Option<&str>;

    /// The user's text is in it: escape it.
    fn label(&self) -> String {
        let name = self.name().map(|name| format!("{name:.40}"));
        let details: Vec<&str> = self.member().into_iter().chain(name.as_deref()).collect();
        match details.is_empty() {
            true => self.id().to_owned(),
            false => format!("{} ({})", self.id(), details.join(" ")),
        }
    }
}

impl Named for JobRecord {
    fn id(&self) -> &str {
        self.id.as_str()
    }
    fn member(&self) -> Option<&str> {
        self.member.as_deref()
    }
    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

pub fn means_outside_jobs(typed: &str) -> bool {
    typed.trim().eq_ignore_ascii_case("none")
}

/// The jobs that `typed` names, and the step. A name may have dots, so the whole text comes first.
pub fn matches<'a, 't, J: Named>(jobs: &'a [J], typed: &'t str) -> (Vec<&'a J>, Option<&'t str>) {
    let whole = named(jobs, typed);
    let is_step = |step: &str| {
        ["batch", "interactive", "extern"].contains(&step) || step.parse::<u32>().is_ok()
    };
    match typed.trim().rsplit_once('.') {
        Some((job, step)) if whole.is_empty() && is_step(step) => {
            (named(jobs, job), Some(step).filter(|&step| step != "extern"))
        }
        _ => (whole, None),
    }
}

/// The one job that `typed` names, and its step, which must be running. Where several match, those
/// that are over do not count: a resubmitted job may meet its ending predecessor.
pub fn select<'a>(
    jobs: &'a [JobRecord],
    typed: &str,
    is_over: impl Fn(&JobRecord) -> bool,
) -> Result<(&'a JobRecord, Option<String>), Refusal> {
    let (mut found, step) = matches(jobs, typed);
    if found.len() > 1 {
        found.retain(|job| !is_over(job));
    }
    let wanted = typed.to_owned();
    match (found.as_slice(), step) {
        ([], _) => Err(Refusal::NotYours { wanted, own: list(jobs) }),
        ([job], Some(step)) if !job.steps.contains_key(step) => Err(Refusal::NoStep {
            job: job.id.clone(),
            step: step.to_owned(),
            running: abridged(job.steps.keys().cloned()),
        }),
        ([job], _) => Ok((job, step.map(str::to_owned))),
        _ => Err(Refusal::Ambiguous { wanted, matches: list(found) }),
    }
}

pub fn list<'a, J: Named + 'a>(jobs: impl IntoIterator<Item = &'a J>) -> String {
    abridged(jobs.into_iter().map(Named::label))
}

fn abridged(mut items: impl Iterator<Item = String>) -> String {
    let shown = items.by_ref().take(MAX_LISTED).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn named<'a, J: Named>(jobs: &'a [J], typed: &str) -> Vec<&'a J> {
    let word = typed.trim();
    let ways: [&dyn Fn(&J) -> bool; 3] = [
        &|job| job.id() == word || job.member() == Some(word),
        &|job| job.member().and_then(|member| member.split(['_', '+']).next()) == Some(word),
        &|job| job.name().is_some_and(|name| name.trim() == word),
    ];
    let mut found = ways.iter().map(|is_it| jobs.iter().filter(|job| is_it(job)).collect());
    found.find(|found: &Vec<&J>| !found.is_empty()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::job;
    use crate::record::Step;

    fn jobs() -> Vec<JobRecord> {
        let named = |id, member: &str, name: &str| JobRecord {
            member: Some(member.to_owned()).filter(|member| !member.is_empty()),
            name: Some(name.into()),
            steps: [("0".into(), Step { pid: 1, gpus: [].into() })].into(),
            ..job(id, 0, &[])
        };
        vec![
            named(7, "", "run.0"),
            named(8, "", "run"),
            named(9, "", "7"),
            named(11, "10_1", "sweep"),
            named(12, "10_2", "sweep"),
            named(21, "20+1", "train.sh"),
        ]
    }

    fn selected(typed: &str) -> String {
        match select(&jobs(), typed, |_| false) {
            Ok((job, step)) => {
                format!("{}{}", job.id, step.map_or(String::new(), |s| format!(".{s}")))
            }
            Err(refusal) => refusal.to_string(),
        }
    }

    #[test]
    fn each_form_names_its_job() {
        let typed = [
            "7",
            " 8 ",
            "10_2",
            "20+1",
            "20",
            "train.sh",
            "train.sh.0",
            "run.0",
            "8.0",
            "8.extern",
        ];
        assert_eq!(
            typed.map(selected),
            ["7", "8", "12", "21", "21", "21", "21.0", "7", "8.0", "8"]
        );
    }

    #[test]
    fn a_refusal_lists_what_there_is() {
        assert!(selected("sweep").contains("[11 (10_1 sweep), 12 (10_2 sweep)]"));
        assert!(selected("10").contains("[11 (10_1 sweep), 12 (10_2 sweep)]"));
        assert!(selected("Run").contains("yours: [7 (run.0), 8 (run), "));
        assert!(
            selected("8.5").contains(
                "job 8 has no step 5 on this node, so choose among its running steps: [0]"
            )
        );
        assert!(list(&vec![job(1, 0, &[]); 23]).ends_with("1 and 3 more"));
    }

    #[test]
    fn a_job_that_is_over_makes_no_name_ambiguous() {
        let jobs = jobs();
        assert_eq!(select(&jobs, "sweep", |job| job.id == 11.into()).unwrap().0.id, 12.into());
    }

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

        #[test]
        fn any_name_finds_its_job_and_no_name_displaces_an_id(name in any::<String>()) {
            let jobs = [JobRecord { name: Some(name.clone()), ..job(1, 0, &[]) }, job(4_000_000, 0, &[])];
            prop_assert_eq!(matches(&jobs, &name), (vec![&jobs[0]], None));
            prop_assert_eq!(matches(&jobs, "4000000").0, [&jobs[1]]);
        }
    }
}
