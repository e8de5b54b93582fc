//! A state of the node's files and services, and getting there in an order that locks nobody out.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Context, Result, fail};
use gpuguard_host::{Disk, Files, installed, output, system};
use serde::{Deserialize, Serialize};

use crate::replace::replace_file;
use crate::sshd::Sshd;
use crate::strays::AUDIT_TIMER;
use crate::{bus, fence, selinux};

/// The program that reads a file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reader {
    Bus,
    Gpuguard,
    #[serde(rename = "slurm")]
    Scheduler,
    Logind,
    Pam,
    Podman,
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
    pub audit_timer: bool,
}

#[derive(Default, Serialize)]
pub struct Changes {
    /// Each file that differs, and its diff.
    files: BTreeMap<PathBuf, String>,
    commands: Vec<String>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.commands.is_empty()
    }

    pub fn show(&self) {
        let lines = self.files.values().chain(&self.commands).flat_map(|text| text.lines());
        lines.for_each(|line| output::say(&line.replace('\t', "    ")));
    }
}

impl State {
    pub fn as_it_is_now(&self) -> Result<Self> {
        let files = self
            .files
            .iter()
            .map(|(file, &(reader, _))| Ok((file.clone(), (reader, Disk.exact_text(file)?))));
        Ok(Self {
            files: files.collect::<Result<_>>()?,
            setuid: installed::helper_is_setuid(),
            fence: fence::is_enabled(),
            policy: selinux::is_loaded_by_setup(),
            audit_timer: system::is_enabled(AUDIT_TIMER),
        })
    }

    pub fn changes_from(&self, now: &Self) -> Changes {
        let mut changes = Changes::default();
        for ((file, (_, new)), (_, old)) in self.files.iter().zip(now.files.values()) {
            let [from, to] = [old, new]
                .map(|text| text.as_ref().map_or("/dev/null".into(), |_| file.to_string_lossy()));
            let [before, after] = [old, new].map(|text| text.as_deref().unwrap_or_default());
            if old != new {
                let diff = similar::TextDiff::from_lines(before, after);
                changes
                    .files
                    .insert(file.clone(), diff.unified_diff().header(&from, &to).to_string());
            }
        }
        let mut run = |differs: bool, command| changes.commands.extend(differs.then_some(command));
        let (helper, sign) = (installed::helper(), if self.setuid { '+' } else { '-' });
        let module = if self.policy { "--install gpuguard.cil" } else { "--remove gpuguard" };
        let switch =
            |on, unit| format!("systemctl {} --now {unit}", if on { "enable" } else { "disable" });
        run(self.setuid != now.setuid, format!("chmod u{sign}s {}", helper.display()));
        run(self.policy != now.policy, format!("semodule {module}"));
        run(self.fence != now.fence, switch(self.fence, fence::SERVICE));
        run(self.audit_timer != now.audit_timer, switch(self.audit_timer, AUDIT_TIMER));
        changes
    }

    /// For an image. It asks nothing of systemd but to make links, and the next boot does the rest.
    pub fn lay_down(&self) -> Result<()> {
        self.files.values().try_for_each(|&(reader, _)| self.write(reader).map(drop))?;
        if self.policy {
            selinux::load()?;
        }
        installed::set_helper_setuid(self.setuid)?;
        system::set_enabled(fence::SERVICE, self.fence)?;
        system::set_enabled(AUDIT_TIMER, self.audit_timer)
    }

    /// Jobs have their records before any login depends on them.
    pub fn bring_up(&self) -> Result<()> {
        self.write(Reader::Gpuguard)?;
        self.set_systemd()?;
        if self.policy {
            selinux::load()?;
        }
        self.write_and_tell(Reader::Scheduler, SCHEDULER.start_recording)?;
        self.set_logind()?;
        self.set_bus()?;
        installed::set_helper_setuid(self.setuid || installed::helper_is_setuid())?;
        self.write(Reader::Pam)?;
        fence::set_service(self.fence)?;
        system::set_enabled_now(AUDIT_TIMER, self.audit_timer)?;
        self.set_sshd()?;
        installed::set_helper_setuid(self.setuid)
    }

