//! The plan for PAM, taking over from the scheduler's own module included.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpuguard_cli::SCHEDULER;
use gpuguard_cli::files::marked;
use gpuguard_cli::files::pam::{self, Located, Rule};
use gpuguard_core::{Result, Settings, Version, fail};
use gpuguard_host::Files;
use gpuguard_login::pam_options::Options;

use super::{Mode, Planner, Reader, lines};

const AUTHSELECT: &str = "/etc/authselect";
const FENCED_SERVICES: [&str; 5] = ["login", "cron", "crond", "atd", "systemd-user"];

impl Planner<'_> {
    pub(super) fn pam(&mut self, settings: &Settings) -> Result<()> {
        if !self.node.sshd.user.is_on("usepam") {
            self.obstacles
                .push("sshd does not use PAM; set UsePAM yes in its configuration".into());
        }
        let service = self.node.sshd.pam_service().to_owned();
        let stack = pam::stack(&service, &self.planned())?;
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
        let peers: Vec<_> = stack.iter().filter(|line| line.rule.is_peer_in(&service)).collect();
        options.extend(self.carried_options(&peers));
        // Only our first line refuses. The others leave a user with no job to the site's modules.
        let lenient = [&options[..], &["action_no_jobs=ignore".to_owned()]].concat();
        if !peers.is_empty() && peers.iter().all(|line| line.rule.ignores_no_job()) {
            options.clone_from(&lenient);
        }
        self.check_peers_are_ours_to_replace(&peers, &service);
        // Where the module stands twice, the first refusal must be the last.
        let only_refuse = peers.iter().all(|line| line.rule.only_refuses());
        let control = if only_refuse { "required" } else { "requisite" };
        let account = lines::pam("account", control, &options, settings);
        for file in peers.iter().map(|line| &line.file).collect::<BTreeSet<_>>() {
            self.take_over(file, &service, &lenient)?;
        }
        self.edit_pam(&service, |text| marked::prepend(text, &account))?;
        if self.node.version == Version::V1 {
            let services = [&*service].into_iter().chain(FENCED_SERVICES);
            for service in services.filter(|name| pam::file_of(name, self.files).is_some()) {
                self.edit_pam(service, |text| marked::append(text, lines::PAM_FENCE))?;
            }
        }
        if self.mode == Mode::Pam {
            self.edit_pam(&service, |text| marked::append(text, &session))?;
        }
        self.compare_access(&service, settings)
    }

    fn carried_options(&mut self, peers: &[&Located]) -> Vec<String> {
        let mut carried = Vec::new();
        for option in peers.iter().flat_map(|line| &line.rule.arguments) {
            let is_ours_to_set = ["service=", "action_no_jobs="]
                .iter()
                .any(|key| option.to_lowercase().starts_with(key));
            match Options::parse(std::slice::from_ref(option)) {
                Ok(_) if is_ours_to_set || carried.contains(option) => {}
                Ok(_) => carried.push(option.clone()),
                Err(why) => self.remarks.push(format!(
                    "Dropped from {}'s line: {why}.",
                    SCHEDULER.adopting_module.unwrap_or_default()
                )),
            }
        }
        carried
    }

    fn check_peers_are_ours_to_replace(&mut self, peers: &[&Located], service: &str) {
        let own_file = in_etc(service.as_ref());
        for line in peers.iter().filter(|line| in_etc(&line.file) != own_file) {
            let own_file = own_file.display();
            if self.files.resolved(&line.file).starts_with(AUTHSELECT) {
                self.obstacles.push(format!(
                "{line} is authselect's, which would refuse or overwrite an edit; move that line from your authselect profile to {own_file}"
            ));
            } else if line.rule.option("service").as_deref() == Some("*") {
                self.obstacles.push(format!(
                "{line} keeps users with no job out of other services too, and gpuguard takes over only for sshd; give each service's file a line of its own, {own_file} included"
            ));
            }
        }
    }

    /// Each line gets a successor, so that jumps over it still land where they did. A `sufficient`
    /// one is how users with jobs get past the site's later modules, so ours goes on doing that.
    fn take_over(&mut self, file: &Path, service: &str, options: &[String]) -> Result<()> {
        let peer = SCHEDULER.adopting_module.unwrap_or_default();
        let replace = |line: &str| match Rule::parse(line).filter(|rule| rule.is_peer_in(service)) {
            _ if line.contains(peer) && line.trim_end().ends_with('\\') => {
                fail!("{peer}'s line in {} is continued on the next; join the two", file.display())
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
        self.remarks.push(format!("gpuguard takes over from {peer} in {}.", file.display()));
        self.undo.edit(self.files, &in_etc(file), Reader::Pam, |_| text)
    }

    fn edit_pam(&mut self, service: &str, change: impl FnOnce(&str) -> String) -> Result<()> {
        let file = in_etc(service.as_ref());
        let text = change(&self.pam_text(&file)?);
        self.undo.edit(self.files, &file, Reader::Pam, |_| text)
    }

    /// The distribution's own file is copied to /etc, and never edited.
    fn pam_text(&self, file: &Path) -> Result<String> {
        let vendors = Path::new(pam::VENDOR_DIRECTORY).join(file.file_name().unwrap_or_default());
        Ok(self.planned().text(&in_etc(file))?.or(self.files.text(&vendors)?).unwrap_or_default())
    }
}

fn in_etc(file: &Path) -> PathBuf {
    Path::new(pam::DIRECTORY).join(file.strip_prefix(pam::VENDOR_DIRECTORY).unwrap_or(file))
}
