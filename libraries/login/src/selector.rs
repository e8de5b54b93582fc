//! What a user types to name a job: an id, a member of an array or of a heterogeneous job, or a
//! name, perhaps with `.STEP`.

use gpuguard_core::{Dialect, JobRecord, Named};

use crate::Refusal;

/// The variable by which a client names its job.
pub const VARIABLE: &str = "GPUGUARD_JOB";
pub const MAX_BYTES: usize = 1024;
const MAX_LISTED: usize = 20;

pub fn means_outside_jobs(typed: &str) -> bool {
    typed.trim().eq_ignore_ascii_case("none")
}

/// The jobs that `typed` names, and the step. A name may have dots, so the whole text comes first.
pub fn matches<'a, 't, J: Named>(
    jobs: &'a [J],
    typed: &'t str,
    dialect: &Dialect,
) -> (Vec<&'a J>, Option<&'t str>) {
    let whole = named(jobs, typed);
    let is_step = |step: &str| {
        dialect.named_steps.contains(&step)
            || step == dialect.login_step
            || step.parse::<u32>().is_ok()
    };
    match typed.trim().rsplit_once('.') {
        Some((job, step)) if whole.is_empty() && is_step(step) => {
            (named(jobs, job), Some(step).filter(|&step| step != dialect.login_step))
        }
        _ => (whole, None),
    }
}

/// The one job that `typed` names, and its step, which must be running. Where several match, those
/// that are over do not count: a resubmitted job may meet its ending predecessor.
pub fn select<'a>(
    jobs: &'a [JobRecord],
    typed: &str,
    dialect: &Dialect,
    is_over: impl Fn(&JobRecord) -> Result<bool, Refusal>,
) -> Result<(&'a JobRecord, Option<String>), Refusal> {
    let (mut found, step) = matches(jobs, typed, dialect);
    if found.len() > 1 {
        for job in std::mem::take(&mut found) {
            if !is_over(job)? {
                found.push(job);
            }
        }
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
    // Such as `12[3]` for `12[3].server`, and `12` or `12[]` for every member of that array.
    let begins = |job: &J, start: &str, then: char| {
        job.id().strip_prefix(start).is_some_and(|rest| rest.starts_with(then))
    };
    let ways: [&dyn Fn(&J) -> bool; 4] = [
        &|job| job.id() == word || job.member() == Some(word) || begins(job, word, '.'),
        &|job| begins(job, word.split("[]").next().unwrap_or(word), '['),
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
    use gpuguard_core::Step;
    use gpuguard_core::fixtures::{DIALECT, job};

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
        match select(&jobs(), typed, &DIALECT, |_| Ok(false)) {
            Ok((job, step)) => {
                format!("{}{}", job.id, step.map_or(String::new(), |s| format!(".{s}")))
            }
            Err(refusal) => refusal.reason(&DIALECT),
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
            "8.logins",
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
    fn an_id_may_have_dots_and_brackets() {
        let id = "123[4].server".to_owned().try_into().unwrap();
        let jobs = [JobRecord { id, ..job(1, 0, &[]) }];
        for typed in ["123[4].server", "123[4]", "123", "123[]", "123[].server"] {
            assert_eq!(matches(&jobs, typed, &DIALECT), (vec![&jobs[0]], None), "{typed}");
        }
        assert!(["12", "123[5]"].iter().all(|typed| matches(&jobs, typed, &DIALECT).0.is_empty()));
        assert_eq!(matches(&jobs, "123[4].server.0", &DIALECT), (vec![&jobs[0]], Some("0")));
    }

    #[test]
    fn a_job_that_is_over_makes_no_name_ambiguous() {
        let jobs = jobs();
        assert_eq!(
            select(&jobs, "sweep", &DIALECT, |job| Ok(job.id == 11.into())).unwrap().0.id,
            12.into()
        );
    }

    proptest! {
        #[test]
        fn any_name_finds_its_job_and_no_name_displaces_an_id(name in any::<String>()) {
            let jobs = [JobRecord { name: Some(name.clone()), ..job(1, 0, &[]) }, job(4_000_000, 0, &[])];
            prop_assert_eq!(matches(&jobs, &name, &DIALECT), (vec![&jobs[0]], None));
            prop_assert_eq!(matches(&jobs, "4000000", &DIALECT).0, [&jobs[1]]);
        }
    }
}
