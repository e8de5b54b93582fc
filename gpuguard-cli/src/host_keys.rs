//! `gpuguard host-keys`: the KnownHostsCommand of a block from `ssh-config`.
//!
//! ssh knows the job only by the block's name. This finds the job's node, and prints the keys that
//! the login node's own ssh would accept for it, as valid for any name.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Account, Context, Result, fail};
use gpuguard_host::{command, output, system};
use gpuguard_login::queue;

use crate::{connect, jobs};

const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_SEEN: &str = ".ssh/gpuguard_known_hosts";
/// What ssh gives for a key before the node has offered one.
const NO_KEY: &str = "NONE";

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = jobs::argument)]
    job: String,
    port: u16,
    offered_type: String,
    offered_key: String,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let jobs = jobs::in_the_cluster()?;
        let node = connect::node_of(queue::find(&jobs, &self.job, SCHEDULER.dialect)?)?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-G", "-p", &self.port.to_string(), "--", node]);
        let options = command::output(ssh, PATIENCE)?;
        let option = |name: &str| {
            options.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
        };

        let with_port = |host: &str| match self.port {
            22 => host.to_owned(),
            port => format!("[{host}]:{port}"),
        };
        let mut names = vec![with_port(node), with_port(&(SCHEDULER.address_of)(node)?)];
        names.extend(option("hostname").map(with_port));
        names.extend(option("hostkeyalias").map(str::to_owned));
        names.dedup();
        let home = Account::by_uid(system::caller())?.home;
        let lists = ["userknownhostsfile", "globalknownhostsfile"].into_iter().filter_map(option);
        let files = lists.flat_map(str::split_whitespace);
        let files = files.map(|file| home.join(file.trim_start_matches("~/")));
        let mut found = entries(&names, files)?;
        // What the site or the user knows overrules a key that was only seen first.
        if found.is_empty() {
            found = entries(&names, [home.join(FIRST_SEEN)].into_iter())?;
        }

        let mut keys: String = found.iter().filter_map(|line| for_any_name(line)).collect();
        // ssh goes on to offer a certificate's plain key.
        let is_plain_key = self.offered_type != NO_KEY && !self.offered_type.contains("-cert-");
        let is_set = |name| option(name).is_some_and(|value| value != "none");
        if is_plain_key && !keys.lines().any(|line| line.starts_with('*')) {
            if !found.is_empty() || is_set("knownhostscommand") || is_set("revokedhostkeys") {
                fail!(
                    "the login node checks the host key of {node} by an authority, a command or a list of revoked keys, so make the block with --host-key-alias"
                );
            }
            if option("stricthostkeychecking") == Some("true") {
                fail!(
                    "the login node knows no host key of {node}, and StrictHostKeyChecking is on"
                );
            }
            keys += &self.trust_first_key(&names[0], &home.join(FIRST_SEEN))?;
        }
        output::print(&keys);
        Ok(())
    }

    fn trust_first_key(&self, name: &str, file: &Path) -> Result<String> {
        let key = format!("{} {}", self.offered_type, self.offered_key);
        if key.split_whitespace().count() != 2 {
            fail!("{key:?} is not a host key");
        }
        let append = || {
            let directory = file.parent().unwrap_or(file);
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut known = std::fs::File::options().append(true).create(true).open(file)?;
            known.write_all(format!("{name} {key}\n").as_bytes())
        };
        append().cannot_at("write", file)?;
        let file = file.display();
        output::warn(&format!(
            "{name} was unknown, so its host key is now kept in {file} on the login node"
        ));
        Ok(format!("* {key}\n"))
    }
}

fn entries(names: &[String], files: impl Iterator<Item = PathBuf>) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for file in files.filter(|file| file.is_file()) {
        for name in names {
            let mut search = Command::new("ssh-keygen");
            // It exits 1 where it finds nothing.
            let found =
                search.args(["-F", name, "-f"]).arg(&file).output().cannot("run ssh-keygen")?;
            lines.extend(String::from_utf8_lossy(&found.stdout).lines().map(str::to_owned));
        }
    }
    Ok(lines)
}

/// An authority's line is left out, since the node's certificate does not have the block's name.
fn for_any_name(line: &str) -> Option<String> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["@revoked", _, kind, key, ..] => Some(format!("@revoked * {kind} {key}\n")),
        [names, kind, key, ..] if !names.starts_with(['#', '@']) => {
            Some(format!("* {kind} {key}\n"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::for_any_name;

    #[test]
    fn a_key_keeps_its_standing_and_loses_its_names() {
        let found = "# Host n1 found: line 1\n|1|c2FsdA==|aGFzaA== ssh-ed25519 AAAA note\n\
            @revoked n1 ssh-rsa BBBB\n@cert-authority n* ssh-rsa CCCC\n";
        let printed: String = found.lines().filter_map(for_any_name).collect();
        assert_eq!(printed, "* ssh-ed25519 AAAA\n@revoked * ssh-rsa BBBB\n");
    }
}
