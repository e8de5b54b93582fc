//! The combinations of Slurm release, cgroup version and site that are tested.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Output;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cell {
    pub name: &'static str,
    pub suite: &'static str,
    pub release: &'static str,
    pub v1: bool,
    pub site: Site,
    /// Where a site's own build of Slurm is installed, on the host and on the node alike.
    pub own_slurm: Option<&'static str>,
    /// The same for PBS, on a node that then has no Slurm.
    pub pbs: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Site {
    Plain,
    /// A compute node and its head node, unlike the plain site in all that tests/image/provision-hard sets.
    Hard,
    Selinux,
    Pbs,
}

const fn plain(name: &'static str, suite: &'static str, release: &'static str, v1: bool) -> Cell {
    Cell { name, suite, release, v1, site: Site::Plain, own_slurm: None, pbs: None }
}

/// `make test` has the first three.
pub const CELLS: [Cell; 6] = [
    plain("24.11", "trixie", "24.11", false),
    plain("22.05-v1", "bookworm", "22.05", true),
    Cell { site: Site::Hard, ..plain("hard", "trixie", "24.11", false) },
    plain("26.05", "forky", "26.05", false),
    plain("22.05-v2", "bookworm", "22.05", false),
    Cell { site: Site::Selinux, ..plain("selinux", "trixie", "24.11", false) },
];

impl Cell {
    pub fn named(name: &str) -> Result<Self, String> {
        let known = CELLS.map(|cell| cell.name).join(", ");
        CELLS
            .into_iter()
            .find(|cell| cell.name == name)
            .ok_or(format!("no cell is called {name}; there are {known}"))
    }

    /// The plain cells of this machine's Debian release, where what was built here can run.
    pub fn like_the_host() -> Vec<Self> {
        let system = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let is_alike = |cell: &Self| {
            cell.site == Site::Plain && system.contains(&format!("VERSION_CODENAME={}", cell.suite))
        };
        CELLS.into_iter().filter(is_alike).collect()
    }

    /// The same cell with the Slurm that is installed under `prefix`.
    pub fn with_slurm(self, prefix: &Path) -> Result<Self, String> {
        let slurmd = prefix.join("sbin/slurmd");
        if self.site != Site::Plain
            || !prefix.is_absolute()
            || prefix == Path::new("/usr")
            || !slurmd.exists()
        {
            return Err(format!(
                "--slurm needs a plain cell, and the absolute path of a directory of Slurm's own with sbin/slurmd in it, not {}",
                prefix.display()
            ));
        }
        let version = Output::of(Command::new(slurmd).arg("-V"), &[]).ok();
        let release = version.rsplit(' ').next().unwrap()[..5].to_owned().leak();
        let name = format!("own-{release}-v{}", if self.v1 { 1 } else { 2 }).leak();
        Ok(Self { name, release, own_slurm: Some(prefix.display().to_string().leak()), ..self })
    }

    /// The cells for the PBS that is installed under `prefix`. On v1 its own cgroups hook is on.
    pub fn with_pbs(prefix: &Path) -> Result<[Self; 2], String> {
        let Some(&like) = Self::like_the_host().first() else {
            return Err("no cell has this machine's Debian release".into());
        };
        if !prefix.is_absolute() || !prefix.join("sbin/pbs_mom").exists() {
            return Err(format!(
                "--pbs needs the absolute path of a directory with sbin/pbs_mom in it, not {}",
                prefix.display()
            ));
        }
        let pbs = Some(&*prefix.display().to_string().leak());
        Ok([("pbs-v2", false), ("pbs-v1", true)].map(|(name, v1)| Self {
            name,
            v1,
            site: Site::Pbs,
            pbs,
            ..like
        }))
    }

    pub fn at_least(&self, release: &str) -> bool {
        self.release >= release
    }

    /// Whether its Slurm has `AutoDetect` for this vendor's library, `nvml` or `rsmi`.
    pub fn detects(&self, library: &str) -> bool {
        match self.own_slurm {
            Some(prefix) => ["lib", "lib64"]
                .iter()
                .any(|lib| Path::new(&format!("{prefix}/{lib}/slurm/gpu_{library}.so")).exists()),
            None => library != "nvml" || self.suite != "forky",
        }
    }

    pub fn image_directory(&self) -> PathBuf {
        cache()
            .join([self.suite].into_iter().chain(self.image_kind()).collect::<Vec<_>>().join("-"))
    }

    pub fn build_image(&self) {
        let mut build = Command::new(crate::repository().join("tests/image/build"));
        build.arg(self.suite).arg(self.image_directory()).args(self.image_kind());
        assert!(build.status().unwrap().success(), "the image of {} could not be built", self.name);
    }

    fn image_kind(&self) -> Option<&'static str> {
        match self.site {
            Site::Plain => None,
            Site::Pbs => Some("pbs"),
            Site::Hard | Site::Selinux => Some(self.name),
        }
    }
}

pub fn cache() -> PathBuf {
    let home = || std::env::home_dir().expect("HOME is not set").join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("gpuguard-lab")
}
