//! Lines and words as sshd sees them: bytes, with only space and tab as blanks.

pub fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

pub fn skip_blanks(text: &[u8]) -> &[u8] {
    split_at_first(text, |byte| !is_blank(byte)).1
}

/// The first word, and what follows the blanks after it.
pub fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = split_at_first(text, is_blank);
    (word, skip_blanks(rest))
}

/// Splits in front of the first byte that `stop` accepts, or at the end.
pub fn split_at_first(text: &[u8], stop: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(stop).unwrap_or(text.len()))
}

/// The lines that are neither empty nor comments, numbered from 1, without leading blanks.
pub fn lines(content: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    // sshd holds a line in a C string, so it never sees what follows a NUL.
    let visible = |line| skip_blanks(split_at_first(line, |&byte| byte == 0).0);
    (1..)
        .zip(content.split(|&byte| byte == b'\n').map(visible))
        .filter(|(_, line)| !matches!(line.first(), None | Some(b'#')))
}
