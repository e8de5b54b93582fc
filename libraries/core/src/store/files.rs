//! One stored file: its format number, who may read it, and replacing it whole.

use std::fs::{File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub use gpuguard_root::record::decode;
use gpuguard_root::record::{FORMAT, MAX_FILE_BYTES};
use gpuguard_root::root_owned::RootOwned;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result, if_present};
use crate::fail;
use crate::ids::Uid;

#[derive(Serialize)]
pub(super) struct Versioned<T> {
    pub format: u32,
    #[serde(flatten)]
    pub content: T,
}

#[derive(Clone, Copy)]
pub enum Readers {
    Root,
    RootAnd(Uid),
    Everyone,
}

pub fn read<T: DeserializeOwned>(directory: &RootOwned, name: &str) -> Result<Option<T>> {
    let Some(file) = directory.child(name)? else { return Ok(None) };
    decode(&file.read(MAX_FILE_BYTES)?).cannot_at("read", &file.path).map(Some)
}

pub(super) fn names(directory: &RootOwned) -> Result<Vec<String>> {
    let entries = rustix::fs::Dir::read_from(&directory.file).and_then(Iterator::collect);
    let entries: Vec<_> = entries.cannot_at("list", &directory.path)?;
    let names = entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.filter(|name| name != "." && name != "..").collect())
}

/// Writes beside the file and renames, so that a reader sees the old content or the new.
pub fn replace(
    directory: &Path,
    name: &str,
    content: &impl Serialize,
    readers: Readers,
) -> Result<()> {
    let (path, draft) = (directory.join(name), directory.join(format!(".{name}.draft")));
    let mut bytes =
        serde_json::to_vec(&Versioned { format: FORMAT, content }).cannot_at("encode", &path)?;
    bytes.push(b'\n');
    if bytes.len() as u64 > MAX_FILE_BYTES {
        fail!("{} would be over the limit of {MAX_FILE_BYTES} bytes", path.display());
    }
    remove(&draft)?;
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| {
        file.write_all(&bytes)?;
        grant(&file, readers, 0o4)?;
        std::fs::rename(&draft, &path)
    });
    if written.is_err() {
        remove(&draft)?;
    }
    written.cannot_at("write", &path)
}

pub(super) fn remove(path: &Path) -> Result<()> {
    if_present(std::fs::remove_file(path)).cannot_at("remove", path).map(drop)
}

/// Gives `readers` the permission bits `access`. One user gets them by ACL, because a group could
/// be shared with others and an owner could write.
pub(super) fn grant(file: &File, readers: Readers, access: u16) -> std::io::Result<()> {
    let owner = access | 0o2;
    match readers {
        Readers::Root => Ok(()),
        Readers::Everyone => {
            file.set_permissions(Permissions::from_mode((owner << 6 | access << 3 | access).into()))
        }
        Readers::RootAnd(uid) => {
            // The kernel's form: a version, then tag, permissions and id for the file's owner,
            // one named user, the group, the mask and others.
            let entries = [
                (0x01u16, owner, !0),
                (0x02, access, uid.0),
                (0x04, 0, !0),
                (0x10, access, !0),
                (0x20, 0, !0),
            ];
            let mut acl = 2u32.to_le_bytes().to_vec();
            for (tag, permissions, id) in entries {
                acl.extend([tag.to_le_bytes(), permissions.to_le_bytes()].concat());
                acl.extend(id.to_le_bytes());
            }
            let flags = rustix::fs::XattrFlags::empty();
            if let Err(error) = rustix::fs::fsetxattr(file, "system.posix_acl_access", &acl, flags)
            {
                log::error!("uid {uid} cannot log in, since /run takes no ACL: {error}");
            }
            Ok(())
        }
    }
}
