//! The socket of a job's extern step. Fields are native-endian 32-bit numbers, and the requests
//! used here have the same numbers from Slurm 22.05 to 26.05.

use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use crate::cgroup::Cgroup;
use crate::ids::Uid;
use crate::record::Supervisor;

/// A stepd has only a lower bound on its client's version.
const ANY_LATER_VERSION: i32 = 0xff00;
const VERSION_25_11: i32 = 44 << 8;
const STATE: i32 = 5;
const OWNER: i32 = 20;
const ADOPT: i32 = 22;
const X11_DISPLAY: i32 = 23;
const MOUNT_NAMESPACE: i32 = 26;
const NAMESPACES: i32 = 28;
const RUNNING: i32 = 2;

pub struct Stepd {
    stream: UnixStream,
    version: i32,
}

pub struct Namespace {
    /// A `CLONE_NEW*` flag.
    pub kind: i32,
    pub fd: OwnedFd,
}

pub struct X11 {
    pub display: String,
    pub authority: Option<String>,
}

impl Stepd {
    /// Fails with `NotFound` or `ConnectionRefused` where that very process no longer listens, and
    /// with `WouldBlock` where an answer takes longer than `patience`.
    pub fn connect(supervisor: &Supervisor, patience: Duration) -> io::Result<Self> {
        let stream = open(&supervisor.socket, patience)?;
        let peer = crate::sys::process::peer_of(&stream)?;
        // Our own pid would name a stranger to the stepd.
        if peer.pid == 0 {
            return Err(io::Error::other("it is in another pid namespace"));
        }
        // A requeued job has the same socket name and another process.
        if peer.uid != 0 || peer.pid.cast_unsigned() != supervisor.pid {
            return Err(io::Error::new(io::ErrorKind::NotFound, "another process has the socket"));
        }
        let mut stepd = Self { stream, version: 0 };
        stepd.version = stepd.ask(&[ANY_LATER_VERSION])?;
        if stepd.version < 0 {
            return Err(io::Error::other("slurmstepd does not speak this protocol version"));
        }
        Ok(stepd)
    }

    /// The step's owner, and the cgroups of its slurmstepd. That process answers after they are
    /// read, which proves that they are not those of a later one with its pid.
    pub fn describe_if_running(
        supervisor: &Supervisor,
        patience: Duration,
    ) -> io::Result<Option<(Uid, Vec<Cgroup>)>> {
        let mut stepd = Self::connect(supervisor, patience)?;
        let cgroups = Cgroup::all_of(supervisor.pid).map_err(io::Error::other)?;
        let owner = stepd.owner()?;
        Ok(stepd.is_running()?.then_some((owner, cgroups)))
    }

    pub fn is_running(&mut self) -> io::Result<bool> {
        Ok(self.ask(&[STATE])? == RUNNING)
    }

    pub fn owner(&mut self) -> io::Result<Uid> {
        Ok(Uid(self.ask(&[OWNER])?.cast_unsigned()))
    }

    /// Success does not prove that the process moved: on cgroup v2 a failed move is only logged.
    pub fn adopt(&mut self, pid: u32) -> io::Result<()> {
        match self.ask(&[ADOPT, pid.cast_signed()])? {
            0 => Ok(()),
            _ => Err(io::Error::other("slurmstepd refused the process")),
        }
    }

    pub fn x11(&mut self) -> io::Result<Option<X11>> {
        let display = self.ask(&[X11_DISPLAY])?;
        let mut path = vec![0; self.count(4096)?];
        self.stream.read_exact(&mut path)?;
        let authority =
            path.split_last().map(|(_nul, path)| String::from_utf8_lossy(path).into_owned());
        Ok((display > 0).then(|| X11 { display: format!("localhost:{display}.0"), authority }))
    }

    /// The job's own namespaces, in the order in which they must be entered.
    pub fn namespaces(&mut self) -> io::Result<Vec<Namespace>> {
        if self.version < VERSION_25_11 {
            return match self.ask(&[MOUNT_NAMESPACE])? {
                0 => Ok(Vec::new()),
                1.. => Ok(vec![Namespace { kind: libc::CLONE_NEWNS, fd: self.descriptor()? }]),
                _ => Err(io::Error::other("slurmstepd cannot open the job's namespace")),
            };
        }
        self.send(&[NAMESPACES])?;
        (0..self.count(16)?)
            .map(|_| Ok(Namespace { kind: self.number()?, fd: self.descriptor()? }))
            .collect()
    }

    fn ask(&mut self, request: &[i32]) -> io::Result<i32> {
        self.send(request)?;
        self.number()
    }

    /// One write for the whole request: the stepd holds a lock while it reads, and a caller that
    /// was stopped half way would keep the job from ending.
    fn send(&mut self, request: &[i32]) -> io::Result<()> {
        let bytes: Vec<u8> = request.iter().flat_map(|number| number.to_ne_bytes()).collect();
        rustix::io::retry_on_intr(|| rustix::net::send(&self.stream, &bytes, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    fn number(&mut self) -> io::Result<i32> {
        let mut bytes = [0; 4];
        self.stream.read_exact(&mut bytes)?;
        Ok(i32::from_ne_bytes(bytes))
    }

    fn count(&mut self, at_most: usize) -> io::Result<usize> {
        let count = usize::try_from(self.number()?).ok().filter(|&count| count <= at_most);
        count.ok_or_else(|| io::Error::other("slurmstepd sent an impossible length"))
    }

    fn descriptor(&mut self) -> io::Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &self.stream,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        fd.ok_or_else(|| io::Error::other("slurmstepd sent no descriptor"))
    }
}

/// Whether the supervisor has certainly ended. One that is only slow or frozen has not.
pub fn is_gone(supervisor: &Supervisor) -> bool {
    Stepd::connect(supervisor, Duration::from_millis(200)).is_err_and(|error| means_gone(&error))
}

pub fn means_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// The timeouts are set first, since connecting waits too when the listener's queue is full.
fn open(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let stream = UnixStream::from(socket);
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    let address = SocketAddrUnix::new(path)?;
    rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))?;
    Ok(stream)
}
