//! How systemd starts sshd on this node, and so which files and options it has.

use std::path::{Path, PathBuf};

use gpuguard_cli::files::sshd::{self as files, Directives};
use gpuguard_cli::files::unit;
use gpuguard_core::Result;
use gpuguard_host::installed::HELPER;
use gpuguard_host::{Files, system};

/// sshd's command line in its unit, whose options count for more than its files.
pub struct Launch(pub(super) Vec<String>);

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

    /// Every file that sshd reads, and its `-o` options as one more.
    pub fn files(&self, all: &dyn Files) -> Result<Vec<(PathBuf, Directives)>> {
        let mut found = files::files(&self.main_file(), all)?;
        found.push((
            "the command line in sshd's unit".into(),
            Directives::parse(&self.values_of('o').join("\n")),
        ));
        Ok(found)
    }

    /// Whether a ForceCommand names the helper, or a script of the site's that does.
    pub fn needs_the_helper(&self, all: &dyn Files) -> Result<bool> {
        let leads_to_it = |word: &str| {
            let script = || system::read_text(word.as_ref()).unwrap_or_default();
            word.contains(HELPER)
                || word.starts_with('/') && Path::new(word).is_file() && script().contains(HELPER)
        };
        let files = self.files(all)?;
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

    pub(super) fn run(&self, more: &[&str]) -> Result<String> {
        let arguments: Vec<&str> =
            self.0.iter().skip(1).map(String::as_str).chain(more.iter().copied()).collect();
        system::run(&self.0[0], &arguments)
    }

    /// sshd wants a value for each kind of Match that its files have.
    pub(super) fn ask(&self, user: &str, port: &str) -> Result<Directives> {
        let login = format!(
            "user={user},host=localhost,addr=127.0.0.1,laddr=127.0.0.1,lport={port},rdomain=default"
        );
        self.run(&["-T", "-C", &login]).map(|text| Directives::parse(&text))
    }
}

/// Without one, sshd reads its files when it is started, as by its socket.
pub(super) fn running_unit() -> Option<&'static str> {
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
