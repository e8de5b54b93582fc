//! Running one of Slurm's programs with a deadline, so that nothing of ours can hang its caller.

use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Context, Result};
use crate::fail;
use crate::trusted::read_at_most;

const MAX_OUTPUT_BYTES: u64 = 16 << 20;

/// All that a successful run printed, on either stream.
pub fn output(mut command: Command, patience: Duration) -> Result<String> {
    let program = command.get_program().display().to_string();
    let action = format!("run {program}");
    let (reader, writer) = io::pipe().cannot(&action)?;
    command.stdin(Stdio::null()).stderr(writer.try_clone().cannot(&action)?).stdout(writer);
    let mut child = command.spawn().cannot(&action)?;
    // The command holds the pipe's other end, which would keep it from ever closing.
    drop(command);

    let deadline = Instant::now() + patience;
    let finished = read_at_most(Until { reader, deadline }, MAX_OUTPUT_BYTES)
        .and_then(|bytes| Ok((bytes, wait_until(&mut child, deadline)?)));
    if finished.is_err() {
        // Only a short wait: a program stuck in a GPU driver may never die.
        let _ = child.kill();
        let _ = wait_until(&mut child, Instant::now() + Duration::from_millis(200));
    }
    let (bytes, status) = finished.cannot(&action)?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if !status.success() {
        let last_line = text.lines().next_back().unwrap_or_default();
        fail!("{program} failed ({status}): {last_line:.200}");
    }
    Ok(text)
}

/// One of Slurm's commands from beside a daemon, so that the release matches and PATH plays no part.
pub fn beside(daemon: &Path, name: &str) -> Command {
    Command::new(daemon.ancestors().nth(2).unwrap_or(Path::new("/usr")).join("bin").join(name))
}

fn wait_until(child: &mut Child, deadline: Instant) -> io::Result<ExitStatus> {
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(status),
            None if Instant::now() > deadline => return Err(too_late()),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

fn too_late() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it did not finish in time")
}

struct Until {
    reader: io::PipeReader,
    deadline: Instant,
}

impl Read for Until {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = Timespec::try_from(self.deadline.saturating_duration_since(Instant::now()));
        match poll(
            &mut [PollFd::new(&self.reader, PollFlags::IN)],
            Some(&left.map_err(io::Error::other)?),
        )? {
            0 => Err(too_late()),
            _ => self.reader.read(buffer),
        }
    }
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
        assert_eq!(shell("echo a; echo b >&2", 60_000).unwrap(), "a\nb\n");
        assert!(shell("echo why; exit 3", 60_000).unwrap_err().0.ends_with("3): why"));
        for hangs in ["echo a; exec sleep 600", "exec sleep 600 >&- 2>&-"] {
            assert!(shell(hangs, 50).unwrap_err().0.contains("did not finish in time"));
        }
    }
}
