//! Running a program with a deadline, so that nothing of ours can hang its caller.

use std::io::{self, PipeReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use gpuguard_core::{Context, Result, fail};

const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// What a successful run printed on standard output. Warnings go to the other stream.
pub fn output(command: Command, patience: Duration) -> Result<String> {
    both_streams(command, patience).map(|[stdout, _]| stdout)
}

/// Standard output and standard error of a successful run.
pub fn both_streams(mut command: Command, patience: Duration) -> Result<[String; 2]> {
    let program = command.get_program().display().to_string();
    let action = format!("run {program}");
    // It fails only without /proc, as in an image that is being built, where no daemon is our host.
    let _ = crate::sys::leave_nothing_open(&mut command);
    let ((stdout, its_stdout), (stderr, its_stderr)) =
        (io::pipe().cannot(&action)?, io::pipe().cannot(&action)?);
    command.stdin(Stdio::null()).stdout(its_stdout).stderr(its_stderr);
    let mut child = command.spawn().cannot(&action)?;
    // The command holds the pipes' other ends, which would keep them from ever closing.
    drop(command);

    let deadline = Instant::now() + patience;
    let finished = read_both([stdout, stderr], deadline)
        .and_then(|bytes| Ok((bytes, wait_until(&mut child, deadline)?)));
    if finished.is_err() {
        // Only a short wait: a program stuck in a GPU driver may never die.
        let _ = child.kill();
        let _ = wait_until(&mut child, Instant::now() + Duration::from_millis(200));
    }
    let (bytes, status) = finished.cannot(&action)?;
    let [stdout, stderr] = bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if !status.success() {
        // The last line alone is often only a pointer to a log.
        let lines: Vec<&str> = stdout.lines().chain(stderr.lines()).collect();
        let ending = lines[lines.len().saturating_sub(2)..].join(" ");
        fail!("{program} failed ({status}): {ending:.400}");
    }
    Ok([stdout, stderr])
}

fn read_both(pipes: [PipeReader; 2], deadline: Instant) -> io::Result<[Vec<u8>; 2]> {
    let (mut open, mut printed) = (vec![0, 1], [Vec::new(), Vec::new()]);
    let mut buffer = vec![0; 1 << 16];
    while !open.is_empty() {
        let left = deadline.checked_duration_since(Instant::now()).ok_or_else(too_late)?;
        let mut polled: Vec<_> =
            open.iter().map(|&stream| PollFd::new(&pipes[stream], PollFlags::IN)).collect();
        match poll(&mut polled, Some(&Timespec::try_from(left).map_err(io::Error::other)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        if let Some(ready) = polled.iter().position(|pipe| !pipe.revents().is_empty()) {
            let stream = open[ready];
            match (&pipes[stream]).read(&mut buffer)? {
                0 => drop(open.remove(ready)),
                count => printed[stream].extend(&buffer[..count]),
            }
            if printed[stream].len() > MAX_OUTPUT_BYTES {
                return Err(io::Error::other(format!("it printed over {MAX_OUTPUT_BYTES} bytes")));
            }
        }
    }
    Ok(printed)
}

/// A child that has closed its streams is nearly always gone at the first look or the second.
fn wait_until(child: &mut Child, deadline: Instant) -> io::Result<ExitStatus> {
    let mut pause = Duration::from_millis(1);
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(status),
            None if Instant::now() > deadline => return Err(too_late()),
            None => std::thread::sleep(pause),
        }
        pause = (2 * pause).min(Duration::from_millis(100));
    }
}

fn too_late() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it did not finish in time")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, patience_ms: u64) -> Result<String> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        output(command, Duration::from_millis(patience_ms))
    }

    #[test]
    fn output_counts_only_from_a_run_that_succeeded_in_time() {
        assert_eq!(shell("seq 99999 >&2; echo a; echo b >&2", 60_000).unwrap(), "a\n");
        assert!(shell("echo why >&2; exit 3", 60_000).unwrap_err().0.ends_with("3): why"));
        for hangs in ["echo a; exec sleep 600", "exec sleep 600 >&- 2>&-"] {
            assert!(shell(hangs, 50).unwrap_err().0.contains("did not finish in time"));
        }
    }
}
