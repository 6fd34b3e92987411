//! Lets the ranks of one node ask each other for file descriptors, over abstract Unix sockets.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::memfd::{address, listen, receive_file, send_file};
use super::ranks::RankInfo;
use super::socket::{AcceptThread, Secret, same_user};
use super::tree::Bootstrap;
use crate::timeouts::DESCRIPTOR_LIMIT;
use crate::{Error, refused};

/// This rank's server, and the way to the others'.
pub(crate) struct Descriptors {
    info: RankInfo,
    secrets: Vec<Secret>,
    _server: AcceptThread,
}

/// The answer to one request: descriptors, each with a number.
pub(crate) struct Answer(UnixStream);

impl Descriptors {
    /// All ranks must call this. `serve` answers each request, and refuses one by sending too little.
    pub(crate) fn open(
        bootstrap: &Bootstrap,
        serve: impl Fn(u16, Answer) + Send + 'static,
    ) -> Result<Self, Error> {
        let secret = Secret::random()?;
        let server = AcceptThread::start(
            "descriptors",
            listen(secret)?,
            // A request travels in the greeting, in the place of a port.
            move |stream, greeting| _ = Answer::on(stream).map(|it| serve(greeting.port, it)),
            drop,
        )?;
        Ok(Self {
            info: bootstrap.info(),
            secrets: bootstrap.gather("to set up buffer mapping", &secret)?,
            _server: server,
        })
    }

    pub(crate) fn ask(&self, rank: usize, request: u16) -> Result<Answer, Error> {
        let secret = self.secrets[rank];
        let connect = || {
            let mut answer = Answer::on(same_user(UnixStream::connect_addr(&address(secret)?)?)?)?;
            (answer.0).write_all(&self.info.greeting(request).encode(secret))?;
            Ok::<_, io::Error>(answer)
        };
        connect().map_err(refused(format!("ask rank {rank} for its GPU memory")))
    }
}

impl Answer {
    fn on(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(DESCRIPTOR_LIMIT))?;
        stream.set_write_timeout(Some(DESCRIPTOR_LIMIT))?;
        Ok(Self(stream))
    }

    pub(crate) fn send(&self, file: impl AsFd, number: u64) -> Result<(), Error> {
        send_file(&self.0, file, &number.to_le_bytes()).map_err(refused("send a descriptor"))
    }

    pub(crate) fn receive(&mut self) -> Result<(OwnedFd, u64), Error> {
        let mut receive = || {
            let (file, mut number) = (receive_file(&self.0)?, [0; 8]);
            self.0.read_exact(&mut number)?;
            Ok::<_, io::Error>((file.into(), u64::from_le_bytes(number)))
        };
        receive().map_err(refused("receive a descriptor"))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::bootstrap::memfd::create;

    #[test]
    fn descriptors_arrive_in_order_and_a_short_answer_is_an_error() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (server, mut client) = (Answer::on(ours).unwrap(), Answer::on(theirs).unwrap());
        for bytes in [3, 70_000] {
            server.send(create(bytes).unwrap(), bytes + 1).unwrap();
        }
        drop(server);
        for bytes in [3, 70_000] {
            let (file, number) = client.receive().unwrap();
            let length = File::from(file).metadata().unwrap().len();
            assert_eq!((length, number), (bytes, bytes + 1));
        }
        assert!(client.receive().is_err());
    }
}
