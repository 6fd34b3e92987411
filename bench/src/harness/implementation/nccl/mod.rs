//! Stock NCCL as an [`Implementation`].
//!
//! Its communicators are never destroyed. That takes seconds, and after a failure it can wait
//! forever for kernels and graphs; the driver frees everything when the process ends.

mod api;
pub mod environment;

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Result, bail, ensure};
use oxccl::{Collective, DataType, Direction, ReduceOp, Scalar};

pub use self::api::{Api, HOW_TO_GET, is_ours};
use self::api::{Comm, UniqueId};
use super::traits::{Arguments, Driver, Implementation};
use super::transfers;
use crate::cli::Operation;
use crate::harness::case::Case;
use crate::harness::check::number;
use crate::harness::machine::devices::{Gpus, RankBuffers};
use crate::harness::sweep::Sweep;

/// The first version that lets ranks share a GPU.
const SHARING_VERSION: c_int = 23000;
const WINDOW_SYMMETRIC: c_int = 1;
const SCALAR_ON_HOST: c_int = 1;

/// Ends the process without the exit handlers of NCCL's runtime, which wait for running kernels.
pub fn exit(status: i32) -> ! {
    // SAFETY: flushing C's streams, where NCCL logs, and exiting have no preconditions.
    unsafe {
        nix::libc::fflush(ptr::null_mut());
        nix::libc::_exit(status)
    }
}

/// Refuses a version that cannot run on these GPUs.
pub fn ensure_usable(api: &Api, gpus: &Gpus) -> Result<()> {
    ensure!(
        gpus.sharing() == 1 || api.version >= SHARING_VERSION,
        "{} ranks on one GPU need NCCL 2.30 or later, but {} is {}; {}",
        gpus.sharing(),
        api.path.display(),
        api.version_text(),
        HOW_TO_GET,
    );
    Ok(())
}

/// One communicator for each rank in this process.
pub struct Nccl<'a> {
    api: &'a Api,
    name: String,
    ranks: Vec<Rank>,
}

struct Rank {
    comm: Comm,
    /// The premultiplied sums created so far, each with its scalar.
    premul_sums: Vec<(Scalar, c_int)>,
}

// SAFETY: any one thread at a time may use a communicator.
unsafe impl Send for Rank {}

impl<'a> Nccl<'a> {
    pub fn new(api: &'a Api, gpus: &Gpus, sweep: &Sweep, name: String) -> Result<Self> {
        let ranks = if sweep.creates_each() {
            gpus.of_rank(0).context.bind_to_thread()?;
            let id = sweep.team.broadcast_id(|| {
                let mut id = UniqueId([0; 128]);
                // SAFETY: it writes one id.
                api.check(unsafe { (api.get_unique_id)(&mut id) })
                    .map(|()| id.0)
            })?;
            sweep.create_each(|local, rank| {
                gpus.of_rank(local).context.bind_to_thread()?;
                let (mut comm, ranks) = (ptr::null_mut(), sweep.ranks as c_int);
                // SAFETY: it writes one communicator.
                api.check(unsafe {
                    (api.init_rank)(&mut comm, ranks, UniqueId(id), rank as c_int)
                })?;
                Ok(Rank::new(comm))
            })?
        } else {
            let ordinal = |rank| gpus.of_rank(rank).context.ordinal() as c_int;
            let devices: Vec<_> = (0..gpus.ranks).map(ordinal).collect();
            let mut comms = vec![ptr::null_mut(); gpus.ranks];
            // SAFETY: both lists have an entry for each rank.
            api.check(unsafe {
                (api.init_all)(comms.as_mut_ptr(), gpus.ranks as c_int, devices.as_ptr())
            })?;
            comms.into_iter().map(Rank::new).collect()
        };
        Ok(Self { api, name, ranks })
    }

    /// Registers every allocation, which must come from [`Api::allocate`].
    pub fn register(&self, memory: &RankBuffers, symmetric: bool) -> Result<()> {
        let (api, bytes) = (self.api, memory.bytes);
        // NCCL writes a window's handle when the group ends.
        let mut handles = vec![[ptr::null_mut::<c_void>(); 2]; self.ranks.len()];
        let first_handle = handles.as_flattened_mut().as_mut_ptr();
        api.group(|| {
            for (index, &address) in memory.allocations.as_flattened().iter().enumerate() {
                let rank = index / 2;
                memory.stream(rank).context().bind_to_thread()?;
                // SAFETY: the range is one allocation, and each has a handle that outlives the group.
                api.check(unsafe {
                    let (comm, handle) = (self.ranks[rank].comm, first_handle.add(index));
                    if symmetric {
                        let register = api.need(api.register_window, "ncclCommWindowRegister")?;
                        register(comm, address, bytes, handle, WINDOW_SYMMETRIC)
                    } else {
                        api.need(api.register, "ncclCommRegister")?(comm, address, bytes, handle)
                    }
                })?;
            }
            Ok(())
        })?;
        ensure!(
            !symmetric
                || handles
                    .as_flattened()
                    .iter()
                    .all(|handle| !handle.is_null()),
            "NCCL has no symmetric windows on these GPUs"
        );
        Ok(())
    }
}

