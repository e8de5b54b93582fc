//! The fence: outside jobs, ordinary users open no GPU.
//!
//! It is a device filter on the cgroups of the systemd units that run users' code. On v2 the filter
//! itself lets exempt accounts pass. v1 has no such test, so there it binds everybody, and PAM lets
//! exempt accounts out: what goes wrong then costs an administrator a GPU, and gives nobody one.

use std::process::Command;
use std::time::Duration;

use gpuguard_core::{
    Cgroup, Context, Exemptions, Filter, Inventory, Process, Result, Store, Tree, Version,
    devices_root,
};
use gpuguard_host::command;
use gpuguard_root::outside::{FENCE_PIN, release};

use crate::units::Unit;
use crate::{v1, v2};

/// On v1 systemd resets a unit's device rules at each reload, which the kernel refuses for a
/// cgroup that has a child. This empty child is that child. It comes before the rules, so it
/// shows only that they were begun.
const PIN: &str = FENCE_PIN;

/// The cgroup of each running unit among `units`, in the hierarchy that decides on devices.
pub fn cgroups_of(units: &[Unit]) -> Vec<Cgroup> {
    let devices = devices_root();
    let tracked = Cgroup::new(if devices.hierarchy.is_empty() { "" } else { "name=systemd" }, "/");
    let found = tracked.find_units(&|name| units.iter().any(|unit| unit.has_cgroup_called(name)));
    found.into_iter().map(|cgroup| Cgroup::new(&devices.hierarchy, cgroup.path)).collect()
}

/// Fences the running units among `units`. It goes on past a unit that fails.
pub fn raise(units: &[Unit], exempt: &Exemptions) -> Result<()> {
    let filter = filter();
    let fence = |cgroup: &Cgroup| match Version::of_this_node() {
        Version::V2 => v2::apply(cgroup, &filter, exempt),
        Version::V1 => cgroup.child(PIN).create().and_then(|()| v1::apply(cgroup, &filter)),
    };
    let raised: Vec<Result<()>> = cgroups_of(units).iter().map(fence).collect();
    if Version::of_this_node() == Version::V1 {
        release_open_sessions(exempt);
    }
    raised.into_iter().collect()
}

/// Takes the fence down everywhere but around `kept`, and around the units that `is_kept` knows by name.
pub fn lift_except(kept: &[Unit], is_kept: impl Fn(&str) -> bool) -> Result<()> {
    let (filter, kept) = (filter(), cgroups_of(kept));
    let mut fenced = fenced()
        .into_iter()
        .filter(|cgroup| !is_kept(cgroup.name()))
        .filter(|cgroup| !kept.iter().any(|kept| kept.holds(std::slice::from_ref(cgroup))));
    fenced.try_for_each(|cgroup| lift(&cgroup, &filter))
}

/// A fence that went up before the driver or the scheduler did not know all that `inventory` has.
pub fn catch_up_with(inventory: &Inventory) -> Result<()> {
    if Filter::deny_all_gpus(inventory).depends_on_the_node()
        && was_raised(&devices_root().child("user.slice"))
    {
        let mut systemctl = Command::new("/usr/bin/systemctl");
        systemctl.args(["reload", "gpuguard-fence.service"]).env_clear();
        command::output(systemctl, Duration::from_secs(30)).cannot("extend the fence")?;
    }
    Ok(())
}

/// Whether the rules hold in `cgroup`. Only root can ask.
pub fn is_fenced(cgroup: &Cgroup) -> bool {
    was_raised(cgroup)
        && (Version::of_this_node() == Version::V2
            || v1::parent_enforces(&cgroup.child(PIN), &filter()))
}

fn was_raised(cgroup: &Cgroup) -> bool {
    match Version::of_this_node() {
        Version::V2 => v2::is_applied(cgroup).unwrap_or(false),
        Version::V1 => cgroup.child(PIN).exists(),
    }
}

fn release_open_sessions(exempt: &Exemptions) {
    for &uid in &exempt.uids {
        let slice = Cgroup::new("name=systemd", format!("/user.slice/user-{uid}.slice"));
        // After su, an administrator's session holds other users' processes too.
        let processes = slice.subtree().into_iter().flat_map(|cgroup| cgroup.pids());
        for Process { pid, .. } in
            processes.filter_map(Process::with_pid).filter(|it| it.uid == uid)
        {
            // The process may have ended since it was listed.
            let _ = release(pid);
        }
    }
}

/// Before the scheduler has started there is no inventory, and the drivers' ranges are the whole filter.
fn filter() -> Filter {
    Filter::deny_all_gpus(&Store::of_this_node().inventory().ok().flatten().unwrap_or_default())
}

fn lift(cgroup: &Cgroup, filter: &Filter) -> Result<()> {
    match Version::of_this_node() {
        Version::V2 => v2::lift(cgroup),
        Version::V1 => {
            v1::lift(cgroup, filter);
            cgroup.child(PIN).remove()
        }
    }
}

/// Every unit's cgroup that is fenced now. Scopes, where jobs are, never count.
fn fenced() -> Vec<Cgroup> {
    let mut found = Vec::new();
    let mut slices = vec![devices_root()];
    while let Some(slice) = slices.pop() {
        for child in slice.children() {
            match child.path.extension().and_then(|kind| kind.to_str()) {
                Some("slice") => slices.push(child.clone()),
                Some("service") => {}
                _ => continue,
            }
            found.extend(was_raised(&child).then_some(child));
        }
    }
    found
}
