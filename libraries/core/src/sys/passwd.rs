//! The user and group databases, through the C library so that NSS applies.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::ids::Uid;

const MAX_ENTRY_BYTES: usize = 16 << 20;
/// The kernel's limit.
const MAX_GROUPS: c_int = 65_536;

#[derive(Debug, Clone)]
pub struct Account {
    pub name: OsString,
    pub uid: Uid,
    pub gid: u32,
    pub home: PathBuf,
    pub shell: PathBuf,
}

pub fn user_by_uid(uid: Uid) -> io::Result<Option<Account>> {
    // SAFETY: `look_up` passes valid pointers, and a buffer of the length that it names.
    look_up(
        |entry, buf, len, found| unsafe { libc::getpwuid_r(uid.0, entry, buf, len, found) },
        account,
    )
}

pub fn user_by_name(name: &OsStr) -> io::Result<Option<Account>> {
    let name = CString::new(name.as_bytes())?;
    let name = name.as_ptr();
    // SAFETY: as in `user_by_uid`; `name` is a C string that outlives the call.
    look_up(
        |entry, buf, len, found| unsafe { libc::getpwnam_r(name, entry, buf, len, found) },
        account,
    )
}

/// A group's id and its listed members.
pub fn group_by_name(name: &OsStr) -> io::Result<Option<(u32, Vec<OsString>)>> {
    let name = CString::new(name.as_bytes())?;
    let name = name.as_ptr();
    look_up(
        // SAFETY: as in `user_by_name`.
        |entry, buf, len, found| unsafe { libc::getgrnam_r(name, entry, buf, len, found) },
        |group: &libc::group| {
            let mut members = Vec::new();
            let mut next = group.gr_mem;
            // SAFETY: `gr_mem` is a null-terminated array of C strings in the live buffer.
            unsafe {
                while !next.is_null() && !next.read_unaligned().is_null() {
                    members.push(owned(next.read_unaligned()));
                    next = next.add(1);
                }
            }
            (group.gr_gid, members)
        },
    )
}

/// Every group that a login of `account` will have.
pub fn groups_of(account: &Account) -> io::Result<Vec<u32>> {
    let name = CString::new(account.name.as_bytes())?;
    let (mut groups, mut count) = (vec![0; MAX_GROUPS as usize], MAX_GROUPS);
    // SAFETY: `name` is a C string, and `groups` has room for `count` ids.
    if unsafe { libc::getgrouplist(name.as_ptr(), account.gid, groups.as_mut_ptr(), &mut count) }
        < 0
    {
        return Err(io::Error::other("the account is in too many groups"));
    }
    groups.truncate(count as usize);
    Ok(groups)
}

/// Calls a `get*_r` function with a growing buffer, and copies the entry while that is alive.
fn look_up<Entry, Copied>(
    call: impl Fn(*mut Entry, *mut c_char, usize, *mut *mut Entry) -> c_int,
    copy: impl FnOnce(&Entry) -> Copied,
) -> io::Result<Option<Copied>> {
    let mut buffer: Vec<c_char> = vec![0; 4096];
    loop {
        let mut entry = MaybeUninit::<Entry>::uninit();
        let mut found = std::ptr::null_mut();
        match call(entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found) {
            // SAFETY: on success `found` is null, or points at the filled-in `entry`.
            0 => return Ok(unsafe { found.as_ref() }.map(copy)),
            libc::ERANGE if buffer.len() < MAX_ENTRY_BYTES => buffer.resize(buffer.len() * 4, 0),
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

fn account(entry: &libc::passwd) -> Account {
    // SAFETY: only `look_up` calls this, while the buffer that holds the strings is alive.
    let [name, home, shell] =
        unsafe { [owned(entry.pw_name), owned(entry.pw_dir), owned(entry.pw_shell)] };
    let shell = if shell.is_empty() { "/bin/sh".into() } else { shell.into() };
    Account { name, uid: Uid(entry.pw_uid), gid: entry.pw_gid, home: home.into(), shell }
}

/// # Safety
/// `text` is null or a live C string.
unsafe fn owned(text: *const c_char) -> OsString {
    if text.is_null() {
        return OsString::new();
    }
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).to_owned()
}
