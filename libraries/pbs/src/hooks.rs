//! Hooks as PBS keeps them: `NAME.HK` has the attributes, `NAME.PY` the script and `NAME.CF` its settings.

use std::collections::BTreeMap;
use std::path::Path;

use gpuguard_host::system;

pub const OURS: &str = "gpuguard";
pub const STOCK: &str = "pbs_cgroups";
/// Not the prologue or the epilogue: a hook for either keeps PBS from running a site's script of that name.
pub const EVENTS: [&str; 7] = [
    "execjob_begin",
    "execjob_launch",
    "execjob_postsuspend",
    "execjob_preresume",
    "execjob_end",
    "execjob_abort",
    "exechost_periodic",
];
/// The same script, before the stock hook kills the logins in its epilogue, so that they are told why.
const FAREWELL: &str = "gpuguard_farewell";

pub struct Hook(BTreeMap<String, String>);

impl Hook {
    pub fn read(directory: &Path, name: &str) -> Option<Self> {
        let text = system::read_text(&directory.join(format!("{name}.HK"))).ok()?;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Some(Self(pairs.map(|(key, value)| (key.into(), value.into())).collect()))
    }

    /// PBS leaves out each attribute that has its usual value.
    pub fn get(&self, attribute: &str) -> Option<&str> {
        self.0.get(attribute).map(String::as_str)
    }

    pub fn is_enabled(&self) -> bool {
        self.get("enabled") != Some("false")
    }

    pub fn order(&self) -> i32 {
        self.get("order").and_then(|order| order.parse().ok()).unwrap_or(1)
    }
}

/// qmgr's commands that install or update the hook, given the server's own directory of hooks.
pub fn installing(server: &Path, script: &Path) -> String {
    let stock = Hook::read(server, STOCK).filter(Hook::is_enabled).map(|stock| stock.order());
    let install = |name: &str, events: &str, order: i32| {
        let create = Hook::read(server, name)
            .is_none()
            .then(|| format!("create hook {name} enabled=false\n"));
        format!(
            "{}import hook {name} application/x-python default {}\n\
             set hook {name} event=\"{events}\",order={order},alarm=60,fail_action=none\n",
            create.unwrap_or_default(),
            script.display()
        )
    };
    let order = stock.map_or(200, |order| (order + 1).max(200));
    let ours = install(OURS, &EVENTS.join(","), order)
        + &format!("set hook {OURS} freq=60,enabled=true\n");
    ours + &match stock {
        Some(order) => {
            install(FAREWELL, "execjob_epilogue", (order - 1).max(1))
                + &format!("set hook {FAREWELL} enabled=true\n")
        }
        None if Hook::read(server, FAREWELL).is_some() => format!("delete hook {FAREWELL}\n"),
        None => String::new(),
    }
}
