//! The lines that setup adds. The installed examples have the same, for sites that add them by hand.

use std::path::Path;

use gpuguard_cli::SCHEDULER;
use gpuguard_core::{Result, Settings, fail};

pub const LOGIND: &str = "[Login]\nRemoveIPC=no\n";
pub const PAM_FENCE: &str = "session optional pam_gpuguard.so fence\n";

pub fn send_env() -> String {
    format!("SendEnv {}\n", SCHEDULER.dialect.job_variable)
}

/// Outside any Match, where it adds to the site's own list instead of replacing it.
pub fn accept_env() -> String {
    format!("AcceptEnv GPUGUARD_JOB {}\n", SCHEDULER.dialect.job_variable)
}

/// sshd starts an exempt account's shell without the helper, so the shell's own profile calls it.
/// A job that cannot be entered ends the login, which must never happen to root.
pub fn profile(helper: &Path) -> String {
    format!(
        "case \"${{GPUGUARD_JOB:-none}} $0\" in [Nn][Oo][Nn][Ee]\\ *) ;; *\\ -*)\n    \
         [ \"$(id -u)\" = 0 ] || ! grep -qs ^sshd /proc/$PPID/comm || exec {} --job \"$GPUGUARD_JOB\" -- \"$SHELL\" -l ;;\nesac\n",
        helper.display()
    )
}

/// The exempt names go into sshd's patterns and PAM's arguments.
pub fn check_names(settings: &Settings) -> Result<()> {
    let is_plain = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._-@ ".contains(c))
    };
    match settings.exempt_users.iter().chain(&settings.exempt_groups).find(|name| !is_plain(name)) {
        Some(name) => {
            fail!("the exempt name {name:?} has characters that sshd or PAM would interpret")
        }
        None => Ok(()),
    }
}

/// No `Group` pattern, not even `*`, matches a user whose groups have no names. So the exempt groups
/// have a block of their own, and the helper's asks for no group.
pub fn force_command(settings: &Settings, helper: &Path) -> String {
    let quoted =
        |pattern: String| if pattern.contains(' ') { format!("\"{pattern}\"") } else { pattern };
    let exempt: String = settings.exempt_users.iter().map(|name| format!(",!{name}")).collect();
    let users = quoted(format!("*,!root{exempt}"));
    let groups = match settings.exempt_groups.is_empty() {
        true => String::new(),
        false => format!(
            "Match User {users} Group {}\n    ExposeAuthInfo {}\n    ForceCommand none\n",
            quoted(settings.exempt_groups.join(",")),
            if settings.expose_auth_info { "yes" } else { "no" },
        ),
    };
    format!(
        "{groups}Match User {users}\n    ExposeAuthInfo yes\n    ForceCommand exec {}\nMatch all\n",
        helper.display()
    )
}

/// The module's line, behind tests that skip it for root and the exempt accounts.
pub fn pam(kind: &str, control: &str, options: &[String], settings: &Settings) -> String {
    let word = |name: &str| if name.contains(' ') { format!("[{name}]") } else { name.to_owned() };
    let users = (!settings.exempt_users.is_empty())
        .then(|| format!("user in {}", word(&settings.exempt_users.join(":"))));
    let groups = settings.exempt_groups.iter().map(|group| format!("user ingroup {}", word(group)));
    let tests: Vec<String> =
        ["uid eq 0".to_owned()].into_iter().chain(users).chain(groups).collect();
    let skips = (1..=tests.len()).rev().zip(&tests).map(|(count, test)| {
        format!("{kind} [success={count} default=ignore] pam_succeed_if.so quiet {test}\n")
    });
    skips.chain([module(kind, control, options)]).collect()
}

pub fn module(kind: &str, control: &str, options: &[String]) -> String {
    let options: String = options.iter().map(|option| format!(" {option}")).collect();
    format!("{kind} {control} pam_gpuguard.so{options}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(name: &str) -> String {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../slurm-conf-examples").join(name);
        let text = std::fs::read_to_string(path).unwrap();
        text.split_inclusive('\n').filter(|line| !line.trim().starts_with('#')).collect()
    }

    #[test]
    fn the_examples_are_what_setup_writes() {
        let settings = Settings::parse(&example("gpuguard.toml")).unwrap();
        let sshd = accept_env() + &force_command(&settings, "/usr/bin/gpuguard-adopt".as_ref());
        assert_eq!(example("sshd-force-command.conf"), sshd);
        assert_eq!(example("pam-account.conf"), pam("account", "required", &[], &settings));
        assert_eq!(example("pam-session.conf"), pam("session", "required", &[], &settings));
        assert_eq!(
            ["pam-fence.conf", "logind.conf", "ssh-client.conf"].map(example),
            [PAM_FENCE, LOGIND, &send_env()]
        );
        assert_eq!(example("podman.conf"), crate::bus::PODMAN_LINES);
        let policy = crate::bus::policy(&settings);
        let rules = |text: &str| {
            Vec::from_iter(text.lines().filter(|it| it.starts_with("  ")).map(str::to_owned))
        };
        assert_eq!(rules(&example("dbus-policy.conf")), rules(&policy));
    }

    #[test]
    fn a_name_stays_one_word_or_is_refused() {
        let settings =
            Settings::parse("exempt_groups = ['domain admins']\nexempt_users = ['a', 'b']")
                .unwrap();
        assert!(
            force_command(&settings, "/x".as_ref())
                .starts_with("Match User *,!root,!a,!b Group \"domain admins\"\n")
        );
        let lines = pam("account", "required", &[], &settings);
        assert!(
            lines.contains("=2 default=ignore] pam_succeed_if.so quiet user in a:b\n")
                && lines.contains("ingroup [domain admins]\n")
        );
        assert!(check_names(&settings).is_ok());
        assert!(check_names(&Settings::parse("exempt_users = ['a,*']").unwrap()).is_err());
    }
}
