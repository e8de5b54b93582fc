//! The few bpf(2) commands that cgroup device programs need. Layouts are from linux/bpf.h.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use gpuguard_root::sys::check;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const QUERY_EFFECTIVE: u32 = 1;

/// A program's name as the kernel keeps it: padded with zeros, and ending in one.
pub type Name = [u8; 16];

/// `union bpf_attr`, as zeroed bytes with room for whatever a newer kernel writes back.
#[repr(C, align(8))]
struct Attr([u8; 128]);

impl Attr {
    /// Lays `fields` end to end.
    fn of(fields: &[&[u8]]) -> Self {
        let mut attr = Self([0; 128]);
        attr.0.iter_mut().zip(fields.concat()).for_each(|(slot, byte)| *slot = byte);
        attr
    }

    /// # Safety
    /// Each address among the fields is valid for what `command` does with it.
    unsafe fn call(&mut self, command: i32) -> io::Result<libc::c_long> {
        // SAFETY: the size is that of the buffer; the addresses are the caller's promise.
        check(unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) })
    }
}

fn word(value: u32) -> [u8; 4] {
    value.to_ne_bytes()
}

fn descriptor(fd: BorrowedFd<'_>) -> [u8; 4] {
    fd.as_raw_fd().to_ne_bytes()
}

fn address<T>(pointer: *const T) -> [u8; 8] {
    (pointer.expose_provenance() as u64).to_ne_bytes()
}

pub fn load(name: &Name, code: &[u8]) -> io::Result<OwnedFd> {
    let count = u32::try_from(code.len() / 8).map_err(io::Error::other)?;
    let licence = c"Dual MIT/GPL";
    let no_log = [0; 24];
    let mut attr = Attr::of(&[
        &word(PROG_TYPE_CGROUP_DEVICE),
        &word(count),
        &address(code.as_ptr()),
        &address(licence.as_ptr()),
        &no_log,
        name,
    ]);
    // SAFETY: the kernel reads `count` instructions and one C string, and returns a new descriptor.
    unsafe { attr.call(PROG_LOAD).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// Attaches `program` so that it binds every descendant, beside any other program.
pub fn attach(cgroup: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    link(PROG_ATTACH, cgroup, program, ALLOW_MULTI)
}

pub fn detach(cgroup: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    link(PROG_DETACH, cgroup, program, 0)
}

fn link(command: i32, cgroup: BorrowedFd, program: BorrowedFd, flags: u32) -> io::Result<()> {
    let kind = word(ATTACH_CGROUP_DEVICE);
    let mut attr = Attr::of(&[&descriptor(cgroup), &descriptor(program), &kind, &word(flags)]);
    // SAFETY: no field is an address.
    unsafe { attr.call(command) }.map(drop)
}

/// The ids of the device programs attached to `cgroup` itself.
pub fn attached(cgroup: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    query(cgroup, 0)
}

/// The ids of the device programs that bind `cgroup`, inherited ones included.
pub fn effective(cgroup: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    query(cgroup, QUERY_EFFECTIVE)
}

fn query(cgroup: BorrowedFd<'_>, flags: u32) -> io::Result<Vec<u32>> {
    const ROOM: u32 = 256;
    let mut ids = vec![0u32; ROOM as usize];
    let mut attr = Attr::of(&[
        &descriptor(cgroup),
        &word(ATTACH_CGROUP_DEVICE),
        &word(flags),
        &word(0),
        &address(ids.as_mut_ptr()),
        &word(ROOM),
    ]);
    // SAFETY: the kernel writes at most `ROOM` ids, and fails if there are more.
    unsafe { attr.call(PROG_QUERY) }?;
    // No program has id 0.
    ids.retain(|&id| id != 0);
    Ok(ids)
}

pub fn open(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: no field is an address, and the call returns a new descriptor.
    unsafe {
        Attr::of(&[&word(id)]).call(PROG_GET_FD_BY_ID).map(|fd| OwnedFd::from_raw_fd(fd as i32))
    }
}

pub fn name(program: BorrowedFd<'_>) -> io::Result<Name> {
    // `struct bpf_prog_info` up to its name, which follows 64 bytes of other fields.
    let mut info = [Name::default(); 5];
    let mut attr = Attr::of(&[&descriptor(program), &word(80), &address(info.as_mut_ptr())]);
    // SAFETY: the kernel writes at most the 80 bytes of `info`, whose own addresses are all null.
    unsafe { attr.call(OBJ_GET_INFO_BY_FD) }?;
    let [.., name] = info;
    Ok(name)
}
