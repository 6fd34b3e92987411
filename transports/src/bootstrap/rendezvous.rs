//! Where ranks first meet. It tells each where its neighbours listen, and closes.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use super::door::{Door, readable};
use super::greeting::{Greeting, VERSION};
use super::grow::Neighbours;
use super::{Deadline, Id, LONG_WAIT, Seat, listen, tree_neighbours, wire};
use crate::{Error, refused, spawn};

/// How much longer a rank waits than the rendezvous does, which knows who is missing.
const GRACE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Or why the meeting failed. The form of a failure must never change, like that of a greeting.
pub(super) type Answer = Result<Neighbours, String>;

/// Serves the one meeting of `id`, on a thread of its own.
pub(super) fn serve(listener: TcpListener, id: Id, timeout: Duration) -> Result<(), Error> {
    let mut door = Door::new(listener, id.secret)?;
    let host = move || {
        let mut meeting = Meeting {
            deadline: Deadline::after(timeout),
            first: None,
            guests: Vec::new(),
            addresses: BTreeMap::new(),
            difference: None,
        };
        let outcome = meeting.hold(&mut door);
        // An agreed address closes before any answer, so no rank can come back to it for its next
        // meeting. Any other stays open after a failure, to tell the ranks that come late.
        let mut door = (outcome.is_err() && !id.is_agreed).then_some(door);
        meeting.answer(&outcome);
        while let Some(door) = &mut door
            && !meeting.is_full()
            && meeting.deadline.left().is_some()
            && let Ok(admitted) = door.admit()
        {
            admitted.into_iter().for_each(|it| drop(meeting.seat(it)));
            meeting.answer(&outcome);
        }
    };
    spawn("rendezvous", host).map(drop)
}

struct Meeting {
    /// The earliest of the guests' own.
    deadline: Deadline,
    first: Option<Seat>,
    /// The ranks that wait for an answer.
    guests: Vec<(usize, TcpStream)>,
    /// Where each rank that has come listens.
    addresses: BTreeMap<usize, SocketAddr>,
    /// In version. It is kept until all have come, so that all hear of it.
    difference: Option<Error>,
}

impl Meeting {
    fn ranks(&self) -> usize {
        self.first.map_or(1, |seat| seat.ranks)
    }

    fn is_full(&self) -> bool {
        self.addresses.len() >= self.ranks()
    }

    /// Waits for all ranks.
    fn hold(&mut self, door: &mut Door<TcpListener>) -> Result<(), Error> {
        loop {
            let admitted = door.admit()?;
            let is_quiet = admitted.is_empty();
            // All are seated before any is refused, so that all get an answer.
            let seated: Vec<_> = admitted.into_iter().map(|it| self.seat(it)).collect();
            seated.into_iter().collect::<Result<(), _>>()?;
            if self.is_full() {
                return self.difference.take().map_or(Ok(()), Err);
            }
            let missing = (0..self.ranks()).filter(|rank| !self.addresses.contains_key(rank));
            if self.deadline.left().is_none() {
                return Err(self.deadline.missed(missing, "to arrive"));
            }
            if self.first.is_some() {
                self.deadline.remind(missing, "to arrive");
            }
            if is_quiet {
                // A guest has nothing more to say, so one that is readable has hung up.
                let ended = readable(self.guests.iter().map(|(_, stream)| stream.as_fd()), 0)?;
                if let Some(index) = ended.iter().position(|&has_ended| has_ended) {
                    return Err(Error::Lost(self.guests[index].0));
                }
            }
        }
    }

    /// Takes a guest in, and fails if it contradicts an earlier one.
    fn seat(&mut self, (stream, greeting): (TcpStream, Greeting)) -> Result<(), Error> {
        let (seat, peer) = (greeting.seat, stream.peer_addr());
        self.guests.push((seat.rank, stream));
        let own_deadline = Deadline::after(seat.timeout);
        if self.first.is_none() || own_deadline.left() < self.deadline.left() {
            self.deadline = own_deadline;
        }
        if greeting.version != VERSION {
            self.difference.get_or_insert(Error::Meeting(format!(
                "ranks differ in oxccl's version: the id's maker has {VERSION}, and rank {} has {}",
                seat.rank,
                greeting.version.escape_debug()
            )));
        }
        let first = *self.first.get_or_insert(seat);
        let ip = peer.map_err(|_| Error::Lost(seat.rank))?.ip();
        let earlier = self.addresses.insert(seat.rank, (ip, greeting.port).into());
        if seat.ranks != first.ranks {
            return Err(Error::Meeting(format!(
                "rank {} expects {} ranks, but rank {} expects {}",
                first.rank, first.ranks, seat.rank, seat.ranks
            )));
        }
        match earlier {
            Some(_) => Err(Error::Meeting(format!("rank {} has come twice", seat.rank))),
            None => Ok(()),
        }
    }

