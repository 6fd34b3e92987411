//! Gives the links' GPU memory back for a while.
//!
//! Links in host memory stay, and so do network links, whose memory a device may have registered.

use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::inboxes::{self, Inboxes};
use super::{Mesh, Transport};
use crate::bootstrap::Bootstrap;
use crate::{Error, Failure, Health, lock};

impl Mesh {
    /// Whether the local `rank` is suspended.
    pub fn is_suspended(&self, rank: usize) -> bool {
        self.suspended[rank - self.local_ranks.start].load(Ordering::Relaxed)
    }

    fn set_suspended(&self, rank: usize, is_suspended: bool) {
        self.suspended[rank - self.local_ranks.start].store(is_suspended, Ordering::Relaxed);
    }

    /// The GPU memory of a local rank that suspending gives back.
    pub fn suspendable_bytes(&self, rank: usize) -> usize {
        let inboxes = lock(&self.inboxes);
        (inboxes.own.get(rank - self.local_ranks.start)).map_or(0, |own| own.releasable_bytes())
    }
}

/// The way to the ranks of other processes, if there are any.
#[derive(Clone, Copy)]
struct Peers<'a> {
    bootstrap: Option<&'a Bootstrap>,
    health: &'a Health,
}

impl Peers<'_> {
    /// All ranks' results of a step, or on every rank an error if one has failed.
    ///
    /// If a rank is missing, the others no longer know which of them have their memory, so all fail.
    fn agree<T: Serialize + DeserializeOwned>(
        self,
        awaited: &str,
        own: Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let Some(bootstrap) = self.bootstrap else {
            return own.map(|own| vec![own]);
        };
        let own = own.map_err(|error| error.to_string());
        let all = bootstrap.gather_unless(&|| self.health.is_aborted(), awaited, &own);
        let all = all.inspect_err(|error| {
            let (rank, reason) = (bootstrap.rank(), error.to_string());
            (self.health).fail_because(rank, Failure::of(Failure::UNABLE, rank), &reason);
        })?;
        let named = |(rank, result): (usize, Result<T, String>)| {
            result.map_err(|reason| Error::Bootstrap(format!("rank {rank} {reason}")))
        };
        all.into_iter().enumerate().map(named).collect()
    }
}

impl Transport {
    /// Suspends the local `rank`, whose calls must have ended. With a `bootstrap` it waits for all
    /// ranks. Without, it waits for none, and the last one releases the memory of all.
    pub fn suspend(&self, rank: usize, bootstrap: Option<&Bootstrap>) -> Result<(), Error> {
        let (mesh, health) = (&self.mesh, &self.health);
        let (mut inboxes, peers) = (lock(&mesh.inboxes), Peers { bootstrap, health });
        if (mesh.local_ranks()).any(|other| other != rank && !mesh.is_suspended(other)) {
            mesh.set_suspended(rank, true);
            return Ok(());
        }
        // Until then a peer's call may still be writing to our links.
        peers.agree("to suspend", Ok(()))?;
        let contents = inboxes.contents();
        let outcome = contents.as_ref().map(drop).map_err(Error::clone);
        peers.agree("to save its links", outcome)?;
        inboxes.saved = Some(contents?);
        inboxes.release();
        mesh.set_suspended(rank, true);
        // Our pages go back to the GPU with the last peer's mapping.
        peers.agree("to release its links", Ok(())).map(drop)
    }

    /// Resumes the local `rank`. With a `bootstrap` it waits for all ranks. Without, the first one
    /// restores the memory of all. If any rank gets no memory, all stay suspended.
    pub fn resume(&self, rank: usize, bootstrap: Option<&Bootstrap>) -> Result<(), Error> {
        let (mut inboxes, health) = (lock(&self.mesh.inboxes), &self.health);
        if inboxes.saved.is_some() {
            let restored = restore(&mut inboxes, Peers { bootstrap, health });
            restored.inspect_err(|_| inboxes.release())?;
            inboxes.saved = None;
        }
        self.mesh.set_suspended(rank, false);
        Ok(())
    }
}

fn restore(inboxes: &mut Inboxes, peers: Peers) -> Result<(), Error> {
    let restored = inboxes.restore_own();
    let Some(bootstrap) = peers.bootstrap else {
        return restored;
    };
    // Two ranks have a `p2p` link both ways or not at all.
    let shared = inboxes.own.first().filter(|_| !inboxes.theirs.is_empty());
    let offer =
        restored.and_then(|()| (shared.map(|own| bootstrap.offer(own.export()?))).transpose());
    let secret = offer.as_ref().map(|it| it.as_ref().map(|it| it.secret));
    let secrets = peers.agree("to resume", secret.map_err(Error::clone))?;
    let imported = inboxes.theirs.iter_mut().try_for_each(|(&peer, theirs)| {
        let absent = || Error::Bootstrap(format!("was offered no links by rank {peer}"));
        inboxes::import(bootstrap, (peer, secrets[peer].ok_or_else(absent)?), theirs)
    });
    peers.agree("to map its peers' links", imported).map(drop)
}
