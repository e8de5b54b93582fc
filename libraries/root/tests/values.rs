//! Job ids, cgroups and the probe of a device file.

#![cfg(test)]

use gpuguard_root::cgroup::Cgroup;
use gpuguard_root::job::is_closed;
use gpuguard_root::record::JobId;
use proptest::prelude::*;

#[test]
fn a_job_id_is_any_schedulers_and_is_one_plain_file_name() {
    let is_taken = |text: &str| JobId::try_from(text.to_owned()).is_ok();
    assert!(
        ["7", "123[4].server", "9.pbs-01.example.org", &"7".repeat(200)].into_iter().all(is_taken)
    );
    for odd in ["", ".", "..", ".index", "-f", "7/8", "7 8", "7\n", "7\0", "é", &"7".repeat(201)] {
        assert!(!is_taken(odd), "{odd:?}");
    }
}

#[test]
fn only_a_missing_file_passes_for_a_denied_one() {
    let closed =
        ["/dev/no-such-gpu", "/dev/null", "/dev/null/below"].map(|it| is_closed(it.as_ref()));
    assert_eq!(closed, [true, false, false]);
}

proptest! {
    #[test]
    fn a_cgroup_holds_those_below_it_in_its_own_hierarchy(path in "(/[a-z:_]{1,6}){1,3}") {
        let job = Cgroup::new("freezer", &path);
        let holds = |line: String| job.holds(&Cgroup::parse_all(&format!("junk\n{line}\n")));
        let (itself, below) = (format!("4:freezer:{path}"), format!("4:freezer:{path}/task"));
        let (beside, elsewhere) = (format!("4:freezer:{path}7"), format!("0::{path}"));
        prop_assert_eq!([itself, below, beside, elsewhere].map(holds), [true, true, false, false]);
    }
}
