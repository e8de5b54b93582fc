//! Fixtures: a home directory with key files, and a login to it.

mod certificates;
mod files;
mod plain_keys;
mod properties;

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;

const KEY_TYPES: [&str; 7] = ["ed25519", "rsa", "p256", "p384", "p521", "sk-ed25519", "sk-p256"];

type Outcome = Result<Option<OsString>, KeyError>;

/// `type base64` of the key or certificate with this label.
fn key(label: &str) -> &'static str {
    let mut entries = include_str!("keys.txt").lines().filter_map(|line| line.split_once(' '));
    entries.find(|entry| entry.0 == label).unwrap().1
}

fn account(name: &str, uid: u32, home: &Path) -> Account {
    Account { name: name.into(), uid: Uid(uid), gid: 0, home: home.into(), shell: "/bin/sh".into() }
}

fn forced(command: &str) -> Option<OsString> {
    Some(command.into())
}

struct Home {
    dir: TempDir,
    key_files: Vec<String>,
    principals_file: Option<&'static str>,
}

impl Home {
    fn new() -> Self {
        let key_files = vec!["keys".into(), "%h/keys2".into()];
        Self { dir: TempDir::new().unwrap(), key_files, principals_file: None }
    }

    /// Writes a file, with `<label>` standing for that key.
    fn with(mut self, name: &str, content: &str) -> Self {
        let parts = content.split(['<', '>']).enumerate();
        let content: String = parts.map(|(i, s)| if i % 2 == 1 { key(s) } else { s }).collect();
        fs::write(self.dir.path().join(name), content).unwrap();
        if name == "principals" {
            self.principals_file = Some("principals");
        }
        self
    }

    fn login(&self, label: &str) -> Outcome {
        self.login_with(format!("publickey {}\n", key(label)))
    }

    fn login_with(&self, auth_info: impl AsRef<[u8]>) -> Outcome {
        let mut settings = Settings::default();
        settings.authorized_keys_files.clone_from(&self.key_files);
        settings.trusted_user_ca_keys = Some("cas".into());
        settings.authorized_principals_file = self.principals_file.map(Into::into);
        let account = account("alice", 1000, self.dir.path());
        restrictions(auth_info.as_ref(), &Login { account: &account, settings: &settings })
            .map(|found| found.command)
    }
}

fn keys(content: &str) -> Home {
    Home::new().with("keys", content)
}

#[track_caller]
fn assert_refused(outcome: Outcome, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
    assert!(!message.starts_with(char::is_uppercase), "{message}");
    assert!(!message.ends_with('.') && !message.contains(char::is_control), "{message}");
}
