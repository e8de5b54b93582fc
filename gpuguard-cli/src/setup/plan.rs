//! Works out what a mode needs on this node, and what stands in its way. It changes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpuguard_cli::files::marked;
use gpuguard_cli::files::pam::{self, Located, Rule};
use gpuguard_cli::files::sshd::{self as sshd_files, Directives};
use gpuguard_core::cgroup::Version;
use gpuguard_core::error::{Context, Error, Result};
use gpuguard_core::fail;
use gpuguard_core::login::pam_options::Options;
use gpuguard_core::settings::{self, Settings};
use gpuguard_core::slurm::site::{Site, release_of};

use super::state::{Reader, State};
use super::{Mode, Undo, accounts, lines};
use crate::sshd::Sshd;
use crate::{doctor, installed, plugin, system};

const LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/gpuguard.conf";
const FENCED_SERVICES: [&str; 5] = ["login", "cron", "crond", "atd", "systemd-user"];
/// statfs's numbers for ext, XFS, Btrfs, F2FS, ZFS, tmpfs, ramfs and overlay.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
];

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

    fn slurm(&mut self, site: &Site) -> Result<()> {
        let running =
            site.settings.as_ref().map_err(Error::clone).cannot("learn Slurm's settings")?;
        let unmet = doctor::unmet_requirements(running).into_iter();
        self.obstacles.extend(unmet.map(|finding| format!("{}; {}", finding.message, finding.fix)));
        self.obstacles.extend(
            plugin::for_release(&release_of(&site.slurmd.program)?).err().map(|error| error.0),
        );
        if Version::of_this_node() == Version::V1
            && system::unit_property("slurmd", "KillMode")? != "process"
        {
            self.obstacles.push(
                "restarting slurmd would kill its jobs; give slurmd.service KillMode=process"
                    .into(),
            );
        }

        let file = site.plugstack();
        if plugin::is_listed(&file, &|file| self.text(file))? {
            return Ok(());
        }
        let target = plugin::drop_in(&file, &self.text(&file)?).unwrap_or(file);
        let reason = if site.is_configless {
            Some("comes from the controller")
        } else {
            why_not_ours(&target)
        };
        match reason {
            None => self.undo.edit(&target, Reader::Slurm, |text| marked::append(text.unwrap_or_default(), &(plugin::line() + "\n")))?,
            Some(reason) => self.obstacles.push(format!(
                "Slurm's configuration in {} {reason}. Add this line to plugstack.conf at its source{}, then run setup again: {}",
                site.directory.display(),
                if site.is_configless { " and run scontrol reconfigure" } else { "" },
                plugin::line(),
            )),
        }
        Ok(())
    }

    fn pam(&mut self, settings: &Settings) -> Result<()> {
        if !self.sshd.user.is_on("usepam") {
            self.obstacles
                .push("sshd does not use PAM; set UsePAM yes in its configuration".into());
        }
        let service = self.sshd.pam_service().to_owned();
        let stack = pam::stack(&service, &|file| self.pam_text(file))?;
        if let Some(own) = stack.iter().find(|line| line.rule.runs(pam::MODULE)) {
            self.obstacles.push(format!(
                "{} has a {} line that setup did not write; take it out first",
                own.file.display(),
                pam::MODULE
            ));
        }
        let mut options: Vec<String> =
            (service != "sshd").then(|| format!("service={service}")).into_iter().collect();
        if self.mode == Mode::Audit {
            let line = lines::pam("account", "optional", &options, settings);
            return self.edit_pam(&service, |text| marked::prepend(text, &line));
        }

        let session = lines::pam("session", "required", &options, settings);
        let peers: Vec<_> =
            stack.iter().filter(|line| line.rule.is("account", pam::PEER)).collect();
        for option in peers.iter().flat_map(|line| &line.rule.arguments) {
            match Options::parse(std::slice::from_ref(option)) {
                Ok(_) => options.push(option.clone()),
                Err(why) => {
                    self.remarks.push(format!("Dropped from pam_slurm_adopt's line: {why}."))
                }
            }
        }
        self.note_bypass(&stack);
        // Where the module stands twice, the first refusal must be the last.
        let control = if peers.iter().all(|line| line.rule.only_refuses()) {
            "required"
        } else {
            "requisite"
        };
        let account = lines::pam("account", control, &options, settings);
        for file in peers.iter().map(|line| &line.file).collect::<BTreeSet<_>>() {
            self.take_over(file, &options)?;
        }
        self.edit_pam(&service, |text| marked::prepend(text, &account))?;
        if Version::of_this_node() == Version::V1 {
            for service in [&*service]
                .into_iter()
                .chain(FENCED_SERVICES)
                .filter(|name| pam::file_of(name).is_some())
            {
                self.edit_pam(service, |text| marked::append(text, lines::PAM_FENCE))?;
            }
        }
        if self.mode == Mode::Pam {
            self.edit_pam(&service, |text| marked::append(text, &session))?;
        }
        Ok(())
    }

    /// Sites let their administrators past pam_slurm_adopt, and our lines come before that.
    fn note_bypass(&mut self, stack: &[Located]) {
        let rules: Vec<&Rule> =
            stack.iter().map(|line| &line.rule).filter(|rule| rule.kind == "account").collect();
        let Some(peer) = rules.iter().position(|rule| rule.runs(pam::PEER)) else { return };
        let skips_peer = |(position, rule): (usize, &&Rule)| {
            rule.can_end_the_stack() || position + rule.longest_jump() >= peer
        };
        if !rules[peer].only_refuses() || rules[..peer].iter().enumerate().any(skips_peer) {
            let effect = "PAM admits some users without pam_slurm_adopt's consent, and gpuguard will admit only the exempt";
            match self.has_own_settings {
                true => self.remarks.push(format!("Warning: {effect}.")),
                false => self.obstacles.push(format!(
                    "{effect}; name them in exempt_groups or exempt_users in {}",
                    settings::PATH
                )),
            }
        }
    }

    /// Each line gets a successor, so that jumps over it still land where they did. A `sufficient`
    /// one is how users with jobs get past the site's later modules, so ours goes on doing that.
    fn take_over(&mut self, file: &Path, options: &[String]) -> Result<()> {
        let replace =
            |line: &str| match Rule::parse(line).filter(|rule| rule.is("account", pam::PEER)) {
                _ if line.contains(pam::PEER) && line.trim_end().ends_with('\\') => {
                    fail!(
                        "pam_slurm_adopt's line in {} is continued on the next; join the two",
                        file.display()
                    )
                }
                Some(rule) if rule.only_refuses() => {
                    Ok(marked::in_place_of(line, "account [default=ignore] pam_permit.so\n"))
                }
                Some(rule) => {
                    Ok(marked::in_place_of(line, &lines::module("account", &rule.control, options)))
                }
                None => Ok(line.to_owned()),
            };
        let text: Result<String> =
            self.pam_text(file)?.split_inclusive('\n').map(replace).collect();
        let text = text?;
        self.remarks
            .push(format!("gpuguard takes over from pam_slurm_adopt in {}.", file.display()));
        self.undo.edit(&in_etc(file), Reader::Pam, |_| text)
    }

    fn force_command(&mut self, settings: &Settings) -> Result<()> {
        let mut obstacles: Vec<String> = self
            .sshd
            .unreadable_key_sources()
            .map(|source| {
                format!("sshd has an {source}, whose keys the helper cannot see and would refuse")
            })
            .collect();
        for (file, directives) in sshd_files::files(&|file| self.text(file))? {
            for keyword in directives.conflicts_with(installed::HELPER) {
                obstacles.push(format!(
                    "{} has another {keyword}, which cannot work beside the helper",
                    file.display()
                ));
            }
        }
        if installed::helper_is_on_nosuid_mount() {
            obstacles.push(format!("{} is on a nosuid mount", installed::helper().display()));
        }
        self.obstacles.extend(obstacles.into_iter().map(|obstacle| obstacle + "; use --mode pam"));

        let forced = lines::force_command(settings, &installed::helper());
        self.add_to_ssh(sshd_files::MAIN.as_ref(), Reader::Sshd, lines::ACCEPT_ENV, &forced)?;
        self.add_to_ssh(sshd_files::CLIENT_MAIN.as_ref(), Reader::Ssh, lines::SEND_ENV, "")
    }

    /// `first` must come before any Match or Host, and `last` opens one.
    fn add_to_ssh(&mut self, main: &Path, reader: Reader, first: &str, last: &str) -> Result<()> {
        let drop_in = main.with_extension("d").join("gpuguard.conf");
        if Directives::parse(&self.text(main)?).includes(&drop_in) {
            return self.replace(&drop_in, reader, &[first, last].concat());
        }
        self.undo.edit(main, reader, |text| {
            match marked::prepend(text.unwrap_or_default(), first) {
                text if last.is_empty() => text,
                text => marked::append(&text, last),
            }
        })
    }

    fn replace(&mut self, file: &Path, reader: Reader, lines: &str) -> Result<()> {
        self.undo.edit(file, reader, |old| marked::in_place_of(old.unwrap_or_default(), lines))
    }

    fn edit_pam(&mut self, service: &str, change: impl FnOnce(&str) -> String) -> Result<()> {
        let file = in_etc(service.as_ref());
        let text = change(&self.pam_text(&file)?);
        self.undo.edit(&file, Reader::Pam, |_| text)
    }

    /// The distribution's own file is copied to /etc, and never edited.
    fn pam_text(&self, file: &Path) -> Result<String> {
        let vendors = || {
            system::read_text(
                &Path::new(pam::VENDOR_DIRECTORY).join(file.file_name().unwrap_or_default()),
            )
        };
        self.undo.planned(&in_etc(file))?.map_or_else(vendors, Ok)
    }

    fn text(&self, file: &Path) -> Result<String> {
        Ok(self.undo.planned(file)?.unwrap_or_default())
    }
}

fn in_etc(file: &Path) -> PathBuf {
    Path::new(pam::DIRECTORY).join(file.strip_prefix(pam::VENDOR_DIRECTORY).unwrap_or(file))
}

/// Other nodes would load the plugin from a shared file, with or without the package.
fn why_not_ours(file: &Path) -> Option<&'static str> {
    let existing = file.ancestors().find(|path| path.exists())?;
    if rustix::fs::statvfs(existing).ok()?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Some("is read-only");
    }
    let kind = rustix::fs::statfs(existing).ok()?.f_type as u32;
    (!LOCAL_FILE_SYSTEMS.contains(&kind)).then_some("is on a shared file system")
}
