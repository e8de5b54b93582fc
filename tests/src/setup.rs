//! How a node is configured. Slurm's side comes from slurm-conf-examples/, and gpuguard's from
//! `gpuguard setup`.

use crate::{quote, repository};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// The helper under ForceCommand, with PAM's account check and the fence.
    ForceCommand,
    /// The helper under ForceCommand and nothing else, so that what is seen is its own work.
    HelperAlone,
    Pam,
    Off,
}

/// Slurm's side. A change restarts Slurm, with no jobs.
#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub constrain_devices: bool,
    pub plugin: bool,
    /// What follows `Gres=` on the node's line.
    pub gres: String,
    pub gres_conf: String,
    /// Lines for slurm.conf, each in the place of any with the same key.
    pub settings: String,
    /// A script that changes the machine, or adds files, before Slurm starts.
    pub machine: String,
    pub node_name: &'static str,
    pub configless: bool,
    pub two_nodes: bool,
    /// The controller is on a head node, and signs with auth/slurm.
    pub has_head: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Setup {
    pub cluster: Cluster,
    pub mode: Mode,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            constrain_devices: true,
            plugin: true,
            gres: "gpu:8".into(),
            gres_conf: example("gres.conf"),
            settings: String::new(),
            machine: String::new(),
            node_name: "gpu01",
            configless: false,
            two_nodes: false,
            has_head: false,
        }
    }
}

impl Cluster {
    /// Its `Prolog` or `Epilog` touches /run/lab/out/`hook`, and then waits while `hold` is there.
    pub fn holding_in(hook: &str) -> Self {
        let script = format!(
            "#!/bin/sh\ntouch /run/lab/out/{hook}\nwhile [ -e /run/lab/out/hold ]; do sleep 0.2; done\n"
        );
        Self {
            settings: format!("{hook}=/etc/slurm/hook"),
            machine: write("/etc/slurm/hook", &script) + "chmod +x /etc/slurm/hook",
            ..Self::default()
        }
    }

    /// The same cluster as the hard site has it. `ControlMachine` earns a warning from every command.
    pub(crate) fn on_the_hard_site(&self) -> Self {
        let settings =
            "SlurmctldHost=head\nControlMachine=head\nAuthType=auth/slurm\nCredType=cred/slurm\n";
        Self {
            settings: format!("{settings}{}", self.settings),
            node_name: "rack_7",
            configless: true,
            has_head: true,
            ..self.clone()
        }
    }

    /// The script that puts this configuration in place and starts Slurm.
    pub(crate) fn script(&self, is_controller: bool) -> String {
        let constrain =
            if self.constrain_devices { "ConstrainDevices=yes" } else { "ConstrainDevices=no" };
        let mut script = "systemctl stop slurmd slurmctld; pkill -KILL -f '^slurmstepd: ' || true\n\
            rm -rf /var/lib/slurm/slurmctld/* /var/lib/slurm/slurmd/* /etc/slurm/* /etc/default/slurmctld /run/slurm/conf /run/gpuguard/{jobs,inventory.json,learning}\n\
            pkill -KILL -x sleep || true; remove_job_cgroups; plain_machine\n"
            .to_owned();
        script += &write("/etc/slurm/slurm.conf", &self.slurm_conf());
        script += &write("/etc/slurm/gres.conf", &self.gres_conf);
        script += &write(
            "/etc/slurm/cgroup.conf",
            &example("cgroup.conf").replace("ConstrainDevices=yes", constrain),
        );
        if self.plugin {
            script += &write("/etc/slurm/plugstack.conf", &example("plugstack.conf"));
        }
        if self.has_head {
            let keeps = if is_controller { "" } else { "rm /etc/slurm/*.conf; " };
            script += &format!("{keeps}install -m 600 -o slurm /etc/slurm.key /etc/slurm\n");
        }
        let name = if self.node_name == "gpu01" {
            String::new()
        } else {
            format!("-N {}", self.node_name)
        };
        let controller = if self.has_head { "head" } else { "gpu01" };
        let server =
            if self.configless { format!("--conf-server {controller}") } else { String::new() };
        script += &write("/etc/default/slurmd", &format!("SLURMD_OPTIONS=\"{name} {server}\"\n"));
        script += &format!("{}\nsystemctl reset-failed\n", self.machine);
        script
            + match (is_controller, self.has_head) {
                (true, true) => "systemctl start slurmctld\n",
                (true, false) => "systemctl start slurmctld slurmd\n",
                (false, _) => "systemctl start slurmd\n",
            }
    }

    fn slurm_conf(&self) -> String {
        let key = |line: &str| line.split('=').next().unwrap().to_owned();
        let base = std::fs::read_to_string(repository().join("tests/guest/slurm.conf")).unwrap()
            + &example("slurm.conf");
        let kept = base
            .lines()
            .filter(|line| !self.settings.lines().any(|setting| key(setting) == key(line)));
        let mut text: String =
            kept.chain(self.settings.lines()).map(|line| format!("{line}\n")).collect();
        if self.configless {
            text += "SlurmctldParameters=enable_configless\n";
        }
        let node = match self.two_nodes {
            true => "NodeName=gpu[01-02]".to_owned(),
            false => format!("NodeName={} NodeHostname=gpu01", self.node_name),
        };
        text + &format!(
            "{node} CPUs=128 RealMemory=64000 Gres={}\nPartitionName=gpu Nodes=ALL Default=YES\n\
             PartitionName=exclusive Nodes=ALL OverSubscribe=EXCLUSIVE\n",
            self.gres
        )
    }
}

impl Mode {
    /// The script that takes sshd, PAM and the fence from any mode to this one.
    pub(crate) fn script(self, settings: &str) -> String {
        let stock_pam = "cp -a /etc/pam.d.stock/. /etc/pam.d";
        let settings = write("/etc/gpuguard/gpuguard.toml", settings);
        let setup = match self {
            Self::ForceCommand => "--apply --mode force-command".into(),
            Self::HelperAlone => {
                format!("--apply --mode force-command; {stock_pam}; gpuguard fence down")
            }
            Self::Pam => "--apply --mode pam".into(),
            Self::Off => "--undo".to_owned(),
        };
        format!("{stock_pam}\n{settings}gpuguard setup {setup}")
    }
}

pub fn example(name: &str) -> String {
    std::fs::read_to_string(repository().join("slurm-conf-examples").join(name)).unwrap()
}

/// A line of script that writes `text` to `path`.
pub fn write(path: &str, text: &str) -> String {
    format!("install -D -m 644 /dev/stdin {path} < <(printf %s {})\n", quote(text))
}
