//! Finds the command that the login's key is restricted to.
//!
//! `ForceCommand` displaces a key's `command=` and a certificate's `force-command`, and sshd does
//! not pass the displaced one on. It only says which keys it accepted, so we look them up again.
//! Whatever leaves the answer in doubt is an error, because a wrong "none" hands out a shell.

#![forbid(unsafe_code)]

mod auth_info;
mod authorized_keys;
mod error;
mod files;
mod lookup;
mod options;
mod principals;
mod public_key;
#[cfg(test)]
mod tests;
mod text;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use gpuguard_core::{Account, Settings, Uid};
use ssh_key::public::{Ed25519PublicKey, KeyData};

use auth_info::Credential;
pub use error::{KeyError, Place};

/// The account being logged in to, and the files that sshd consults for it. Those are in its path
/// syntax: `%h`, `%u`, `%U` and `%%`, relative to the home directory, or `none`.
#[derive(Clone, Copy)]
pub struct Login<'a> {
    pub account: &'a Account,
    pub settings: &'a Settings,
}

#[derive(Debug, PartialEq)]
pub struct Restrictions {
    /// The command sshd would have forced. An empty one is still a restriction.
    pub command: Option<OsString>,
    /// ~/.ssh/rc must not run.
    pub no_user_rc: bool,
}

/// What the login's keys are restricted to, given the content of sshd's `ExposeAuthInfo` file.
///
/// Call this only after giving up root: it opens paths that the user controls.
pub fn restrictions(auth_info: &[u8], login: &Login) -> Result<Restrictions, KeyError> {
    let (mut command, mut no_user_rc) = (None, false);
    for credential in auth_info::parse(auth_info)? {
        let next = match &credential {
            Credential::Key(key) => lookup::key_limits(key, login)?,
            Credential::Certificate(cert) => lookup::certificate_limits(cert, login)?,
        };
        command = lookup::merge(command, next.command).ok_or(KeyError::KeysDisagree)?;
        no_user_rc |= next.no_user_rc;
    }
    Ok(Restrictions { command: command.map(OsString::from_vec), no_user_rc })
}

/// Runs every parser on `data`, without touching a file.
#[doc(hidden)]
pub fn fuzz(data: &[u8]) {
    let key = KeyData::Ed25519(Ed25519PublicKey([0; 32]));
    let _ = auth_info::parse(data);
    for (_, line) in text::lines(data) {
        let _ = authorized_keys::match_line(line, &key);
        let _ = principals::match_line(line, &["a".to_owned()]);
    }
    if let Ok(template) = str::from_utf8(data) {
        let (name, home) = (OsString::from_vec(data.to_vec()), "/".into());
        let account = Account { name, uid: Uid::ROOT, gid: 0, home, shell: "/".into() };
        let _ = files::expand(template, &account);
    }
}
