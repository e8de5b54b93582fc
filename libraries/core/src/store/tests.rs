use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;

use super::files::{Versioned, decode};
use gpuguard_root::record::FORMAT;

use super::*;
use crate::fixtures::{ALICE, job};
use crate::ids::Idx;
use crate::record::Step;

fn store_with_job_7() -> (tempfile::TempDir, Store, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let rules = Rules { owner: rustix::process::geteuid().as_raw(), ..STORE_RULES };
    let store = Store { root: directory.path().join("gpuguard"), rules };
    store.lock(ALICE).unwrap().put(&job(7, 1, &[5])).unwrap();
    let file = store.root.join("jobs/1000/7.json");
    (directory, store, file)
}

fn only_error(store: &Store) -> String {
    store.jobs_of(ALICE).unwrap().remove(0).unwrap_err().to_string()
}

#[test]
fn a_record_of_format_1_opens_whole() {
    let text = include_str!("format-1.json");
    let record: JobRecord = decode(text.as_bytes()).unwrap();
    let again = serde_json::to_value(Versioned { format: FORMAT, content: &record }).unwrap();
    let stored: serde_json::Value = serde_json::from_str(text).unwrap();
    for (field, value) in stored.as_object().unwrap() {
        assert_eq!(&again[field], value, "{field}");
    }
    let roots: gpuguard_root::record::Record = decode(again.to_string().as_bytes()).unwrap();
    assert_eq!((roots.supervisor, roots.cgroups), (record.supervisor, record.cgroups));
    assert_eq!(
        [&roots.gpus[0].devices[0].path, &roots.closed[0].path],
        ["/dev/nvidia1", "/dev/nvidia0"]
    );
}

#[test]
fn an_id_with_dots_and_brackets_is_one_job() {
    let (_directory, store, _) = store_with_job_7();
    let ids = ["123[4].server", "index", "7.json", "8.starting"]
        .map(|id| JobId::try_from(id.to_owned()).unwrap());
    let records = store.lock(ALICE).unwrap();
    for id in &ids {
        records.mark_starting(id).unwrap();
        records.put(&JobRecord { id: id.clone(), ..job(0, 2, &[]) }).unwrap();
    }
    let listing = store.listing(ALICE).unwrap();
    assert_eq!((listing.jobs.len(), listing.starting), (5, vec![]));
    records.retain(|id| *id == ids[0]).unwrap();
    assert_eq!(store.readable_jobs_of(ALICE).unwrap().pop().unwrap().id, ids[0]);
}

