//! sshd's record of a login, authorized_keys, principals files and the sftp request.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    adopt_helper::keys::fuzz(bytes);
    let _ = adopt_helper::sftp::internal_sftp_arguments(OsStr::from_bytes(bytes));
});
