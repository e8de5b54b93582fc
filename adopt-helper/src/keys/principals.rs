//! Principals: a line of an authorized principals file, and the `principals=` option.

use super::options::{self, LineMatch, Options};
use super::text;

/// Matches `[options] principal`, cut up the way sshd does it.
///
/// Quotes protect neither a `#` nor a space from the cuts, and a CR stays part of the name. A more
/// lenient reading would match lines that sshd passed over.
pub fn match_line(line: &[u8], wanted: &[String]) -> LineMatch {
    let (line, _comment) = text::split_at_first(line, |&byte| byte == b'#');
    let line = &line[..line.iter().rposition(|b| !text::is_blank(b)).map_or(0, |last| last + 1)];
    let last = |blank| line.iter().rposition(|&byte| byte == blank);
    let gap = last(b' ').or_else(|| last(b'\t'));
    let name = text::skip_blanks(&line[gap.unwrap_or(0)..]);
    if !contains(wanted, name) {
        return LineMatch::Unrelated;
    }
    if gap.is_none() {
        return LineMatch::Matches(Options::default());
    }
    options::parse(line).map_or(LineMatch::Unclear, |(options, _)| LineMatch::Matches(options))
}

/// Whether a `cert-authority` line can admit a certificate with these principals as `user`.
///
/// This errs towards yes, so that no line that some version of sshd honours is overlooked: older
/// ones accept a certificate without principals, and split a principal at its commas.
pub fn authority_admits(options: &Options, principals: &[String], user: &[u8]) -> bool {
    let Some(list) = &options.principals else {
        return principals.is_empty() || contains(principals, user);
    };
    let mut names = principals.iter().flat_map(|principal| principal.split(','));
    names.any(|name| list.split(|&byte| byte == b',').any(|listed| listed == name.as_bytes()))
}

pub fn contains(principals: &[String], name: &[u8]) -> bool {
    principals.iter().any(|principal| principal.as_bytes() == name)
}
