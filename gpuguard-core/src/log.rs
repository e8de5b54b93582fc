//! One small `tracing` subscriber for Slurm's log and for syslog.

use std::fmt::{Debug, Write};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Sends this program's events to `sink`, one printable line each. Later calls change nothing.
pub fn install(sink: fn(Level, &str)) {
    let _ = tracing::subscriber::set_global_default(Lines { sink });
}

/// Escapes whatever could end a line, steer a terminal or reorder the text around it.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => safe.push(c),
            _ => safe.extend(c.escape_debug()),
        }
    }
    safe
}

struct Lines {
    sink: fn(Level, &str),
}

struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line(String::new());
        event.record(&mut line);
        (self.sink)(*event.metadata().level(), &printable(line.0.trim_start()));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn control_characters_become_text_and_the_rest_stays() {
        assert_eq!(printable("a\nb\x1b[2J\u{9b}\u{202e}"), r"a\nb\u{1b}[2J\u{9b}\u{202e}");
        assert_eq!(printable("Zoë's \"模型\" $(x)"), "Zoë's \"模型\" $(x)");
    }
}
