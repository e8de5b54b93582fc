//! What root makes of a child's requests. No row reaches a job, which the scenarios do.

#![cfg(test)]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use gpuguard_root::serve::{answer_all, pam_line_applies};
use gpuguard_root::sys::{Child, User};

const DONE: &str = r#"{"Report":{"Ok":"done"}}"#;
const EXEMPT: &str = r#"{"Exempt":true}"#;
const ENTER: &str = r#"{"Enter":{"job":"7","namespaces":true}}"#;

/// Gives the outcome, and then root's answers.
fn served(requests: &[&str]) -> String {
    let (roots, mut childs) = UnixStream::pair().unwrap();
    requests.iter().for_each(|line| writeln!(childs, "{line}").unwrap());
    childs.shutdown(std::net::Shutdown::Write).unwrap();
    let outcome = answer_all(User { uid: u32::MAX - 1, gid: 1, owns_groups: true }, &roots);
    roots.shutdown(std::net::Shutdown::Write).unwrap();
    let mut said =
        outcome.map_or_else(|error| error.0, |it| format!("{} {:?} ", it.exempt, it.confined));
    childs.read_to_string(&mut said).unwrap();
    said
}

#[test]
fn a_child_gains_nothing_by_asking_out_of_turn() {
    let check = |job: &str| format!(r#"{{"Check":{{"job":"{job}","seconds":1}}}}"#);
    for (requests, expected) in [
        (&[EXEMPT, DONE][..], "true None "),
        (&[r#"{"Exempt":false}"#, EXEMPT, DONE], "false None "),
        (&[&check("7"), EXEMPT, DONE], r#"false None {"Err":{"Stale":"7"}}"#),
        (&[ENTER, DONE], r#"false Some(false) {"Err":{"Stale":"7"}}"#),
        (&[&check("7"), ENTER, DONE], "false Some(false) "),
        (&[ENTER, ENTER, DONE], "a login is placed only once"),
        (&[&check("../0/7"), DONE], "cannot hear the login's own process: a job id is"),
        (&[EXEMPT], "the login's own process ended early"),
        (&[r#"{"Report":{"Err":"it stayed root"}}"#], "it stayed root"),
    ] {
        let said = served(requests);
        assert!(said.starts_with(expected), "{requests:?}: {said}");
    }
}

#[test]
fn a_pam_line_acts_in_its_own_service() {
    for (line, in_sshd, in_cron) in [
        ("", true, false),
        ("Service=CRON", false, true),
        ("service=cron service=sshd", true, false),
        ("service=*", true, true),
        ("Fence", true, true),
    ] {
        let words: Vec<String> = line.split_whitespace().map(Into::into).collect();
        assert_eq!(
            ["sshd", "cron"].map(|it| pam_line_applies(&words, it)),
            [in_sshd, in_cron],
            "{line}"
        );
    }
}

#[test]
fn a_child_that_is_stopped_is_given_up_on_and_ended() {
    use rustix::process::{Signal, getpid, kill_process};
    let child = Child::start(1, |_| kill_process(getpid(), Signal::STOP).unwrap()).unwrap();
    let mut socket = child.socket.try_clone().unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    drop(child);
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}
