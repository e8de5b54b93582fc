//! Enforcement on cgroup v1, by rules in the devices controller.
//!
//! A v1 cgroup can never exceed its parent, so no rule here can widen what the scheduler denies the job.

use std::cell::LazyCell;
use std::io::{ErrorKind, Write as _};

use cgroups_rs::devices::DevicePermissions::{Read, Write};
use cgroups_rs::devices::{DeviceType, DevicesController};

use gpuguard_core::gpu::driver::Drivers;
use gpuguard_core::{Cgroup, Context, DeviceNumber, Filter, Range, Result, Tree};

const ANY_MINOR: i64 = -1;

/// Denials reach every cgroup below `cgroup`, present and future.
pub fn apply(cgroup: &Cgroup, filter: &Filter) -> Result<()> {
    let controller = DevicesController::new(cgroup.directory());
    rules(filter, &Drivers::of_this_node())
        .try_for_each(|(major, minor)| {
            controller.deny_device(DeviceType::Char, major, minor, &[Read, Write])
        })
        .cannot_at("deny devices in", cgroup.directory())
}

/// v1 does not list a cgroup's denials. But it refuses to allow a child what the parent denies, so
/// each rule is tried on `empty_child`, where an allowance opens nothing to anybody.
pub fn parent_enforces(empty_child: &Cgroup, filter: &Filter) -> bool {
    let path = empty_child.directory().join("devices.allow");
    let Ok(mut allow) = std::fs::OpenOptions::new().write(true).open(path) else { return false };
    rules(filter, &Drivers::of_this_node()).all(|(major, minor)| {
        let minor = if minor == ANY_MINOR { "*".into() } else { minor.to_string() };
        ["r", "w"].iter().all(|access| {
            let written = allow.write_all(format!("c {major}:{minor} {access}").as_bytes());
            written.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        })
    })
}

/// Takes the denials back from the whole subtree, where allowances do not spread by themselves.
/// A cgroup whose parent denies a device by its own rules keeps that denial.
pub fn lift(cgroup: &Cgroup, filter: &Filter) {
    for below in cgroup.subtree() {
        // A list that is not "allow all" belongs to somebody who chose what to allow.
        if below.read("devices.list").is_some_and(|list| list.starts_with("a ")) {
            allow(&below, rules(filter, &Drivers::of_this_node()));
        }
    }
}

/// Takes back single denials from an earlier, narrower filter.
pub fn reopen(cgroup: &Cgroup, devices: impl Iterator<Item = DeviceNumber>) {
    allow(cgroup, devices.map(|number| (number.major.into(), number.minor.into())));
}

fn allow(cgroup: &Cgroup, rules: impl Iterator<Item = (i64, i64)>) {
    let controller = DevicesController::new(cgroup.directory());
    for (major, minor) in rules {
        if let Err(error) = controller.allow_device(DeviceType::Char, major, minor, &[Read, Write])
        {
            log::debug!("{major}:{minor} stays denied: {error}");
        }
    }
}

/// v1 has no ranges, and cannot allow one minor out of a denied major.
///
/// The kernel searches the whole list at each new rule and each open, so all 8192 capability minors
/// would hold up a job's start. Those that the driver has for no card of this machine are left out.
fn rules(filter: &Filter, drivers: &Drivers) -> impl Iterator<Item = (i64, i64)> + use<> {
    let caps = LazyCell::new(|| drivers.nvidia_caps_minors(filter.caps_major?));
    let mut rules = Vec::new();
    for &Range { major, first, last, whole_major } in &filter.denied {
        if whole_major {
            rules.push((major.into(), ANY_MINOR));
            continue;
        }
        let is_needed = |minor: &u32| {
            Some(major) != filter.caps_major
                || caps.as_ref().is_none_or(|minors| minors.contains(minor))
        };
        rules.extend((first..=last).filter(is_needed).map(|minor| (major.into(), minor.into())));
    }
    rules.into_iter()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use gpuguard_core::Inventory;
    use gpuguard_core::fixtures::{device, nvidia, put};

    const CAPS_MAJOR: u32 = 240;

    /// The driver's tables, which always have 135 files for each of 32 cards, and two cards.
    fn put_driver(root: &Path) {
        let mut names = vec!["config".to_owned(), "monitor".to_owned()];
        for (card, instance) in (0..32).flat_map(|card| (0..15).map(move |gi| (card, gi))) {
            names.push(format!("gpu{card}/gi{instance}/access"));
            names.extend((0..8).map(|ci| format!("gpu{card}/gi{instance}/ci{ci}/access")));
        }
        let lines = names.iter().zip(1..).map(|(name, minor)| format!("{name} {minor}\n"));
        put(root, "proc/driver/nvidia-caps/mig-minors", &lines.collect::<String>());
        put(root, "proc/driver/nvidia-caps/nvlink-minors", "fabric-mgmt 0\n");
        put(root, "proc/driver/nvidia-caps/sys-minors", "fabric-imex-mgmt 4323\n");
        put(root, "proc/driver/nvidia/gpus/a/information", "");
        put(root, "proc/driver/nvidia/gpus/b/information", "");
    }

    fn denied_caps(root: &Path, narrow: impl Fn(Filter) -> Filter) -> Vec<i64> {
        let filter = narrow(Filter::covering(&Inventory::default(), Some(CAPS_MAJOR)));
        let caps = rules(&filter, &Drivers { root }).filter(|rule| rule.0 == i64::from(CAPS_MAJOR));
        let mut minors: Vec<i64> = caps.map(|(_, minor)| minor).collect();
        minors.sort();
        minors
    }

    fn for_an_instance(filter: Filter) -> Filter {
        let mut instance = nvidia(0, 1);
        instance.devices.extend([147, 148].map(|minor| device("/dev/cap", CAPS_MAJOR, minor)));
        filter.except(&[instance])
    }

    #[test]
    fn single_rules_cover_the_capabilities_of_this_machines_cards() {
        let root = tempfile::tempdir().unwrap();
        put_driver(root.path());
        let mut expected: Vec<i64> = (0..=272).chain([4323]).collect();
        assert_eq!(denied_caps(root.path(), Filter::reopenable), expected);
        expected.retain(|minor| ![147, 148].contains(minor));
        assert_eq!(denied_caps(root.path(), for_an_instance), expected);
        assert_eq!(denied_caps(root.path(), |filter| filter), [ANY_MINOR]);
    }

    #[test]
    fn without_tables_or_cards_every_capability_gets_a_rule() {
        let root = tempfile::tempdir().unwrap();
        let table = "proc/driver/nvidia-caps/mig-minors";
        for damage in [None, Some(""), Some("config\n"), Some("config 1\ngpu1/gi0/access x\n")] {
            put_driver(root.path());
            match damage {
                Some(text) => put(root.path(), table, text),
                None => std::fs::remove_file(root.path().join(table)).unwrap(),
            }
            assert_eq!(denied_caps(root.path(), for_an_instance).len(), 8190, "{damage:?}");
        }
        put_driver(root.path());
        std::fs::remove_dir_all(root.path().join("proc/driver/nvidia")).unwrap();
        assert_eq!(denied_caps(root.path(), for_an_instance).len(), 8190);
    }
}
