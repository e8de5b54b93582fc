//! Adoption under Slurm, through the socket of a job's extern step. Fields are native-endian
//! 32-bit numbers, and these requests have the same numbers from Slurm 22.05 to 26.05.

use std::io::{Error, ErrorKind, IoSliceMut, Read, Result};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::adopter::Adopter;
use crate::sys;

/// A stepd has only a lower bound on its client's version.
const ANY_LATER_VERSION: i32 = 0xff00;
const VERSION_25_11: i32 = 44 << 8;
const STATE: i32 = 5;
const ADOPT: i32 = 22;
const X11_DISPLAY: i32 = 23;
const MOUNT_NAMESPACE: i32 = 26;
const NAMESPACES: i32 = 28;
const RUNNING: i32 = 2;

/// One slurmstepd. A requeued job has the same socket and another pid.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub pid: u32,
    pub socket: PathBuf,
}

pub struct Stepd {
    stream: UnixStream,
    version: i32,
}

impl Address {
    pub fn connect(&self, patience: Duration) -> Result<Stepd> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let stream = UnixStream::from(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
        // First, since connecting waits too when the listener's queue is full.
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        let address = net::SocketAddrUnix::new(&self.socket)?;
        retry_on_intr(|| net::connect(&stream, &address))
            .map_err(|error| if error == Errno::CONNREFUSED { Errno::NOENT } else { error })?;
        match sys::peer_of(&stream)? {
            // Our own pid would name a stranger to the stepd.
            (0, _) => Err(Error::other("it is in another pid namespace")),
            peer if peer == (self.pid, 0) => Stepd::greet(stream),
            _ => Err(Error::new(ErrorKind::NotFound, "another process has the socket")),
        }
    }
}

impl Adopter for Stepd {
    fn is_running(&mut self) -> Result<bool> {
        Ok(self.ask(&[STATE])? == RUNNING)
    }

    fn adopt(&mut self, pid: u32) -> Result<()> {
        let status = self.ask(&[ADOPT, pid.cast_signed()])?;
        if status == 0 { Ok(()) } else { Err(Error::other("slurmstepd refused the process")) }
    }

    fn x11(&mut self) -> Result<Option<(i32, Option<String>)>> {
        let display = self.ask(&[X11_DISPLAY])?;
        let mut path = vec![0; self.count(&[], 4096)?];
        self.stream.read_exact(&mut path)?;
        let authority = path.split_last().map(|(_nul, path)| String::from_utf8_lossy(path).into());
        Ok((display > 0).then_some((display, authority)))
    }

    fn namespaces(&mut self) -> Result<Vec<(i32, OwnedFd)>> {
        if self.version >= VERSION_25_11 {
            let count = self.count(&[NAMESPACES], 16)?;
            return (0..count).map(|_| Ok((self.ask(&[])?, self.descriptor()?))).collect();
        }
        match self.ask(&[MOUNT_NAMESPACE])? {
            0 => Ok(Vec::new()),
            1.. => Ok(vec![(libc::CLONE_NEWNS, self.descriptor()?)]),
            _ => Err(Error::other("slurmstepd cannot open the job's namespace")),
        }
    }
}

impl Stepd {
    pub fn greet(stream: UnixStream) -> Result<Self> {
        let mut stepd = Self { stream, version: 0 };
        match stepd.ask(&[ANY_LATER_VERSION])? {
            ..0 => Err(Error::other("slurmstepd does not speak this protocol version")),
            version => Ok(Self { version, ..stepd }),
        }
    }

    /// Sends `request`, and reads the next number. It is one write, since the stepd holds a lock
    /// while it reads, and a caller that was stopped half way would keep the job from ending.
    pub fn ask(&mut self, request: &[i32]) -> Result<i32> {
        sys::send(&self.stream, &Vec::from_iter(request.iter().flat_map(|it| it.to_ne_bytes())))?;
        let mut bytes = [0; 4];
        self.stream.read_exact(&mut bytes).map(|()| i32::from_ne_bytes(bytes))
    }

    fn count(&mut self, request: &[i32], at_most: usize) -> Result<usize> {
        let count = usize::try_from(self.ask(request)?).ok().filter(|&count| count <= at_most);
        count.ok_or_else(|| Error::other("slurmstepd sent an impossible length"))
    }

    fn descriptor(&mut self) -> Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut byte) = (net::RecvAncillaryBuffer::new(&mut space), [0]);
        let (mut data, flags) = ([IoSliceMut::new(&mut byte)], RecvFlags::CMSG_CLOEXEC);
        retry_on_intr(|| net::recvmsg(&self.stream, &mut data, &mut control, flags))?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        fd.ok_or_else(|| Error::other("slurmstepd sent no descriptor"))
    }
}
