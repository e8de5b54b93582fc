//! The running sshd: asking it what applies, and having it reload.

mod launch;

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use gpuguard_cli::files::sshd::Directives;
use gpuguard_core::{Context, Error, Result, Settings};
use gpuguard_host::system;
use serde_json::json;

pub use launch::Launch;
use launch::running_unit;

/// What applies to an ordinary user, and to root.
pub struct Sshd {
    pub user: Directives,
    pub root: Directives,
    pub launch: Launch,
    port: String,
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
        Self::ask_as(Launch::of_this_node())
    }

    /// sshd answers only if it has a host key, and an image should have none.
    pub fn ask_in_an_image() -> Result<Self> {
        let directory = tempfile::tempdir().cannot("make a temporary directory")?;
        let key = directory.path().join("key").to_string_lossy().into_owned();
        system::run("ssh-keygen", &["-q", "-t", "ecdsa", "-N", "", "-f", &key])?;
        let mut launch = Launch::of_this_node();
        launch.0.extend(["-h".into(), key]);
        Self::ask_as(launch)
    }

    fn ask_as(launch: Launch) -> Result<Self> {
        // Debian's sshd does nothing without this, and its unit makes it only at the first connection.
        if Path::new("/etc/debian_version").exists() {
            let _ = std::fs::DirBuilder::new().recursive(true).mode(0o755).create("/run/sshd");
        }
        let root = launch.ask("root", "22")?;
        let port = root.get("port").unwrap_or("22").to_owned();
        Ok(Self { user: launch.ask("nobody", &port)?, root, launch, port })
    }

    #[cfg(test)]
    pub fn saying(text: &str) -> Self {
        let (user, root) = (Directives::parse(text), Directives::parse(text));
        Self { user, root, launch: Launch(Vec::new()), port: String::new() }
    }

    pub fn for_user(&self, name: &str) -> Result<Directives> {
        self.launch.ask(name, &self.port)
    }

    pub fn pam_service(&self) -> &str {
        self.user.get("pamservicename").unwrap_or("sshd")
    }

    pub fn has_not_read(&self, file: &Path) -> bool {
        self.loaded_at().is_some_and(|loaded| system::modified(file) > Some(loaded))
    }

    /// When the listener last read its files. It writes its pid anew each time.
    fn loaded_at(&self) -> Option<SystemTime> {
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
        let (user, root) = (&self.user, &self.root);
        let (authorities, principals) =
            (&settings.trusted_user_ca_keys, &settings.authorized_principals_file);
        let pair = |key, sshds, ours| Mirrored { key, sshds, ours };
        let all = [
            pair("authorized_keys_files", json!(files), json!(settings.authorized_keys_files)),
            pair("trusted_user_ca_keys", json!(user.get("trustedusercakeys")), file(authorities)),
            pair(
                "authorized_principals_file",
                json!(user.get("authorizedprincipalsfile")),
                file(principals),
            ),
            pair(
                "permit_user_rc",
                json!(user.is_on("permituserrc")),
                json!(settings.permit_user_rc),
            ),
            // Ordinary users have it on for the helper's sake.
            pair(
                "expose_auth_info",
                json!(root.is_on("exposeauthinfo")),
                json!(settings.expose_auth_info),
            ),
        ];
        all.into_iter().filter(|key| key.sshds != key.ours).collect()
    }

    /// Returns once the listener has its new configuration. Open logins are other processes.
    pub fn reload(&self) -> Result<()> {
        self.launch.run(&["-t"]).cannot("validate sshd's configuration")?;
        let Some(unit) = running_unit() else { return Ok(()) };
        let before = self.loaded_at();
        // A listener that got its socket from systemd may have closed it, and would die of a reload.
        let has_socket = system::unit_is(&unit.replace(".service", ".socket"), "is-active");
        let restarts = has_socket && system::unit_property(unit, "KillMode")? == "process";
        system::systemctl(&[if restarts { "restart" } else { "reload" }, unit])?;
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

impl Mirrored {
    pub fn advice(&self) -> String {
        match self.sshds.is_null() {
            true => format!("remove `{}` from gpuguard.toml", self.key),
            false => format!("set `{} = {}` in gpuguard.toml", self.key, self.sshds),
        }
    }
}
