//! All ranks of a communicator, with memory for their trials.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use oxccl::{Communicator, Error};

use crate::backend::GPU;
use crate::job::next_id;
use crate::{Arena, Backend, Links, Setup, Trial, Work, own_rank, parallel_map};

/// Deadlines that have passed in tests which expected none.
static HANGS: AtomicUsize = AtomicUsize::new(0);

/// The ranks of one setup that are in this process. On the GPU, a second team waits until the first is dropped.
pub struct Team {
    /// The ranks. Dropping them ends their calls, so they come before the memory.
    pub ranks: Vec<Communicator>,
    /// The memory that [`Self::load`] fills.
    pub arena: Arena,
    backend: Backend,
    setup: Setup,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Team {
    /// Makes the ranks.
    pub fn new(backend: Backend, setup: &Setup) -> Self {
        let turn = backend.take_turn();
        let mut team = Self {
            ranks: Vec::new(),
            arena: arena(backend, setup, 1 << 20),
            backend,
            setup: setup.clone(),
            _turn: turn,
        };
        team.reconnect();
        team
    }

    /// Replaces the ranks by new ones.
    pub fn reconnect(&mut self) {
        self.ranks.clear();
        let ranks = self.backend.connect(&self.setup);
        self.ranks = ranks.unwrap_or_else(|error| panic!("{}: {error}", self.setup));
        if let Some(seed) = self.setup.shuffle {
            for (offset, rank) in (0..).zip(&mut self.ranks) {
                rank.shuffle_blocks(seed.wrapping_add(offset));
            }
        }
    }

    /// Puts the trials' memory in place while the ranks are idle, and gives each one's address.
    /// Trials of the same lengths get the same addresses again.
    pub fn load(&mut self, trials: &[Trial]) -> Vec<u64> {
        let (offsets, bytes) = offsets(trials);
        if bytes > self.arena.bytes() {
            self.arena = arena(self.backend, &self.setup, bytes.next_power_of_two());
        }
        match trials {
            [only] => self.arena.write(0, &only.before),
            _ => {
                let parts: Vec<&[u8]> = trials.iter().map(|trial| &trial.before[..]).collect();
                self.arena.write(0, &parts.concat());
            }
        }
        let address = |offset| self.arena.address(offset, 0);
        offsets.into_iter().map(address).collect()
    }

    /// Enqueues one rank's part of a loaded trial, on stream number `stream`.
    ///
    /// # Safety
    ///
    /// `rank` must be of a team that has loaded `trial` at `address`, and that loads nothing else
    /// until it has finished.
    pub unsafe fn issue_on(
        backend: Backend,
        rank: &mut Communicator,
        stream: usize,
        (trial, address): (&Trial, u64),
    ) -> Result<(), Error> {
        let stream = backend.stream(stream);
        for work in trial.work(rank.rank(), address) {
            // SAFETY: the trial's buffers have the lengths that its calls name, and streams last.
            unsafe {
                match work {
                    Work::Call(call) => rank.enqueue(&call, stream)?,
                    Work::Group(group) => rank.enqueue_transfers(&group, stream)?,
                    Work::AllToAllV(call) => rank.enqueue_all_to_all_v(&call, stream)?,
                }
            }
        }
        Ok(())
    }

    /// Enqueues the part of `self.ranks[rank]` in a loaded trial, on that rank's own stream.
    ///
    /// # Safety
    ///
    /// As for [`Self::issue_on`].
    pub unsafe fn issue(&mut self, rank: usize, trial: &Trial, address: u64) -> Result<(), Error> {
        // SAFETY: the caller has loaded the trial.
        unsafe { Self::issue_on(self.backend, &mut self.ranks[rank], rank, (trial, address)) }
    }

    /// Loads the trials, and enqueues each on these ranks in turn, each on its own stream.
    pub fn start(&mut self, trials: &[Trial], ranks: &[usize]) -> Result<Vec<u64>, Error> {
        self.finish()?;
        let addresses = self.load(trials);
        for (trial, &address) in trials.iter().zip(&addresses) {
            for &rank in ranks {
                // SAFETY: the trial was just loaded, and the next start waits for it.
                unsafe { self.issue(rank, trial, address) }?;
            }
        }
        Ok(addresses)
    }

    /// Waits for all ranks, and gives the first one's failure.
    pub fn finish(&mut self) -> Result<(), Error> {
        let outcomes: Vec<_> = self
            .ranks
            .iter_mut()
            .map(Communicator::synchronize)
            .collect();
        outcomes.into_iter().collect()
    }

    /// Says what is wrong with the memory of the trials that were loaded last.
    pub fn check(&self, trials: &[Trial]) -> Result<(), String> {
        const TRIALS_SHOWN: usize = 5;
        let (offsets, bytes) = offsets(trials);
        let memory = self.arena.read(0, bytes);
        let only_rank = self.setup.links.map(|_| self.ranks[0].rank());
        let outcomes = parallel_map(trials, |index, trial| {
            let actual = &memory[offsets[index]..][..trial.after.len()];
            match only_rank {
                Some(rank) => trial.clone().seen_by(rank).check(actual),
                None => trial.check(actual),
            }
        });
        let faults = outcomes.into_iter().filter_map(Result::err);
        let faults: Vec<String> = faults.take(TRIALS_SHOWN).collect();
        match faults.is_empty() {
            true => Ok(()),
            false => Err(format!("{}: {}", self.setup, faults.join("\n"))),
        }
    }

    /// As [`Self::check`], after a failure: only the guards and the inputs must be as they were.
    pub fn check_bounds(&self, trials: &[Trial]) -> Result<(), String> {
        trials
            .iter()
            .zip(offsets(trials).0)
            .try_for_each(|(trial, offset)| {
                let actual = self.arena.read(offset, trial.after.len());
                trial.clone().with_any_results(&actual).check(&actual)
            })
    }

    /// Waits until the team's other processes, if it has any, have come as far.
    pub fn await_the_other_processes(&self) {
        crate::job::await_all();
    }

    /// Runs the trials back to back and checks them. After an error the team has new ranks.
    pub fn run(&mut self, trials: &[Trial]) -> Result<(), String> {
        let everyone: Vec<usize> = (0..self.ranks.len()).collect();
        let outcome = self.start(trials, &everyone).and_then(|_| self.finish());
        let Err(error) = outcome else {
            return self.check(trials);
        };
        if let Error::Timeout { .. } = error {
            HANGS.fetch_add(1, Ordering::Relaxed);
        }
        let (setup, count, first) = (&self.setup, trials.len(), &trials[0].name);
        let fault = format!("{setup}: {first} (first of {count}): {error}");
        // A CUDA error lasts, so that reconnecting panics and would hide the cause.
        if let Error::System(_) = error {
            eprintln!("{fault}");
        }
        self.ranks[0].abort_handle().abort();
        self.reconnect();
        Err(fault)
    }
}

/// Where each trial starts when they lie end to end, and where the last ends.
fn offsets(trials: &[Trial]) -> (Vec<usize>, usize) {
    let mut end = 0;
    let place = |trial: &Trial| {
        end += trial.before.len();
        end - trial.before.len()
    };
    (trials.iter().map(place).collect(), end)
}

impl Backend {
    fn connect(self, setup: &Setup) -> Result<Vec<Communicator>, Error> {
        let mut settings = setup.settings();
        settings.timeout = setup.timeout.unwrap_or(self.timeout());
        let Some((links, rank)) = setup.links.zip(own_rank()) else {
            return match self {
                Self::Host => Communicator::on_host(setup.ranks, &settings),
                Self::Gpu => {
                    Communicator::on_gpus(&vec![GPU.context.clone(); setup.ranks], &settings)
                }
            };
        };
        links.apply(rank, &mut settings);
        let own = self.join(&next_id(), rank, setup.ranks, &settings)?;
        assert_eq!(own.link_kinds(), links.kinds(self));
        Ok(vec![own])
    }

