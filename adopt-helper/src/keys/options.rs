//! The option list that may start a line of an authorized keys or principals file.

use super::text;

/// Each may be preceded by `no-`.
const SWITCHES: [&str; 6] = [
    "agent-forwarding",
    "port-forwarding",
    "pty",
    "touch-required",
    "verify-required",
    "x11-forwarding",
];

/// sshd still enforces these under `ForceCommand`, so their values do not matter here.
const OTHER_VALUES: [&str; 6] =
    ["environment", "expiry-time", "from", "permitlisten", "permitopen", "tunnel"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub command: Option<Vec<u8>>,
    pub principals: Option<Vec<u8>>,
    pub cert_authority: bool,
    pub no_user_rc: bool,
}

/// What one line says about the key or principals being looked up.
#[derive(Debug, PartialEq, Eq)]
pub enum LineMatch {
    Unrelated,
    Matches(Options),
    /// The line names them but we cannot parse it. Another version of sshd might.
    Unclear,
}

/// The options that `line` starts with, and what follows the blanks after them.
pub fn parse(line: &[u8]) -> Option<(Options, &[u8])> {
    let mut options = Options::default();
    let mut rest = line;
    loop {
        let name;
        (name, rest) = text::split_at_first(rest, |b| b",=".contains(b) || text::is_blank(b));
        let name = str::from_utf8(name).ok()?.to_ascii_lowercase();
        let mut value = None;
        if let Some(quoted) = rest.strip_prefix(b"=") {
            let (unquoted, after) = unquote(quoted)?;
            (value, rest) = (Some(unquoted), after);
        }
        options.record(&name, value)?;
        match rest {
            [b',', after @ ..] => rest = after,
            [byte, ..] if !text::is_blank(byte) => return None,
            _ => return Some((options, text::skip_blanks(rest))),
        }
    }
}

impl Options {
    fn record(&mut self, name: &str, value: Option<Vec<u8>>) -> Option<()> {
        match (name, value) {
            ("command", value @ Some(_)) if self.command.is_none() => self.command = value,
            ("principals", value @ Some(_)) if self.principals.is_none() => self.principals = value,
            ("cert-authority", None) => self.cert_authority = true,
            ("restrict" | "no-user-rc", None) => self.no_user_rc = true,
            ("user-rc", None) => self.no_user_rc = false,
            // sshd tolerates a stray comma.
            ("", None) => {}
            (_, None) if SWITCHES.contains(&name.strip_prefix("no-").unwrap_or(name)) => {}
            (_, Some(_)) if OTHER_VALUES.contains(&name) => {}
            _ => return None,
        }
        Some(())
    }
}

/// `\"` is the only escape. Any other backslash stands for itself, even before another one.
fn unquote(quoted: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut rest = quoted.strip_prefix(b"\"")?;
    let mut value = Vec::new();
    loop {
        match rest {
            [] => return None,
            [b'"', after @ ..] => return Some((value, after)),
            [b'\\', byte @ b'"', after @ ..] | [byte, after @ ..] => {
                value.push(*byte);
                rest = after;
            }
        }
    }
}
