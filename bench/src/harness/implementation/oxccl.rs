//! oxccl as an [`Implementation`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::cudarc::driver::CudaStream;
use oxccl::{Call, Choice, Collective, Communicator, Settings, UniqueId};

use super::traits::{Arguments, Driver, Implementation};
use super::transfers;
use crate::cli::Operation;
use crate::harness::case::Case;
use crate::harness::check::number;
use crate::harness::machine::Machine;
use crate::harness::sweep::Sweep;

/// One communicator for each rank in this process.
pub struct Oxccl {
    pub ranks: Vec<Communicator>,
    /// How long it took to create the communicators, which includes verifying schedules.
    pub creation: Duration,
    /// Dropped after the communicators, which need the streams to the end. CPU ranks have none.
    streams: Vec<Arc<CudaStream>>,
}

impl Oxccl {
    pub fn new(machine: &Machine, sweep: &Sweep, settings: &Settings) -> Result<Self> {
        let (start, team) = (Instant::now(), &sweep.team);
        let contexts = machine.gpu().map(|machine| machine.gpus.contexts());
        let ranks = if sweep.creates_each() {
            // With the job's name in the id, another job at the same address cannot join.
            let job = team.launched.as_ref().map_or("", |launched| &launched.job);
            let id = team.broadcast_id(|| Ok(UniqueId::for_job(job, settings)?.to_bytes()))?;
            let (id, ranks) = (UniqueId::from_bytes(&id)?, sweep.ranks);
            sweep.create_each(|local, rank| {
                let Some(machine) = machine.gpu() else {
                    return Ok(Communicator::join_host(&id, rank, ranks, settings)?);
                };
                let gpu = machine.gpus.of_rank(local);
                // Groups run at once, and a communicator knows only of its own ranks on a GPU.
                let most = match team.is_split() {
                    true => (gpu.multiprocessors / machine.gpus.sharing()) as u32,
                    false => u32::MAX,
                };
                let (gpu, interrupt) = (Some((&gpu.context, most)), Default::default());
                Ok(Communicator::join_unless(
                    &id, rank, ranks, gpu, settings, interrupt,
                )?)
            })?
        } else if let Some(contexts) = contexts {
            Communicator::on_gpus(&contexts, settings)?
        } else {
            Communicator::on_host(sweep.ranks, settings)?
        };
        // The harness asks for the status after every wait, so a failed call need not block its
        // stream, where it could block a graph's launch too.
        ranks.iter().for_each(Communicator::release_failed_calls);
        Ok(Self {
            ranks,
            creation: start.elapsed(),
            streams: (machine.gpu()).map_or(Vec::new(), |gpu| gpu.memory.streams.clone()),
        })
    }

    /// Plans, compiles and loads on every rank. Returns what will run.
    pub fn prepare(&mut self, case: &Case, call: &[Arguments]) -> Result<Choice> {
        Ok(match case.operation {
            Operation::Collective(collective) => {
                for arguments in call {
                    self.ranks[arguments.local]
                        .prepare(&oxccl_call(collective, case, arguments))?;
                }
                self.ranks[0].explain(&oxccl_call(collective, case, &call[0]))?
            }
            _ => {
                let largest = transfers::of_stage(case, transfers::stages(case) - 1, &call[0]);
                self.ranks[0].explain_transfers(&largest)
            }
        })
    }

    /// Ends every wait, so that no rank is left running after another has failed.
    pub fn abort(&self) {
        self.ranks[0].abort_handle().abort();
    }
}

impl Implementation for Oxccl {
    fn name(&self) -> &str {
        "oxccl"
    }

    fn defines(&self, case: &Case) -> bool {
        !(case.in_place() && case.operation.overwrites_input())
    }

    fn await_idle(&self) {
        // The proxies of all ranks stop together.
        self.ranks[0].await_idle_proxy();
    }

    fn drivers(&mut self, threads: usize) -> Vec<Box<dyn Driver + '_>> {
        let (each, has_streams) = (self.ranks.len() / threads, !self.streams.is_empty());
        let parts = self.ranks.chunks_mut(each);
        Vec::from_iter(parts.map(|ranks| Box::new(OxcclDriver { ranks, has_streams }) as _))
    }
}

struct OxcclDriver<'a> {
    ranks: &'a mut [Communicator],
    has_streams: bool,
}

impl Driver for OxcclDriver<'_> {
    unsafe fn enqueue(&mut self, case: &Case, calls: &[Arguments]) -> Result<()> {
        let ranks = self.ranks.len();
        for stage in 0..transfers::stages(case) {
            for arguments in calls {
                let (rank, stream) = (&mut self.ranks[arguments.local % ranks], arguments.stream);
                // SAFETY: the caller vouches for the buffers.
                unsafe {
                    match case.operation {
                        Operation::Collective(collective) => {
                            rank.enqueue(&oxccl_call(collective, case, arguments), stream)
                        }
                        _ => rank.enqueue_transfers(
                            &transfers::of_stage(case, stage, arguments),
                            stream,
                        ),
                    }
                }?;
            }
        }
        Ok(())
    }

    fn status(&mut self) -> Result<()> {
        for rank in &mut *self.ranks {
            match self.has_streams {
                true => rank.status(),
                false => rank.synchronize(),
            }?;
        }
        Ok(())
    }
}

pub fn oxccl_call(collective: Collective, case: &Case, arguments: &Arguments) -> Call {
    Call {
        collective,
        input: arguments.input,
        output: arguments.output,
        count: case.count,
        data_type: case.data_type,
        op: number::reduce_op(case.operator, case.data_type, arguments.rank),
        root: case.root,
    }
}
