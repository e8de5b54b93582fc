//! Bytes to text, and text that is safe to show.

use crate::error::Result;
use crate::fail;

/// For a file that must be UTF-8.
pub fn exact(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).or_else(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        fail!("line {line} is in another encoding; save the file as UTF-8")
    })
}

pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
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

/// A length of time as people say it, to the nearest minute.
pub fn span(ms: u64) -> String {
    let minutes = ms.saturating_add(30_000) / 60_000;
    let parts = [(minutes / 1440, "day"), (minutes / 60 % 24, "hour"), (minutes % 60, "minute")];
    let largest_two = parts.into_iter().skip_while(|&(count, _)| count == 0).take(2);
    let words: Vec<String> = largest_two
        .filter(|&(count, _)| count > 0)
        .map(|(count, unit)| format!("{count} {unit}{}", if count == 1 { "" } else { "s" }))
        .collect();
    if words.is_empty() { "under a minute".into() } else { words.join(" ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_has_its_two_largest_units() {
        assert_eq!(
            [29, 30, 298, 3600, 7860, 90_300].map(|seconds| span(seconds * 1000)),
            [
                "under a minute",
                "1 minute",
                "5 minutes",
                "1 hour",
                "2 hours 11 minutes",
                "1 day 1 hour"
            ]
        );
    }

    #[test]
    fn control_characters_become_text_and_the_rest_stays() {
        assert_eq!(printable("a\nb\x1b[2J\u{9b}\u{202e}"), r"a\nb\u{1b}[2J\u{9b}\u{202e}");
        assert_eq!(printable("Zoë's \"模型\" $(x)"), "Zoë's \"模型\" $(x)");
    }
}
