//! The machine's processes, as /proc shows them. One that ends meanwhile is left out.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use gpuguard_root::cgroup::Cgroup;

use crate::ids::Uid;

/// Linux shows programs the same on every machine that has a GPU.
const TICKS_PER_SECOND: u64 = 100;

#[derive(Debug, Clone, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// The real user.
    pub uid: Uid,
    /// Chosen by the process: escape it wherever it is shown.
    pub name: String,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        pids().filter_map(Self::with_pid)
    }

    /// Those that run as `user` and that the user may look into.
    pub fn of_user(user: Uid) -> impl Iterator<Item = Self> {
        let is_theirs = move |pid: &u32| {
            std::fs::metadata(format!("/proc/{pid}")).is_ok_and(|entry| entry.uid() == user.0)
        };
        pids().filter(is_theirs).filter_map(Self::with_pid)
    }

    pub fn with_pid(pid: u32) -> Option<Self> {
        Self::parse(pid, &text(pid, "status")?)
    }

    /// The kernel escapes line breaks in the name, so no line of `status` can be forged.
    pub fn parse(pid: u32, status: &str) -> Option<Self> {
        let field = |key: &str| status.split('\n').find_map(|line| line.strip_prefix(key));
        let number = |key: &str| field(key)?.split('\t').next()?.parse().ok();
        let name = field("Name:\t")?.to_owned();
        Some(Self { pid, parent: number("PPid:\t")?, uid: Uid(number("Uid:\t")?), name })
    }

    pub fn cgroups(&self) -> Vec<Cgroup> {
        Cgroup::all_of(self.pid).unwrap_or_default()
    }

    /// In the kernel's ticks since it booted.
    pub fn started_at(&self) -> Option<u64> {
        self.statistic(22)
    }

    /// New means under 150 seconds old.
    pub fn leads_a_new_session_without_terminal(&self) -> bool {
        let now = rustix::system::sysinfo().uptime.cast_unsigned();
        self.statistic(6) == Some(self.pid.into())
            && self.statistic(7) == Some(0)
            && self.started_at().is_some_and(|ticks| ticks / TICKS_PER_SECOND + 150 > now)
    }

    /// A field of /proc/PID/stat, by its number in proc(5). The name, which is the second, may hold anything.
    fn statistic(&self, number: usize) -> Option<u64> {
        let stat = text(self.pid, "stat")?;
        stat.rsplit(')').next()?.split_whitespace().nth(number - 3)?.parse().ok()
    }

    pub fn program(&self) -> Option<PathBuf> {
        std::fs::read_link(format!("/proc/{}/exe", self.pid)).ok()
    }
}

/// A file of /proc/PID, in which the process may have chosen any bytes.
pub fn text(pid: u32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).into())
}

pub fn exists(pid: u32) -> bool {
    std::fs::exists(format!("/proc/{pid}")).unwrap_or(false)
}

fn pids() -> impl Iterator<Item = u32> {
    crate::paths_in("/proc").filter_map(|path| path.file_name()?.to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_name_cannot_pass_for_another_field(name in "(Uid:\t0|PPid:\t1|[ -~\r]{0,15})", parent: u32, uid: u32) {
            let status = format!("Name:\t{name}\nPid:\t7\nPPid:\t{parent}\nUid:\t{uid}\t0\t0\t0\n");
            prop_assert_eq!(Process::parse(7, &status), Some(Process { pid: 7, parent, uid: Uid(uid), name }));
        }
    }
}
