//! The plan for sshd and the ssh client, which only ForceCommand mode changes.

use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_cli::files::sshd::{self as sshd_files, Directives};
use gpuguard_core::{Result, Settings};
use gpuguard_host::{Files, installed};

use super::{Planner, Reader, USE_PAM, lines};

const PROFILE: &str = "/etc/profile.d/00-gpuguard.sh";

impl Planner<'_> {
    pub(super) fn force_command(&mut self, settings: &Settings) -> Result<()> {
        let unseen = |source| {
            format!("sshd has an {source}, whose keys the helper cannot see and would refuse")
        };
        let mut obstacles = Vec::from_iter(self.node.sshd.unreadable_key_sources().map(unseen));
        for (file, directives) in self.node.sshd.launch.files(&self.planned())? {
            let keywords = directives.conflicts_with(installed::HELPER, settings).into_iter();
            obstacles.extend(keywords.map(|keyword| sshd_files::conflict_in(&file, keyword)));
        }
        obstacles.extend_from_slice(&self.node.helpers_obstacles);
        self.obstacles.extend(obstacles.into_iter().map(|obstacle| obstacle + USE_PAM));

        self.replace(PROFILE.as_ref(), Reader::Gpuguard, &lines::profile(&self.node.helper))?;
        let forced = lines::force_command(settings, &self.node.helper);
        let main = self.node.sshd.launch.main_file();
        self.add_to_ssh(&main, Reader::Sshd, &lines::accept_env(), &forced)?;
        self.add_to_ssh(sshd_files::CLIENT_MAIN.as_ref(), Reader::Ssh, &lines::send_env(), "")
    }

    /// `first` must come before any Match or Host, and `last` opens one.
    fn add_to_ssh(&mut self, main: &Path, reader: Reader, first: &str, last: &str) -> Result<()> {
        let drop_in = main.with_extension("d").join("gpuguard.conf");
        if Directives::parse(&self.planned().text(main)?.unwrap_or_default()).includes(&drop_in) {
            return self.replace(&drop_in, reader, &[first, last].concat());
        }
        self.undo.edit(self.files, main, reader, |text| {
            match marked::prepend(text.unwrap_or_default(), first) {
                text if last.is_empty() => text,
                text => marked::append(&text, last),
            }
        })
    }
}
