//! Enforcement on cgroup v1, by rules in the devices controller.
//!
//! A v1 cgroup can never exceed its parent, so no rule here can widen what Slurm denies the job.

use cgroups_rs::devices::DevicePermissions::{Read, Write};
use cgroups_rs::devices::{DeviceType, DevicesController};

use super::Filter;
use crate::cgroup::Cgroup;
use crate::error::{Context, Result};
use crate::gpu::Device;

const ANY_MINOR: i64 = -1;

/// Denials reach every cgroup below `cgroup`, present and future.
pub fn apply(cgroup: &Cgroup, filter: &Filter) -> Result<()> {
    let controller = DevicesController::new(cgroup.directory());
    rules(filter)
        .try_for_each(|(major, minor)| {
            controller.deny_device(DeviceType::Char, major, minor, &[Read, Write])
        })
        .cannot_at("deny devices in", cgroup.directory())
}

/// Takes the denials back from the whole subtree, where allowances do not spread by themselves.
/// A cgroup whose parent denies a device by its own rules keeps that denial.
pub fn lift(cgroup: &Cgroup, filter: &Filter) {
    for below in cgroup.subtree() {
        // A list that is not "allow all" belongs to somebody who chose what to allow.
        if below.read("devices.list").is_some_and(|list| list.starts_with("a ")) {
            allow(&below, rules(filter));
        }
    }
}

/// Takes back single denials from an earlier, narrower filter.
pub fn reopen<'a>(cgroup: &Cgroup, devices: impl Iterator<Item = &'a Device>) {
    allow(cgroup, devices.map(|device| (device.number.major.into(), device.number.minor.into())));
}

fn allow(cgroup: &Cgroup, rules: impl Iterator<Item = (i64, i64)>) {
    let controller = DevicesController::new(cgroup.directory());
    for (major, minor) in rules {
        if let Err(error) = controller.allow_device(DeviceType::Char, major, minor, &[Read, Write])
        {
            tracing::debug!("{major}:{minor} stays denied: {error}");
        }
    }
}

/// v1 has no ranges, and cannot allow one minor out of a denied major.
fn rules(filter: &Filter) -> impl Iterator<Item = (i64, i64)> {
    filter.denied.iter().flat_map(|range| {
        let minors = if range.whole_major {
            ANY_MINOR..=ANY_MINOR
        } else {
            range.first.into()..=range.last.into()
        };
        minors.map(|minor| (range.major.into(), minor))
    })
}