    /// The other way round. It goes on past a step that fails, so that as much as possible is back,
    /// and names every failure.
    pub fn fall_back_to(&self) -> Result<()> {
        let steps = [
            installed::set_helper_setuid(self.setuid || installed::helper_is_setuid()),
            // While sshd may still run the helper, the helper keeps its bit.
            self.restore_sshd().and_then(|()| installed::set_helper_setuid(self.setuid)),
            self.write(Reader::Pam).map(drop),
            self.write(Reader::Gpuguard).and_then(|_| fence::set_service(self.fence)),
            system::set_enabled_now(AUDIT_TIMER, self.audit_timer),
            self.set_bus(),
            self.set_logind(),
            self.set_systemd(),
            if self.policy { Ok(()) } else { selinux::unload() },
            self.write_and_tell(Reader::Scheduler, |is_unread| {
                if is_unread { (SCHEDULER.restore)() } else { Ok(()) }
            }),
        ];
        let failures: Vec<_> = steps.into_iter().filter_map(|step| Some(step.err()?.0)).collect();
        if !failures.is_empty() {
            fail!("{}", failures.join("; "));
        }
        Ok(())
    }

    fn set_systemd(&self) -> Result<()> {
        self.write_and_tell(Reader::Systemd, |is_unread| {
            if is_unread && system::systemd_is_running() {
                system::systemctl(&["daemon-reload"])?;
            }
            Ok(())
        })
    }

    fn set_logind(&self) -> Result<()> {
        self.write_and_tell(Reader::Logind, |is_unread| {
            if is_unread {
                // This makes it read its files again. One that is not running will read them anyway.
                let _ = system::systemctl(&["kill", "--signal=HUP", "systemd-logind"]);
            }
            Ok(())
        })
    }

    fn set_bus(&self) -> Result<()> {
        self.write(Reader::Podman)?;
        self.write_and_tell(Reader::Bus, |is_unread| {
            if is_unread && system::systemd_is_running() {
                bus::reload();
            }
            Ok(())
        })
    }

    fn set_sshd(&self) -> Result<()> {
        self.write(Reader::Ssh)?;
        let changed = self.write(Reader::Sshd)?;
        let mut files =
            self.files.iter().filter(|(_, (reader, _))| *reader == Reader::Sshd).peekable();
        if files.peek().is_some() {
            let sshd = Sshd::ask().cannot("validate sshd's new configuration")?;
            if changed || files.any(|(file, _)| sshd.has_not_read(file)) {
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

    /// `tell` learns whether `reader` has yet to read its files. If this fails or is interrupted, a
    /// mark stays for the next run, which would find the files right. A boot clears it.
    fn write_and_tell(&self, reader: Reader, tell: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let mark = PathBuf::from(format!("/run/gpuguard-setup.unread-{reader:?}"));
        let is_left_over = mark.exists();
        // A full /run must not stop an undo.
        let _ = std::fs::write(&mark, "");
        tell(self.write(reader)? || is_left_over).map(|()| drop(std::fs::remove_file(&mark)))
    }

    /// Gives whether that changed any of `reader`'s files.
    pub fn write(&self, reader: Reader) -> Result<bool> {
        let mut changed = false;
        for (file, (_, text)) in self.files.iter().filter(|(_, (its, _))| *its == reader) {
            if Disk.exact_text(file)? != *text {
                changed = true;
                match text {
                    Some(text) => {
                        replace_file(file, text, 0o644)?;
                        selinux::relabel(&[file]);
                    }
                    None => std::fs::remove_file(file).cannot_at("remove", file)?,
                }
            }
        }
        Ok(changed)
    }
}
