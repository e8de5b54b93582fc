//! What the planner must know of this node, apart from its files.

use std::path::PathBuf;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Context, Result, Version};
use gpuguard_host::{Disk, Needs, installed};

use crate::mode::Mode;
use crate::selinux;
use crate::setup::accounts;
use crate::setup::undo::Undo;
use crate::sshd::Sshd;

pub struct Node {
    /// The mode that was last applied.
    pub earlier_mode: Option<Mode>,
    /// What earlier runs have kept, with no edit planned.
    pub undo: Undo,
    pub scheduler: Needs,
    pub sshd: Sshd,
    pub version: Version,
    pub helper: PathBuf,
    /// What would keep the helper from becoming root.
    pub helpers_obstacles: Vec<String>,
    /// gpuguard.toml, should the node have none.
    pub first_settings: String,
}

impl Node {
    pub fn examine(earlier: Option<&Undo>, is_offline: bool) -> Result<Self> {
        let (mut undo, helper) = (Undo::begin(Mode::Audit, earlier, &Disk)?, installed::helper());
        undo.is_for_an_image |= is_offline;
        let needs = if is_offline { SCHEDULER.needs_offline } else { SCHEDULER.needs };
        let scheduler = needs(&undo.planned(&Disk))?;
        // v1 needs more lines, and those do no harm on v2.
        let version = if undo.is_for_an_image { Version::V1 } else { Version::of_this_node() };
        // The mount on which an image is built says nothing of the one that it boots from.
        let nosuid = !is_offline && installed::helper_is_on_nosuid_mount();
        let nosuid = nosuid.then(|| format!("{} is on a nosuid mount", helper.display()));
        let confined = selinux::keeps_users_from_the_helper();
        Ok(Self {
            earlier_mode: earlier.map(|undo| undo.mode),
            undo,
            scheduler,
            sshd: if is_offline { Sshd::ask_in_an_image() } else { Sshd::ask() }
                .cannot("use sshd's present configuration")?,
            version,
            helper,
            helpers_obstacles: nosuid.into_iter().chain(confined).collect(),
            first_settings: accounts::first_settings(),
        })
    }
}
