//! A PAM service's stack, with its includes followed.

use std::path::{Path, PathBuf};

use gpuguard_core::{Error, Result, Settings};
use gpuguard_host::Files;
use gpuguard_host::files::{Part, follow};

use crate::SCHEDULER;

pub const MODULE: &str = "pam_gpuguard.so";
pub const DIRECTORY: &str = "/etc/pam.d";
/// Where a distribution keeps the files that /etc does not override.
pub const VENDOR_DIRECTORY: &str = "/usr/lib/pam.d";

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    /// In lower case, and without the `-` that hides a missing module.
    pub kind: String,
    /// In lower case, and with no space around `=`.
    pub control: String,
    /// As typed. For an include it is the file.
    pub module: String,
    pub arguments: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Located {
    pub file: PathBuf,
    pub line: usize,
    /// How many substacks deep it is. A substack's own line comes before those in it.
    pub level: usize,
    pub rule: Rule,
}

impl std::fmt::Display for Located {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} line {} ({})", self.file.display(), self.line, self.rule.module)
    }
}

impl Rule {
    pub fn parse(line: &str) -> Option<Self> {
        let (kind, rest) = line.split('#').next()?.trim().split_once(char::is_whitespace)?;
        let (kind, rest) = (kind.trim_start_matches('-').to_lowercase(), rest.trim_start());
        let (control, rest) = match rest.find(']').filter(|_| rest.starts_with('[')) {
            _ if kind == "@include" => ("include", rest),
            Some(end) => rest.split_at(end + 1),
            None => rest.split_once(char::is_whitespace)?,
        };
        let mut words = rest.split_whitespace().map(str::to_owned);
        Some(Self {
            kind,
            control: Vec::from_iter(control.split('=').map(str::trim)).join("=").to_lowercase(),
            module: words.next()?,
            arguments: words.collect(),
        })
    }

    pub fn is(&self, kind: &str, module: &str) -> bool {
        self.kind == kind && self.runs(module)
    }

    pub fn runs(&self, module: &str) -> bool {
        Path::new(&self.module).ends_with(module)
    }

    /// Whether its success skips the rest of the stack.
    pub fn can_end_the_stack(&self) -> bool {
        self.control == "sufficient" || self.control.contains("=done")
    }

    /// Whether its refusal is the stack's.
    pub fn is_binding(&self) -> bool {
        self.only_refuses()
            || ["default=bad", "default=die"].iter().any(|action| self.control.contains(action))
    }

    /// Whether its success changes nothing for the lines after it.
    pub fn only_refuses(&self) -> bool {
        ["required", "requisite"].contains(&self.control.as_str())
    }

    /// Each answer that its control names, and what PAM does about it.
    pub fn actions(&self) -> impl Iterator<Item = (&str, &str)> {
        let spelled_out = match self.control.as_str() {
            "required" => "success=ok ignore=ignore default=bad",
            "requisite" => "success=ok ignore=ignore default=die",
            "sufficient" => "success=done default=ignore",
            "optional" => "success=ok default=ignore",
            brackets => brackets.trim_matches(['[', ']']),
        };
        spelled_out.split_whitespace().filter_map(|pair| pair.split_once('='))
    }

    /// The most lines that it can skip for a user who is not exempt.
    pub fn longest_jump(&self, settings: &Settings) -> usize {
        let is_for_the_exempt = |answer| {
            ["success", "new_authtok_reqd"].contains(&answer)
                && self.passes_only_the_exempt(settings)
        };
        let actions = self.actions().filter(|&(answer, _)| !is_for_the_exempt(answer));
        actions.filter_map(|(_, action)| action.parse::<u16>().ok()).max().unwrap_or(0).into()
    }

    /// The last value that it gives an option of the peer's or ours, in lower case.
    pub fn option(&self, name: &str) -> Option<String> {
        let value = |word: &String| {
            Some(word.to_lowercase().strip_prefix(name)?.strip_prefix('=')?.to_owned())
        };
        self.arguments.iter().rev().find_map(value)
    }

    pub fn ignores_no_job(&self) -> bool {
        self.option("action_no_jobs").as_deref() == Some("ignore")
    }

    /// The peer is the scheduler's own module for adopting logins.
    pub fn runs_peer(&self) -> bool {
        SCHEDULER.adopting_module.is_some_and(|module| self.runs(&format!("{module}.so")))
    }

    /// Whether it is a line of the peer's that acts in `service`.
    pub fn is_peer_in(&self, service: &str) -> bool {
        self.kind == "account"
            && self.runs_peer()
            && ["*", service].contains(&self.option("service").as_deref().unwrap_or("sshd"))
    }

