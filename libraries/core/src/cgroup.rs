//! Walking and changing the cgroup hierarchies, which a login's root path has no need of.

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

pub use gpuguard_root::cgroup::Cgroup;

use crate::error::{Context, Result, if_present};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Version {
    /// Also the hybrid layout, where the controllers are on v1.
    V1,
    V2,
}

impl Version {
    pub fn of_this_node() -> Self {
        if gpuguard_root::cgroup::node_has_v2() { Self::V2 } else { Self::V1 }
    }
}

/// The root of the hierarchy that decides on device access.
pub fn devices_root() -> Cgroup {
    Cgroup::new(if Version::of_this_node() == Version::V2 { "" } else { "devices" }, "/")
}

/// On v1, the parent of the devices cgroups that we make for logins where the scheduler makes none.
pub fn own_devices_cgroups() -> Cgroup {
    Cgroup::new("devices", "/gpuguard")
}

pub trait Tree: Clone {
    fn child(&self, name: impl AsRef<Path>) -> Self;
    /// Empty where the cgroup has gone.
    fn children(&self) -> Vec<Self>;
    /// Those whose names begin with `prefix`.
    fn children_called(&self, prefix: &str) -> Vec<Self> {
        self.children().into_iter().filter(|child| child.name().starts_with(prefix)).collect()
    }
    fn name(&self) -> &str;
    fn pids(&self) -> Vec<u32>;
    fn exists(&self) -> bool;
    /// Whether it is in a hierarchy by which schedulers find the processes of a job.
    fn tracks_jobs(&self) -> bool;
    fn create(&self) -> Result<()>;
    fn remove(&self) -> Result<()>;

    /// This cgroup and all below it, parents first.
    fn subtree(&self) -> Vec<Self> {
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
    fn find_units(&self, is_wanted: &dyn Fn(&str) -> bool) -> Vec<Self> {
        let search = |child: Self| match child.name() {
            name if is_wanted(name) => vec![child],
            name if name.ends_with(".slice") => child.find_units(is_wanted),
            _ => Vec::new(),
        };
        self.children().into_iter().flat_map(search).collect()
    }

    /// The kernel keeps any that has a process.
    fn remove_subtree(&self) {
        self.subtree().iter().rev().for_each(|cgroup| drop(cgroup.remove()));
    }

    /// Removes the children called `PREFIX..._PID` whose process has gone.
    fn remove_orphans(&self, prefix: &str) {
        let is_orphan = |child: &&Self| {
            let pid = child.name().rsplit('_').next().and_then(|pid| pid.parse().ok());
            !pid.is_some_and(crate::processes::exists)
        };
        self.children_called(prefix).iter().filter(is_orphan).for_each(Self::remove_subtree);
    }
}

impl Tree for Cgroup {
    fn child(&self, name: impl AsRef<Path>) -> Self {
        Self::new(&self.hierarchy, self.path.join(name))
    }

    fn children(&self) -> Vec<Self> {
        let entries = std::fs::read_dir(self.directory()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| self.child(entry.file_name()))
            .collect()
    }

    fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    fn pids(&self) -> Vec<u32> {
        let text = self.read("cgroup.procs").unwrap_or_default();
        text.lines().filter_map(|line| line.parse().ok()).collect()
    }

    fn tracks_jobs(&self) -> bool {
        self.hierarchy.is_empty() || self.has_controller("freezer")
    }

    fn exists(&self) -> bool {
        self.directory().exists()
    }

    fn create(&self) -> Result<()> {
        let (directory, mut builder) = (self.directory(), std::fs::DirBuilder::new());
        builder.recursive(true).mode(0o755).create(&directory).cannot_at("create", &directory)
    }

    fn remove(&self) -> Result<()> {
        let directory = self.directory();
        if_present(std::fs::remove_dir(&directory)).cannot_at("remove", &directory).map(drop)
    }
}
