//! sshd's built-in sftp server is no program, so under ForceCommand the separate one stands in.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The server's arguments, if `command` asks for the built-in one. They are split at blanks, and
/// no shell sees them.
pub fn internal_sftp_arguments(command: &OsStr) -> Option<Vec<OsString>> {
    let mut words = command.as_bytes().split(|byte| b" \t".contains(byte)).map(OsStr::from_bytes);
    words.next().filter(|&first| first == "internal-sftp")?;
    Some(words.filter(|word| !word.is_empty()).map(OsStr::to_owned).collect())
}

/// Nothing tells a subsystem from a command with the same text, so the server is known by its name.
pub fn is_sftp(command: &OsStr) -> bool {
    let program = command.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    program == b"internal-sftp" || program.ends_with(b"/sftp-server")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_is_known_by_its_first_word(words in prop::collection::vec("[!-~]{1,8}", 0..4), gap in "[ \t]{1,2}") {
            let split = |first: &str| internal_sftp_arguments(format!("{first}{gap}{}", words.join(&gap)).as_ref());
            prop_assert_eq!(split("internal-sftp"), Some(words.iter().map(Into::into).collect()));
            prop_assert_eq!(split("internal-sftpd"), None);
        }
    }
}
