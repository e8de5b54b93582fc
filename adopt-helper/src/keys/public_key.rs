//! The `type base64 [comment]` form of keys and certificates.
//!
//! The library decodes the blob. Its text parsers are not used: they want UTF-8 and single spaces.

use ssh_key::encoding::base64::{Base64, Encoding};
use ssh_key::public::KeyData;
use ssh_key::{Certificate, PublicKey};

use super::text;

/// The plain key that `text` starts with.
pub fn parse(text: &[u8]) -> Option<KeyData> {
    let (name, rest) = text::word(text);
    let key = KeyData::from(PublicKey::from_bytes(&decode(text::word(rest).0)?).ok()?);
    // sshd also takes a signature algorithm's name for the key type.
    let name: &[u8] = match name {
        b"rsa-sha2-256" | b"rsa-sha2-512" => b"ssh-rsa",
        b"webauthn-sk-ecdsa-sha2-nistp256@openssh.com" => b"sk-ecdsa-sha2-nistp256@openssh.com",
        other => other,
    };
    let plain = !matches!(key, KeyData::Certificate(_));
    (plain && name == key.algorithm().as_str().as_bytes()).then_some(key)
}

/// The certificate that `text` starts with. Its signature and dates were sshd's to check.
pub fn parse_certificate(text: &[u8]) -> Option<Certificate> {
    let (name, rest) = text::word(text);
    let cert = Certificate::from_bytes(&decode(text::word(rest).0)?).ok()?;
    (name == cert.algorithm().to_certificate_type().as_bytes()).then_some(cert)
}

/// Whether `key` is anywhere in a line that did not parse.
pub fn appears_in(line: &[u8], key: &KeyData) -> bool {
    let outside_base64 = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"+/=".contains(byte);
    let mut words = line.split(text::is_blank).chain(line.split(outside_base64));
    words.any(|word| decode_as_type_of(word, key).as_ref() == Some(key))
}

/// Overrides the type named inside the blob, where sshd knows more spellings than the library.
fn decode_as_type_of(word: &[u8], key: &KeyData) -> Option<KeyData> {
    let blob = decode(word)?;
    let (length, rest) = blob.split_first_chunk()?;
    let fields = rest.get(usize::try_from(u32::from_be_bytes(*length)).ok()?..)?;
    let algorithm = key.algorithm();
    let name = algorithm.as_str().as_bytes();
    let renamed = [&u32::try_from(name.len()).ok()?.to_be_bytes(), name, fields].concat();
    PublicKey::from_bytes(&renamed).ok().map(KeyData::from)
}

fn decode(word: &[u8]) -> Option<Vec<u8>> {
    // sshd's decoder skips white space, which is why a CRLF file works.
    let digits: Vec<u8> = word.iter().copied().filter(|b| !b"\r\x0b\x0c".contains(b)).collect();
    let mut bytes = vec![0; digits.len()];
    let length = Base64::decode(&digits, &mut bytes).ok()?.len();
    bytes.truncate(length);
    Some(bytes)
}
