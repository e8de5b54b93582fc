//! Slurm as it is running on this node, for setup, doctor and strays.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::installation::Installation;
use super::options::Options;
use super::{command, discovery};
use crate::error::{Context, Error, Result, if_present};
use crate::gpu::Inventory;
use crate::processes::Process;

pub const PLUGIN_FILE: &str = "spank_gpuguard.so";
const USUAL_CONFIGURATION: &str = "/etc/slurm/slurm.conf";
const CACHED_CONFIGURATION: &str = "/run/slurm/conf/slurm.conf";
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_INCLUDE_DEPTH: usize = 8;

pub struct Slurmd {
    pub pid: u32,
    pub program: PathBuf,
    pub installation: Installation,
    options: Options,
}

pub struct Site {
    pub slurmd: Slurmd,
    pub is_configless: bool,
    /// slurmd's own slurm.conf, and its directory.
    file: PathBuf,
    pub directory: PathBuf,
    /// What the controller is running with.
    pub settings: Result<Keys>,
}

/// `Key=Value` pairs, with the keys in lower case.
#[derive(Debug, Default)]
pub struct Keys(BTreeMap<String, String>);

/// What one line of plugstack.conf does.
#[derive(Debug, PartialEq)]
pub enum StackLine<'a> {
    Include(&'a str),
    Plugin(&'a str),
}

impl Slurmd {
    /// Root runs Slurm's commands with what this process names, so only systemd may say which it is.
    /// Any user can give a setuid program the name, and with it an environment of their own.
    pub fn running() -> Result<Self> {
        let mut systemctl = Command::new("/usr/bin/systemctl");
        systemctl.args(["show", "--value", "-p", "MainPID", "slurmd.service"]);
        let pid = command::output(systemctl, PATIENCE)?.trim().parse().ok();
        let daemon =
            pid.and_then(Process::with_pid).filter(|process| process.name.starts_with("slurmd"));
        daemon
            .as_ref()
            .and_then(Self::of)
            .ok_or(Error("no slurmd is running as slurmd.service".into()))
    }

    fn of(process: &Process) -> Option<Self> {
        let words = |file: &str| -> Option<Vec<OsString>> {
            let bytes = std::fs::read(format!("/proc/{}/{file}", process.pid)).ok()?;
            let words = bytes.split(|&byte| byte == 0).filter(|word| !word.is_empty());
            Some(words.map(|word| OsStr::from_bytes(word).to_owned()).collect())
        };
        let options = Options::parse(words("cmdline")?.into_iter().skip(1));
        let environment = words("environ")?;
        let variable = |name: &str| match &options.configuration {
            Some(file) if name == "SLURM_CONF" => Some(file.to_str()?.to_owned()),
            _ => environment.iter().find_map(|entry| {
                Some(entry.to_str()?.strip_prefix(name)?.strip_prefix('=')?.to_owned())
            }),
        };
        let program: PathBuf = process.program()?.to_str()?.trim_end_matches(" (deleted)").into();
        let installation = Installation::of(&program, variable);
        Some(Self { pid: process.pid, program, installation, options })
    }

    /// The file of the plugin that it has loaded, which ends in " (deleted)" after an upgrade.
    pub fn loaded_plugin(&self) -> Option<String> {
        let maps = std::fs::read(format!("/proc/{}/maps", self.pid)).ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let line = maps.lines().find(|line| line.contains(PLUGIN_FILE))?;
        Some(line.get(line.find('/')?..)?.to_owned())
    }

    pub fn scontrol(&self, arguments: &[&str]) -> Result<String> {
        let mut scontrol = self.installation.command("scontrol");
        scontrol.args(arguments);
        command::output(scontrol, PATIENCE)
    }
}

impl Site {
    pub fn of_this_node() -> Result<Self> {
        let slurmd = Slurmd::running()?;
        let settings = slurmd.scontrol(&["show", "config"]).map(|text| Keys::parse(&text));
        let controllers = settings.as_ref().ok().and_then(|keys| keys.get("slurm_conf"));
        let local =
            [controllers, Some(USUAL_CONFIGURATION)].into_iter().flatten().map(PathBuf::from);
        let file = slurmd
            .installation
            .configuration()
            .map(Path::to_owned)
            .or_else(|| local.filter(|_| !slurmd.options.names_a_server).find(|path| path.exists()))
            .unwrap_or(CACHED_CONFIGURATION.into());
        let directory = file.parent().unwrap_or(Path::new("/")).to_owned();
        let is_configless =
            file == Path::new(CACHED_CONFIGURATION) || directory.ends_with("conf-cache");
        Ok(Self { slurmd, is_configless, file, directory, settings })
    }

    /// For a node where the plugin has not done it. It reads gres.conf as that is now.
    pub fn ask_for_inventory(&self) -> Result<Inventory> {
        let Slurmd { program, options, installation, .. } = &self.slurmd;
        discovery::ask_for_inventory(program, options, installation, &self.file)
    }

    pub fn plugstack(&self) -> PathBuf {
        let named = self.settings.as_ref().ok().and_then(|keys| keys.get("plugstackconfig"));
        self.directory.join(named.unwrap_or("plugstack.conf"))
    }
}

/// What the cgroup.conf in `directory` says. A node's own may differ from the controller's.
pub fn constrains_devices(directory: &Path) -> Result<bool> {
    let text = with_includes(&directory.join("cgroup.conf"))?;
    Ok(Keys::parse(&text).is_on("constraindevices"))
}

/// One of Slurm's files, with the text of each that it includes. An absent one is empty.
pub fn with_includes(file: &Path) -> Result<String> {
    follow(&file.with_file_name(""), file.file_name().unwrap_or_default().as_ref(), 0)
}

fn follow(directory: &Path, name: &Path, depth: usize) -> Result<String> {
    let path = directory.join(name);
    let bytes = if_present(std::fs::read(&path)).cannot_at("read", &path)?.unwrap_or_default();
    let expand = |line: &str| match StackLine::parse(line) {
        Some(StackLine::Include(file)) if depth < MAX_INCLUDE_DEPTH => {
            follow(directory, file.as_ref(), depth + 1)
        }
        _ => Ok(format!("{line}\n")),
    };
    String::from_utf8_lossy(&bytes).lines().map(expand).collect()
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

/// The release, such as `24.11`, of one of Slurm's programs as it is on disk.
pub fn release_of(program: &Path) -> Result<String> {
    let mut asked = Command::new(program);
    asked.arg("-V");
    let said = command::output(asked, PATIENCE)?;
    let mut numbers = said.split_whitespace().next_back().unwrap_or_default().split('.');
    match (numbers.next().map(str::parse::<u8>), numbers.next().map(str::parse::<u8>)) {
        (Some(Ok(year)), Some(Ok(month))) => Ok(format!("{year}.{month:02}")),
        _ => {
            Err(Error(format!("{} -V printed no release: {:.80}", program.display(), said.trim())))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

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
