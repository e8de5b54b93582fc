//! Users, and which of them a site exempts.

use std::cell::LazyCell;
use std::ffi::OsString;

use crate::error::{Context, Error, Result};
use crate::ids::Uid;
use crate::settings::Settings;
use crate::sys::passwd;
pub use crate::sys::passwd::Account;

impl Account {
    pub fn by_uid(uid: Uid) -> Result<Self> {
        passwd::user_by_uid(uid)
            .cannot(format_args!("look up uid {uid}"))?
            .ok_or_else(|| Error(format!("no account has uid {uid}")))
    }

    /// The dash tells a shell that it is a login's.
    pub fn login_shells_name(&self) -> OsString {
        OsString::from_iter(["-".as_ref(), self.shell.file_name().unwrap_or_default()])
    }

    pub fn by_name(name: &str) -> Result<Self> {
        passwd::user_by_name(name.as_ref())
            .cannot(format_args!("look up user {name:?}"))?
            .ok_or_else(|| Error(format!("no account is called {name:?}")))
    }
}

/// The accounts that may open any GPU: root, and those that the settings name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Exemptions {
    pub uids: Vec<Uid>,
    /// Compared with a process's real group, which is the only one that a device filter can see.
    pub gids: Vec<u32>,
}

impl Exemptions {
    /// A name that cannot be resolved exempts nobody.
    pub fn resolve(settings: &Settings) -> Self {
        let mut exempt = Self { uids: vec![Uid::ROOT], gids: Vec::new() };
        let mut names: Vec<OsString> = settings.exempt_users.iter().map(Into::into).collect();
        for (gid, members) in exempt_groups(settings) {
            exempt.gids.push(gid);
            names.extend(members);
        }
        for name in names {
            match passwd::user_by_name(&name) {
                Ok(Some(account)) => exempt.uids.push(account.uid),
                _ => log::warn!("the exempt user {name:?} is unknown"),
            }
        }
        exempt
    }

    /// The verdict for one account, without looking up every other. Like sshd and PAM it asks for
    /// the account's groups too, since a directory may list no members.
    pub fn cover(account: &Account, settings: &Settings) -> bool {
        let groups = LazyCell::new(|| passwd::groups_of(account).unwrap_or_default());
        account.uid == Uid::ROOT
            || settings.exempt_users.iter().any(|name| account.name == name.as_str())
            || exempt_groups(settings).any(|(gid, members)| {
                gid == account.gid || members.contains(&account.name) || groups.contains(&gid)
            })
    }
}

fn exempt_groups(settings: &Settings) -> impl Iterator<Item = (u32, Vec<OsString>)> {
    settings.exempt_groups.iter().filter_map(|name| {
        let group = passwd::group_by_name(name.as_ref()).ok().flatten();
        if group.is_none() {
            log::warn!("the exempt group {name:?} is unknown");
        }
        group
    })
}
