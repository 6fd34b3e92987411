//! Connects a rank to its neighbours in the tree.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use super::door::{Arrivals, Door};
use super::greeting::knock;
use super::interrupt::aborted;
use super::tree::Tree;
use super::{ANSWER_TIME, Deadline, Interrupt, RankInfo, Secret};
use crate::Error;

/// How often a rank looks whether a child that has not come still listens.
const PROBE_PAUSE: Duration = Duration::from_millis(250);

/// Where each of a rank's neighbours listens.
pub(super) type Neighbours = BTreeMap<usize, SocketAddr>;

pub(super) fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|previous| previous / 2)
}

/// The ranks that `rank` passes news to: its parent, then its children.
pub fn tree_neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (parent(rank).into_iter()).chain(2 * rank + 1..ranks.min(2 * rank + 3))
}

/// Connects to our parent, and waits at `listener` for our children.
pub(super) fn grow(
    info: RankInfo,
    secret: Secret,
    listener: TcpListener,
    neighbours: Neighbours,
    interrupt: &Interrupt,
) -> Result<Tree, Error> {
    let mut door = Door::new(listener, secret)?;
    let call = |rank, address| knock(info, (rank, address), secret, &[]);
    grow_by(info, call, move || door.admit(), neighbours, interrupt)
}

/// Reaches our parent by `call`, and waits for our children among the `arrivals`.
///
/// If that fails, the neighbours that are there are told why, or they would blame this rank.
pub(super) fn grow_by(
    info: RankInfo,
    call: impl Fn(usize, SocketAddr) -> Result<TcpStream, Error>,
    mut arrivals: impl FnMut() -> Arrivals,
    mut parents: Neighbours,
    interrupt: &Interrupt,
) -> Result<Tree, Error> {
    let (children, mut streams) = (parents.split_off(&info.rank), BTreeMap::new());
    let reached = parents.into_iter().try_for_each(|(rank, address)| {
        streams.insert(rank, call(rank, address)?);
        Ok(())
    });
    let patience = (reached.as_ref()).map_or(ANSWER_TIME, |()| info.timeout);
    let arrivals = move || match interrupt.is_raised() {
        true => Err(aborted()),
        false => arrivals(),
    };
    let admitted = admit(arrivals, children, Deadline::after(patience), &mut streams);
    let tree = Tree::new(info, streams)?;
    let tell = |error: &Error| match error {
        Error::Lost(rank) => tree.lose(*rank),
        _ => tree.fail(&error.to_string()),
    };
    reached.and(admitted).inspect_err(tell)?;
    Ok(tree)
}

fn admit(
    mut arrivals: impl FnMut() -> Arrivals,
    mut missing: Neighbours,
    mut deadline: Deadline,
    streams: &mut BTreeMap<usize, TcpStream>,
) -> Result<(), Error> {
    let (mut next_probe, mut closed) = (Deadline::after(PROBE_PAUSE), None);
    while !missing.is_empty() {
        deadline.remind(missing.keys().copied(), "to connect");
        for (stream, greeting) in arrivals()? {
            if missing.remove(&greeting.info.rank).is_some() {
                streams.insert(greeting.info.rank, stream);
            }
        }
        if deadline.left().is_none() && !missing.is_empty() {
            return Err(deadline.missed(missing.into_keys(), "to connect"));
        }
        if next_probe.left().is_none() {
            // A child knocks before it stops listening, so by now it has come or has ended.
            if let Some(rank) = closed.filter(|rank| missing.contains_key(rank)) {
                return Err(Error::Lost(rank));
            }
            let is_closed = |(_, address): &(&usize, &SocketAddr)| {
                let probe = TcpStream::connect_timeout(address, PROBE_PAUSE);
                probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            };
            closed = missing.iter().find(is_closed).map(|(&rank, _)| rank);
            next_probe = Deadline::after(PROBE_PAUSE);
        }
    }
    Ok(())
}