    /// Once the run has failed anyway, a fault that hangs many cases must not make it endless.
    fn timeout(self) -> Duration {
        let seconds = match self {
            Self::Host => 30,
            Self::Gpu => 10,
        };
        let hangs = HANGS.load(Ordering::Relaxed).min(3) as u32;
        Duration::from_secs(seconds) / 3u32.pow(hangs)
    }
}

fn arena(backend: Backend, setup: &Setup, bytes: usize) -> Arena {
    match setup.links {
        Some(Links::Shared) => Arena::shared(bytes),
        _ => Arena::new(backend, bytes),
    }
}

/// Runs one CPU rank's part of the trials back to back, and panics if its memory is wrong.
pub fn run_own_part(rank: &mut Communicator, trials: Vec<Trial>) -> Result<(), Error> {
    run_own_part_on(Backend::Host, rank, trials)
}

/// As [`run_own_part`], on any backend.
pub fn run_own_part_on(
    backend: Backend,
    rank: &mut Communicator,
    trials: Vec<Trial>,
) -> Result<(), Error> {
    let _turn = backend.take_turn();
    let load = |trial: Trial| {
        let arena = Arena::holding(backend, &trial);
        (trial.seen_by(rank.rank()), arena)
    };
    let loaded: Vec<_> = trials.into_iter().map(load).collect();
    let issued = loaded.iter().try_for_each(|(trial, arena)| {
        // SAFETY: the trial is loaded, and its memory outlives the wait below.
        unsafe { Team::issue_on(backend, rank, 0, (trial, arena.address(0, 0))) }
    });
    rank.synchronize().and(issued)?;
    for (trial, arena) in &loaded {
        arena.check(trial).unwrap_or_else(|fault| panic!("{fault}"));
    }
    Ok(())
}
