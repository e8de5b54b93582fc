//! Enforcement on cgroup v2, by a BPF program that lives as long as its cgroup.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use gpuguard_core::{Cgroup, Context, Error, Exemptions, Filter, Result};

use crate::{bpf, program};

const NAME: bpf::Name = *b"gpuguard\0\0\0\0\0\0\0\0";

/// Binds `cgroup` by `filter`, in place of any earlier filter of ours and with no gap between.
pub fn apply(cgroup: &Cgroup, filter: &Filter, exempt: &Exemptions) -> Result<()> {
    let code =
        program::generate(filter, exempt).ok_or(Error("the device filter is too large".into()))?;
    let program = load(&code).cannot("load the device filter")?;
    with_directory(cgroup, "attach the device filter to", |directory| {
        let earlier = ours(directory)?;
        bpf::attach(directory.as_fd(), program.as_fd())?;
        earlier.iter().try_for_each(|old| bpf::detach(directory.as_fd(), old.as_fd()))
    })
}

/// A cgroup's first program hides those that an ancestor attached as overridable, as a scheduler may.
/// Attaching them to `cgroup` too, before ours, means that ours can only narrow.
///
/// A job whose supervisor died leaves its cgroup to the next with that id, so older copies go.
pub fn keep_inherited(cgroup: &Cgroup) -> Result<()> {
    with_directory(cgroup, "keep the inherited device filters of", |directory| {
        let inherited = binding(&File::open(cgroup.directory().join(".."))?)?;
        let attached = bpf::attached(directory.as_fd())?;
        let mut names = Vec::new();
        for (id, program) in &inherited {
            names.push(bpf::name(program.as_fd())?);
            if !attached.contains(id) {
                bpf::attach(directory.as_fd(), program.as_fd())?;
            }
        }
        for id in attached.into_iter().filter(|id| !inherited.contains_key(id)) {
            let program = bpf::open(id)?;
            if names.contains(&bpf::name(program.as_fd())?) {
                bpf::detach(directory.as_fd(), program.as_fd())?;
            }
        }
        Ok(())
    })
}

/// Each step that starts replaces the job's program, perhaps between our listing and opening it.
fn binding(directory: &File) -> io::Result<BTreeMap<u32, OwnedFd>> {
    let open_all = || -> io::Result<_> {
        bpf::effective(directory.as_fd())?.into_iter().map(|id| Ok((id, bpf::open(id)?))).collect()
    };
    open_all().or_else(|_| open_all()).or_else(|_| open_all())
}

pub fn lift(cgroup: &Cgroup) -> Result<()> {
    with_directory(cgroup, "detach the device filter from", |directory| {
        ours(directory)?.iter().try_for_each(|old| bpf::detach(directory.as_fd(), old.as_fd()))
    })
}

/// Takes back what `keep_inherited` and `apply` attached to a cgroup that had no program before.
pub fn clear(cgroup: &Cgroup) -> Result<()> {
    with_directory(cgroup, "detach the device filters from", |directory| {
        let mut all = bpf::attached(directory.as_fd())?.into_iter();
        all.try_for_each(|id| bpf::detach(directory.as_fd(), bpf::open(id)?.as_fd()))
    })
}

pub fn is_applied(cgroup: &Cgroup) -> Result<bool> {
    with_directory(cgroup, "query the device filters of", |directory| {
        Ok(!ours(directory)?.is_empty())
    })
}

/// Before Linux 5.11 a program counts against the locked-memory limit of all of root's processes.
fn load(code: &[u8]) -> io::Result<OwnedFd> {
    use rustix::process::{Resource::Memlock, Rlimit, getrlimit, setrlimit};
    let before = getrlimit(Memlock);
    let _ = setrlimit(Memlock, Rlimit { current: None, maximum: None });
    let program = bpf::load(&NAME, code);
    setrlimit(Memlock, before)?;
    program
}

fn ours(directory: &File) -> io::Result<Vec<OwnedFd>> {
    let mut programs = Vec::new();
    for id in bpf::attached(directory.as_fd())? {
        let program = bpf::open(id)?;
        if bpf::name(program.as_fd())? == NAME {
            programs.push(program);
        }
    }
    Ok(programs)
}

fn with_directory<T>(
    cgroup: &Cgroup,
    verb: &str,
    work: impl FnOnce(&File) -> io::Result<T>,
) -> Result<T> {
    let path = cgroup.directory();
    File::open(&path).and_then(|directory| work(&directory)).cannot_at(verb, &path)
}
