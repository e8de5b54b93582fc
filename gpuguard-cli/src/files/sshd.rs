//! sshd's configuration: as its files have it, and as `sshd -T` says that it applies.

use std::path::{Path, PathBuf};

use gpuguard_core::error::{Context, Result};
use gpuguard_core::fail;

pub const MAIN: &str = "/etc/ssh/sshd_config";
pub const CLIENT_MAIN: &str = "/etc/ssh/ssh_config";
const DIRECTORY: &str = "/etc/ssh";
const MAX_INCLUDE_DEPTH: usize = 16;

/// Each line's keyword in lower case, and the rest of the line.
#[derive(Debug, Default, PartialEq)]
pub struct Directives(Vec<(String, String)>);

impl Directives {
    pub fn parse(text: &str) -> Self {
        let is_gap = |c: char| c.is_whitespace() || c == '=';
        let directive = |line: &str| {
            let (keyword, value) =
                line.trim().split_once(is_gap).filter(|_| !line.trim().starts_with('#'))?;
            Some((keyword.to_lowercase(), value.trim_start_matches(is_gap).to_owned()))
        };
        Self(text.lines().filter_map(directive).collect())
    }

    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == keyword).map(|(_, value)| value.as_str())
    }

    /// The value, unless it is `none`.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.all(keyword).next().filter(|value| !value.eq_ignore_ascii_case("none"))
    }

    pub fn is_on(&self, keyword: &str) -> bool {
        self.get(keyword) == Some("yes")
    }

    pub fn forces(&self, program: &str) -> bool {
        self.all("forcecommand").any(|command| command.contains(program))
    }

    /// From OpenSSH 9.8, an address whose logins PAM refuses a few times is shut out for everybody.
    pub fn punishes_refused_logins(&self) -> bool {
        let mut penalties = self.all("persourcepenalties").flat_map(str::split_whitespace);
        let seconds = penalties.find_map(|penalty| penalty.strip_prefix("authfail:")?.parse().ok());
        seconds > Some(0.0) && self.get("persourcepenaltyexemptlist").is_none()
    }

    /// The keywords here that keep the helper from serving some users, or from knowing their keys.
    /// `sshd -T` shows only one user's settings, so those under a Match must be found this way.
    pub fn conflicts_with(&self, helper: &str) -> Vec<&'static str> {
        const ANYWHERE: [&str; 2] = ["ForceCommand", "ChrootDirectory"];
        const FOR_SOME: [&str; 7] = [
            "ForceCommand",
            "AuthorizedKeysFile",
            "AuthorizedKeysCommand",
            "AuthorizedPrincipalsFile",
            "AuthorizedPrincipalsCommand",
            "TrustedUserCAKeys",
            "PermitUserRC",
        ];
        let (mut found, mut is_matching) = (Vec::new(), false);
        for (keyword, value) in self.0.iter().filter(|(_, value)| !value.contains(helper)) {
            if keyword == "match" {
                is_matching = !value.eq_ignore_ascii_case("all");
            }
            let anywhere = ANYWHERE.iter().filter(|_| !value.eq_ignore_ascii_case("none"));
            let mut conflicting = anywhere.chain(FOR_SOME.iter().filter(|_| is_matching));
            found.extend(conflicting.find(|name| name.eq_ignore_ascii_case(keyword)));
        }
        found
    }

    fn include_patterns(&self) -> impl Iterator<Item = PathBuf> {
        let words = self.all("include").flat_map(str::split_whitespace);
        words.map(|pattern| Path::new(DIRECTORY).join(pattern.trim_matches('"')))
    }

    pub fn includes(&self, file: &Path) -> bool {
        let matches =
            |pattern: PathBuf| Some(glob::Pattern::new(pattern.to_str()?).ok()?.matches_path(file));
        self.include_patterns().any(|pattern| matches(pattern) == Some(true))
    }
}

pub fn conflict_in(file: &Path, keyword: &str) -> String {
    format!("{} has another {keyword}, which cannot work beside the helper", file.display())
}

/// sshd_config and all that it includes. `read` gives a file's text.
pub fn files(read: &dyn Fn(&Path) -> Result<String>) -> Result<Vec<(PathBuf, Directives)>> {
    follow(MAIN.into(), read, 0)
}

fn follow(
    file: PathBuf,
    read: &dyn Fn(&Path) -> Result<String>,
    depth: usize,
) -> Result<Vec<(PathBuf, Directives)>> {
    if depth > MAX_INCLUDE_DEPTH {
        fail!("{} is included over {MAX_INCLUDE_DEPTH} levels deep", file.display());
    }
    let (directives, mut found) = (Directives::parse(&read(&file)?), Vec::new());
    for pattern in directives.include_patterns() {
        for included in
            glob::glob(&pattern.to_string_lossy()).cannot_at("expand", &pattern)?.flatten()
        {
            found.extend(follow(included, read, depth + 1)?);
        }
    }
    found.push((file, directives));
    Ok(found)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn what_differs_between_users_is_a_conflict() {
        let conflicts = |text: &str| Directives::parse(text).conflicts_with("helper");
        assert_eq!(
            conflicts(
                "ForceCommand none\nAuthorizedKeysFile a\nMatch User a\nForceCommand helper\nMatch all\nTrustedUserCAKeys b"
            ),
            [""; 0]
        );
        assert_eq!(
            conflicts("ForceCommand x\nMatch Group g\nForceCommand none\nauthorizedkeysfile a"),
            ["ForceCommand", "ForceCommand", "AuthorizedKeysFile"]
        );
    }

    #[test]
    fn penalties_count_unless_they_are_off_or_some_are_exempt() {
        let punishes = |penalties: &str, exempt: &str| {
            let text =
                format!("persourcepenalties {penalties}\npersourcepenaltyexemptlist {exempt}");
            Directives::parse(&text).punishes_refused_logins()
        };
        assert!(punishes("crash:90 authfail:5", "none") && punishes("authfail:0.500000", "none"));
        assert!(!punishes("crash:90 authfail:0", "none") && !punishes("no", "none"));
        assert!(!punishes("authfail:5", "10.0.0.0/8"));
    }

    #[test]
    fn a_drop_in_counts_only_where_it_is_included() {
        let main = Directives::parse("Include a.conf sshd_config.d/*.conf\n#Include /x/*");
        assert!(main.includes("/etc/ssh/sshd_config.d/gpuguard.conf".as_ref()));
        assert!(!main.includes("/x/gpuguard.conf".as_ref()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(195), failure_persistence: None, ..Default::default() })]

        #[test]
        fn typing_habits_change_nothing(key in "[ \t]?(?i-u)ForceCommand", gap in "( |\t|=| = )", end in " ?(\r?\n){1,2}") {
            let directives = Directives::parse(&format!(" #{key} no{end}{key}{gap}/bin/X a=b{end}"));
            prop_assert_eq!(directives.all("forcecommand").collect::<Vec<_>>(), ["/bin/X a=b"]);
        }
    }
}
