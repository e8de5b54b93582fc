//! The combinations of Slurm release and cgroup version that are tested.

use std::path::PathBuf;
use std::process::Command;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cell {
    pub name: &'static str,
    pub suite: &'static str,
    pub release: &'static str,
    pub v1: bool,
}

pub const CELLS: [Cell; 4] = [
    Cell { name: "24.11", suite: "trixie", release: "24.11", v1: false },
    Cell { name: "22.05-v1", suite: "bookworm", release: "22.05", v1: true },
    Cell { name: "26.05", suite: "forky", release: "26.05", v1: false },
    Cell { name: "22.05-v2", suite: "bookworm", release: "22.05", v1: false },
];

impl Cell {
    pub fn named(name: &str) -> Result<Self, String> {
        let known = CELLS.map(|cell| cell.name).join(", ");
        CELLS
            .into_iter()
            .find(|cell| cell.name == name)
            .ok_or(format!("no cell is called {name}; there are {known}"))
    }

    pub fn at_least(&self, release: &str) -> bool {
        self.release >= release
    }

    pub fn image_directory(&self) -> PathBuf {
        cache().join(self.suite)
    }

    pub fn build_image(&self) {
        let mut build = Command::new(crate::repository().join("tests/image/build"));
        let status = build.arg(self.suite).arg(self.image_directory()).status().unwrap();
        assert!(status.success(), "the {} image could not be built", self.suite);
    }
}

pub fn cache() -> PathBuf {
    let home = || std::env::home_dir().expect("HOME is not set").join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("gpuguard-lab")
}
