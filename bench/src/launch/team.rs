//! The processes of one run, and the groups that they form.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use oxccl::tools::{self, Bootstrap, RankInfo};
use oxccl::{Settings, UniqueId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launcher::{Launched, variable};

/// The delay before a common start: longer than a message takes to reach all processes.
const HEAD_START: Duration = Duration::from_millis(1);

static IS_FOLLOWER: AtomicBool = AtomicBool::new(false);

/// Whether this is the process that prints and writes the report.
pub fn is_leader() -> bool {
    !IS_FOLLOWER.load(Ordering::Relaxed)
}

/// Rank 0's id, for a job on several nodes that has no rendezvous address.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn id_from_mpi(launched: &Launched, settings: &Settings) -> Result<UniqueId> {
    let advice = match launched.mpi {
        #[cfg(feature = "mpi")]
        Some(mpi) => {
            let mut bytes = [0; 128];
            if launched.rank == 0 {
                bytes = UniqueId::new(settings)?.to_bytes();
            }
            super::mpi::broadcast(mpi, launched, &mut bytes)?;
            return Ok(UniqueId::from_bytes(&bytes)?);
        }
        #[cfg(not(feature = "mpi"))]
        Some(_) => " (mpirun passes it on with -x or -genv), or build oxccl with `--features mpi`",
        None => "",
    };
    bail!(
        "the job spans several nodes, and its launcher gives no rendezvous address. Set \
         NCCL_COMM_ID=HOST:PORT in every process, with rank 0's host name and a free port{advice}"
    )
}

fn rendezvous(launched: &Launched, settings: &mut Settings) -> Result<Bootstrap> {
    let mut id = None;
    if launched.spans_nodes && settings.rendezvous.is_none() {
        match launched.rendezvous(variable) {
            Some(address) => settings.rendezvous = Some(address),
            None => id = Some(id_from_mpi(launched, settings)?),
        }
    }
    if settings.rendezvous.is_some() {
        id = Some(UniqueId::for_job(&launched.job, settings)?);
    }
    let (rank, ranks) = (launched.rank, launched.ranks);
    let info = RankInfo {
        rank,
        ranks,
        timeout: settings.timeout,
    };
    let bootstrap = match id {
        Some(id) => tools::rendezvous_at(&id, info),
        None => tools::rendezvous(launched.job_on_node.as_bytes(), info, settings),
    };
    let others = format!("the other processes of its {} job", launched.by);
    bootstrap.with_context(|| format!("rank {rank} of {ranks} cannot join {others}"))
}

/// Gives each rank a queue of its own on a GPU that it may share. Under MPS a process has only two,
/// and MPS has room for only a few processes with the most.
fn ask_for_queues(ranks: usize) {
    const NAME: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if ranks > 1 && std::env::var_os(NAME).is_none() {
        // SAFETY: a launched process has no other thread before the rendezvous.
        unsafe { std::env::set_var(NAME, ranks.clamp(8, 32).to_string()) };
    }
}

pub struct Team {
    bootstrap: Option<Bootstrap>,
    pub launched: Option<Launched>,
    /// Each process's group.
    pub groups: Vec<u64>,
}

impl Team {
    /// Connects to the other processes, if a launcher has started any. All must have `ranks_each` ranks.
    pub fn join(
        settings: &mut Settings,
        ranks_each: usize,
        group_of: impl FnOnce(usize) -> Result<u64>,
    ) -> Result<Self> {
        let mut team = Self {
            bootstrap: None,
            launched: Launched::from_env()?,
            groups: Vec::new(),
        };
        let group = group_of(team.process())?;
        let spans_nodes = team.launched.as_ref().is_some_and(|it| it.spans_nodes);
        if !spans_nodes && settings.rendezvous.is_none() {
            // A job on one node needs only the loopback interface.
            settings.interfaces.get_or_insert("lo".into());
        }
        if let Some(launched) = &team.launched {
            IS_FOLLOWER.store(launched.rank > 0, Ordering::Relaxed);
            ask_for_queues(ranks_each);
            team.bootstrap = Some(rendezvous(launched, settings)?);
        }
        let all = team.gather("to name its group", (group, ranks_each))?;
        for (process, &(group, ranks)) in all.iter().enumerate() {
            let first = all[0].1;
            ensure!(
                ranks == first,
                "-t x -g must be the same everywhere: it is {first} in process 0, and {ranks} in process {process}"
            );
            team.groups.push(group);
        }
        if team.is_split() {
            // One address cannot serve several groups, so each gets an id of its own.
            settings.rendezvous = None;
        }
        Ok(team)
    }

    pub fn processes(&self) -> usize {
        self.groups.len()
    }

    /// This process's rank, as its launcher counts.
    pub fn process(&self) -> usize {
        self.launched.as_ref().map_or(0, |launched| launched.rank)
    }

    /// The processes of this one's group, in order.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        let own = self.groups[self.process()];
        (0..self.processes()).filter(move |&process| self.groups[process] == own)
    }

    /// How many processes each group has.
    pub fn group_sizes(&self) -> Vec<usize> {
        let mut groups = self.groups.clone();
        groups.sort_unstable();
        groups.chunk_by(PartialEq::eq).map(<[_]>::len).collect()
    }

    pub fn is_split(&self) -> bool {
        self.group_sizes().len() > 1
    }

    /// Whether the groups differ in size, and so may differ in the bytes of a row.
    pub fn is_uneven(&self) -> bool {
        self.group_sizes().windows(2).any(|pair| pair[0] != pair[1])
    }

    /// The least of the groups' values, for a choice that follows from a row's bytes. All groups
    /// must choose alike, since they are timed together.
    pub fn least<T: Ord + Copy + Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        if !self.is_uneven() {
            return Ok(own);
        }
        let all = self.gather("to plan its calls", own)?;
        Ok(all.into_iter().fold(own, T::min))
    }

    /// The `value` of each process in all groups. `awaited` completes "waited for rank 2 ...".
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

    /// Gives the processes of each group the unique id that the first of them makes.
    pub fn broadcast_id(&self, make: impl FnOnce() -> Result<[u8; 128]>) -> Result<[u8; 128]> {
        let first = self.members().next().unwrap_or_default();
        let own = (first == self.process()).then(make).transpose()?;
        let all = self.gather("to share an id", own.map_or(Vec::new(), Vec::from))?;
        let id = all[first][..].try_into();
        id.with_context(|| format!("rank {first} has sent no id"))
    }

    /// Returns in all processes at the same moment. A message alone reaches some much later than
    /// others, which the first timed call would have to wait out.
    pub fn synchronize(&self) -> Result<()> {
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
