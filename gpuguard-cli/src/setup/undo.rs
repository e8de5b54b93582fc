//! What setup keeps in order to undo itself. Every later release must read format 1.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use gpuguard_cli::files::marked;
use gpuguard_core::{Context, Error, Result, fail, if_present};
use gpuguard_host::files::Edited;
use gpuguard_host::{Disk, Files, installed};
use serde::{Deserialize, Serialize};

use super::state::{Reader, State};
use crate::mode::Mode;
use crate::replace::replace_file;
use crate::selinux;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Undo {
    format: u32,
    pub mode: Mode,
    /// Part of the format, but not restored: 0.1.0 installed the helper setuid everywhere.
    helper_was_setuid: bool,
    files: BTreeMap<PathBuf, Saved>,
    made_directories: Vec<PathBuf>,
    /// Whether setup has run in an image, which may boot on either version of cgroups.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_an_image: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Saved {
    reader: Reader,
    /// `None` where there was no file.
    original: Option<String>,
    written: Option<String>,
}

impl Undo {
    pub fn load() -> Result<Option<Self>> {
        let text = if_present(std::fs::read_to_string(path())).cannot_at("read", path())?;
        text.map(|text| Self::decode(&text).cannot_at("read", path())).transpose()
    }

    fn decode(text: &str) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text).cannot("parse it")?;
        let format = &value["format"];
        if *format != FORMAT {
            fail!("it has format {format}, and this release of gpuguard reads format {FORMAT}");
        }
        serde_json::from_value(value).cannot("parse it")
    }

    /// Carries over all that `earlier` knows, with each file as it would be without us.
    pub fn begin(mode: Mode, earlier: Option<&Self>, files: &dyn Files) -> Result<Self> {
        let Some(earlier) = earlier else {
            let helper_was_setuid = installed::helper_is_setuid();
            return Ok(Self {
                format: FORMAT,
                mode,
                helper_was_setuid,
                files: BTreeMap::new(),
                made_directories: Vec::new(),
                is_for_an_image: false,
            });
        };
        let mut undo = Self { mode, ..earlier.clone() };
        for (file, saved) in &mut undo.files {
            saved.original = earlier.without_us(files, file)?;
            saved.written.clone_from(&saved.original);
        }
        Ok(undo)
    }

    /// The file as it would be without setup. Somebody's later edits are kept.
    fn without_us(&self, files: &dyn Files, file: &Path) -> Result<Option<String>> {
        let (saved, now) = (self.files.get(file), files.exact_text(file)?);
        let Some(text) = &now else { return Ok(None) };
        if let Some(saved) = saved.filter(|saved| saved.written == now) {
            return Ok(saved.original.clone());
        }
        let Some(plain) = marked::without_blocks(text) else {
            let file = file.display();
            fail!("{file} has a BEGIN or END gpuguard line without its partner; mend that by hand")
        };
        let was_only_ours = plain.is_empty()
            && !text.is_empty()
            && saved.is_none_or(|saved| saved.original.is_none());
        Ok((!was_only_ours).then_some(plain))
    }

    /// `files` with the edits that are planned so far, and without those of any earlier run.
    pub fn planned<'a>(&'a self, files: &'a dyn Files) -> impl Files {
        Edited(files, |file: &Path| match self.files.get(&files.resolved(file)) {
            Some(saved) => Ok(saved.written.clone()),
            None => Ok(files.text(file)?.map(|text| marked::without_blocks(&text).unwrap_or(text))),
        })
    }

    pub fn covers(&self, file: &Path) -> bool {
        self.files.contains_key(&Disk.resolved(file))
    }

    pub fn edit(
        &mut self,
        files: &dyn Files,
        file: &Path,
        reader: Reader,
        change: impl FnOnce(Option<&str>) -> String,
    ) -> Result<()> {
        // A link stays a link, and its target is edited.
        let file = files.resolved(file);
        let original = self.without_us(files, &file)?;
        let missing = file.ancestors().skip(1).take_while(|directory| !files.exists(directory));
        self.made_directories.extend(missing.map(Path::to_owned));
        let saved =
            self.files.entry(file).or_insert(Saved { reader, written: original.clone(), original });
        saved.written = Some(change(saved.written.as_deref()));
        Ok(())
    }

    /// For a file that has been replaced since.
    pub fn forget(&mut self, file: &Path) {
        self.files.remove(&Disk.resolved(file));
    }

    pub fn planned_state(&self) -> State {
        let files = self
            .files
            .iter()
            .map(|(file, saved)| (file.clone(), (saved.reader, saved.written.clone())));
        State {
            files: files.collect(),
            setuid: self.mode == Mode::ForceCommand,
            fence: self.mode != Mode::Audit,
            policy: selinux::is_enabled() || self.is_for_an_image && selinux::is_on_at_boot(),
            audit_timer: self.mode == Mode::Audit,
        }
    }

    pub fn stock_state(&self) -> Result<State> {
        let files = Self::begin(self.mode, Some(self), &Disk)?.planned_state().files;
        Ok(State { files, setuid: false, fence: false, policy: false, audit_timer: false })
    }

    pub fn save(&self) -> Result<()> {
        installed::make_state_directory()?;
        // It may hold copies of files that only root can read.
        let text = serde_json::to_string_pretty(self).cannot_at("encode", path())?;
        replace_file(&path(), &text, 0o600).map(|()| selinux::relabel(&[&path()]))
    }

    pub fn discard(&self) -> Result<()> {
        for directory in &self.made_directories {
            // Fails, as it should, where somebody has put a file there since.
            let _ = std::fs::remove_dir(directory);
        }
        std::fs::remove_file(path()).cannot_at("remove", path())
    }
}

fn path() -> PathBuf {
    Path::new(installed::STATE).join("undo.json")
}

pub fn lock() -> Result<File> {
    // Only root can open it, so no user can hold setup up.
    let path = Path::new("/run/gpuguard-setup.lock");
    let mut options = File::options();
    std::os::unix::fs::OpenOptionsExt::mode(options.append(true).create(true), 0o600);
    let file = options.open(path).cannot_at("open", path)?;
    file.try_lock().map_err(|_| Error("another gpuguard setup is running".into()))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn undo_data_of_format_1_opens_whole() {
        let text = include_str!("undo-format-1.json");
        let again = serde_json::to_value(Undo::decode(text).unwrap()).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(text).unwrap());
        assert!(Undo::decode(r#"{"format":2}"#).unwrap_err().0.contains("it has format 2"));
    }

    #[test]
    fn a_file_comes_back_exactly_or_with_later_edits_kept() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().canonicalize().unwrap().join("sshd");
        std::fs::write(&file, "no line end").unwrap();
        let mut undo = Undo::begin(Mode::Pam, None, &Disk).unwrap();
        undo.edit(&Disk, &file, Reader::Pam, |text| marked::append(text.unwrap(), "ours\n"))
            .unwrap();
        let written = undo.planned(&Disk).text(&file).unwrap().unwrap();
        let restored = |text: String| {
            std::fs::write(&file, text).unwrap();
            undo.stock_state().unwrap().files[&file].1.clone().unwrap()
        };
        assert_eq!(restored(written.clone()), "no line end");
        assert_eq!(restored(written + "theirs\n"), "no line end\ntheirs\n");
    }
}
