//! The lab: throwaway QEMU nodes with Debian's systemd, sshd and Slurm, and stand-in GPUs.
//!
//! Nothing here touches the host's sshd, PAM, Slurm or cgroups. Being test code, it panics on
//! whatever goes wrong.

mod ask;
mod cell;
mod install;
mod node;
mod output;
mod setup;
mod terminal;
mod vm;

pub use ask::{Ask, gpus, pbs_job, slurm_job};
pub use cell::{CELLS, Cell, Site};
pub use install::{PACKAGE, PENALTY_EXEMPTIONS, first_release, package};
pub use node::{Job, Node};
pub use output::Output;
pub use setup::{Cluster, Mode, Setup, example, write};
pub use terminal::Terminal;
pub use vm::free_ports;

/// One word for the shell.
pub fn quote(text: &str) -> String {
    shell_words::quote(text).into_owned()
}

pub fn repository() -> &'static std::path::Path {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}
