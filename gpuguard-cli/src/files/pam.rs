//! A PAM service's stack, with its includes followed.

use std::path::{Path, PathBuf};

use gpuguard_core::error::Result;
use gpuguard_core::fail;

pub const MODULE: &str = "pam_gpuguard.so";
pub const PEER: &str = "pam_slurm_adopt.so";
pub const DIRECTORY: &str = "/etc/pam.d";
/// Where a distribution keeps the files that /etc does not override.
pub const VENDOR_DIRECTORY: &str = "/usr/lib/pam.d";
const MAX_INCLUDE_DEPTH: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    /// In lower case, and without the `-` that hides a missing module.
    pub kind: String,
    /// In lower case.
    pub control: String,
    /// As typed. For an include it is the file.
    pub module: String,
    pub arguments: Vec<String>,
}

pub struct Located {
    pub file: PathBuf,
    pub rule: Rule,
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
            control: control.to_lowercase(),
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

    /// The most lines that it can skip.
    pub fn longest_jump(&self) -> usize {
        self.control
            .split(['=', ' ', '\t', ']'])
            .filter_map(|action| action.parse::<u16>().ok())
            .max()
            .unwrap_or(0)
            .into()
    }

    pub fn is_fence_line(&self) -> bool {
        self.is("session", MODULE)
            && self.arguments.iter().any(|word| word.eq_ignore_ascii_case("fence"))
    }
}

/// The file that PAM reads for `service`.
pub fn file_of(service: &str) -> Option<PathBuf> {
    [DIRECTORY, VENDOR_DIRECTORY]
        .iter()
        .map(|place| Path::new(place).join(service))
        .find(|path| path.exists())
}

/// `read` gives a file's text.
pub fn stack(service: &str, read: &dyn Fn(&Path) -> Result<String>) -> Result<Vec<Located>> {
    follow(service, read, 0)
}

fn follow(
    service: &str,
    read: &dyn Fn(&Path) -> Result<String>,
    depth: usize,
) -> Result<Vec<Located>> {
    let Some(file) = file_of(service) else {
        fail!("PAM has no file for {service} in {DIRECTORY}")
    };
    if depth > MAX_INCLUDE_DEPTH {
        fail!("{} is included over {MAX_INCLUDE_DEPTH} levels deep", file.display());
    }
    let mut rules = Vec::new();
    for rule in read(&file)?.replace("\\\n", " ").lines().filter_map(Rule::parse) {
        if ["include", "substack"].contains(&rule.control.as_str()) {
            let included = follow(&rule.module, read, depth + 1)?.into_iter();
            rules.extend(
                included.filter(|found| rule.kind == "@include" || found.rule.kind == rule.kind),
            );
        } else {
            rules.push(Located { file: file.clone(), rule });
        }
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_jump_is_read_from_the_control() {
        let jump = |control: &str| {
            Rule::parse(&format!("account {control} pam_x.so n=9")).unwrap().longest_jump()
        };
        assert_eq!(["[success=1 ignore=2]", "required"].map(jump), [2, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(195), failure_persistence: None, ..Default::default() })]

        #[test]
        fn typing_habits_change_nothing(
            kind in " ?-?(?i-u)account", control in "(?i-u)(sufficient|\\[success=done default=ignore\\])",
            gap in "[ \t]{1,3}", path in "(/lib/security/)?", end in "( # note)?\r?",
        ) {
            let line = format!("{kind}{gap}{control}{gap}{path}{PEER}{gap}a=B{end}");
            let rule = Rule::parse(&line).unwrap();
            prop_assert!(rule.is("account", PEER) && rule.can_end_the_stack() && !rule.is_binding());
            prop_assert_eq!(rule.arguments, ["a=B"]);
            prop_assert_eq!(Rule::parse(&format!("#{line}")), None);
        }
    }
}
