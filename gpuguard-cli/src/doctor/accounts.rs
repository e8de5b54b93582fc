//! The exempt accounts: a name that is wrong exempts nobody, and shows only at a bad moment.

use gpuguard_core::settings::PATH;
use gpuguard_core::sys::passwd;
use gpuguard_core::{Account, Settings, Version};
use gpuguard_host::{Check, Findings, system};

pub fn examine(report: &mut Findings, settings: &Settings) {
    let respell = format!("write it in {PATH} as getent does, and run gpuguard setup --apply");
    // A directory may find a name in any letter case, but sshd and PAM compare it exactly.
    for name in &settings.exempt_users {
        if !Account::by_name(name).is_ok_and(|account| account.name == name.as_str()) {
            let message = format!("`exempt_users` has {name:?}, and no account is called that");
            report.advice(Check::Settings, message, &respell);
        }
    }
    let local = system::read_text("/etc/group".as_ref()).unwrap_or_default();
    let is_local = |name: &str| local.lines().any(|line| line.split(':').next() == Some(name));
    for name in &settings.exempt_groups {
        match passwd::group_by_name(name.as_ref()) {
            Ok(Some((_, members))) => {
                if members.is_empty() && !is_local(name) && Version::of_this_node() == Version::V2 {
                    let message = format!(
                        "the directory lists no members of {name:?}, as under ignore_group_members, so they get in but the fence keeps the GPUs from them"
                    );
                    let fix = "name them in exempt_users too, and run gpuguard setup --apply";
                    report.advice(Check::Fence, message, fix);
                }
            }
            _ => report.advice(
                Check::Settings,
                format!("`exempt_groups` has {name:?}, and no group is called that"),
                &respell,
            ),
        }
    }
}
