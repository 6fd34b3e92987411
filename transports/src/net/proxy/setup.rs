//! The thread that makes and connects a rank's links.
//!
//! Allocating and registering memory can wait for the driver, and the driver for a kernel that needs
//! the proxy. So the progress thread gets each link only when it is connected.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::state::ProxyState;
use crate::net::traits::{ConnectInfo, NetLink, Network};
use crate::timeouts::CONNECT_POLL;
use crate::{Error, Joined, lock};

/// What the set-up of a link has come to.
pub enum Step {
    /// Our end exists, and the peer needs this to reach it.
    Made(ConnectInfo),
    Connected(Box<dyn NetLink>),
}

type Requests = mpsc::Sender<(usize, Request)>;
type Steps = mpsc::Sender<Result<Step, String>>;

/// What to do about the link to a peer.
enum Request {
    Make(Steps),
    Connect(ConnectInfo),
    Cancel,
}

pub struct SetupThread {
    /// The thread ends when this and every [`PendingLink`] are gone.
    requests: Requests,
    _thread: Joined,
}

/// A link that is being set up. Dropping it cancels that.
pub struct PendingLink {
    peer: usize,
    requests: Requests,
    steps: mpsc::Receiver<Result<Step, String>>,
    has_remote: bool,
}

/// A link that has been made, and the peer's connect info once that has come.
struct Unconnected {
    link: Box<dyn NetLink>,
    remote: Option<ConnectInfo>,
    steps: Steps,
}

impl SetupThread {
    pub fn start(
        state: Arc<ProxyState>,
        network: Arc<Mutex<Box<dyn Network>>>,
    ) -> Result<Self, Error> {
        let (requests, queue) = mpsc::channel();
        let _thread = Joined::spawn("links", move || serve(&state, &network, &queue))?;
        Ok(Self { requests, _thread })
    }

    pub fn make(&self, peer: usize) -> PendingLink {
        let (sender, steps) = mpsc::channel();
        let link = PendingLink::new(peer, self.requests.clone(), steps);
        link.request(Request::Make(sender));
        link
    }
}

impl PendingLink {
    fn new(peer: usize, requests: Requests, steps: mpsc::Receiver<Result<Step, String>>) -> Self {
        Self {
            peer,
            requests,
            steps,
            has_remote: false,
        }
    }

    /// A thread that has ended shows in [`Self::poll`].
    fn request(&self, request: Request) {
        let _ = self.requests.send((self.peer, request));
    }

    /// The next step, if it has been taken. `remote` is the peer's connect info, once that has come.
    pub fn poll(&mut self, remote: Option<&ConnectInfo>) -> Result<Option<Step>, String> {
        if let Some(info) = remote.filter(|_| !self.has_remote) {
            self.has_remote = true;
            self.request(Request::Connect(info.clone()));
        }
        match self.steps.try_recv() {
            Ok(step) => step.map(Some),
            Err(mpsc::TryRecvError::Empty) => Ok(None),
            Err(_) => Err("the thread that connects links has stopped".into()),
        }
    }
}

impl Drop for PendingLink {
    fn drop(&mut self) {
        self.request(Request::Cancel);
    }
}

fn serve(
    state: &ProxyState,
    network: &Mutex<Box<dyn Network>>,
    queue: &mpsc::Receiver<(usize, Request)>,
) {
    let _set_up = state.enter_gpu();
    let mut links = BTreeMap::<usize, Unconnected>::new();
    loop {
        let is_connecting = links.values().any(|it| it.remote.is_some());
        let first = match queue.recv_timeout(match is_connecting {
            true => CONNECT_POLL,
            false => Duration::MAX,
        }) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        for (peer, request) in first.into_iter().chain(queue.try_iter()) {
            match (request, links.get_mut(&peer)) {
                (Request::Make(steps), _) => {
                    links.extend(make(state, network, peer, steps).map(|it| (peer, it)));
                }
                (Request::Connect(info), Some(link)) => link.remote = Some(info),
                _ => drop(links.remove(&peer)),
            }
        }
        let all = std::mem::take(&mut links).into_iter();
        links.extend(all.filter_map(|(peer, link)| Some((peer, link.connect()?))));
    }
}

fn make(
    state: &ProxyState,
    network: &Mutex<Box<dyn Network>>,
    peer: usize,
    steps: Steps,
) -> Option<Unconnected> {
    let buffers = state.buffers(peer).map_err(|error| error.to_string());
    let (link, step) = match buffers.and_then(|it| lock(network).link(peer, &it)) {
        Ok((link, info)) => (Some(link), Ok(Step::Made(info))),
        Err(reason) => (None, Err(reason)),
    };
    steps.send(step).ok()?;
    Some(Unconnected {
        link: link?,
        remote: None,
        steps,
    })
}

impl Unconnected {
    /// Goes on connecting, and gives itself back if that must be tried again.
    fn connect(mut self) -> Option<Self> {
        let step = match self.remote.as_ref().map(|info| self.link.connect(info)) {
            None | Some(Ok(false)) => return Some(self),
            Some(Ok(true)) => Ok(Step::Connected(self.link)),
            Some(Err(reason)) => Err(reason),
        };
        // The set-up may have been cancelled meanwhile.
        let _ = self.steps.send(step);
        None
    }
}

#[cfg(test)]
impl PendingLink {
    /// A link that stays pending while the sender exists.
    pub fn unserved() -> (Self, Steps) {
        let (sender, steps) = mpsc::channel();
        let link = Self::new(0, mpsc::channel().0, steps);
        (link, sender)
    }
}
