//! sshd's configuration: as its files have it, and as `sshd -T` says that it applies.

use std::path::{Path, PathBuf};

use gpuguard_core::{Account, Exemptions, Result, Settings};
use gpuguard_host::Files;
use gpuguard_host::files::{Part, follow, matches};

pub const MAIN: &str = "/etc/ssh/sshd_config";
pub const CLIENT_MAIN: &str = "/etc/ssh/ssh_config";
const DIRECTORY: &str = "/etc/ssh";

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
    pub fn conflicts_with(&self, helper: &str, settings: &Settings) -> Vec<&'static str> {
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
        let (mut found, mut audience) = (Vec::new(), Audience::Everybody);
        for (keyword, value) in self.0.iter().filter(|(_, value)| !value.contains(helper)) {
            let is_set = !value.eq_ignore_ascii_case("none");
            let conflicting: &[&[&str]] = match audience {
                Audience::Everybody if is_set => &[&ANYWHERE],
                Audience::SomeUsers if is_set => &[&ANYWHERE, &FOR_SOME],
                Audience::SomeUsers => &[&FOR_SOME],
                // Our block gives them `ForceCommand none`, which would take the place of theirs.
                Audience::ExemptGroups if is_set => &[&["ForceCommand"]],
                _ => &[],
            };
            found.extend(
                conflicting.concat().into_iter().find(|name| name.eq_ignore_ascii_case(keyword)),
            );
            if keyword == "match" {
                audience = Audience::of(value, settings);
            }
        }
        found
    }

    /// Whether a Match sends some logins to another PAM service, which setup has not changed.
    pub fn varies_pam_service(&self, settings: &Settings) -> bool {
        let mut audience = Audience::Everybody;
        self.0.iter().any(|(keyword, value)| {
            if keyword == "match" {
                audience = Audience::of(value, settings);
            }
            keyword == "pamservicename" && audience == Audience::SomeUsers
        })
    }

    /// Each pattern, with the Match line that it stands under.
    fn include_patterns(&self) -> Vec<(PathBuf, Option<&str>)> {
        let (mut patterns, mut under) = (Vec::new(), None);
        for (keyword, value) in &self.0 {
            match keyword.as_str() {
                "match" => {
                    under = Some(value.as_str()).filter(|value| !value.eq_ignore_ascii_case("all"))
                }
                "include" => {
                    patterns.extend(value.split_whitespace().map(|pattern| {
                        (Path::new(DIRECTORY).join(pattern.trim_matches('"')), under)
                    }))
                }
                _ => {}
            }
        }
        patterns
    }

    /// Whether `file` is read for everybody.
    pub fn includes(&self, file: &Path) -> bool {
        self.include_patterns()
            .into_iter()
            .any(|(pattern, under)| under.is_none() && matches(&pattern, file))
    }
}

/// Whom the lines under a Match apply to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Audience {
    /// Only root and `exempt_users`.
    ExemptUsers,
    /// Only members of `exempt_groups`, or those.
    ExemptGroups,
    SomeUsers,
    Everybody,
}

impl Audience {
    /// All criteria must hold, so the narrowest decides.
    fn of(criteria: &str, settings: &Settings) -> Self {
        if criteria.eq_ignore_ascii_case("all") {
            return Self::Everybody;
        }
        let is_named =
            |user: &str| user == "root" || settings.exempt_users.iter().any(|its| its == user);
        let is_member = |user: &str| {
            Account::by_name(user).is_ok_and(|account| Exemptions::cover(&account, settings))
        };
        let words = shell_words::split(&criteria.replace('=', " ")).unwrap_or_default();
        let narrow = |criterion: &[String]| {
            let [attribute, patterns] = criterion else { return Self::SomeUsers };
            let names = || patterns.split(',').filter(|pattern| !pattern.starts_with('!'));
            match attribute.to_lowercase().as_str() {
                "user" if names().all(is_named) => Self::ExemptUsers,
                "user" if names().all(is_member) => Self::ExemptGroups,
                "group"
                    if names().all(|name| settings.exempt_groups.iter().any(|its| its == name)) =>
                {
                    Self::ExemptGroups
                }
                _ => Self::SomeUsers,
            }
        };
        words.chunks(2).map(narrow).min().unwrap_or(Self::SomeUsers)
    }
}

pub fn conflict_in(file: &Path, keyword: &str) -> String {
    format!("{} has another {keyword}, which cannot work beside the helper", file.display())
}

/// `main` and all that it includes. A file that is included under a Match begins with that line.
pub fn files(main: &Path, all: &dyn Files) -> Result<Vec<(PathBuf, Directives)>> {
    follow(all, main, String::new(), &|file, text, opening| {
        let (directives, mut parts) = (Directives::parse(&format!("{opening}{text}")), Vec::new());
        for (pattern, under) in directives.include_patterns() {
            let opening = under.map_or(String::new(), |criteria| format!("Match {criteria}\n"));
            parts.extend(
                all.matching(&pattern).into_iter().map(|it| Part::Include(it, opening.clone())),
            );
        }
        parts.push(Part::Own((file.to_owned(), directives)));
        Ok(parts)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn conflicts(text: &str) -> Vec<&'static str> {
        let settings = Settings::parse("exempt_users = ['ops']\nexempt_groups = ['the admins']");
        Directives::parse(text).conflicts_with("helper", &settings.unwrap())
    }

    #[test]
    fn what_only_exempt_accounts_meet_is_none() {
        let under = |criteria: &str| {
            conflicts(&format!("Match {criteria}\nAuthorizedKeysFile a\nForceCommand x"))
        };
        assert_eq!(under("Address 10.0.0.0/8 user=root,ops"), [""; 0]);
        assert_eq!(under("User *,!root Group \"the admins\""), ["ForceCommand"]);
        for wider in ["User ops,someone", "User op*", "User *,!ops", "Address ops"] {
            assert_eq!(under(wider), ["AuthorizedKeysFile", "ForceCommand"], "{wider}");
        }
    }

    #[test]
    fn what_differs_between_users_is_a_conflict() {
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
        #[test]
        fn typing_habits_change_nothing(key in "[ \t]?(?i-u)ForceCommand", gap in "( |\t|=| = )", end in " ?(\r?\n){1,2}") {
            let directives = Directives::parse(&format!(" #{key} no{end}{key}{gap}/bin/X a=b{end}"));
            prop_assert_eq!(directives.all("forcecommand").collect::<Vec<_>>(), ["/bin/X a=b"]);
        }
    }
}
