//! Works out what a mode needs on this node, and what stands in its way. It has no effects: all
//! that it knows comes from a [`Node`] and from the files that it is given.

mod access;
mod node;
mod pam;
mod ssh;

use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_core::{Context, Result, Settings, settings};
use gpuguard_host::Files;

use super::state::Reader;
use super::undo::Undo;
use super::{accounts, lines};
use crate::bus;
use crate::mode::Mode;
pub use node::Node;

pub const SHARED_CONNECTIONS: &str = "Open sessions go on, but a shared connection (ControlMaster) from before must be made anew to start another.";
const USE_PAM: &str = "; use --mode pam";
const LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/gpuguard.conf";

pub struct Plan {
    pub undo: Undo,
    /// As they will be.
    pub settings: Settings,
    pub remarks: Vec<String>,
    pub obstacles: Vec<String>,
}

struct Planner<'a> {
    mode: Mode,
    node: &'a Node,
    files: &'a dyn Files,
    undo: Undo,
    /// Whether the administrator has said in gpuguard.toml who is exempt.
    has_own_exemptions: bool,
    remarks: Vec<String>,
    obstacles: Vec<String>,
}

impl Plan {
    /// For a node that has no mode yet: ForceCommand mode where that can serve, else PAM mode.
    pub fn for_a_new_node(node: &Node, files: &dyn Files) -> Result<Self> {
        let preferred = Self::make(Mode::ForceCommand, node, files)?;
        if preferred.obstacles.is_empty() {
            return Ok(preferred);
        }
        let mut plan = Self::make(Mode::Pam, node, files)?;
        let only_there =
            preferred.obstacles.iter().filter(|obstacle| !plan.obstacles.contains(obstacle));
        let reasons: Vec<&str> =
            only_there.map(|obstacle| obstacle.trim_end_matches(USE_PAM)).collect();
        if reasons.is_empty() {
            return Ok(preferred);
        }
        let reasons = reasons.join("; ");
        let why = format!("Taking PAM mode, since ForceCommand mode cannot serve here: {reasons}.");
        plan.remarks.insert(0, why);
        Ok(plan)
    }

    pub fn make(mode: Mode, node: &Node, files: &dyn Files) -> Result<Self> {
        let own = node.undo.planned(files).text(settings::PATH.as_ref())?;
        let mut planner = Planner {
            mode,
            node,
            files,
            undo: node.undo.clone(),
            has_own_exemptions: own
                .is_some_and(|text| accounts::has_own_exemptions(&text, &node.first_settings)),
            remarks: Vec::new(),
            obstacles: Vec::new(),
        };
        planner.undo.mode = mode;
        let settings = planner.settings()?;
        planner.scheduler()?;
        planner.pam(&settings)?;
        if mode == Mode::ForceCommand {
            planner.force_command(&settings)?;
        }
        if mode != Mode::Audit {
            planner.replace(LOGIND_DROP_IN.as_ref(), Reader::Logind, lines::LOGIND)?;
            planner.replace(bus::PODMAN_SETTINGS.as_ref(), Reader::Podman, bus::PODMAN_LINES)?;
            planner
                .undo
                .edit(files, bus::POLICY.as_ref(), Reader::Bus, |_| bus::policy(&settings))?;
        }
        let Planner { undo, mut remarks, obstacles, .. } = planner;
        if mode != Mode::ForceCommand && node.earlier_mode == Some(Mode::ForceCommand) {
            remarks.push(SHARED_CONNECTIONS.into());
        }
        Ok(Self { undo, settings, remarks, obstacles })
    }
}

impl Planner<'_> {
    /// Gives the settings as they will be.
    fn settings(&mut self) -> Result<Settings> {
        let file = Path::new(settings::PATH);
        // As strictly as a login reads it.
        self.files.exact_text(file)?;
        let existing = self.planned().text(file)?;
        let theirs = existing.clone().unwrap_or(self.node.first_settings.clone());
        let settings = Settings::parse(&theirs).cannot_at("use", file)?;
        lines::check_names(&settings)?;
        let mut wanted = Vec::new();
        if settings.audit != (self.mode == Mode::Audit) {
            let value = (!settings.audit).then(|| "true".into());
            wanted.push(("audit", value, "remove `audit` from gpuguard.toml".into()));
        }
        if self.mode == Mode::ForceCommand {
            let differences = self.node.sshd.differences(&settings).into_iter();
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
            self.undo.edit(self.files, file, Reader::Gpuguard, |_| text)?;
        }
        Ok(settings)
    }

    fn replace(&mut self, file: &Path, reader: Reader, lines: &str) -> Result<()> {
        self.undo.edit(self.files, file, reader, |old| {
            marked::in_place_of(old.unwrap_or_default(), lines)
        })
    }

    fn scheduler(&mut self) -> Result<()> {
        let needs = &self.node.scheduler;
        self.obstacles.extend_from_slice(&needs.obstacles);
        self.remarks.extend(needs.remark.clone());
        if let Some((file, lines)) = &needs.drop_in {
            self.replace(file, Reader::Systemd, lines)?;
        }
        needs.hook_line.iter().try_for_each(|(file, line)| {
            self.undo.edit(self.files, file, Reader::Scheduler, |text| {
                marked::append(text.unwrap_or_default(), line)
            })
        })
    }

    fn planned(&self) -> impl Files {
        self.undo.planned(self.files)
    }
}

#[cfg(test)]
mod tests;
