//! Where a process is in the cgroup hierarchies, on v1 and v2.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

const MOUNT: &str = "/sys/fs/cgroup";

/// One line of /proc/PID/cgroup.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The hierarchy's controllers, such as `cpu,cpuacct`; empty for the unified hierarchy.
    pub hierarchy: String,
    pub path: PathBuf,
}

pub fn node_has_v2() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

impl Cgroup {
    pub fn new(hierarchy: &str, path: impl Into<PathBuf>) -> Self {
        Self { hierarchy: hierarchy.to_owned(), path: path.into() }
    }

    /// `process` is a pid, or `self`.
    pub fn all_of(process: impl Display) -> Result<Vec<Self>> {
        let path = format!("/proc/{process}/cgroup");
        let bytes = std::fs::read(&path).cannot_at("read", &path)?;
        Ok(Self::parse_all(&String::from_utf8_lossy(&bytes)))
    }

    pub fn parse_all(text: &str) -> Vec<Self> {
        let fields = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        fields.map(|(hierarchy, path)| Self::new(hierarchy, path)).collect()
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.hierarchy.split(',').any(|controller| controller == name)
    }

    /// Whether one of `others` is this cgroup or lies below it.
    pub fn holds(&self, others: &[Self]) -> bool {
        others.iter().any(|it| it.hierarchy == self.hierarchy && it.path.starts_with(&self.path))
    }

    /// systemd mounts each v1 hierarchy, or links it, under the name of each of its controllers.
    pub fn directory(&self) -> PathBuf {
        let mount = match self.hierarchy.split(',').next().unwrap_or_default() {
            "" if !node_has_v2() => "unified",
            controller => controller.trim_start_matches("name="),
        };
        Path::new(MOUNT).join(mount).join(self.path.strip_prefix("/").unwrap_or(&self.path))
    }

    /// A process that enters a frozen cgroup stops at once.
    pub fn is_frozen(&self) -> bool {
        let control = if self.hierarchy.is_empty() { "cgroup.freeze" } else { "freezer.state" };
        self.read(control).is_some_and(|state| !["0", "THAWED"].contains(&state.trim()))
    }

    pub fn add_process(&self, pid: u32) -> Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    pub fn read(&self, control: &str) -> Option<String> {
        std::fs::read_to_string(self.directory().join(control)).ok()
    }

    /// Never creates the file, so that a wrong path is an error.
    pub fn write(&self, control: &str, value: &str) -> Result<()> {
        let path = self.directory().join(control);
        let file = std::fs::OpenOptions::new().write(true).open(&path);
        file.and_then(|mut file| file.write_all(value.as_bytes())).cannot_at("write to", &path)
    }
}
