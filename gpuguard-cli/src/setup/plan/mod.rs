//! Works out what a mode needs on this node, and what stands in its way. It changes nothing.

mod access;
mod pam;
mod slurm;
mod ssh;

use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_core::error::{Context, Result};
use gpuguard_core::settings::{self, Settings};
use gpuguard_core::slurm::site::Site;

use super::state::{self, Reader, State};
use super::{Mode, Undo, accounts, lines};
use crate::sshd::Sshd;

pub const SHARED_CONNECTIONS: &str = "Open sessions go on, but a shared connection (ControlMaster) from before must be made anew to start another.";
const USE_PAM: &str = "; use --mode pam";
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
    /// The mode that was last applied.
    earlier_mode: Option<Mode>,
    /// Whether the administrator has said in gpuguard.toml who is exempt.
    has_own_exemptions: bool,
    remarks: Vec<String>,
    obstacles: Vec<String>,
}

impl Plan {
    /// For a node that has no mode yet: ForceCommand mode where that can serve, else PAM mode.
    pub fn for_a_new_node() -> Result<Self> {
        let preferred = Self::make(Mode::ForceCommand, None)?;
        if preferred.obstacles.is_empty() {
            return Ok(preferred);
        }
        let mut plan = Self::make(Mode::Pam, None)?;
        let only_there =
            preferred.obstacles.iter().filter(|obstacle| !plan.obstacles.contains(obstacle));
        let reasons: Vec<&str> =
            only_there.map(|obstacle| obstacle.trim_end_matches(USE_PAM)).collect();
        if reasons.is_empty() {
            return Ok(preferred);
        }
        plan.remarks.insert(
            0,
            format!(
                "Taking PAM mode, since ForceCommand mode cannot serve here: {}.",
                reasons.join("; ")
            ),
        );
        Ok(plan)
    }

    pub fn make(mode: Mode, earlier: Option<&Undo>) -> Result<Self> {
        let site = Site::of_this_node().cannot("set up a node on which nobody could log in")?;
        let sshd = Sshd::ask().cannot("use sshd's present configuration")?;
        let undo = Undo::begin(mode, earlier)?;
        let own = undo.planned(settings::PATH.as_ref())?;
        let has_own_exemptions = own.is_some_and(|text| accounts::has_own_exemptions(&text));
        let mut planner = Planner {
            mode,
            undo,
            sshd,
            earlier_mode: earlier.map(|undo| undo.mode),
            has_own_exemptions,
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
            remarks.push(SHARED_CONNECTIONS.into());
        }
        remarks.extend(accounts::remarks(&settings, &sshd));
        Ok(Self { state: undo.planned_state(), undo, remarks, obstacles })
    }
}

impl Planner {
    /// Gives the settings as they will be.
    fn settings(&mut self) -> Result<Settings> {
        let file = Path::new(settings::PATH);
        // As strictly as a login reads it.
        state::read(file)?;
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
