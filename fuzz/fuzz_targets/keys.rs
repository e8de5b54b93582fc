//! sshd's record of a login, authorized_keys and principals files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| adopt_helper::keys::fuzz(bytes));
