//! Stock NCCL as a [`Library`].
//!
//! Its communicators are never destroyed. That takes seconds, and after a failure it can wait
//! forever for kernels and graphs; the driver frees everything when the process ends.

mod api;
pub mod environment;

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Result, bail, ensure};
use oxccl::{Collective, DataType, ReduceOp, Scalar};

pub use self::api::{Api, HOW_TO_GET};
use self::api::{Comm, UniqueId};
use crate::job::{Job, Operation};
use crate::library::{Arguments, Library};
use crate::machine::gpu::{Gpus, Memory};
use crate::team::Team;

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
    comms: Vec<Comm>,
    /// The premultiplied sums created so far: rank, scalar and operator.
    premul_sums: Vec<(usize, Scalar, c_int)>,
}

impl<'a> Nccl<'a> {
    pub fn new(api: &'a Api, gpus: &Gpus, team: &Team, name: String) -> Result<Self> {
        let ordinal = |rank| gpus.of_rank(rank).context.ordinal() as c_int;
        let devices: Vec<_> = (0..gpus.ranks).map(ordinal).collect();
        let mut comms = vec![ptr::null_mut(); gpus.ranks];
        if let Some(ranks) = team.processes() {
            gpus.of_rank(0).context.bind_to_thread()?;
            let id = team.share_id(|| {
                let mut id = UniqueId([0; 128]);
                // SAFETY: it writes one id.
                api.check(unsafe { (api.get_unique_id)(&mut id) })
                    .map(|()| id.0)
            })?;
            let (ranks, rank) = (ranks as c_int, team.first_rank() as c_int);
            // SAFETY: it writes one communicator.
            api.check(unsafe { (api.init_rank)(comms.as_mut_ptr(), ranks, UniqueId(id), rank) })?;
        } else {
            // SAFETY: both lists have an entry for each rank.
            api.check(unsafe {
                (api.init_all)(comms.as_mut_ptr(), gpus.ranks as c_int, devices.as_ptr())
            })?;
        }
        Ok(Self {
            api,
            name,
            comms,
            premul_sums: Vec::new(),
        })
    }

    /// Registers every allocation, which must come from [`Api::allocate`].
    pub fn register(&self, memory: &Memory, symmetric: bool) -> Result<()> {
        let (api, bytes) = (self.api, memory.bytes);
        // NCCL writes a window's handle when the group ends.
        let mut handles = vec![[ptr::null_mut::<c_void>(); 2]; self.comms.len()];
        let first_handle = handles.as_flattened_mut().as_mut_ptr();
        api.group(|| {
            for (index, &address) in memory.allocations.as_flattened().iter().enumerate() {
                let rank = index / 2;
                memory.stream(rank).context().bind_to_thread()?;
                // SAFETY: the range is one allocation, and each has a handle that outlives the group.
                api.check(unsafe {
                    let (comm, handle) = (self.comms[rank], first_handle.add(index));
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

    fn operator(&mut self, job: &Job, rank: usize, comm: Comm) -> Result<c_int> {
        let scalar = match job.operator.for_rank(job.data_type, rank) {
            ReduceOp::Sum => return Ok(0),
            ReduceOp::Prod => return Ok(1),
            ReduceOp::Max => return Ok(2),
            ReduceOp::Min => return Ok(3),
            ReduceOp::Avg => return Ok(4),
            ReduceOp::PreMulSum(scalar) => scalar,
            other => bail!("NCCL has no {other:?}"),
        };
        let mut known = self.premul_sums.iter();
        if let Some(&(.., op)) = known.find(|known| (known.0, known.1) == (rank, scalar)) {
            return Ok(op);
        }
        let (mut op, mut bits, data_type) = (0, scalar.bits(), type_code(job.data_type));
        // SAFETY: NCCL copies the scalar from the low bytes of `bits` before it returns.
        self.api.check(unsafe {
            (self.api.create_premul_sum)(&mut op, &mut bits, data_type, SCALAR_ON_HOST, comm)
        })?;
        self.premul_sums.push((rank, scalar, op));
        Ok(op)
    }

    /// # Safety
    /// As for [`Library::enqueue`]; a group must be open.
    unsafe fn enqueue_rank(&mut self, job: &Job, arguments: &Arguments) -> Result<()> {
        let Arguments {
            rank,
            local,
            input,
            output,
            stream,
        } = *arguments;
        let (api, comm) = (self.api, self.comms[local]);
        let op = self.operator(job, rank, comm)?;
        let (count, ty, root) = (job.count, type_code(job.data_type), job.root as c_int);
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            let plain = |call: api::Plain| call(input, output, count, ty, comm, stream);
            let with =
                |call: api::WithOne, extra| call(input, output, count, ty, extra, comm, stream);
            let Operation::Collective(collective) = job.operation else {
                let (next, previous) = job.neighbours(rank);
                api.check((api.send)(input, count, ty, next as c_int, comm, stream))?;
                return api.check((api.recv)(
                    output,
                    count,
                    ty,
                    previous as c_int,
                    comm,
                    stream,
                ));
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

impl Library for Nccl<'_> {
    fn name(&self) -> &str {
        &self.name
    }

    fn defines(&self, job: &Job) -> bool {
        let aliased = [
            Operation::SendRecv,
            Operation::Collective(Collective::AllToAll),
        ];
        !(job.in_place() && aliased.contains(&job.operation))
    }

    unsafe fn enqueue(&mut self, job: &Job, calls: &[Arguments]) -> Result<()> {
        self.api.group(|| {
            // SAFETY: the caller vouches for the buffers, and the group is open.
            calls
                .iter()
                .try_for_each(|arguments| unsafe { self.enqueue_rank(job, arguments) })
        })
    }

    fn status(&mut self) -> Result<()> {
        for &comm in &self.comms {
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
