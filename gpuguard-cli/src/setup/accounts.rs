//! Who stays exempt, and who is about to be refused without expecting it.

use gpuguard_core::settings::PATH;
use gpuguard_core::sys::passwd;
use gpuguard_core::{Account, Exemptions, NoJobPolicy, Settings};
use gpuguard_host::system;

use crate::sshd::Sshd;

const HEADING: &str =
    "# See gpuguard.toml(5). After changing who is exempt, run: gpuguard setup --apply";
const FIRST_PERSONS_UID: u32 = 1000;

/// For a node with no settings. Whoever may become root gains nothing by it, and must not be
/// locked out where root itself cannot log in.
pub fn first_settings() -> String {
    let exists =
        |group: &&str| passwd::group_by_name(group.as_ref()).is_ok_and(|found| found.is_some());
    let groups: Vec<&str> = ["sudo", "wheel"].into_iter().filter(exists).collect();
    format!("{HEADING}\nexempt_groups = {groups:?}\n")
}

/// The list that setup itself began with is nobody's decision, whatever else has been edited.
pub fn has_own_exemptions(text: &str, first_settings: &str) -> bool {
    let lists =
        |text: &str| Settings::parse(text).ok().map(|all| (all.exempt_users, all.exempt_groups));
    let is_as_first_written = text.contains(HEADING) && lists(text) == lists(first_settings);
    Settings::speaks_of_exemptions(text) && !is_as_first_written
}

pub fn remarks(settings: &Settings, sshd: &Sshd) -> Vec<String> {
    let mut names: Vec<String> =
        Exemptions::resolve(settings).uids.into_iter().map(system::name_of).collect();
    names.extend(settings.exempt_groups.iter().map(|group| format!("the group {group}")));
    let mut remarks =
        vec![format!("Exempt, so needing no job and reaching every GPU: {}.", names.join(", "))];
    let mut at_risk: Vec<Account> =
        service_accounts().filter(|account| has_keys(account, sshd)).collect();
    at_risk.extend(std::env::var("SUDO_USER").ok().and_then(|name| Account::by_name(&name).ok()));
    at_risk.retain(|account| {
        !Exemptions::cover(account, settings) && settings.no_job == NoJobPolicy::Refuse
    });
    remarks.extend(at_risk.iter().map(|account| {
        format!(
            "Warning: {} logs in here, and would be refused without a job. If that is wrong, add it to exempt_users in {PATH}.",
            account.name.display()
        )
    }));
    remarks
}

/// Where people come from a directory service, every local account is the node's own.
fn service_accounts() -> impl Iterator<Item = Account> {
    let switch = system::read_text("/etc/nsswitch.conf".as_ref()).unwrap_or_default();
    let mut sources = switch
        .lines()
        .filter_map(|line| line.trim().strip_prefix("passwd:"))
        .flat_map(str::split_whitespace);
    let has_directory = sources.any(|source| ["sss", "ldap", "nis", "winbind"].contains(&source));
    let local = system::read_text("/etc/passwd".as_ref()).unwrap_or_default();
    let accounts: Vec<Account> =
        local.lines().filter_map(|line| Account::by_name(line.split(':').next()?).ok()).collect();
    accounts.into_iter().filter(move |account| has_directory || account.uid.0 < FIRST_PERSONS_UID)
}

fn has_keys(account: &Account, sshd: &Sshd) -> bool {
    sshd.user.all("authorizedkeysfile").flat_map(str::split_whitespace).any(|template| {
        let path = template
            .replace("%h", &account.home.to_string_lossy())
            .replace("%u", &account.name.to_string_lossy())
            .replace("%U", &account.uid.to_string());
        std::fs::metadata(account.home.join(path)).is_ok_and(|file| file.len() > 0)
    })
}
