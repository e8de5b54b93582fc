//! Listing a directory where a failure may count as finding nothing.

use std::path::{Path, PathBuf};

/// Empty where the directory is absent or cannot be read.
pub fn paths_in<P: AsRef<Path>>(directory: P) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
