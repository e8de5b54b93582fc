//! The plan for Slurm: what it must be running with, and the plugin's line.

use std::path::Path;

use gpuguard_cli::files::marked;
use gpuguard_core::cgroup::Version;
use gpuguard_core::error::{Context, Error, Result};
use gpuguard_core::slurm::site::{Site, release_of};

use super::{Planner, Reader, lines};
use crate::{doctor, plugin, system};

const DELEGATE_DROP_IN: &str = "/etc/systemd/system/slurmd.service.d/gpuguard-delegate.conf";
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

impl Planner {
    pub(super) fn slurm(&mut self, site: &Site) -> Result<()> {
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

        // Without it, systemd may move a job's processes out of their devices cgroup at any reload.
        let drop_in = Path::new(DELEGATE_DROP_IN);
        if Version::of_this_node() == Version::V1
            && (drop_in.exists() || !doctor::slurmd_is_delegated()?)
        {
            self.replace(drop_in, Reader::Systemd, lines::DELEGATE)?;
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
