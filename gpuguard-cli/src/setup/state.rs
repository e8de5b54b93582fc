//! A state of the node's files and services, and getting there in an order that locks nobody out.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuguard_core::error::{Context, Error, Result, if_present};
use gpuguard_core::slurm::site::Slurmd;
use gpuguard_core::store::Store;
use gpuguard_core::{fail, trusted};
use serde::{Deserialize, Serialize};

use crate::sshd::Sshd;
use crate::{doctor, fence, installed, plugin, selinux, system};

const LEARNING_PATIENCE: std::time::Duration = std::time::Duration::from_secs(150);

/// The program that reads a file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reader {
    Gpuguard,
    Slurm,
    Logind,
    Pam,
    Ssh,
    Sshd,
    Systemd,
}

pub struct State {
    /// `None` for a file that is absent.
    pub files: BTreeMap<PathBuf, (Reader, Option<String>)>,
    pub setuid: bool,
    pub fence: bool,
    /// Whether our SELinux module is loaded.
    pub policy: bool,
}

impl State {
    pub fn as_it_is_now(&self) -> Result<Self> {
        let files =
            self.files.iter().map(|(file, &(reader, _))| Ok((file.clone(), (reader, read(file)?))));
        Ok(Self {
            files: files.collect::<Result<_>>()?,
            setuid: installed::helper_is_setuid(),
            fence: fence::is_enabled(),
            policy: selinux::is_loaded_by_setup(),
        })
    }

    pub fn show_changes_from(&self, now: &Self) {
        for ((file, (_, new)), (_, old)) in self.files.iter().zip(now.files.values()) {
            let name = |text: &Option<String>| {
                text.as_ref().map_or("/dev/null".into(), |_| file.to_string_lossy())
            };
            let diff = similar::TextDiff::from_lines(
                old.as_deref().unwrap_or_default(),
                new.as_deref().unwrap_or_default(),
            );
            let diff = diff.unified_diff().header(&name(old), &name(new)).to_string();
            diff.lines().for_each(|line| system::say(&line.replace('\t', "    ")));
        }
        if self.setuid != now.setuid {
            system::say(&format!(
                "chmod u{}s {}",
                if self.setuid { '+' } else { '-' },
                installed::helper().display()
            ));
        }
        if self.policy != now.policy {
            system::say(&format!(
                "semodule {}",
                if self.policy { "--install gpuguard.cil" } else { "--remove gpuguard" }
            ));
        }
        if self.fence != now.fence {
            system::say(&format!(
                "systemctl {} --now {}",
                if self.fence { "enable" } else { "disable" },
                fence::SERVICE
            ));
        }
    }

    /// Jobs have their records before any login depends on them.
    pub fn bring_up(&self) -> Result<()> {
        self.write(Reader::Gpuguard)?;
        self.set_systemd()?;
        if self.policy {
            selinux::load()?;
        }
        let has_new_stack = self.write(Reader::Slurm)?;
        plugin::select()?;
        Store::of_this_node().wait_while_learning(LEARNING_PATIENCE);
        if has_new_stack || plugin_is_at_work().is_err() {
            let inventory = Store::of_this_node().inventory_path();
            let before = system::modified(&inventory);
            restart_slurmd()?;
            Store::of_this_node().wait_while_learning(LEARNING_PATIENCE);
            system::wait_until(|| match system::modified(&inventory) > before {
                true => plugin_is_at_work(),
                false => {
                    Err(Error("the plugin did not learn this node's GPUs; see slurmd's log".into()))
                }
            })?;
        }
        self.set_logind()?;
        installed::set_helper_setuid(self.setuid || installed::helper_is_setuid())?;
        self.write(Reader::Pam)?;
        fence::set_service(self.fence)?;
        self.set_sshd()?;
        installed::set_helper_setuid(self.setuid)
    }

    /// The other way round. It goes on past a step that fails, so that as much as possible is back.
    pub fn fall_back_to(&self) -> Result<()> {
        let steps = [
            installed::set_helper_setuid(self.setuid || installed::helper_is_setuid()),
            // While sshd may still run the helper, the helper keeps its bit.
            self.restore_sshd().and_then(|()| installed::set_helper_setuid(self.setuid)),
            self.write(Reader::Pam).map(drop),
            self.write(Reader::Gpuguard).and_then(|_| fence::set_service(self.fence)),
            self.set_logind(),
            self.set_systemd(),
            if self.policy { Ok(()) } else { selinux::unload() },
            self.write(Reader::Slurm).and_then(|changed| {
                // A slurmd that we brought down comes back, and one that its owner stopped stays so.
                let has_failed = || system::unit_is("slurmd", "is-failed");
                if changed && (Slurmd::running().is_ok() || has_failed()) {
                    restart_slurmd()
                } else {
                    Ok(())
                }
            }),
        ];
        steps.into_iter().collect()
    }

