//! Where ranks first meet. It tells each where its neighbours listen, and closes.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use super::door::{Door, VERSION, readable};
use super::grow::Neighbours;
use super::{Deadline, Id, LONG_WAIT, Seat, Secret, listen, tree_neighbours, wire};
use crate::{Error, refused, spawn};

/// How much longer a rank waits than the rendezvous does, which knows who is missing.
const GRACE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Or why the meeting failed. The form of a failure must never change, like that of a greeting.
pub(super) type Answer = Result<Neighbours, String>;

/// Serves one meeting, on a thread of its own.
pub(super) fn serve(listener: TcpListener, secret: Secret, timeout: Duration) -> Result<(), Error> {
    let door = Door::new(listener, secret)?;
    let host = move || {
        let mut guests = Vec::new();
        // The door closes before any answer, so no rank can come back to it for its next meeting.
        let outcome = receive(door, &mut guests, timeout);
        // Rank 0 is likely to be in this process, which a failure may end.
        guests.sort_by_key(|&(rank, _)| std::cmp::Reverse(rank));
        for (rank, stream) in &guests {
            let answer: Answer = match &outcome {
                Ok(addresses) => Ok(tree_neighbours(*rank, addresses.len())
                    .map(|other| (other, addresses[&other]))
                    .collect()),
                Err(error) => Err(error.to_string()),
            };
            // The neighbours of a rank that has gone will say so.
            let _ = wire::send(stream, &answer);
        }
    };
    spawn("rendezvous", host).map(drop)
}

/// Waits for all ranks, and returns where each listens.
fn receive(
    mut door: Door<TcpListener>,
    guests: &mut Vec<(usize, TcpStream)>,
    timeout: Duration,
) -> Result<BTreeMap<usize, SocketAddr>, Error> {
    let mut addresses = BTreeMap::new();
    let mut deadline = Deadline::after(timeout);
    let mut first: Option<Seat> = None;
    let mut warning = Deadline::after(LONG_WAIT);
    // It is kept until all have come, so that all hear of it.
    let mut difference = None;
    loop {
        let admitted = door.admit()?;
        let is_quiet = admitted.is_empty();
        for (stream, greeting) in admitted {
            let (seat, peer) = (greeting.seat, stream.peer_addr());
            guests.push((seat.rank, stream));
            let own_deadline = Deadline::after(seat.timeout);
            if first.is_none() || own_deadline.left() < deadline.left() {
                deadline = own_deadline;
            }
            if greeting.version != VERSION {
                difference.get_or_insert(Error::Meeting(format!(
                    "ranks differ in oxccl's version: the id's maker has {VERSION}, and rank {} has {}",
                    seat.rank,
                    greeting.version.escape_debug()
                )));
            }
            let first = *first.get_or_insert(seat);
            if seat.ranks != first.ranks {
                return Err(Error::Meeting(format!(
                    "rank {} expects {} ranks, but rank {} expects {}",
                    first.rank, first.ranks, seat.rank, seat.ranks
                )));
            }
            let address = (
                peer.map_err(|_| Error::Lost(seat.rank))?.ip(),
                greeting.port,
            );
            if addresses.insert(seat.rank, address.into()).is_some() {
                return Err(Error::Meeting(format!("rank {} has come twice", seat.rank)));
            }
        }
        let ranks = first.map_or(1, |seat| seat.ranks);
        if addresses.len() == ranks {
            return difference.map_or(Ok(addresses), Err);
        }
        let missing = || (0..ranks).filter(|rank| !addresses.contains_key(rank));
        if deadline.left().is_none() {
            return Err(deadline.missed(missing(), "to arrive"));
        }
        if warning.left().is_none() {
            first.inspect(|_| deadline.warn(missing(), "to arrive"));
            warning = Deadline::after(LONG_WAIT);
        }
        if is_quiet {
            // A guest has nothing more to say, so one that is readable has hung up.
            let ended = readable(guests.iter().map(|(_, stream)| stream.as_fd()), 0)?;
            if let Some(index) = ended.iter().position(|&has_ended| has_ended) {
                return Err(Error::Lost(guests[index].0));
            }
        }
    }
}

/// Waits until all ranks have come. Returns a listener for our children, our own address, and those
/// of our neighbours.
pub(super) fn visit(id: &Id, seat: Seat) -> Result<(TcpListener, IpAddr, Neighbours), Error> {
    if id.is_agreed && seat.rank == 0 {
        serve(listen(id.address)?.0, id.secret, seat.timeout)?;
    }
    let mut stream = connect(id, Deadline::after(seat.timeout))?;
    let own = stream.local_addr().map_err(refused("set up a socket"))?;
    let (listener, address) = listen((own.ip(), 0).into())?;
    let answer = (stream.set_read_timeout(Some(seat.timeout.saturating_add(GRACE))))
        .and_then(|()| stream.write_all(&seat.greeting(address.port()).encode(id.secret)))
        .and_then(|()| wire::receive::<Answer>(&stream));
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

fn connect(id: &Id, deadline: Deadline) -> Result<TcpStream, Error> {
    let (address, mut warning) = (id.address, Deadline::after(LONG_WAIT));
    let awaited = format!("to listen at {address}");
    while let Some(left) = deadline.left() {
        if warning.left().is_none() {
            deadline.warn([0], &awaited);
            warning = Deadline::after(LONG_WAIT);
        }
        match TcpStream::connect_timeout(&address, left) {
            // With no listener, a socket that happens to get the port can connect to itself.
            Ok(stream) if stream.local_addr().ok() != Some(address) => return Ok(stream),
            Err(error) if !id.is_agreed => {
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
