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

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn control_characters_become_text_and_the_rest_stays() {
        assert_eq!(printable("a\nb\x1b[2J\u{9b}\u{202e}"), r"a\nb\u{1b}[2J\u{9b}\u{202e}");
        assert_eq!(printable("Zoë's \"模型\" $(x)"), "Zoë's \"模型\" $(x)");
    }
}
