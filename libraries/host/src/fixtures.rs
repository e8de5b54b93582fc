//! Files for tests: each path with its text.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpuguard_core::Result;

use crate::files::{Files, matches};

impl Files for BTreeMap<&str, &str> {
    fn bytes(&self, file: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.get(&*file.to_string_lossy()).map(|text| text.as_bytes().to_vec()))
    }

    fn exists(&self, path: &Path) -> bool {
        self.keys().any(|file| Path::new(file).starts_with(path))
    }

    fn matching(&self, pattern: &Path) -> Vec<PathBuf> {
        self.keys().map(PathBuf::from).filter(|file| matches(pattern, file)).collect()
    }

    fn resolved(&self, file: &Path) -> PathBuf {
        file.to_owned()
    }
}
