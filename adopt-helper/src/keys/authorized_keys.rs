//! One line of an authorized keys file: `[options] type base64 [comment]`.

use ssh_key::public::KeyData;

use super::options::{self, LineMatch, Options};
use super::public_key;

pub fn match_line(line: &[u8], wanted: &KeyData) -> LineMatch {
    match parse(line) {
        Some((options, key)) if key == *wanted => LineMatch::Matches(options),
        None if public_key::appears_in(line, wanted) => LineMatch::Unclear,
        _ => LineMatch::Unrelated,
    }
}

fn parse(line: &[u8]) -> Option<(Options, KeyData)> {
    if let Some(key) = public_key::parse(line) {
        return Some((Options::default(), key));
    }
    let (options, rest) = options::parse(line)?;
    Some((options, public_key::parse(rest)?))
}
