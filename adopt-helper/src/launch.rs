//! What sshd would have started, as the helper's child describes it to the helper.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use adopt_helper::keys;
use adopt_helper::sftp::{internal_sftp_arguments, is_sftp};
use gpuguard_core::{Account, Error, Settings};
use gpuguard_login::environment::{AUTH_INFO, Environment, ORIGINAL_COMMAND};
use gpuguard_login::{Login, Placement, Refusal};
use serde::{Deserialize, Serialize};

use crate::dialect::dialect;

const SFTP_SERVERS: [&str; 3] = [
    "/usr/lib/openssh/sftp-server",
    "/usr/libexec/openssh/sftp-server",
    "/usr/libexec/ssh/sftp-server",
];

/// Its paths are `OsString`s, since serde takes no `PathBuf` that is not UTF-8.
#[derive(Default, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub arg0: Option<OsString>,
    pub arguments: Vec<OsString>,
    pub environment: Environment,
    pub home: OsString,
    pub shell: OsString,
    /// sshd leaves these two out under any ForceCommand.
    pub shows_motd: bool,
    pub runs_user_rc: bool,
    pub forwards_x11: bool,
    /// Where to go, and where the ssh agent's socket is, once the job's own mounts are in force.
    pub directory: Option<OsString>,
    pub agent: Option<OsString>,
    /// A pid namespace takes in only children.
    pub needs_a_child: bool,
    pub messages: Vec<String>,
    pub log: Option<String>,
}

impl Launch {
    pub fn by_hand(
        mut command: Vec<OsString>,
        account: &Account,
        environment: Environment,
    ) -> Self {
        let (home, shell) = (account.home.clone().into(), OsString::from(&account.shell));
        let program = if command.is_empty() { shell.clone() } else { command.remove(0) };
        Self { program, arguments: command, environment, home, shell, ..Self::default() }
    }

    /// A key's own command comes before the client's, as it would without ForceCommand.
    pub fn for_ssh(
        auth_info: &[u8],
        login: &Login<'_>,
        mut environment: Environment,
    ) -> Result<Self, Refusal> {
        let Login { account, settings, .. } = login;
        let key = keys::restrictions(auth_info, &keys::Login { account, settings })
            .map_err(|error| Refusal::Request(error.to_string()))?;
        // Both were only for us.
        environment.take(dialect().job_variable);
        if !settings.expose_auth_info {
            environment.take(AUTH_INFO);
        }
        let text = key.command.or_else(|| environment.take(ORIGINAL_COMMAND));
        let launch = Self {
            shows_motd: settings.print_motd && text.is_none(),
            runs_user_rc: settings.permit_user_rc
                && !key.no_user_rc
                && !text.as_deref().is_some_and(is_sftp),
            forwards_x11: environment.get("DISPLAY").is_some(),
            ..Self::by_hand(Vec::new(), account, environment)
        };
        let shell = account.shell.file_name().unwrap_or_default();
        Ok(match (text.as_deref().and_then(internal_sftp_arguments), text) {
            (Some(arguments), _) => {
                Self { program: sftp_server(settings)?.into(), arguments, ..launch }
            }
            (_, Some(text)) => {
                Self { arg0: Some(shell.into()), arguments: vec!["-c".into(), text], ..launch }
            }
            (_, None) => Self { arg0: Some(account.login_shells_name()), ..launch },
        })
    }

    pub fn placed(mut self, placement: Placement) -> Self {
        self.environment.describe(&placement.variables, dialect());
        // A display that this very connection forwards is the one in front of the user.
        if self.environment.get("DISPLAY").is_none() {
            placement.x11.iter().for_each(|(name, value)| self.environment.set(name, value));
        }
        if placement.namespaces.contains(&libc::CLONE_NEWNS) {
            let real = |path: &OsStr| std::fs::canonicalize(path).map_or(path.into(), Into::into);
            self.directory = Some(std::env::current_dir().map_or(self.home.clone(), Into::into));
            self.agent = self.environment.get("SSH_AUTH_SOCK").map(real);
        }
        self.needs_a_child = placement.namespaces.contains(&libc::CLONE_NEWPID);
        self.messages.extend(placement.notice);
        self
    }
}

fn sftp_server(settings: &Settings) -> Result<PathBuf, Error> {
    let usual =
        || SFTP_SERVERS.iter().map(Path::new).find(|path| path.exists()).map(Path::to_owned);
    let missing = "sftp-server was not found and `sftp_server` is not set in gpuguard.toml";
    settings.sftp_server.clone().or_else(usual).ok_or(Error(missing.into()))
}
