//! Running one of Slurm's programs with a deadline, so that nothing of ours can hang its caller.

use std::io::{self, Read};
use std::process::{Command, Stdio};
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

    let bytes =
        read_at_most(Until { reader, deadline: Instant::now() + patience }, MAX_OUTPUT_BYTES);
    if bytes.is_err() {
        // No wait: a program stuck in a GPU driver may never die.
        let _ = child.kill();
        for _ in 0..20 {
            if !matches!(child.try_wait(), Ok(None)) {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    let text = String::from_utf8_lossy(&bytes.cannot(&action)?).into_owned();
    let status = child.wait().cannot(&action)?;
    if !status.success() {
        let last_line = text.lines().next_back().unwrap_or_default();
        fail!("{program} failed ({status}): {last_line:.200}");
    }
    Ok(text)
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
            0 => Err(io::Error::new(io::ErrorKind::TimedOut, "it did not finish in time")),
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
        assert!(
            shell("echo a; exec sleep 600", 50).unwrap_err().0.contains("did not finish in time")
        );
    }
}
