//! Connects a rank to its neighbours in the tree.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use super::Bootstrap;
use super::router::{Router, TreeEdge};
use crate::bootstrap::Uninherited;
use crate::bootstrap::interrupt::{Interrupt, aborted};
use crate::bootstrap::ranks::{Neighbours, RankInfo};
use crate::bootstrap::socket::{Accepted, Acceptor, Secret, dial};
use crate::timeouts::{ACCEPT_POLL, ANSWER_TIME, CHILD_PROBE, Deadline};
use crate::{Error, lock, refused};

impl Bootstrap {
    /// Connects to our parent, and waits at `listener` for our children.
    pub(crate) fn connect(
        info: RankInfo,
        secret: Secret,
        listener: Uninherited<TcpListener>,
        neighbours: Neighbours,
        interrupt: Interrupt,
    ) -> Result<Self, Error> {
        let ip = (listener.local_addr().map_err(refused("set up a socket"))?).ip();
        let mut acceptor = Acceptor::new(listener, secret)?;
        let call = |rank, address| dial(info, (rank, address), secret, &[], &interrupt);
        let arrivals = move || acceptor.accept(ACCEPT_POLL);
        Self::connect_with(info, ip, call, arrivals, neighbours, &interrupt)
    }

    /// Reaches our parent through `call`, and waits for our children among the `arrivals`.
    ///
    /// If that fails, the connected neighbours are told why, or they would blame this rank.
    pub(crate) fn connect_with(
        info: RankInfo,
        ip: IpAddr,
        call: impl Fn(usize, SocketAddr) -> Result<Uninherited, Error>,
        mut arrivals: impl FnMut() -> Accepted,
        mut parents: Neighbours,
        interrupt: &Interrupt,
    ) -> Result<Self, Error> {
        let (children, mut streams) = (parents.split_off(&info.rank), BTreeMap::new());
        let reached = parents.into_iter().try_for_each(|(rank, address)| {
            streams.insert(rank, call(rank, address)?);
            Ok(())
        });
        let timeout = (reached.as_ref()).map_or(ANSWER_TIME, |()| info.timeout);
        let arrivals = move || match interrupt.is_raised() {
            true => Err(aborted()),
            false => arrivals(),
        };
        let accepted = accept_children(arrivals, children, Deadline::after(timeout), &mut streams);
        let tree = Self::start(info, ip, streams, interrupt.clone())?;
        let report = |error: &Error| match error {
            Error::Lost(rank) => tree.lose(*rank),
            _ => tree.fail(&error.to_string()),
        };
        reached.and(accepted).inspect_err(report)?;
        Ok(tree)
    }

    /// For benchmarks: a rank on the loopback interface that has `streams` to its neighbours.
    #[doc(hidden)]
    pub fn over(info: RankInfo, streams: BTreeMap<usize, TcpStream>) -> Result<Self, Error> {
        let streams = streams
            .into_iter()
            .map(|(rank, it)| (rank, Uninherited::new(it)));
        Self::start(
            info,
            Ipv4Addr::LOCALHOST.into(),
            streams.collect(),
            Interrupt::default(),
        )
    }

    fn start(
        info: RankInfo,
        ip: IpAddr,
        streams: BTreeMap<usize, Uninherited>,
        interrupt: Interrupt,
    ) -> Result<Self, Error> {
        let neighbour = |(rank, stream)| TreeEdge::new(rank, stream, false);
        let neighbours: Vec<_> = (streams.into_iter().map(neighbour)).collect::<Result<_, _>>()?;
        let router = Arc::new(Router::new(info));
        lock(&router.state).neighbours.clone_from(&neighbours);
        let tree = Self {
            router,
            ip,
            interrupt,
        };
        for neighbour in neighbours {
            let router = tree.router.clone();
            let started = lock(&tree.router.state).spawn(move || router.read(&neighbour));
            started.inspect_err(|error| tree.fail(&error.to_string()))?;
        }
        Ok(tree)
    }
}

fn accept_children(
    mut arrivals: impl FnMut() -> Accepted,
    mut missing: Neighbours,
    mut deadline: Deadline,
    streams: &mut BTreeMap<usize, Uninherited>,
) -> Result<(), Error> {
    let (mut next_probe, mut closed) = (Deadline::after(CHILD_PROBE), None);
    while !missing.is_empty() {
        deadline.remind(missing.keys().copied(), "to connect");
        for (stream, greeting) in arrivals()? {
            if missing.remove(&greeting.info.rank).is_some() {
                streams.insert(greeting.info.rank, stream);
            }
        }
        if deadline.has_passed() && !missing.is_empty() {
            return Err(deadline.missed(missing.into_keys(), "to connect"));
        }
        if next_probe.has_passed() {
            // A child connects before it stops listening, so by now it has connected or ended.
            if let Some(rank) = closed.filter(|rank| missing.contains_key(rank)) {
                return Err(Error::Lost(rank));
            }
            let is_closed = |(_, address): &(&usize, &SocketAddr)| {
                let probe = TcpStream::connect_timeout(address, CHILD_PROBE);
                probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            };
            closed = missing.iter().find(is_closed).map(|(&rank, _)| rank);
            next_probe = Deadline::after(CHILD_PROBE);
        }
    }
    Ok(())
}
