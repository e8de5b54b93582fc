//! Slurm as it is running on this node, for setup, doctor and strays.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpuguard_core::{Error, Inventory, Process, Result, processes};
use gpuguard_host::command;

use crate::discovery;
use crate::installation::Installation;
use crate::keys::Keys;
use crate::options::Options;

pub const PLUGIN_FILE: &str = "spank_gpuguard.so";
pub const USUAL_CONFIGURATION: &str = "/etc/slurm/slurm.conf";
const CACHED_CONFIGURATION: &str = "/run/slurm/conf/slurm.conf";
const PATIENCE: Duration = Duration::from_secs(15);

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
    pub file: PathBuf,
    pub directory: PathBuf,
    /// What the controller is running with.
    pub settings: Result<Keys>,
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
        let maps = processes::text(self.pid, "maps")?;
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
    pub fn of_this_node(may_ask_controller: bool) -> Result<Self> {
        let slurmd = Slurmd::running()?;
        let settings = match may_ask_controller {
            true => slurmd.scontrol(&["show", "config"]).map(|text| Keys::parse(&text)),
            false => Err(Error("the controller was not asked".into())),
        };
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
