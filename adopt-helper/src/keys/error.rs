//! Why a login is refused. No message quotes a file's content.

use std::path::PathBuf;
use std::{fmt, io};

use super::files::MAX_MIB;

const CONFIG: &str = "/etc/gpuguard/gpuguard.toml";

/// One line of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub path: PathBuf,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} line {}", self.path.display(), self.line)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(
        "sshd's record of how you logged in is empty or incomplete, so ask the administrator to \
         check that ExposeAuthInfo is on and /tmp is not full"
    )]
    IncompleteAuthInfo,
    #[error(
        "gpuguard cannot decode the key or certificate you logged in with, so use another key or \
         ask the administrator to use PAM mode"
    )]
    UndecodableKey,
    #[error(
        "gpuguard cannot read where this key comes from (AuthorizedKeysCommand, for example), so \
         ask the administrator to list its file in `authorized_keys_files` in {CONFIG} or use PAM \
         mode"
    )]
    UnknownKey,
    #[error(
        "gpuguard cannot read where the trust in this certificate's authority comes from, so ask \
         the administrator to name its file in `trusted_user_ca_keys` in {CONFIG} or use PAM mode"
    )]
    UnknownAuthority,
    #[error(
        "gpuguard cannot read where this certificate's principals are allowed \
         (AuthorizedPrincipalsCommand, for example), so ask the administrator to name the file in \
         `authorized_principals_file` in {CONFIG} or use PAM mode"
    )]
    UnknownPrincipal,
    #[error("{0} applies to your key but gpuguard cannot parse it, so correct or remove that line")]
    BadLine(Place),
    #[error(
        "{0} and {1} both admit your key but disagree about its forced command, so make them \
         agree or remove one"
    )]
    LinesDisagree(Place, Place),
    #[error(
        "{0} forces a different command than your certificate does, so make them agree or use \
         another certificate"
    )]
    CertificateDisagrees(Place),
    #[error("the keys you logged in with force different commands, so use keys that agree")]
    KeysDisagree,
    #[error(
        "gpuguard cannot read {} to check your key's restrictions ({}), so make it readable by \
         your account or ask the administrator to", path.display(), source.kind()
    )]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{} is not a regular file, so remove it or replace it with one", .0.display())]
    NotAFile(PathBuf),
    #[error("{} is over gpuguard's limit of {MAX_MIB} MiB, so remove unused lines", .0.display())]
    TooLarge(PathBuf),
    #[error(
        "the path {0:?} has a wildcard or a token other than %h, %u, %U and %%, so ask the \
         administrator to spell it out in {CONFIG}"
    )]
    BadPath(String),
}
