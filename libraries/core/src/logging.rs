//! Where the `log` macros write.

use log::{Level, LevelFilter, Log, Metadata, Record};

/// Sends this program's lines to `sink`, each made printable. Later calls change nothing.
pub fn install(sink: fn(Level, &str)) {
    if log::max_level() == LevelFilter::Off
        && log::set_logger(Box::leak(Box::new(Sink(sink)))).is_ok()
    {
        log::set_max_level(LevelFilter::Debug);
    }
}

/// syslog's priority, for a line that belongs there.
pub fn priority(level: Level) -> Option<i32> {
    match level {
        Level::Error => Some(libc::LOG_ERR),
        Level::Warn => Some(libc::LOG_WARNING),
        Level::Info => Some(libc::LOG_INFO),
        Level::Debug | Level::Trace => None,
    }
}

struct Sink(fn(Level, &str));

impl Log for Sink {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().contains("gpuguard") || metadata.target().starts_with("adopt_helper")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            self.0(record.level(), &crate::text::printable(&record.args().to_string()));
        }
    }

    fn flush(&self) {}
}
