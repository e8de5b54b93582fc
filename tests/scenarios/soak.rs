//! Adoptions racing job starts and cancels.

use gpuguard_lab::{Node, repository};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(a_thousand_adoptions).full_only()]
}

fn a_thousand_adoptions(node: &Node) {
    node.root("note_leftovers");
    let script = std::fs::read_to_string(repository().join("tests/guest/soak")).unwrap();
    node.root(&script);

    // Slurm's own variable in each batch script says what the job held: here IDX is the minor.
    let held = node.root("cat /run/lab/out/held");
    let seen = node.root("cat /run/lab/out/seen");
    let held: Vec<&str> = held.lines().collect();
    assert!(
        seen.lines().count() >= 1000 && held.len() >= 9,
        "{} adoptions in {} jobs",
        seen.lines().count(),
        held.len()
    );
    for adoption in seen.lines() {
        assert!(held.contains(&adoption), "a login had {adoption:?}, and the jobs had {held:?}");
    }
    let refusals = node.root("cat /run/lab/out/refused");
    let expected = [
        "is not one of your jobs",
        "is still starting",
        "is ending",
        "is no longer running",
        "was killed as it entered",
    ];
    assert!(!refusals.is_empty(), "no adoption raced a job's start or end");
    assert_eq!(
        refusals.lines().find(|line| !expected.iter().any(|words| line.contains(words))),
        None
    );

    node.end_jobs();
    node.root("! pgrep -fx 'sleep 7004'");
    node.root("await_no_new_leftovers");
}