    fn set_systemd(&self) -> Result<()> {
        if self.write(Reader::Systemd)? && system::systemd_is_running() {
            system::run("systemctl", &["daemon-reload"])?;
        }
        Ok(())
    }

    fn set_logind(&self) -> Result<()> {
        if self.write(Reader::Logind)? {
            // This makes it read its files again. One that is not running will read them anyway.
            let _ = system::run("systemctl", &["kill", "--signal=HUP", "systemd-logind"]);
        }
        Ok(())
    }

    fn set_sshd(&self) -> Result<()> {
        self.write(Reader::Ssh)?;
        let changed = self.write(Reader::Sshd)?;
        let mut files =
            self.files.iter().filter(|(_, (reader, _))| *reader == Reader::Sshd).peekable();
        if files.peek().is_some() {
            let sshd = Sshd::ask().cannot("validate sshd's new configuration")?;
            let is_unread =
                |file| sshd.loaded_at().is_some_and(|loaded| system::modified(file) > Some(loaded));
            if changed || files.any(|(file, _)| is_unread(file)) {
                sshd.reload()?;
            }
        }
        Ok(())
    }

    fn restore_sshd(&self) -> Result<()> {
        self.write(Reader::Ssh)?;
        self.write(Reader::Sshd)?;
        // Even with no change: an earlier attempt may have failed between that and the reload.
        if self.files.values().any(|(reader, _)| *reader == Reader::Sshd) {
            Sshd::reload_if_running()?;
        }
        Ok(())
    }

    /// Gives whether that changed any of `reader`'s files.
    fn write(&self, reader: Reader) -> Result<bool> {
        let mut changed = false;
        for (file, (_, text)) in self.files.iter().filter(|(_, (its, _))| *its == reader) {
            if read(file)? != *text {
                changed = true;
                match text {
                    Some(text) => write(file, text, 0o644)?,
                    None => std::fs::remove_file(file).cannot_at("remove", file)?,
                }
            }
        }
        Ok(changed)
    }
}

fn restart_slurmd() -> Result<()> {
    system::say("Restarting slurmd; the jobs keep running.");
    system::run("systemctl", &["restart", "slurmd"]).map(drop)
}

fn plugin_is_at_work() -> Result<()> {
    if Slurmd::running()?.loaded_plugin().is_none() || Store::of_this_node().inventory()?.is_none()
    {
        fail!("slurmd has not loaded the plugin; see its log");
    }
    match doctor::unrecorded_jobs(0)?.first() {
        Some(job) => fail!("job {job} did not get a record; see slurmd's log"),
        None => Ok(()),
    }
}

pub fn read(file: &Path) -> Result<Option<String>> {
    let bytes = if_present(std::fs::read(file)).cannot_at("read", file)?;
    bytes.map(trusted::as_text).transpose().cannot_at("read", file)
}

/// Replaces the file at once, and keeps its owner and mode.
pub fn write(file: &Path, text: &str, mode_if_new: u32) -> Result<()> {
    let replace = || {
        let directory = file.parent().unwrap_or(Path::new("/"));
        let missing: Vec<&Path> = directory.ancestors().take_while(|path| !path.exists()).collect();
        for directory in missing.into_iter().rev() {
            std::fs::create_dir(directory)?;
            std::fs::set_permissions(directory, std::fs::Permissions::from_mode(0o755))?;
        }
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(text.as_bytes())?;
        let old = if_present(std::fs::metadata(file))?;
        if let Some(old) = &old {
            std::os::unix::fs::fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
        draft.as_file().set_permissions(std::fs::Permissions::from_mode(
            old.map_or(mode_if_new, |old| old.mode()),
        ))?;
        draft.as_file().sync_all()?;
        draft.persist(file).map(drop).map_err(std::io::Error::from)
    };
    replace().cannot_at("write", file)?;
    selinux::relabel(&[file]);
    Ok(())
}
