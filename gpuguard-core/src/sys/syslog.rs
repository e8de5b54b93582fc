//! The authpriv log.

use std::ffi::{CStr, CString};

use tracing::Level;

/// Names this process's lines, which would otherwise carry the caller's choice of `argv[0]`.
/// It changes process-wide state, so a module inside another program must not call it.
pub fn set_name(name: &'static CStr) {
    // SAFETY: `openlog` keeps the pointer, and `name` lives as long as the process.
    unsafe { libc::openlog(name.as_ptr(), libc::LOG_PID, libc::LOG_AUTHPRIV) }
}

pub fn write(level: Level, line: &str) {
    let priority = match level {
        Level::ERROR => libc::LOG_ERR,
        Level::WARN => libc::LOG_WARNING,
        Level::INFO => libc::LOG_INFO,
        _ => return,
    };
    if let Ok(line) = CString::new(line) {
        // SAFETY: the format takes exactly the one C string that is passed.
        unsafe { libc::syslog(libc::LOG_AUTHPRIV | priority, c"%s".as_ptr(), line.as_ptr()) }
    }
}
