//! `gpuguard ssh-config`: a Host block that follows a job from node to node.

use gpuguard_cli::SCHEDULER;
use gpuguard_core::error::Result;
use gpuguard_core::fail;
use gpuguard_host::{installed, output, system};
use gpuguard_login::selector;

use crate::connect;

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's name, which goes on working after it is resubmitted; or its id
    #[arg(value_parser = connect::job_argument)]
    job: String,
    /// For another machine, such as a laptop: its name for this login node, as in `ssh LOGIN`
    #[arg(long, value_name = "LOGIN")]
    via: Option<String>,
    /// Check host keys under this name, where all nodes share a key or have certificates for it
    #[arg(long, value_name = "NAME")]
    host_key_alias: Option<String>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let jobs = (SCHEDULER.jobs_of)(system::caller())?;
        let job = connect::find(&jobs, &self.job)?;
        let (name, user) = (self.job.trim(), system::name_of(system::caller()));
        if !is_plain(name) {
            fail!(
                "{name:?} has characters that ssh would interpret, so use the job's id, {}, or a plainer name",
                job.id
            );
        }
        let program = installed::program().to_string_lossy().into_owned();
        for word in [&user, &program].into_iter().chain(&self.via).chain(&self.host_key_alias) {
            if !is_plain(word) {
                fail!("{word:?} has characters that ssh would interpret");
            }
        }
        let hop = self
            .via
            .map_or(String::new(), |login| format!("ssh -T -o ClearAllForwardings=yes {login} "));
        let host_keys = match self.host_key_alias {
            Some(alias) => format!("HostKeyAlias {alias}"),
            None => "# The job's node changes, and its host key with it.\n    StrictHostKeyChecking no\n    \
                UserKnownHostsFile /dev/null\n    LogLevel ERROR"
                .into(),
        };
        output::print(&format!(
            "# Put this above any \"Host *\" in ~/.ssh/config: ssh keeps the first value that it finds.
Host {alias}
    User {user}
    Port 22
    ProxyCommand {hop}{program} connect {name} %p
    SetEnv {variable}={name}
    # A shared connection would stay with the job and the node that it first reached.
    ControlPath none
    {host_keys}
",
            alias = alias(name),
            variable = selector::VARIABLE,
        ));
        if let Err(not_yet) = connect::node_of(job) {
            output::warn(&not_yet.0);
        }
        Ok(())
    }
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
