//! The running sshd: asking it what applies, and having it reload.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuguard_cli::files::sshd::{self as files, Directives};
use gpuguard_cli::files::unit;
use gpuguard_core::error::{Context, Error, Result};
use gpuguard_core::settings::Settings;
use serde_json::json;

use crate::installed::HELPER;
use crate::system;

/// What applies to an ordinary user, and to root.
pub struct Sshd {
    pub user: Directives,
    pub root: Directives,
    pub launch: Launch,
    port: String,
}

/// sshd's command line in its unit, whose options count for more than its files.
pub struct Launch(Vec<String>);

impl Launch {
    pub fn of_this_node() -> Self {
        let read = |file: &Path| system::read_text(file).ok();
        let command =
            |name: String| unit::command(&system::run("systemctl", &["cat", &name]).ok()?, &read);
        let is_sshd =
            |words: &Vec<String>| words.first().is_some_and(|program| program.ends_with("sshd"));
        let found = candidate_units().into_iter().find_map(command).filter(is_sshd);
        Self(found.unwrap_or(vec!["sshd".into()]))
    }

    pub fn main_file(&self) -> PathBuf {
        self.values_of('f').pop().unwrap_or(files::MAIN).into()
    }

    /// Every file that sshd reads, and its `-o` options as one more. `read` gives a file's text.
    pub fn files(
        &self,
        read: &dyn Fn(&Path) -> Result<String>,
    ) -> Result<Vec<(PathBuf, Directives)>> {
        let mut all = files::files(&self.main_file(), read)?;
        all.push((
            "the command line in sshd's unit".into(),
            Directives::parse(&self.values_of('o').join("\n")),
        ));
        Ok(all)
    }

    /// Whether a ForceCommand names the helper, or a script of the site's that does.
    pub fn needs_the_helper(&self, read: &dyn Fn(&Path) -> Result<String>) -> Result<bool> {
        let leads_to_it = |word: &str| {
            let script = || system::read_text(word.as_ref()).unwrap_or_default();
            word.contains(HELPER)
                || word.starts_with('/') && Path::new(word).is_file() && script().contains(HELPER)
        };
        let files = self.files(read)?;
        let commands = files.iter().flat_map(|(_, directives)| directives.all("forcecommand"));
        Ok(commands.flat_map(str::split_whitespace).any(leads_to_it))
    }

    /// As getopt reads them: `-f x`, `-fx` or `-Df x`.
    fn values_of(&self, option: char) -> Vec<&str> {
        let (mut values, mut words) = (Vec::new(), self.0.iter().skip(1));
        while let Some(word) = words.next() {
            let Some(at) = word.find(|letter| "CEbcfghkopu".contains(letter)) else { continue };
            let value = Some(&word[at + 1..])
                .filter(|rest| !rest.is_empty())
                .or_else(|| words.next().map(String::as_str));
            values.extend(value.filter(|_| word[at..].starts_with(option)));
        }
        values
    }

    fn run(&self, more: &[&str]) -> Result<String> {
        let arguments: Vec<&str> =
            self.0.iter().skip(1).map(String::as_str).chain(more.iter().copied()).collect();
        system::run(&self.0[0], &arguments)
    }

    /// sshd wants a value for each kind of Match that its files have.
    fn ask(&self, user: &str, port: &str) -> Result<Directives> {
        let login = format!(
            "user={user},host=localhost,addr=127.0.0.1,laddr=127.0.0.1,lport={port},rdomain=default"
        );
        self.run(&["-T", "-C", &login]).map(|text| Directives::parse(&text))
    }
}

/// A key of gpuguard.toml that must say what sshd's configuration says.
pub struct Mirrored {
    pub key: &'static str,
    /// In JSON, which for these values is TOML too. Null stands for no line.
    pub sshds: serde_json::Value,
    pub ours: serde_json::Value,
}

impl Sshd {
    pub fn ask() -> Result<Self> {
        // Debian's sshd does nothing without this, and its unit makes it only at the first connection.
        if Path::new("/etc/debian_version").exists() {
            let _ = std::fs::DirBuilder::new().mode(0o755).create("/run/sshd");
        }
        let launch = Launch::of_this_node();
        let root = launch.ask("root", "22")?;
        let port = root.get("port").unwrap_or("22").to_owned();
        Ok(Self { user: launch.ask("nobody", &port)?, root, launch, port })
    }

