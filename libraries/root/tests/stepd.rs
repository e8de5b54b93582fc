//! The client of slurmstepd, against scripted answers. The scenarios run it against the real one.

#![cfg(test)]

use std::io::{ErrorKind, Read, Result, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use gpuguard_root::adopter::Adopter;
use gpuguard_root::slurm::{Address, Stepd};

const OLD: i32 = 42 << 8;
const NEW: i32 = 44 << 8;

type Request = fn(&mut Stepd) -> Result<String>;

/// Gives what the client sent after its greeting, and what it made of `answers`.
fn exchange(answers: &[i32], request: Request) -> (Vec<i32>, String) {
    let (ours, mut stepds) = UnixStream::pair().unwrap();
    answers.iter().for_each(|number| stepds.write_all(&number.to_ne_bytes()).unwrap());
    stepds.shutdown(std::net::Shutdown::Write).unwrap();
    let outcome = Stepd::greet(ours).and_then(|mut stepd| request(&mut stepd));
    let mut sent = Vec::new();
    stepds.read_to_end(&mut sent).unwrap();
    let sent = sent.as_chunks().0.iter().skip(1).map(|&bytes| i32::from_ne_bytes(bytes));
    (sent.collect(), outcome.unwrap_or_else(|error| error.to_string()))
}

#[test]
fn each_answer_is_read_and_an_impossible_one_is_an_error() {
    let state: Request = |stepd| Ok(stepd.is_running()?.to_string());
    let adopt: Request = |stepd| stepd.adopt(99).map(|()| "adopted".into());
    let x11: Request = |stepd| Ok(format!("{:?}", stepd.x11()?));
    let namespaces: Request = |stepd| Ok(stepd.namespaces()?.len().to_string());
    let rows: [(&[i32], Request, &[i32], &str); 13] = [
        (&[OLD, 2], state, &[5], "true"),
        (&[OLD, 3], state, &[5], "false"),
        (&[OLD], state, &[5], "failed to fill whole buffer"),
        (&[-1], state, &[], "slurmstepd does not speak this protocol version"),
        (&[OLD, 0], adopt, &[22, 99], "adopted"),
        (&[OLD, -1], adopt, &[22, 99], "slurmstepd refused the process"),
        (&[OLD, 0, 0], x11, &[23], "None"),
        (&[OLD, 12, 4, i32::from_ne_bytes(*b"/xa\0")], x11, &[23], r#"Some((12, Some("/xa")))"#),
        (&[OLD, 12, 4097], x11, &[23], "slurmstepd sent an impossible length"),
        (&[OLD, 0], namespaces, &[26], "0"),
        (&[OLD, 1], namespaces, &[26], "slurmstepd sent no descriptor"),
        (&[NEW, 0], namespaces, &[28], "0"),
        (&[NEW, -1], namespaces, &[28], "slurmstepd sent an impossible length"),
    ];
    for (answers, request, sent, outcome) in rows {
        assert_eq!(exchange(answers, request), (sent.into(), outcome.into()), "{answers:?}");
    }
}

#[test]
fn only_the_recorded_process_counts_as_there() {
    let directory = tempfile::tempdir().unwrap();
    let address = Address { pid: std::process::id() + 1, socket: directory.path().join("step") };
    let failure = || address.connect(Duration::from_secs(5)).err().unwrap().kind();
    assert_eq!(failure(), ErrorKind::NotFound);
    let stranger = UnixListener::bind(&address.socket).unwrap();
    assert_eq!(failure(), ErrorKind::NotFound);
    drop(stranger);
    assert_eq!(failure(), ErrorKind::NotFound);
}