    /// Sends the guests off.
    fn answer(&mut self, outcome: &Result<(), Error>) {
        // Rank 0 comes last. It is likely to be in this process, which a failure may end.
        self.guests.sort_by_key(|&(rank, _)| rank);
        while let Some((rank, stream)) = self.guests.pop() {
            let answer: Answer = match outcome {
                Ok(()) => Ok(tree_neighbours(rank, self.ranks())
                    .map(|other| (other, self.addresses[&other]))
                    .collect()),
                Err(error) => Err(error.to_string()),
            };
            // The neighbours of a rank that has gone will say so.
            let _ = wire::send(&stream, &answer);
        }
    }
}

/// Waits until all ranks have come. Returns a listener for our children, our own address, and those
/// of our neighbours.
pub(super) fn visit(id: &Id, seat: Seat) -> Result<(TcpListener, IpAddr, Neighbours), Error> {
    if id.is_agreed && seat.rank == 0 {
        serve(listen(id.address)?.0, *id, seat.timeout)?;
    }
    let mut stream = connect(id, Deadline::after(seat.timeout))?;
    let own = stream.local_addr().map_err(refused("set up a socket"))?;
    let (listener, address) = listen((own.ip(), 0).into())?;
    let answer = (stream.write_all(&seat.greeting(address.port()).encode(id.secret)))
        .and_then(|()| await_answer(&stream, seat));
    let answer = answer.map_err(|error| {
        let cause = match (error.kind(), id.is_agreed) {
            (io::ErrorKind::WouldBlock, true) => "rank 0 is stopped or cut off (OXCCL_TIMEOUT)",
            (io::ErrorKind::WouldBlock, false) => {
                "the process that made the id, as a rule rank 0, is stopped or cut off (OXCCL_TIMEOUT)"
            }
            (io::ErrorKind::InvalidData, _) => "what listens there is not this version of oxccl",
            (_, true) => "rank 0 has failed or ended, or has another OXCCL_JOB_TOKEN",
            (_, false) => "the meeting has failed, or the process that made the id, as a rule rank 0, has ended",
        };
        Error::Meeting(format!(
            "no answer from the rendezvous at {}: {cause}",
            id.address
        ))
    })?;
    Ok((listener, own.ip(), answer.map_err(Error::Meeting)?))
}

fn await_answer(stream: &TcpStream, seat: Seat) -> io::Result<Answer> {
    let mut deadline = Deadline::after(seat.timeout);
    let last_chance = Deadline::after(seat.timeout.saturating_add(GRACE));
    while readable([stream.as_fd()].into_iter(), u8::MAX).is_ok_and(|ready| !ready[0]) {
        last_chance.left().ok_or(io::ErrorKind::WouldBlock)?;
        deadline.remind([], "to reach the rendezvous");
    }
    stream.set_read_timeout(Some(last_chance.left().unwrap_or(GRACE)))?;
    let ours = tree_neighbours(seat.rank, seat.ranks);
    match wire::receive::<Answer>(stream)? {
        Ok(named) if !named.keys().copied().eq(ours) => Err(io::ErrorKind::InvalidData.into()),
        answer => Ok(answer),
    }
}

fn connect(id: &Id, mut deadline: Deadline) -> Result<TcpStream, Error> {
    let address = id.address;
    let awaited = format!("to listen at {address}");
    while let Some(left) = deadline.left() {
        deadline.remind([0], &awaited);
        match TcpStream::connect_timeout(&address, left.min(LONG_WAIT)) {
            // With no listener, a socket that happens to get the port can connect to itself.
            Ok(stream) if stream.local_addr().ok() != Some(address) => return Ok(stream),
            Err(error) if !id.is_agreed && error.kind() != io::ErrorKind::TimedOut => {
                return Err(refused(format!(
                    "reach the rendezvous at {address}, which serves one communicator and needs \
                     the process that made the id"
                ))(error));
            }
            _ => std::thread::sleep(RETRY_PAUSE),
        }
    }
    Err(deadline.missed([0], &awaited))
}
