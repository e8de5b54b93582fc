//! Writing a file that others may be reading.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use gpuguard_core::{Context, Result, if_present};

/// Replaces the file at once, and keeps its owner and mode.
pub fn replace_file(file: &Path, text: &str, mode_if_new: u32) -> Result<()> {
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
        let mode = old.map_or(mode_if_new, |old| old.mode());
        draft.as_file().set_permissions(std::fs::Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(file).map(drop).map_err(std::io::Error::from)
    };
    replace().cannot_at("write", file)
}
