//! `gpuguard ssh-config`: a Host block that follows a job from node to node.

use std::process::Command;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Result, fail};
use gpuguard_host::{installed, output, system};
use gpuguard_login::{queue, selector};

use crate::{connect, jobs};

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's name, which need not be submitted yet, and goes on working when it is resubmitted; or its id
    #[arg(value_parser = jobs::argument)]
    job: String,
    /// For another machine, such as a laptop: its name for this login node, as in `ssh LOGIN`
    #[arg(long, value_name = "LOGIN")]
    via: Option<String>,
    /// Have ssh wait while the job is pending
    #[arg(long)]
    wait: bool,
    /// Check host keys under this name, where all nodes share a key or have certificates for it
    #[arg(long, value_name = "NAME")]
    host_key_alias: Option<String>,
    /// Accept any host key, for an ssh that is older than 8.5 or runs on Windows
    #[arg(long, conflicts_with = "host_key_alias")]
    no_host_key_check: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let (name, user) = (self.job.trim(), system::name_of(system::caller()));
        if !is_plain(name) {
            fail!(
                "{name:?} has characters that ssh would interpret, so use the job's id or a plainer name"
            );
        }
        let program = installed::program().to_string_lossy().into_owned();
        for word in [&user, &program].into_iter().chain(&self.via).chain(&self.host_key_alias) {
            if !is_plain(word) {
                fail!("{word:?} has characters that ssh would interpret");
            }
        }
        let remark = remark_on(name)?;
        let hop =
            self.via.iter().map(|login| format!("ssh -T -o ClearAllForwardings=yes {login} "));
        let gpuguard = hop.collect::<String>() + &program;
        let (wait, patience) = match self.wait {
            true => {
                (" --wait", "\n    # No limit, since the job may be pending.\n    ConnectTimeout 0")
            }
            false => ("", ""),
        };
        output::print(&format!(
            "# Put this above any \"Host *\" in ~/.ssh/config: ssh keeps the first value that it finds.
Host {alias}
    User {user}
    Port 22
    ProxyCommand {gpuguard} connect{wait} {name} %p{patience}
    SetEnv {variable}={name}
    # A shared connection would stay with the job and the node that it first reached.
    ControlPath none
    {host_keys}
",
            alias = alias(name),
            variable = selector::VARIABLE,
            host_keys = self.host_key_lines(&gpuguard, name).join("\n    "),
        ));
        remark.iter().for_each(|remark| output::warn(remark));
        Ok(())
    }

    fn host_key_lines(&self, gpuguard: &str, name: &str) -> Vec<String> {
        if let Some(alias) = &self.host_key_alias {
            return vec![format!("HostKeyAlias {alias}")];
        }
        let no_file = "UserKnownHostsFile /dev/null".into();
        if self.no_host_key_check || self.via.is_none() && !ssh_can_ask_a_command() {
            let loss =
                "checks no host key, so a machine that poses as the job's node would be believed";
            output::warn(&format!("this block {loss}; --host-key-alias can check them"));
            return vec![format!("# This {loss}."), "StrictHostKeyChecking no".into(), no_file];
        }
        // ssh looks for this command in no PATH.
        let search = if self.via.is_some() { "/usr/bin/env " } else { "" };
        vec![
            "# The login node knows the key of the job's node. Before OpenSSH 8.5, or on Windows,"
                .into(),
            "# make this block with --host-key-alias or --no-host-key-check instead.".into(),
            format!("KnownHostsCommand {search}{gpuguard} host-keys {name} %p %t %K"),
            "StrictHostKeyChecking yes".into(),
            no_file,
        ]
    }
}

/// Why the block reaches nothing yet, if so. It fails for a name that means several jobs.
fn remark_on(name: &str) -> Result<Option<String>> {
    let jobs = jobs::in_the_cluster()?;
    if selector::matches(&jobs, name, SCHEDULER.dialect).0.is_empty() {
        let own = selector::list(jobs.iter().filter(|job| !job.has_ended()));
        return Ok(Some(format!(
            "none of your jobs [{own}] is called {name:?}, so this block will work once you submit one that is"
        )));
    }
    Ok(connect::node_of(queue::find(&jobs, name, SCHEDULER.dialect)?).err().map(|error| error.0))
}

/// An older ssh would refuse the user's whole configuration for the unknown keyword.
fn ssh_can_ask_a_command() -> bool {
    let mut ssh = Command::new("ssh");
    ssh.args(["-G", "-F", "/dev/null", "-o", "KnownHostsCommand=none", "host"]);
    ssh.output().is_ok_and(|run| run.status.success())
}

/// The word passes through ssh's configuration, its tokens, and a shell on two machines.
fn is_plain(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with('-')
        && word.chars().all(|c| c.is_alphanumeric() || "._+-@/".contains(c))
}

/// ssh takes digits for an address, and `@` and `/` for more than a host.
fn alias(name: &str) -> String {
    let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "job" } else { "" };
    format!("{prefix}{}", name.replace(['@', '/', '+'], "-"))
}
