//! Reading slurm.conf, cgroup.conf and plugstack.conf.

use std::collections::BTreeMap;
use std::path::Path;

use gpuguard_core::Result;
use gpuguard_host::Disk;
use gpuguard_host::files::{Part, follow};

/// `Key=Value` pairs, with the keys in lower case.
#[derive(Debug, Default)]
pub struct Keys(BTreeMap<String, String>);

/// What one line of plugstack.conf does.
#[derive(Debug, PartialEq)]
pub enum StackLine<'a> {
    Include(&'a str),
    Plugin(&'a str),
}

impl Keys {
    /// Reads a file of Slurm's, or `scontrol show config`. Of two settings the later counts.
    pub fn parse(text: &str) -> Self {
        let mut keys = BTreeMap::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let pieces: Vec<&str> = line.split('#').next().unwrap_or_default().split('=').collect();
            for pair in pieces.windows(2) {
                let key = pair[0].split_whitespace().next_back().unwrap_or_default();
                let value = pair[1].split_whitespace().next().unwrap_or_default().trim_matches('"');
                keys.insert(key.to_lowercase(), value.to_owned());
            }
        }
        Self(keys)
    }

    /// `key` is in lower case.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.starts_with("(null"))
    }

    /// Whether the value, a list, has `item`, with or without its kind, as in `task/cgroup`.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        let mut items = self.get(key).unwrap_or_default().split([',', '/']);
        items.any(|listed| listed.eq_ignore_ascii_case(item))
    }

    pub fn is_on(&self, key: &str) -> bool {
        ["yes", "true", "up", "1"].iter().any(|word| self.lists(key, word))
    }
}

impl<'a> StackLine<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split('#').next()?.split_whitespace();
        match words.next()?.to_lowercase().as_str() {
            "include" => words.next().map(Self::Include),
            "optional" | "required" => words.next().map(Self::Plugin),
            _ => None,
        }
    }
}

/// What the cgroup.conf in `directory` says. A node's own may differ from the controller's.
pub fn constrains_devices(directory: &Path) -> Result<bool> {
    let text = with_includes(&directory.join("cgroup.conf"))?;
    Ok(Keys::parse(&text).is_on("constraindevices"))
}

/// One of Slurm's files, with the text of each that it includes. An absent one is empty.
pub fn with_includes(file: &Path) -> Result<String> {
    let part = |line: &str| match StackLine::parse(line) {
        Some(StackLine::Include(name)) => Part::Include(file.with_file_name("").join(name), ()),
        _ => Part::Own(format!("{line}\n")),
    };
    Ok(follow(&Disk, file, (), &|_, text, ()| Ok(text.lines().map(part).collect()))?.concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn typing_habits_change_nothing(
            key in "(?i-u)ConstrainDevices", yes in "(?i-u)(yes|\"true\")", gap in "[ \t]{0,2}",
            before in "(ConstrainCores=no )?", end in "( #ConstrainDevices=no)?\r?\n",
        ) {
            let keys = Keys::parse(&format!("ConstrainDevices=no\n{gap}{before}{key}{gap}={gap}{yes}{end}#{key}=no"));
            prop_assert!(keys.is_on("constraindevices") && !keys.is_on("constraincores"));
            let line = format!("{gap}OPTIONAL {gap}/x.so{end}");
            prop_assert_eq!(StackLine::parse(&line), Some(StackLine::Plugin("/x.so")));
        }
    }
}
