//! Hearing of a job's end, and of its reason, before the job's processes are signalled.
//!
//! No SPANK hook runs then. But slurmd finds a job's steps by the sockets in its spool, tells each
//! why the job ends, and waits for the answers before it sends SIGTERM. So this listens there as one
//! more step, which is not running and has no process. Slurm 22.05 to 26.05 number requests alike.

use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpuguard_core::sys::thread;
use gpuguard_core::{Context, End, Error, JobRecord, Result};
use gpuguard_root::sys::{peer_of, send};

use crate::extern_step;

/// Above every ordinary step's number, and below those of Slurm's special steps.
const STEP_ID: u32 = 0xffff_fff1;
const PAUSE: Duration = Duration::from_millis(100);

/// A return code and an errno.
const SUCCESS: [u8; 8] = [0; 8];
const SIGNAL: i32 = 4;
const STATE: i32 = 5;
const SUSPEND: i32 = 10;
const RESUME: i32 = 11;
const TASKS: i32 = 14;
const PROCESSES: i32 = 15;

/// It listens until it is dropped.
///
/// It belongs in the job's extern slurmstepd, and must outlive slurmd as a real step does. A slurmd
/// that starts and finds a job's socket dead takes the job for gone, and deletes its private /tmp.
pub struct EndListener {
    listener: UnixListener,
    path: PathBuf,
}

impl EndListener {
    /// slurmd waits while `on_end` runs, which may be several times. The first call says why
    /// the job ends, or `Unexplained` where Slurm gave no reason.
    pub fn start(job: &JobRecord, on_end: impl Fn(End) + Send + Sync + 'static) -> Result<Self> {
        Self::remove_socket(job);
        let path = socket_of(job).ok_or_else(|| Error(format!("job {} is not Slurm's", job.id)))?;
        let start = || {
            let started = Self { listener: UnixListener::bind(&path)?, path: path.clone() };
            // Any user's `scontrol listpids` asks every step, and fails if one does not answer.
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o777))?;
            let listener = started.listener.try_clone()?;
            thread::spawn(move || serve(&listener, Arc::new(on_end))).map(|()| started)
        };
        start().cannot_at("listen at", &path)
    }

    pub fn remove_socket(job: &JobRecord) {
        let _ = socket_of(job).map(std::fs::remove_file);
    }
}

impl Drop for EndListener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn socket_of(job: &JobRecord) -> Option<PathBuf> {
    Some(extern_step::socket_of(job)?.with_extension(STEP_ID.to_string()))
}

/// slurmd waits for an answer without a deadline, so each caller has a thread, as at a real step.
fn serve(listener: &UnixListener, on_end: Arc<dyn Fn(End) + Send + Sync>) {
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                let is_root = peer_of(&stream).is_ok_and(|(_, uid)| uid == 0);
                let on_end = is_root.then(|| Arc::clone(&on_end));
                let _ = thread::spawn(move || {
                    attend(&stream, |told| on_end.iter().for_each(|on_end| on_end(told)))
                });
            }
            // It has been shut down, and its queue is empty.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

/// The caller hangs up first. It may still be writing, and nss_slurm would let SIGPIPE kill its host.
fn attend(mut stream: &UnixStream, on_end: impl Fn(End)) {
    let _ = answer(stream, on_end);
    let _ = stream.shutdown(std::net::Shutdown::Write);
    let _ = io::copy(&mut stream, &mut io::sink());
}

/// Any other request gets no answer, which Slurm takes for a step that has just gone.
fn answer(stream: &UnixStream, on_end: impl Fn(End)) -> io::Result<()> {
    let number = || {
        let (mut input, mut bytes) = (stream, [0; 4]);
        input.read_exact(&mut bytes).map(|()| i32::from_ne_bytes(bytes))
    };
    let callers_version = number()?;
    send(stream, &callers_version.to_ne_bytes())?;
    loop {
        match number()? {
            STATE | TASKS | PROCESSES => send(stream, &[0; 4])?,
            SUSPEND | RESUME => return send(stream, &SUCCESS),
            SIGNAL => {
                meaning(number()?, number()?).into_iter().for_each(on_end);
                return send(stream, &SUCCESS);
            }
            _ => return Ok(()),
        }
    }
}

/// A signal that a user sends to a job has flags.
fn meaning(signal: i32, flags: i32) -> Option<End> {
    match (signal, flags) {
        (993, 0) => Some(End::Requeued),
        (994, 0) => Some(End::Preempted),
        (996, 0) => Some(End::TimeLimit),
        (998, 0) => Some(End::NodeFailure),
        (999, 0) => Some(End::Failed),
        // SIGCONT comes before every end, with a reason before it or none.
        (18, 0) => Some(End::Unexplained),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn exchange(request: &[i32]) -> (Vec<i32>, Option<End>) {
        let (mut slurmds, ours) = UnixStream::pair().unwrap();
        send(&slurmds, &Vec::from_iter(request.iter().flat_map(|it| it.to_ne_bytes()))).unwrap();
        slurmds.shutdown(std::net::Shutdown::Write).unwrap();
        let (told, mut reply) = (Cell::new(None), Vec::new());
        attend(&ours, |what| told.set(Some(what)));
        drop(ours);
        slurmds.read_to_end(&mut reply).unwrap();
        let numbers = reply.chunks(4).map(|bytes| i32::from_ne_bytes(bytes.try_into().unwrap()));
        (numbers.collect(), told.get())
    }

    #[test]
    fn it_is_a_step_that_is_not_running_and_has_no_owner() {
        assert_eq!(exchange(&[77, STATE]), (vec![77, 0], None));
        assert_eq!(exchange(&[77, TASKS, PROCESSES]), (vec![77, 0, 0], None));
        // A 0 for the owner would be root.
        assert_eq!(exchange(&[77, 20]), (vec![77], None));
    }

    #[test]
    fn a_caller_can_finish_a_request_that_gets_no_answer() {
        let (mut callers, ours) = UnixStream::pair().unwrap();
        std::thread::spawn(move || attend(&ours, drop));
        send(&callers, &[77_i32, 24].map(i32::to_ne_bytes).concat()).unwrap();
        assert_eq!(callers.read_to_end(&mut Vec::new()).unwrap(), 4);
        send(&callers, &vec![0; 1 << 20]).unwrap();
    }

    #[test]
    fn only_slurms_own_signals_are_an_end() {
        assert_eq!(exchange(&[77, SIGNAL, 996, 0, 0, 0]), (vec![77, 0, 0], Some(End::TimeLimit)));
        assert_eq!(exchange(&[77, SIGNAL, 18, 8, 0, 1000]), (vec![77, 0, 0], None));
        assert_eq!(exchange(&[77, SIGNAL, 10, 0, 0, 1000]), (vec![77, 0, 0], None));
    }
}