    pub fn for_user(&self, name: &str) -> Result<Directives> {
        self.launch.ask(name, &self.port)
    }

    pub fn pam_service(&self) -> &str {
        self.user.get("pamservicename").unwrap_or("sshd")
    }

    /// When the listener last read its files. It writes its pid anew each time.
    pub fn loaded_at(&self) -> Option<SystemTime> {
        system::modified(Path::new(self.root.get("pidfile")?))
    }

    /// The settings under which the helper could not tell what a key may do.
    pub fn unreadable_key_sources(&self) -> impl Iterator<Item = &'static str> {
        ["AuthorizedKeysCommand", "AuthorizedPrincipalsCommand"]
            .into_iter()
            .filter(|name| self.user.get(&name.to_lowercase()).is_some())
    }

    /// The keys in which `settings` differ from sshd.
    pub fn differences(&self, settings: &Settings) -> Vec<Mirrored> {
        let files: Vec<&str> =
            self.user.all("authorizedkeysfile").flat_map(str::split_whitespace).collect();
        let file = |path: &Option<String>| {
            json!(path.as_ref().filter(|path| !path.eq_ignore_ascii_case("none")))
        };
        let pairs = [
            ("authorized_keys_files", json!(files), json!(settings.authorized_keys_files)),
            (
                "trusted_user_ca_keys",
                json!(self.user.get("trustedusercakeys")),
                file(&settings.trusted_user_ca_keys),
            ),
            (
                "authorized_principals_file",
                json!(self.user.get("authorizedprincipalsfile")),
                file(&settings.authorized_principals_file),
            ),
            (
                "permit_user_rc",
                json!(self.user.is_on("permituserrc")),
                json!(settings.permit_user_rc),
            ),
            // Ordinary users have it on for the helper's sake.
            (
                "expose_auth_info",
                json!(self.root.is_on("exposeauthinfo")),
                json!(settings.expose_auth_info),
            ),
        ];
        let all = pairs.into_iter().map(|(key, sshds, ours)| Mirrored { key, sshds, ours });
        all.filter(|key| key.sshds != key.ours).collect()
    }

    /// Returns once the listener has its new configuration. Open logins are other processes.
    pub fn reload(&self) -> Result<()> {
        self.launch.run(&["-t"]).cannot("validate sshd's configuration")?;
        let Some(unit) = running_unit() else { return Ok(()) };
        let before = self.loaded_at();
        // A listener that got its socket from systemd may have closed it, and would die of a reload.
        let has_socket = system::unit_is(&unit.replace(".service", ".socket"), "is-active");
        let restarts = has_socket && system::unit_property(unit, "KillMode")? == "process";
        system::run("systemctl", &[if restarts { "restart" } else { "reload" }, unit])?;
        system::wait_until(|| match before.is_none() || self.loaded_at() > before {
            true => Ok(()),
            false => Err(Error(format!("{unit} did not come back from its reload"))),
        })
    }

    /// Works also where sshd has been removed, or has no host keys yet.
    pub fn reload_if_running() -> Result<()> {
        match running_unit() {
            Some(_) => Self::ask().cannot("validate sshd's configuration")?.reload(),
            None => Ok(()),
        }
    }
}

/// Without one, sshd reads its files when it is started, as by its socket.
fn running_unit() -> Option<&'static str> {
    ["ssh.service", "sshd.service"].into_iter().find(|unit| system::unit_is(unit, "is-active"))
}

/// The units that may serve the next login, the likeliest first.
fn candidate_units() -> Vec<String> {
    if let Some(unit) = running_unit() {
        return vec![unit.into()];
    }
    let of_kind = |name: &str| {
        let socket = format!("{name}.socket");
        let each_its_own = system::unit_is(&socket, "is-active")
            && system::unit_property(&socket, "Accept").is_ok_and(|accept| accept == "yes");
        format!("{name}{}.service", if each_its_own { "@" } else { "" })
    };
    if system::systemd_is_running() { ["ssh", "sshd"].map(of_kind).into() } else { Vec::new() }
}

impl Mirrored {
    pub fn advice(&self) -> String {
        match self.sshds.is_null() {
            true => format!("remove `{}` from gpuguard.toml", self.key),
            false => format!("set `{} = {}` in gpuguard.toml", self.key, self.sshds),
        }
    }
}
