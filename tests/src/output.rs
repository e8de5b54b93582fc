//! What a command did.

use std::io::Write;
use std::process::{Command, Stdio};

#[derive(Debug, Clone, PartialEq)]
pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Standard output, from a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(
            self.status == 0,
            "status {}\n--- stdout\n{}--- stderr\n{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stdout.trim_end().to_owned()
    }

    /// The same, from a command that must also have kept standard error empty.
    #[track_caller]
    pub fn quiet(self) -> String {
        assert!(self.stderr.is_empty(), "{self:?}");
        self.ok()
    }

    /// Asserts that nothing ran, and that gpuguard said one line that has `words` in it.
    #[track_caller]
    pub fn refused(&self, words: &str) {
        // When PAM's session phase fails, sshd itself prints PAM's messages as output, and exits 254.
        let (messages, other) = if self.status == 254 {
            (&self.stdout, &self.stderr)
        } else {
            (&self.stderr, &self.stdout)
        };
        let said: Vec<&str> =
            messages.lines().filter(|line| line.starts_with("gpuguard: ")).collect();
        let is_refusal = self.status != 0
            && other.is_empty()
            && matches!(said[..], [line] if line.contains(words));
        assert!(is_refusal, "expected a refusal with {words:?}: {self:?}");
    }
}
