//! Collects every line that could have admitted a key, and requires that they agree.
//!
//! sshd stops at the first line that passes. We cannot tell which one did, because that depends on
//! `from=`, `expiry-time=` and `StrictModes`.

use std::os::unix::ffi::OsStrExt;

use ssh_key::Certificate;
use ssh_key::public::KeyData;

use super::files::{self, KeyFile};
use super::options::{LineMatch, Options};
use super::{KeyError, Login, Place, authorized_keys, principals, public_key};

/// A forced command, or `None` for no restriction.
type Forced = Option<Vec<u8>>;

/// What one key or certificate may do.
pub struct Limits {
    pub command: Forced,
    pub no_user_rc: bool,
}

/// A line that could have admitted the key.
struct Grant {
    place: Place,
    options: Options,
}

pub fn key_limits(key: &KeyData, login: &Login) -> Result<Limits, KeyError> {
    let mut grants = authorized_keys_grants(key, login)?;
    grants.retain(|grant| is_direct(&grant.options));
    agreed_limits(grants, None, KeyError::UnknownKey)
}

pub fn certificate_limits(cert: &Certificate, login: &Login) -> Result<Limits, KeyError> {
    let (names, user) = (cert.valid_principals(), login.account.name.as_bytes());
    let mut grants = authorized_keys_grants(cert.signature_key(), login)?;
    grants.retain(|Grant { options, .. }| {
        options.cert_authority && principals::authority_admits(options, names, user)
    });

    let mut if_none = KeyError::UnknownAuthority;
    if let Some(place) = trusted_authority(cert.signature_key(), login)? {
        if_none = KeyError::UnknownPrincipal;
        let listed = login.settings.authorized_principals_file.as_ref();
        match listed.filter(|template| !files::is_none(template)) {
            Some(template) => {
                let file = KeyFile::load(template, login.account)?;
                let lines = matching_lines(&file, |line| principals::match_line(line, names))?;
                grants.extend(lines.into_iter().filter(|grant| is_direct(&grant.options)));
            }
            None if principals::contains(names, user) => {
                grants.push(Grant { place, options: Options::default() });
            }
            // If sshd took this route, it used a list of principals that we were not told about.
            None => {}
        }
    }

    let own = cert.critical_options().get("force-command");
    let mut limits =
        agreed_limits(grants, own.map(|command| command.as_bytes().to_vec()), if_none)?;
    limits.no_user_rc |= !cert.extensions().contains_key("permit-user-rc");
    Ok(limits)
}

/// Combines two restrictions that both apply. Fails if they are different commands.
pub fn merge(a: Forced, b: Forced) -> Option<Forced> {
    match (a, b) {
        (Some(a), Some(b)) if a != b => None,
        (a, b) => Some(a.or(b)),
    }
}

/// sshd honours these two options only on the line of a certificate's authority.
fn is_direct(options: &Options) -> bool {
    !options.cert_authority && options.principals.is_none()
}

fn agreed_limits(grants: Vec<Grant>, own: Forced, if_none: KeyError) -> Result<Limits, KeyError> {
    let no_user_rc = grants.iter().any(|grant| grant.options.no_user_rc);
    let mut agreed: Option<(Place, Forced)> = None;
    for Grant { place, options } in grants {
        let Some(command) = merge(options.command, own.clone()) else {
            return Err(KeyError::CertificateDisagrees(place));
        };
        match agreed {
            None => agreed = Some((place, command)),
            Some((first, ref other)) if *other != command => {
                return Err(KeyError::LinesDisagree(first, place));
            }
            Some(_) => {}
        }
    }
    agreed.map(|(_, command)| Limits { command, no_user_rc }).ok_or(if_none)
}

fn authorized_keys_grants(key: &KeyData, login: &Login) -> Result<Vec<Grant>, KeyError> {
    let mut grants = Vec::new();
    for template in &login.settings.authorized_keys_files {
        let file = KeyFile::load(template, login.account)?;
        grants.extend(matching_lines(&file, |line| authorized_keys::match_line(line, key))?);
    }
    Ok(grants)
}

fn matching_lines(
    file: &KeyFile,
    match_line: impl Fn(&[u8]) -> LineMatch,
) -> Result<Vec<Grant>, KeyError> {
    let mut grants = Vec::new();
    for (number, line) in file.lines() {
        match match_line(line) {
            LineMatch::Unrelated => {}
            LineMatch::Matches(options) => {
                grants.push(Grant { place: file.place(number), options })
            }
            LineMatch::Unclear => return Err(KeyError::BadLine(file.place(number))),
        }
    }
    Ok(grants)
}

/// Where the trusted authorities list `authority`. That file takes no options.
fn trusted_authority(authority: &KeyData, login: &Login) -> Result<Option<Place>, KeyError> {
    let Some(template) = &login.settings.trusted_user_ca_keys else { return Ok(None) };
    let file = KeyFile::load(template, login.account)?;
    let found = file.lines().find(|(_, line)| public_key::parse(line).as_ref() == Some(authority));
    Ok(found.map(|(number, _)| file.place(number)))
}
