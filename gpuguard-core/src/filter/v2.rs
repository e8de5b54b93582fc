//! Enforcement on cgroup v2, by a BPF program that lives as long as its cgroup.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use super::{Filter, program};
use crate::account::Exemptions;
use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::sys::bpf;

const NAME: bpf::Name = *b"gpuguard\0\0\0\0\0\0\0\0";

/// Binds `cgroup` by `filter`, in place of any earlier filter of ours and with no gap between.
pub fn apply(cgroup: &Cgroup, filter: &Filter, exempt: &Exemptions) -> Result<()> {
    let code =
        program::generate(filter, exempt).ok_or(Error("the device filter is too large".into()))?;
    let program = load(&code).cannot("load the device filter")?;
    with_directory(cgroup, "attach the device filter to", |directory| {
        let earlier = ours(directory)?;
        // A cgroup's first program hides those that an ancestor attached as overridable, as Slurm
        // does. Attaching them here too, and first, means that ours can only narrow.
        if bpf::attached(directory.as_fd())?.is_empty() {
            let mut inherited = bpf::effective(directory.as_fd())?;
            inherited.sort_unstable();
            inherited.dedup();
            let inherited: Vec<OwnedFd> =
                inherited.into_iter().map(bpf::open).collect::<io::Result<_>>()?;
            inherited.iter().try_for_each(|other| bpf::attach(directory.as_fd(), other.as_fd()))?;
        }
        bpf::attach(directory.as_fd(), program.as_fd())?;
        earlier.iter().try_for_each(|old| bpf::detach(directory.as_fd(), old.as_fd()))
    })
}

pub fn lift(cgroup: &Cgroup) -> Result<()> {
    with_directory(cgroup, "detach the device filter from", |directory| {
        ours(directory)?.iter().try_for_each(|old| bpf::detach(directory.as_fd(), old.as_fd()))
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
