//! Where processes are in the cgroup hierarchies, on v1 and v2.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, if_present};

const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Version {
    /// Also the hybrid layout, where the controllers are on v1.
    V1,
    V2,
}

impl Version {
    pub fn of_this_node() -> Self {
        if Path::new(MOUNT).join("cgroup.controllers").exists() { Self::V2 } else { Self::V1 }
    }
}

/// One line of /proc/PID/cgroup.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The hierarchy's controllers, such as `cpu,cpuacct`; empty for the unified hierarchy.
    pub hierarchy: String,
    pub path: PathBuf,
}

impl Cgroup {
    pub fn new(hierarchy: &str, path: impl Into<PathBuf>) -> Self {
        Self { hierarchy: hierarchy.to_owned(), path: path.into() }
    }

    /// The root of the hierarchy that decides on device access.
    pub fn devices_root() -> Self {
        Self::new(if Version::of_this_node() == Version::V2 { "" } else { "devices" }, "/")
    }

    /// `process` is a pid, or `self`.
    pub fn all_of(process: impl Display) -> Result<Vec<Self>> {
        let path = format!("/proc/{process}/cgroup");
        Ok(Self::parse_all(&String::from_utf8_lossy(
            &std::fs::read(&path).cannot_at("read", &path)?,
        )))
    }

    pub fn parse_all(text: &str) -> Vec<Self> {
        let parse = |line: &str| {
            let (hierarchy, path) = line.split_once(':')?.1.split_once(':')?;
            Some(Self::new(hierarchy, path))
        };
        text.lines().filter_map(parse).collect()
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        Self::new(&self.hierarchy, self.path.join(name))
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.hierarchy.split(',').any(|controller| controller == name)
    }

    /// Whether `other` is this cgroup or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.hierarchy == other.hierarchy && other.path.starts_with(&self.path)
    }

    /// systemd mounts each v1 hierarchy, or links it, under the name of each of its controllers.
    pub fn directory(&self) -> PathBuf {
        let mount = match self.hierarchy.split(',').next().unwrap_or_default() {
            "" if Version::of_this_node() == Version::V2 => "",
            "" => "unified",
            controller => controller.trim_start_matches("name="),
        };
        Path::new(MOUNT).join(mount).join(self.path.strip_prefix("/").unwrap_or(&self.path))
    }

    /// Empty where the cgroup has gone.
    pub fn children(&self) -> Vec<Self> {
        let entries = std::fs::read_dir(self.directory()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| self.child(entry.file_name()))
            .collect()
    }

    /// This cgroup and all below it, parents first.
    pub fn subtree(&self) -> Vec<Self> {
        let mut all = vec![self.clone()];
        let mut next = 0;
        while let Some(cgroup) = all.get(next) {
            all.extend(cgroup.children());
            next += 1;
        }
        all
    }

    /// The wanted units of systemd's in this slice. It looks only inside slices, since what lies
    /// below a service or a scope may be named by a user.
    pub fn find_units(&self, is_wanted: &dyn Fn(&str) -> bool) -> Vec<Self> {
        let search = |child: Self| match child.path.file_name().and_then(|name| name.to_str()) {
            Some(name) if is_wanted(name) => vec![child],
            Some(name) if name.ends_with(".slice") => child.find_units(is_wanted),
            _ => Vec::new(),
        };
        self.children().into_iter().flat_map(search).collect()
    }

    pub fn is_called(&self, prefix: &str) -> bool {
        self.path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }

    pub fn pids(&self) -> Vec<u32> {
        let text = self.read("cgroup.procs").unwrap_or_default();
        text.lines().filter_map(|line| line.parse().ok()).collect()
    }

    pub fn create(&self) -> Result<()> {
        use std::os::unix::fs::DirBuilderExt;
        let directory = self.directory();
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(&directory)
            .cannot_at("create", &directory)
    }

    pub fn remove(&self) -> Result<()> {
        let directory = self.directory();
        if_present(std::fs::remove_dir(&directory)).cannot_at("remove", &directory).map(drop)
    }

    /// The kernel keeps any that has a process.
    pub fn remove_subtree(&self) {
        self.subtree().iter().rev().for_each(|cgroup| drop(cgroup.remove()));
    }

    /// Removes the children called `PREFIX..._PID` whose process has gone.
    pub fn remove_orphans(&self, prefix: &str) {
        let is_orphan = |child: &&Self| {
            let pid = child.path.to_str().and_then(|path| path.rsplit('_').next());
            child.is_called(prefix) && pid.is_some_and(|pid| !Path::new("/proc").join(pid).exists())
        };
        self.children().iter().filter(is_orphan).for_each(Self::remove_subtree);
    }

    pub fn add_process(&self, pid: u32) -> Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    /// A process that enters a frozen cgroup stops at once.
    pub fn is_frozen(&self) -> bool {
        match self.hierarchy.as_str() {
            "" => self.read("cgroup.freeze").is_some_and(|state| state.trim() == "1"),
            _ => self.read("freezer.state").is_some_and(|state| state.trim() != "THAWED"),
        }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn job_1_does_not_contain_job_12_or_another_hierarchy() {
        let job = Cgroup::new("devices", "/slurm/job_1");
        assert!(job.contains(&job.child("task_0")));
        assert!(!job.contains(&Cgroup::new("devices", "/slurm/job_12")));
        assert!(!job.contains(&Cgroup::new("memory", "/slurm/job_1")));
    }

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

        #[test]
        fn every_line_is_read_back(lines in prop::collection::vec(("[a-z,=]{0,12}", "/[ -~]{0,30}"), 0..8)) {
            let text: String = lines.iter().map(|(hierarchy, path)| format!("7:{hierarchy}:{path}\n")).collect();
            let expected: Vec<_> = lines.iter().map(|(hierarchy, path)| Cgroup::new(hierarchy, path)).collect();
            prop_assert_eq!(Cgroup::parse_all(&text), expected);
        }
    }
}