impl Rank {
    fn new(comm: Comm) -> Self {
        let premul_sums = Vec::new();
        Self { comm, premul_sums }
    }

    fn operator(&mut self, api: &Api, case: &Case, rank: usize) -> Result<c_int> {
        let scalar = match number::reduce_op(case.operator, case.data_type, rank) {
            ReduceOp::Sum => return Ok(0),
            ReduceOp::Prod => return Ok(1),
            ReduceOp::Max => return Ok(2),
            ReduceOp::Min => return Ok(3),
            ReduceOp::Avg => return Ok(4),
            ReduceOp::PreMulSum(scalar) => scalar,
            other => bail!("NCCL has no {other:?}"),
        };
        let mut known = self.premul_sums.iter();
        if let Some(&(_, op)) = known.find(|known| known.0 == scalar) {
            return Ok(op);
        }
        let (mut op, mut bits, data_type) = (0, scalar.bits(), type_code(case.data_type));
        // SAFETY: NCCL copies the scalar from the low bytes of `bits` before it returns.
        api.check(unsafe {
            (api.create_premul_sum)(&mut op, &mut bits, data_type, SCALAR_ON_HOST, self.comm)
        })?;
        self.premul_sums.push((scalar, op));
        Ok(op)
    }

    /// # Safety
    /// As for [`Driver::enqueue`]; a group must be open.
    unsafe fn enqueue(
        &mut self,
        api: &Api,
        case: &Case,
        stage: u32,
        arguments: &Arguments,
    ) -> Result<()> {
        let Arguments {
            rank,
            input,
            output,
            stream,
            ..
        } = *arguments;
        let (comm, op) = (self.comm, self.operator(api, case, rank)?);
        let (count, ty, root) = (case.count, type_code(case.data_type), case.root as c_int);
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            let plain = |call: api::Plain| call(input, output, count, ty, comm, stream);
            let with =
                |call: api::WithOne, extra| call(input, output, count, ty, extra, comm, stream);
            let Operation::Collective(collective) = case.operation else {
                for transfer in transfers::of_stage(case, stage, arguments) {
                    let call = match transfer.direction {
                        Direction::Send => api.send,
                        Direction::Recv => api.recv,
                    };
                    let (count, peer) = (transfer.bytes / case.data_type.size(), transfer.peer);
                    api.check(call(
                        transfer.address,
                        count,
                        ty,
                        peer as c_int,
                        comm,
                        stream,
                    ))?;
                }
                return Ok(());
            };
            api.check(match collective {
                Collective::AllReduce => with(api.all_reduce, op),
                Collective::ReduceScatter => with(api.reduce_scatter, op),
                Collective::Broadcast => with(api.broadcast, root),
                Collective::Reduce => {
                    (api.reduce)(input, output, count, ty, op, root, comm, stream)
                }
                Collective::AllGather => plain(api.all_gather),
                Collective::AllToAll => plain(api.need(api.all_to_all, "ncclAlltoAll")?),
                Collective::Gather => with(api.need(api.gather, "ncclGather")?, root),
                Collective::Scatter => with(api.need(api.scatter, "ncclScatter")?, root),
                _ => bail!("NCCL cannot run a {collective} schedule"),
            })
        }
    }
}

impl Implementation for Nccl<'_> {
    fn name(&self) -> &str {
        &self.name
    }

    fn defines(&self, case: &Case) -> bool {
        let is_all_to_all = case.operation == Operation::Collective(Collective::AllToAll);
        !(case.in_place() && (is_all_to_all || case.operation.overwrites_input()))
    }

    fn drivers(&mut self, threads: usize) -> Vec<Box<dyn Driver + '_>> {
        let (api, each) = (self.api, self.ranks.len() / threads);
        let parts = self.ranks.chunks_mut(each);
        Vec::from_iter(parts.map(|ranks| Box::new(NcclDriver { api, ranks }) as _))
    }
}

struct NcclDriver<'a> {
    api: &'a Api,
    ranks: &'a mut [Rank],
}

impl Driver for NcclDriver<'_> {
    unsafe fn enqueue(&mut self, case: &Case, calls: &[Arguments]) -> Result<()> {
        let (api, ranks) = (self.api, self.ranks.len());
        for stage in 0..transfers::stages(case) {
            let enqueue = |arguments: &Arguments| {
                let rank = &mut self.ranks[arguments.local % ranks];
                // SAFETY: the caller vouches for the buffers, and the group is open.
                unsafe { rank.enqueue(api, case, stage, arguments) }
            };
            api.group(|| calls.iter().try_for_each(enqueue))?;
        }
        Ok(())
    }

    fn status(&mut self) -> Result<()> {
        for &Rank { comm, .. } in &*self.ranks {
            let mut code = 0;
            // SAFETY: the communicator is alive.
            let asked = unsafe { (self.api.async_error)(comm, &mut code) };
            self.api.check(asked)?;
            self.api.check(code)?;
        }
        Ok(())
    }
}

/// `ncclDataType_t`. Our types are declared in its order.
fn type_code(data_type: DataType) -> c_int {
    data_type as c_int
}
