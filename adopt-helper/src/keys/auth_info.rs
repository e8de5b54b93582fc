//! sshd's `ExposeAuthInfo` file: one `method[/submethod] [key] [detail]` line per accepted method.

use ssh_key::Certificate;
use ssh_key::public::KeyData;

use super::{KeyError, public_key, text};

#[derive(Debug)]
pub enum Credential {
    Key(KeyData),
    Certificate(Box<Certificate>),
}

/// The keys and certificates that sshd accepted. No other method carries a restriction.
pub fn parse(auth_info: &[u8]) -> Result<Vec<Credential>, KeyError> {
    let body = auth_info.strip_suffix(b"\n").ok_or(KeyError::IncompleteAuthInfo)?;
    let mut credentials = Vec::new();
    for line in body.split(|&byte| byte == b'\n') {
        let (method, rest) = text::word(line);
        if method.is_empty() || !method.iter().all(u8::is_ascii_graphic) {
            return Err(KeyError::IncompleteAuthInfo);
        }
        // A prefix, so that the host-bound variant can never pass for some other method.
        if method.starts_with(b"publickey") {
            let certificate = public_key::parse_certificate(rest).map(Box::new);
            let credential = certificate
                .map(Credential::Certificate)
                .or_else(|| public_key::parse(rest).map(Credential::Key));
            credentials.push(credential.ok_or(KeyError::UndecodableKey)?);
        }
    }
    Ok(credentials)
}
