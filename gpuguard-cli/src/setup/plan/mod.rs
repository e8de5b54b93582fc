//! Works out what a mode needs on this node, and what stands in its way. It changes nothing.

mod pam;
mod slurm;
mod ssh;

use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_core::error::{Context, Result};
use gpuguard_core::settings::{self, Settings};
use gpuguard_core::slurm::site::Site;

use super::state::{Reader, State};
use super::{Mode, Undo, accounts, lines};
use crate::sshd::Sshd;

const LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/gpuguard.conf";

pub struct Plan {
    pub state: State,
    pub undo: Undo,
    pub remarks: Vec<String>,
    pub obstacles: Vec<String>,
}

struct Planner {
    mode: Mode,
    undo: Undo,
    sshd: Sshd,
    /// Whether the administrator has written gpuguard.toml, and so has said who is exempt.
    has_own_settings: bool,
    remarks: Vec<String>,
    obstacles: Vec<String>,
}

impl Plan {
    pub fn make(mode: Mode, earlier: Option<&Undo>) -> Result<Self> {
        let site = Site::of_this_node().cannot("set up a node on which nobody could log in")?;
        let sshd = Sshd::ask().cannot("use sshd's present configuration")?;
        let undo = Undo::begin(mode, earlier)?;
        let has_own_settings = undo.planned(settings::PATH.as_ref())?.is_some();
        let mut planner = Planner {
            mode,
            undo,
            sshd,
            has_own_settings,
            remarks: Vec::new(),
            obstacles: Vec::new(),
        };
        let settings = planner.settings()?;
        planner.slurm(&site)?;
        planner.pam(&settings)?;
        if mode == Mode::ForceCommand {
            planner.force_command(&settings)?;
        }
        if mode != Mode::Audit {
            planner.replace(LOGIND_DROP_IN.as_ref(), Reader::Logind, lines::LOGIND)?;
        }
        let Planner { undo, sshd, mut remarks, obstacles, .. } = planner;
        if mode != Mode::ForceCommand && earlier.is_some_and(|undo| undo.mode == Mode::ForceCommand)
        {
            remarks.push(
                "Open sessions go on, but a shared connection (ControlMaster) from before must be made anew to start another.".into(),
            );
        }
        remarks.extend(accounts::remarks(&settings, &sshd));
        Ok(Self { state: undo.planned_state(), undo, remarks, obstacles })
    }
}

impl Planner {
    /// Gives the settings as they will be.
    fn settings(&mut self) -> Result<Settings> {
        let file = Path::new(settings::PATH);
        let existing = self.undo.planned(file)?;
        let theirs = existing.clone().unwrap_or_else(accounts::first_settings);
        let settings = Settings::parse(&theirs).cannot_at("use", file)?;
        lines::check_names(&settings)?;
        let mut wanted = Vec::new();
        if settings.audit != (self.mode == Mode::Audit) {
            wanted.push((
                "audit",
                Some("true".to_owned()).filter(|_| !settings.audit),
                "remove `audit` from gpuguard.toml".to_owned(),
            ));
        }
        if self.mode == Mode::ForceCommand {
            let differences = self.sshd.differences(&settings).into_iter();
            wanted.extend(differences.map(|key| {
                (key.key, (!key.sshds.is_null()).then(|| key.sshds.to_string()), key.advice())
            }));
        }
        let mut ours = String::new();
        for (key, value, advice) in wanted {
            // A key that is there already would be set twice.
            let line = value.map(|value| format!("{key} = {value}\n"));
            match line.filter(|line| Settings::parse(&marked::append(&theirs, line)).is_ok()) {
                Some(line) => ours += &line,
                None => self.obstacles.push(format!(
                    "gpuguard.toml has a `{key}` that does not suit {} mode here; {advice}",
                    self.mode
                )),
            }
        }
        let text = if ours.is_empty() { theirs } else { marked::append(&theirs, &ours) };
        let settings = Settings::parse(&text).cannot_at("use", file)?;
        if existing.as_ref() != Some(&text) {
            self.undo.edit(file, Reader::Gpuguard, |_| text)?;
        }
        Ok(settings)
    }

    fn replace(&mut self, file: &Path, reader: Reader, lines: &str) -> Result<()> {
        self.undo.edit(file, reader, |old| marked::in_place_of(old.unwrap_or_default(), lines))
    }

    fn text(&self, file: &Path) -> Result<String> {
        Ok(self.undo.planned(file)?.unwrap_or_default())
    }
}
