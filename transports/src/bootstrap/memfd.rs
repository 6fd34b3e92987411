//! Passes an anonymous file to other processes of this user, over an abstract Unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::interrupt::aborted;
use super::ranks::RankInfo;
use super::rendezvous::rank0_is_absent;
use super::socket::{AcceptThread, Acceptor, Secret, readable, same_user};
use super::tree::Bootstrap;
use crate::timeouts::{Deadline, IDLE_POLL, RETRY_PAUSE};
use crate::{Error, refused};

/// Gives a descriptor to the node's ranks that are told the secret, until it is dropped.
pub(crate) struct Offer {
    pub(crate) secret: Secret,
    _server: AcceptThread,
}

impl Bootstrap {
    pub(crate) fn offer(&self, file: OwnedFd) -> Result<Offer, Error> {
        let secret = Secret::random()?;
        let _server = serve(secret, file.into(), self.on_error())?;
        Ok(Offer { secret, _server })
    }

    /// The descriptor that `rank` offers under `secret`.
    pub(crate) fn take_offer(&self, rank: usize, secret: Secret) -> Result<OwnedFd, Error> {
        let is_aborted = || self.is_interrupted();
        fetch(
            (rank, secret),
            self.info(),
            Duration::ZERO,
            None,
            &is_aborted,
        )
        .map(File::into)
    }

    /// The same file of `bytes` zeros for all ranks that name one `leader`, on whose node they are.
    pub(crate) fn share_memory(&self, leader: usize, bytes: u64) -> Result<File, Error> {
        let (secret, mut own) = (Secret::random()?, None);
        if self.rank() == leader {
            let file = create(bytes)?;
            let copy = file.try_clone().map_err(refused("share memory"))?;
            own = Some((file, serve(secret, copy, self.on_error())?));
        }
        let secret = self.gather("to set up shared memory", &secret)?[leader];
        let (file, _server) = match own {
            Some((file, server)) => (file, Some(server)),
            None => {
                let (source, is_aborted) = ((leader, secret), || self.is_interrupted());
                let fetched = fetch(
                    source,
                    self.info(),
                    Duration::ZERO,
                    Some(bytes),
                    &is_aborted,
                );
                // The leader stops serving the file at any rank's failure.
                (fetched.map_err(|error| self.cause_of(error))?, None)
            }
        };
        self.gather("to fetch the shared memory", &())?;
        Ok(file)
    }
}

/// A file of `bytes` zeros in memory. Its length is sealed, so no mapping of it can lose its pages.
pub(super) fn create(bytes: u64) -> Result<File, Error> {
    let make = || -> io::Result<File> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create("oxccl", flags)?);
        // Beyond this limit the system would send a signal, which ends the process.
        if bytes > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
            return Err(nix::errno::Errno::EFBIG.into());
        }
        file.set_len(bytes)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        Ok(file)
    };
    make().map_err(refused(format!("create {bytes} bytes of shared memory")))
}

/// The socket's name. Anyone can list such names, so it must not give the secret away.
pub(super) fn address(secret: Secret) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("oxccl-{}", blake3::hash(&secret.0)))
}

/// Gives `file` to all who know the secret, until the result is dropped.
pub(super) fn serve(
    secret: Secret,
    file: File,
    on_error: impl Fn(Error) + Send + 'static,
) -> Result<AcceptThread, Error> {
    // A rank that does not get the file says so itself.
    let give = move |stream, _| _ = send_file(&stream, &file, &[]);
    AcceptThread::start("memfd", listen(secret)?, give, on_error)
}

/// Accepts those who know the secret.
pub(super) fn listen(secret: Secret) -> Result<Acceptor<UnixListener>, Error> {
    let listener = address(secret).and_then(|address| UnixListener::bind_addr(&address));
    Acceptor::new(
        listener.map_err(refused("listen for this node's other ranks"))?,
        secret,
    )
}

/// Sends `file` with one byte, and then `more`.
pub(super) fn send_file(stream: &UnixStream, file: impl AsFd, more: &[u8]) -> io::Result<()> {
    let (data, files) = ([&[0], more].map(IoSlice::new), [file.as_fd().as_raw_fd()]);
    let (rights, flags) = ([ControlMessage::ScmRights(&files)], MsgFlags::MSG_NOSIGNAL);
    sendmsg::<()>(stream.as_raw_fd(), &data, &rights, flags, None)?;
    Ok(())
}

/// Gets the file of `leader`, which must be `bytes` long if those are given. Only rank 0 may be given
/// a `start_timeout` within which to start serving it.
pub(super) fn fetch(
    (leader, secret): (usize, Secret),
    info: RankInfo,
    start_timeout: Duration,
    bytes: Option<u64>,
    is_aborted: &dyn Fn() -> bool,
) -> Result<File, Error> {
    let action = format!(
        "get shared memory from rank {leader}, which must be running, with the same user and network namespace"
    );
    let mut deadline = Deadline::after(start_timeout);
    let stream = loop {
        match address(secret).and_then(|address| UnixStream::connect_addr(&address)) {
            Ok(stream) => break stream,
            Err(error) if start_timeout.is_zero() => return Err(refused(action)(error)),
            Err(_) if deadline.has_passed() => {
                return Err(rank0_is_absent(deadline.missed([leader], "to arrive")));
            }
            Err(_) => deadline.remind([leader], "to arrive"),
        }
        std::thread::sleep(RETRY_PAUSE);
    };
    let greeted = same_user(stream).and_then(|mut stream| {
        (stream.write_all(&info.greeting(0).encode(secret))).map(|()| stream)
    });
    let stream = greeted.map_err(refused(&action))?;
    let (mut deadline, awaited) = (Deadline::after(info.timeout), "to hand out shared memory");
    while !readable([stream.as_fd()].into_iter(), IDLE_POLL)?[0] {
        if is_aborted() {
            return Err(aborted());
        }
        if deadline.has_passed() {
            return Err(deadline.missed([leader], awaited));
        }
        deadline.remind([leader], awaited);
    }
    let take = || {
        let file = receive_file(&stream)?;
        match bytes {
            Some(bytes) if file.metadata()?.len() != bytes => {
                Err(io::Error::other("it has another length"))
            }
            _ => Ok(file),
        }
    };
    take().map_err(refused(action))
}

pub(super) fn receive_file(stream: &UnixStream) -> io::Result<File> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let (socket, flags) = (stream.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
    let mut files = Vec::new();
    loop {
        let mut data = [IoSliceMut::new(&mut byte)];
        let message = match recvmsg::<()>(socket, &mut data, Some(&mut space), flags) {
            Err(nix::errno::Errno::EINTR) => continue,
            message => message?,
        };
        // The kernel cuts off a descriptor that this process has no room for.
        for control in message.cmsgs().or(Err(nix::errno::Errno::EMFILE))? {
            if let ControlMessageOwned::ScmRights(received) = control {
                // SAFETY: the kernel has just made these descriptors for us.
                files.extend(received.iter().map(|&fd| unsafe { File::from_raw_fd(fd) }));
            }
        }
        return files.pop().ok_or(io::ErrorKind::UnexpectedEof.into());
    }
}
