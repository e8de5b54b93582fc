//! Locates and reads the files that sshd consulted.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gpuguard_core::Account;

use super::{KeyError, Place, text};

pub const MAX_MIB: u64 = 4;
const MAX_BYTES: u64 = MAX_MIB << 20;

pub struct KeyFile {
    path: PathBuf,
    content: Vec<u8>,
}

impl KeyFile {
    /// A missing file, like the path `none`, has no lines.
    pub fn load(template: &str, account: &Account) -> Result<Self, KeyError> {
        let path =
            expand(template, account).ok_or_else(|| KeyError::BadPath(template.to_owned()))?;
        let content = if is_none(template) { Vec::new() } else { read(&path)? };
        Ok(Self { path, content })
    }

    pub fn lines(&self) -> impl Iterator<Item = (usize, &[u8])> {
        text::lines(&self.content)
    }

    pub fn place(&self, line: usize) -> Place {
        Place { path: self.path.clone(), line }
    }
}

pub fn is_none(template: &str) -> bool {
    template.eq_ignore_ascii_case("none")
}

pub fn expand(template: &str, account: &Account) -> Option<PathBuf> {
    let mut path = OsString::new();
    let mut chars = template.chars();
    while let Some(char) = chars.next() {
        match char {
            '%' => match chars.next()? {
                'h' => path.push(&account.home),
                'u' => path.push(&account.name),
                'U' => path.push(account.uid.to_string()),
                '%' => path.push("%"),
                _ => return None,
            },
            // Recent sshd expands wildcards. Taken literally they would hide the files it read.
            '*' | '?' | '[' | '\\' => return None,
            _ => path.push(char.encode_utf8(&mut [0; 4])),
        }
    }
    Some(account.home.join(path))
}

fn read(path: &Path) -> Result<Vec<u8>, KeyError> {
    let unreadable = |source| KeyError::Unreadable { path: path.to_owned(), source };
    // Opening a FIFO must not wait for a writer, nor a terminal become ours.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = match File::options().read(true).custom_flags(flags).open(path) {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        opened => opened.map_err(unreadable)?,
    };
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(KeyError::NotAFile(path.to_owned()));
    }
    if metadata.len() > MAX_BYTES {
        return Err(KeyError::TooLarge(path.to_owned()));
    }
    // The file can still grow, and stopping short could drop a restriction.
    let mut content = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut content).map_err(unreadable)?;
    if content.len() as u64 > MAX_BYTES {
        return Err(KeyError::TooLarge(path.to_owned()));
    }
    Ok(content)
}
