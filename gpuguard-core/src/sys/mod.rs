//! The calls that need `unsafe`, each behind a safe function. No other module of the core has any.

pub mod bpf;
pub mod child;
pub mod passwd;
pub mod process;
pub mod syslog;
pub mod thread;

use std::io;

/// Turns the C convention of -1 and `errno` into a `Result`.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
