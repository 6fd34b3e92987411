//! What is measured: a collective library with its ranks in this process, driven by one thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::cudarc::driver::CudaStream;
use oxccl::cudarc::driver::sys::CUstream;
use oxccl::{Call, Choice, Collective, Communicator, Direction, Settings, Transfer, UniqueId};

use crate::job::{Job, Operation};
use crate::machine::Machine;
use crate::sweep::Sweep;

/// One rank's arguments to one call.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub rank: usize,
    /// Its index among the ranks of this process.
    pub local: usize,
    pub input: u64,
    pub output: u64,
    pub stream: CUstream,
}

pub trait Library {
    fn name(&self) -> &str;

    /// Whether the job's result is defined.
    fn defines(&self, job: &Job) -> bool;

    /// Enqueues whole calls, one after the other, each on all ranks.
    ///
    /// # Safety
    /// The addresses must be buffers that fit `job`, and be left alone until the calls are over.
    unsafe fn enqueue(&mut self, job: &Job, calls: &[Arguments]) -> Result<()>;

    /// The first failure so far. Calls that run on no stream are waited for first.
    fn status(&mut self) -> Result<()>;
}

/// oxccl.
pub struct Ours {
    pub ranks: Vec<Communicator>,
    /// How long it took to create the communicators, which includes verifying schedules.
    pub creation: Duration,
    /// After the ranks, whose end needs them alive. The host backend has none.
    streams: Vec<Arc<CudaStream>>,
}

impl Ours {
    pub fn new(machine: &Machine, sweep: &Sweep) -> Result<Self> {
        Self::with_settings(machine, sweep, &sweep.settings)
    }

    pub fn with_settings(machine: &Machine, sweep: &Sweep, settings: &Settings) -> Result<Self> {
        let (start, team) = (Instant::now(), &sweep.team);
        let contexts = machine.gpu().map(|machine| machine.gpus.contexts());
        let ranks = match (team.processes(), contexts) {
            (None, Some(contexts)) => Communicator::on_gpus(&contexts, settings)?,
            (None, None) => Communicator::on_host(sweep.ranks, settings)?,
            (Some(ranks), contexts) => {
                let id = team.share_id(|| Ok(UniqueId::new(settings)?.to_bytes()))?;
                let (id, rank) = (UniqueId::from_bytes(&id)?, team.first_rank());
                vec![match contexts {
                    Some(own) => Communicator::join_gpu(&id, rank, ranks, &own[0], settings)?,
                    None => Communicator::join_host(&id, rank, ranks, settings)?,
                }]
            }
        };
        Ok(Self {
            ranks,
            creation: start.elapsed(),
            streams: (machine.gpu()).map_or(Vec::new(), |gpu| gpu.memory.streams.clone()),
        })
    }

    /// Plans, compiles and loads on every rank. Returns what will run, and how long that took.
    pub fn prepare(&mut self, job: &Job, call: &[Arguments]) -> Result<(Choice, Duration)> {
        let start = Instant::now();
        let choice = match job.operation {
            Operation::SendRecv => self.ranks[0].explain_transfers(&transfers(job, &call[0])),
            Operation::Collective(collective) => {
                for arguments in call {
                    self.ranks[arguments.local].prepare(&our_call(collective, job, arguments))?;
                }
                self.ranks[0].explain(&our_call(collective, job, &call[0]))?
            }
        };
        Ok((choice, start.elapsed()))
    }

    /// Ends every wait, so that no rank is left running after another has failed.
    pub fn abort(&self) {
        self.ranks[0].abort_handle().abort();
    }
}

impl Library for Ours {
    fn name(&self) -> &str {
        "oxccl"
    }

    fn defines(&self, job: &Job) -> bool {
        !(job.in_place() && job.operation == Operation::SendRecv)
    }

    unsafe fn enqueue(&mut self, job: &Job, calls: &[Arguments]) -> Result<()> {
        for arguments in calls {
            let (rank, stream) = (&mut self.ranks[arguments.local], arguments.stream);
            // SAFETY: the caller vouches for the buffers.
            unsafe {
                match job.operation {
                    Operation::SendRecv => {
                        rank.enqueue_transfers(&transfers(job, arguments), stream)
                    }
                    Operation::Collective(collective) => {
                        rank.enqueue(&our_call(collective, job, arguments), stream)
                    }
                }
            }?;
        }
        Ok(())
    }

    fn status(&mut self) -> Result<()> {
        for rank in &mut self.ranks {
            if self.streams.is_empty() {
                rank.synchronize()
            } else {
                rank.status()
            }?;
        }
        Ok(())
    }
}

pub fn our_call(collective: Collective, job: &Job, arguments: &Arguments) -> Call {
    Call {
        collective,
        input: arguments.input,
        output: arguments.output,
        count: job.count,
        data_type: job.data_type,
        op: job.operator.for_rank(job.data_type, arguments.rank),
        root: job.root,
    }
}

fn transfers(job: &Job, arguments: &Arguments) -> [Transfer; 2] {
    let (next, previous) = job.neighbours(arguments.rank);
    let transfer = |direction, peer, address| Transfer {
        direction,
        peer,
        address,
        bytes: job.bytes(),
    };
    [
        transfer(Direction::Send, next, arguments.input),
        transfer(Direction::Recv, previous, arguments.output),
    ]
}