    /// Whether it is a pam_succeed_if test that only root and the exempt accounts can pass.
    pub fn passes_only_the_exempt(&self, settings: &Settings) -> bool {
        let mut words = self.arguments.clone();
        words.retain(|word| !word.starts_with("quiet") && word != "debug");
        let test = words.join(" ");
        let all_among = |names: &str, exempt: &[String]| {
            let mut names = names.trim_matches(['[', ']']).split(':');
            names.all(|name| name == "root" || exempt.iter().any(|its| its == name))
        };
        self.runs("pam_succeed_if.so")
            && match test.splitn(3, ' ').collect::<Vec<_>>()[..] {
                ["uid", "eq" | "=", "0"] => true,
                ["user", "in" | "=", names] => all_among(names, &settings.exempt_users),
                ["user", "ingroup", names] => all_among(names, &settings.exempt_groups),
                _ => false,
            }
    }

    pub fn is_fence_line(&self) -> bool {
        self.is("session", MODULE)
            && self.arguments.iter().any(|word| word.eq_ignore_ascii_case("fence"))
    }
}

/// The file that PAM reads for `service`.
pub fn file_of(service: &str, files: &dyn Files) -> Option<PathBuf> {
    let places = [DIRECTORY, VENDOR_DIRECTORY].map(|place| Path::new(place).join(service));
    places.into_iter().find(|path| files.exists(path))
}

pub fn stack(service: &str, files: &dyn Files) -> Result<Vec<Located>> {
    let find = |name: &str| {
        file_of(name, files).ok_or(Error(format!("PAM has no file for {name} in {DIRECTORY}")))
    };
    // An included file has a depth in substacks, and may count only for one kind of rule.
    follow(files, &find(service)?, (0, None), &|file, text, (level, wanted)| {
        let mut parts = Vec::new();
        for found in lines_of(file, text) {
            let Rule { kind, control, module, .. } = found.rule.clone();
            let kind = if kind == "@include" { wanted.clone() } else { Some(kind) };
            if wanted.is_some() && kind != *wanted {
                continue;
            }
            if control != "include" {
                parts.push(Part::Own(Located { level: *level, ..found }));
            }
            if ["include", "substack"].contains(&control.as_str()) {
                let level = level + usize::from(control == "substack");
                parts.push(Part::Include(find(&module)?, (level, kind)));
            }
        }
        Ok(parts)
    })
}

/// The rules in the `text` of `file`, with no include followed.
pub fn lines_of(file: &Path, text: &str) -> Vec<Located> {
    let (mut rules, mut joined, mut first) = (Vec::new(), String::new(), None);
    for (text, number) in text.lines().zip(1..) {
        let line = *first.get_or_insert(number);
        match text.trim_end().strip_suffix('\\').filter(|_| !text.contains('#')) {
            Some(start) => joined += &format!("{start} "),
            None => {
                let rule = Rule::parse(&(std::mem::take(&mut joined) + text));
                rules.extend(rule.map(|rule| Located { file: file.into(), line, level: 0, rule }));
                first = None;
            }
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_jump_is_read_from_the_control() {
        let jump = |control: &str| {
            Rule::parse(&format!("account {control} pam_x.so n=9"))
                .unwrap()
                .longest_jump(&Settings::default())
        };
        assert_eq!(["[success=1 ignore=2]", "[success = 3]", "required"].map(jump), [2, 3, 0]);
    }

    #[test]
    fn an_include_brings_only_its_own_kind() {
        let files = std::collections::BTreeMap::from([
            ("/etc/pam.d/sshd", "account substack a\n@include b"),
            ("/usr/lib/pam.d/a", "session required s1\n@include b"),
            ("/etc/pam.d/b", "account required a2\nsession required s2"),
        ]);
        let found = stack("sshd", &files).unwrap().into_iter();
        let found: Vec<_> =
            found.map(|line| format!("{}:{}", line.rule.module, line.level)).collect();
        assert_eq!(found, ["a:0", "a2:1", "a2:0", "s2:0"]);
    }

    proptest! {
        #[test]
        fn typing_habits_change_nothing(
            kind in " ?-?(?i-u)account", control in "(?i-u)(sufficient|\\[success ?= ?done default=ignore\\])",
            gap in "[ \t]{1,3}", path in "(/lib/security/)?", end in "( # note)?\r?",
        ) {
            let line = format!("{kind}{gap}{control}{gap}{path}{MODULE}{gap}a=B{end}");
            let rule = Rule::parse(&line).unwrap();
            prop_assert!(rule.is("account", MODULE) && rule.can_end_the_stack() && !rule.is_binding());
            prop_assert_eq!(rule.arguments, ["a=B"]);
            prop_assert_eq!(Rule::parse(&format!("#{line}")), None);
        }
    }
}
