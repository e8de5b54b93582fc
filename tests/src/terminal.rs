//! A login with a terminal, which stays open while a scenario types into it and reads its screen.

use std::io::Write;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::Node;

/// A time limit takes minutes to come.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Terminal {
    ssh: Child,
    screen: NamedTempFile,
}

impl Terminal {
    /// `arguments` are ssh's, with the destination. It returns once a shell answers.
    pub fn open(node: &Node, arguments: &[&str]) -> Self {
        let (mut ssh, screen) = (node.client("ssh"), NamedTempFile::new().unwrap());
        ssh.arg("-tt").args(arguments).stdin(Stdio::piped());
        ssh.stdout(screen.as_file().try_clone().unwrap())
            .stderr(screen.as_file().try_clone().unwrap());
        let mut terminal = Self { ssh: ssh.spawn().unwrap(), screen };
        terminal.answer("true");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.ssh.stdin.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// What `command` prints, as one line.
    #[track_caller]
    pub fn answer(&mut self, command: &str) -> String {
        let before = self.screen().len();
        self.press(&format!("echo '<'{{$({command})}}'>'\n"));
        let answer = |screen: &str| {
            Some(screen[before..].split_once("<{")?.1.split_once("}>")?.0.to_owned())
        };
        self.wait(command, |terminal| answer(&terminal.screen()))
    }

    /// The lines that gpuguard has written so far, without its name.
    pub fn told(&self) -> Vec<String> {
        self.screen()
            .lines()
            .filter_map(|line| Some(line.split_once("gpuguard: ")?.1.into()))
            .collect()
    }

    #[track_caller]
    pub fn wait_until_told(&mut self, words: &str) -> String {
        self.wait(words, |terminal| terminal.told().into_iter().find(|line| line.contains(words)))
    }

    #[track_caller]
    pub fn wait_until_shown(&mut self, words: &str) {
        self.wait(words, |terminal| terminal.screen().find(words));
    }

    #[track_caller]
    pub fn told_by_the_end(mut self) -> Vec<String> {
        self.wait("the login's end", |terminal| terminal.ssh.try_wait().unwrap());
        self.told()
    }

    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.screen.path()).unwrap()).replace('\r', "")
    }

    #[track_caller]
    fn wait<T>(&mut self, what: &str, look: impl Fn(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let may_change = self.ssh.try_wait().unwrap().is_none() && Instant::now() < deadline;
            match look(self) {
                Some(found) => return found,
                None => assert!(may_change, "gave up waiting for {what}:\n{}", self.screen()),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // ssh's own way to hang up.
        let _ = self.ssh.stdin.as_ref().unwrap().write_all(b"\n~.");
        let _ = self.ssh.wait();
    }
}
