//! The processes of one run: this one alone with all ranks, or one for each rank.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use oxccl::tools::{self, Bootstrap, Seat};
use oxccl::{Settings, UniqueId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launcher::Launched;

/// Longer than a message takes to reach all processes.
const HEAD_START: Duration = Duration::from_millis(1);

static IS_FOLLOWER: AtomicBool = AtomicBool::new(false);

/// Whether this is the process that prints and writes the report.
pub fn is_leader() -> bool {
    !IS_FOLLOWER.load(Ordering::Relaxed)
}

/// Rank 0's id, for a job on several hosts that has no address to meet at.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn carry_id(launched: &Launched, settings: &Settings) -> Result<UniqueId> {
    let advice = match launched.mpi {
        #[cfg(feature = "mpi")]
        Some(mpi) => {
            let mut bytes = [0; 128];
            if launched.rank == 0 {
                bytes = UniqueId::new(settings)?.to_bytes();
            }
            crate::mpi::broadcast(mpi, launched, &mut bytes)?;
            return Ok(UniqueId::from_bytes(&bytes)?);
        }
        #[cfg(not(feature = "mpi"))]
        Some(_) => " (mpirun passes it on with -x or -genv), or build oxccl with `--features mpi`",
        None => "",
    };
    bail!(
        "the job spans several hosts, and its launcher gives no address to meet at. Set \
         NCCL_COMM_ID=HOST:PORT in every process, with rank 0's host and a free port{advice}"
    )
}

pub struct Team {
    bootstrap: Option<Bootstrap>,
    /// This process's place among those on its host.
    pub local_rank: usize,
}

impl Team {
    /// Meets the other processes, if a launcher has started any.
    pub fn join(settings: &mut Settings) -> Result<Self> {
        let Some(launched) = Launched::from_env()? else {
            return Ok(Self {
                bootstrap: None,
                local_rank: 0,
            });
        };
        let Launched {
            rank,
            ranks,
            local_rank,
            ..
        } = launched;
        IS_FOLLOWER.store(rank > 0, Ordering::Relaxed);
        let mut id = None;
        match (&settings.rendezvous, launched.spans_hosts) {
            (Some(_), _) => {}
            (None, true) => match launched.rendezvous() {
                Some(address) => settings.rendezvous = Some(address),
                None => id = Some(carry_id(&launched, settings)?),
            },
            // All are on this host, so nothing need listen to the outside.
            (None, false) => drop(settings.interfaces.get_or_insert("lo".into())),
        }
        let seat = Seat {
            rank,
            ranks,
            timeout: settings.timeout,
        };
        let bootstrap = match id {
            Some(id) => tools::meet_at(&id, seat),
            None => tools::meet(launched.job.as_bytes(), seat, settings),
        };
        let context = || format!("rank {rank} of {ranks} cannot meet the other processes");
        let bootstrap = Some(bootstrap.with_context(context)?);
        Ok(Self {
            bootstrap,
            local_rank,
        })
    }

    /// The number of processes, if there are several.
    pub fn processes(&self) -> Option<usize> {
        self.bootstrap.as_ref().map(Bootstrap::ranks)
    }

    /// The first rank in this process. Buffers, streams and communicators count from it.
    pub fn first_rank(&self) -> usize {
        self.bootstrap.as_ref().map_or(0, Bootstrap::rank)
    }

    /// Each process's `value`. `awaited` completes "waited for rank 2 ...".
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        awaited: &str,
        value: T,
    ) -> Result<Vec<T>> {
        match &self.bootstrap {
            Some(bootstrap) => Ok(bootstrap.gather(awaited, &value)?),
            None => Ok(vec![value]),
        }
    }

    /// Gives all processes the unique id that the leader makes.
    pub fn share_id(&self, make: impl FnOnce() -> Result<[u8; 128]>) -> Result<[u8; 128]> {
        let own = if is_leader() {
            make()?.to_vec()
        } else {
            Vec::new()
        };
        let first = self.gather("to share an id", own)?.swap_remove(0);
        first.try_into().ok().context("rank 0 has sent no id")
    }

    /// Returns in all processes at the same moment. A message alone reaches some much later than
    /// others, which the first timed call would have to wait out.
    pub fn line_up(&self) -> Result<()> {
        if self.bootstrap.is_some() {
            let last = self
                .gather("to be ready", SystemTime::now())?
                .into_iter()
                .max();
            let passed = last
                .and_then(|last| last.elapsed().ok())
                .unwrap_or_default();
            let start = Instant::now() + HEAD_START.saturating_sub(passed);
            while Instant::now() < start {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}
