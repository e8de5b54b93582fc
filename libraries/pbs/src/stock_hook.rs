//! PBS's own cgroups hook, which works only on cgroup v1. Where it is on, logins join its cgroups,
//! and where it confines devices, its choice of cards stands.

use std::path::PathBuf;

use gpuguard_core::gpu::driver::{Drivers, NVIDIA_LAST_GPU_MINOR, NVIDIA_MAJOR};
use gpuguard_core::{Cgroup, Context, DeviceNumber, Gpu, Inventory, JobId, Result, Tree};
use gpuguard_host::system;
use serde_json::Value;

use crate::hooks::{Hook, STOCK};
use crate::installation::Installation;

pub struct StockHook {
    pub order: i32,
    settings: Value,
    directory: PathBuf,
}

impl StockHook {
    pub fn if_enabled(pbs: &Installation) -> Result<Option<Self>> {
        let directory = pbs.mom_priv().join("hooks");
        let Some(hook) = Hook::read(&directory, STOCK).filter(Hook::is_enabled) else {
            return Ok(None);
        };
        let settings = read_json(directory.join(format!("{STOCK}.CF")))?;
        let names_us = |list: &Value| {
            list.as_array().is_some_and(|hosts| hosts.contains(&pbs.node_name().into()))
        };
        let only_on = &settings["run_only_on_hosts"];
        let runs_here = match only_on.as_array().is_none_or(Vec::is_empty) {
            true => !names_us(&settings["exclude_hosts"]),
            false => names_us(only_on),
        };
        Ok(runs_here.then(|| Self { order: hook.order(), settings, directory }))
    }

    /// Its cgroup for the job in `hierarchy`, if it has made one.
    pub fn cgroup(&self, hierarchy: &str, job: &JobId) -> Option<Cgroup> {
        let prefix = self.settings["cgroup_prefix"].as_str().unwrap_or("pbs_jobs");
        Some(Cgroup::new(hierarchy, format!("/{prefix}.service/jobid/{job}")))
            .filter(|it| it.exists())
    }

    /// The cards that it has allowed the job, each with any MIG files that it has allowed too.
    pub fn gpus(&self, job: &JobId, inventory: &Inventory) -> Result<Vec<Gpu>> {
        let given = read_json(self.directory.join("hook_data").join(job.as_str()))?;
        let rules = given["devices"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let numbers: Vec<DeviceNumber> =
            rules.filter_map(|rule| rule.split(' ').nth(1)?.to_owned().try_into().ok()).collect();
        let mut gpus = inventory.gpus.clone();
        gpus.retain(|gpu| gpu.devices.iter().all(|file| numbers.contains(&file.number)));
        let mut instances = Drivers::of_this_node().device_files();
        instances.retain(|file| {
            file.path.starts_with("/dev/nvidia-caps") && numbers.contains(&file.number)
        });
        if let Some(first) = gpus.first_mut().filter(|_| !instances.is_empty()) {
            (first.mig, first.uuid, first.dri_devices) = (true, None, Vec::new());
            first.devices.extend(instances);
        }
        Ok(gpus)
    }

    pub fn confines_devices(&self) -> bool {
        self.settings["cgroup"]["devices"]["enabled"] == true
    }

    /// An entry of its list of allowed devices that gives every job a GPU.
    pub fn loose_rule(&self) -> Option<String> {
        let allowed = self.settings["cgroup"]["devices"]["allow"]
            .as_array()
            .filter(|_| self.confines_devices())?;
        allowed.iter().find(|rule| opens_a_gpu(rule)).map(Value::to_string)
    }
}

/// An entry is a rule such as `c 195:* rwm`, or a file's name, an access and perhaps `*` for any minor.
fn opens_a_gpu(entry: &Value) -> bool {
    let Some(rule) = entry.as_str() else {
        let name = entry[0].as_str().and_then(|name| name.strip_prefix("nvidia"));
        let has_the_major = |name| ["ctl", "-modeset"].contains(&name);
        return name.is_some_and(|name| {
            name.parse::<u32>().is_ok() || has_the_major(name) && entry[2] == "*"
        });
    };
    match rule.split([' ', ':']).collect::<Vec<_>>()[..] {
        ["a", ..] => true,
        ["c", major, minor, access] => {
            (major == "*" || major.parse() == Ok(NVIDIA_MAJOR))
                && (minor == "*"
                    || minor.parse().is_ok_and(|minor: u32| minor <= NVIDIA_LAST_GPU_MINOR))
                && access.contains(['r', 'w'])
        }
        _ => false,
    }
}

fn read_json(file: PathBuf) -> Result<Value> {
    serde_json::from_str(&system::read_text(&file)?).cannot_at("read", &file)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_entry_that_gives_every_job_a_gpu_is_known() {
        let loose = json!([
            "c *:* rwm",
            "a",
            "c 195:* r",
            "c 195:3 rw",
            ["nvidia0", "rwm"],
            ["nvidiactl", "rwm", "*"]
        ]);
        let sound = json!([
            "b *:* rwm",
            "c *:* m",
            "c 195:255 rwm",
            "c 1:* rwm",
            ["nvidiactl", "rwm"],
            ["nvidia-uvm", "rwm", "*"]
        ]);
        for (entries, expected) in [(loose, true), (sound, false)] {
            entries
                .as_array()
                .unwrap()
                .iter()
                .for_each(|it| assert_eq!(opens_a_gpu(it), expected, "{it}"));
        }
    }
}