#[test]
fn damage_and_a_later_format_are_told_apart() {
    let (_directory, store, file) = store_with_job_7();
    std::fs::write(&file, r#"{"format":1,"id":"7""#).unwrap();
    assert!(only_error(&store).contains("it is damaged"));
    std::fs::write(&file, r#"{"format":2}"#).unwrap();
    assert!(only_error(&store).contains("it has format 2"));
    std::fs::write(&file, vec![b' '; (1 << 20) + 1]).unwrap();
    assert!(only_error(&store).contains("limit of 1048576 bytes"));
}

#[test]
fn a_record_that_others_could_have_written_or_moved_is_refused() {
    let (_directory, store, file) = store_with_job_7();
    assert_eq!(store.jobs_of(ALICE).unwrap(), [Ok(job(7, 1, &[5]))]);

    let moved = file.with_file_name("8.json");
    std::fs::rename(&file, &moved).unwrap();
    assert!(only_error(&store).contains("describes another job"));

    let outside = store.root.join("7.json");
    std::fs::rename(&moved, &outside).unwrap();
    std::os::unix::fs::symlink(&outside, &file).unwrap();
    assert!(only_error(&store).contains("cannot open"));

    std::fs::rename(&outside, &file).unwrap();
    std::fs::set_permissions(&file, Permissions::from_mode(0o664)).unwrap();
    assert!(only_error(&store).contains("writable by root alone"));
}

#[test]
fn concurrent_updates_are_all_kept() {
    let (_directory, store, _) = store_with_job_7();
    let add = |step: u32| {
        let step_record = Step { pid: step, gpus: IdxSet::new() };
        let records = store.lock(ALICE).unwrap();
        records
            .update(&7.into(), |job| drop(job.steps.insert(step.to_string(), step_record)))
            .unwrap();
    };
    std::thread::scope(|scope| (0..32).for_each(|step| drop(scope.spawn(move || add(step)))));
    assert_eq!(store.job(ALICE, &7.into()).unwrap().unwrap().steps.len(), 32);
}

#[test]
fn a_handover_is_used_once() {
    let (_directory, store, _) = store_with_job_7();
    let handover = Handover { gpus: [Idx(3)].into(), visible: "3".into(), ..Handover::default() };
    store.put_handover(&8.into(), &handover).unwrap();
    assert_eq!(store.take_handover(&8.into()), Ok(Some(handover)));
    assert_eq!(store.take_handover(&8.into()), Ok(None));
}

#[test]
fn the_newest_with_gpus_comes_first_whatever_became_of_the_index() {
    let (_directory, store, file) = store_with_job_7();
    for (id, started, gpus) in [(9, 20, &[0][..]), (10, 20, &[1]), (11, 30, &[]), (13, 5, &[])] {
        store.lock(ALICE).unwrap().put(&job(id, started, gpus)).unwrap();
    }
    let order =
        || crate::ids::comma_list(store.listing(ALICE).unwrap().jobs.iter().map(|job| &job.id));
    assert_eq!(order(), "10,9,7,11,13");
    store.lock(ALICE).unwrap().retain(|id| *id != 9.into()).unwrap();
    assert_eq!(order(), "10,7,11,13");
    std::fs::write(file.with_file_name(INDEX), "{").unwrap();
    assert_eq!(order(), "10,7,11,13");
}

#[test]
fn an_index_of_format_1_opens_whole() {
    let text = r#"{"format":1,"jobs":[["42",1798200000000,true,false]],"announcements":[{"job":"42","port":50000,"at_ms":1798200001000}]}"#;
    let content: listing::Index = decode(text.as_bytes()).unwrap();
    assert_eq!(serde_json::to_string(&Versioned { format: FORMAT, content }).unwrap(), text);
}

#[test]
fn the_last_job_takes_the_directory_with_it() {
    let (_directory, store, file) = store_with_job_7();
    let records = store.lock(ALICE).unwrap();
    records.mark_starting(&8.into()).unwrap();
    records.announce(&7.into(), 50000).unwrap();
    let listing = store.listing(ALICE).unwrap();
    assert_eq!(
        [50000, 1].map(|port| listing.announced_for(port, crate::record::now_ms())),
        [Some(&7.into()), None]
    );

    records.retain(|id| *id == 8.into()).unwrap();
    assert_eq!(store.listing(ALICE).unwrap().starting, [8.into()]);
    records.retain(|_| false).unwrap();
    assert!(!file.parent().unwrap().exists());
}

#[test]
fn a_saved_choice_is_for_one_run_of_one_job() {
    let choice = SavedChoice::of(&7.into(), 1, Some("0"));
    assert!(choice.is_job(&7.into(), 1) && choice.is_step("0"));
    assert!(!choice.is_job(&7.into(), 2) && !choice.is_job(&8.into(), 1) && !choice.is_step("1"));
    // Choices outlive upgrades.
    assert_eq!(format!("{choice:?}"), "SavedChoice { job: 245984215, step: 1727063839 }");
}

proptest! {
    #[test]
    fn any_name_survives_and_no_truncation_is_read(name in any::<String>(), cut in any::<prop::sample::Index>()) {
        let record = JobRecord { name: Some(name), ..job(7, 1, &[5]) };
        let text = serde_json::to_string(&Versioned { format: FORMAT, content: &record }).unwrap();
        prop_assert_eq!(decode::<JobRecord>(text.as_bytes()), Ok(record));
                prop_assert!(decode::<JobRecord>(&text.as_bytes()[..cut.index(text.len())]).is_err());
    }
}
