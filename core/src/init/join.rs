//! Communicators whose ranks are asked for one by one, from a process or a thread each.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::bootstrap::{Bootstrap, Id, Interrupt, RankInfo, ReconnectListener, Secret};
use oxccl_transports::{Mesh, Site, this_process};

use crate::backend::Backend;
use crate::backend::cpu::HostRank;
use crate::backend::gpu::GpuRank;
use crate::fabric::Fabric;
use crate::together::{self, Occasion, Wish};
use crate::world::World;
use crate::{Communicator, Error, Settings, agreement, logging};

/// Lets the ranks of one new communicator find each other. Whoever holds it can join.
///
/// One process makes it and sends its bytes to the others, by MPI or any other means:
///
/// ```no_run
/// use oxccl::cudarc::driver::CudaContext;
/// use oxccl::{Communicator, Settings, UniqueId};
///
/// # fn broadcast_from_rank_0(_: &mut [u8]) {}
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (rank, ranks) = (0, 1);
/// let settings = Settings::from_env()?;
/// let mut bytes = [0; 128];
/// if rank == 0 {
///     bytes = UniqueId::new(&settings)?.to_bytes();
/// }
/// broadcast_from_rank_0(&mut bytes);
/// let (id, context) = (UniqueId::from_bytes(&bytes)?, CudaContext::new(rank)?);
/// let communicator = Communicator::join_gpu(&id, rank, ranks, &context, &settings)?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct UniqueId(pub(crate) Id);

impl UniqueId {
    /// Makes an id that a thread of this process serves until all ranks have joined. The first
    /// must come within the timeout.
    ///
    /// With [`Settings::rendezvous`] set, every process gets the same id, which rank 0 serves.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        logging::init(&settings.log);
        Ok(Self(match &settings.rendezvous {
            Some(address) => Id::agreed(address, settings.job_secret)?,
            None => Id::serve(settings.interfaces.as_deref(), settings.timeout)?,
        }))
    }

    /// As [`Self::new`]. Without `OXCCL_JOB_TOKEN`, an agreed address admits only the ranks that
    /// give the same name for their `job`.
    #[doc(hidden)]
    pub fn for_job(job: &str, settings: &Settings) -> Result<Self, Error> {
        let own = Self::new(settings)?;
        let Some(address) = &settings.rendezvous else {
            return Ok(own);
        };
        let with_token = |token: &str| Id::agreed(address, Secret::from_token(token.as_bytes()));
        Ok(match own.to_bytes() == with_token("")?.to_bytes() {
            true => Self(with_token(job)?),
            false => own,
        })
    }

    /// Its form for sending, which is as long as `ncclUniqueId`.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self, Error> {
        let id = Id::from_bytes(bytes).map_err(|error| Error::InvalidArgument(error.to_string()));
        id.map(Self)
    }

    fn meet(
        &self,
        rank: usize,
        ranks: usize,
        settings: &Settings,
        interrupt: Interrupt,
    ) -> Result<Bootstrap, Error> {
        World::check_size(ranks)?;
        if rank >= ranks {
            let text = format!("rank {rank} is not one of {ranks} ranks");
            return Err(Error::InvalidArgument(text));
        }
        logging::init(&settings.log);
        let timeout = settings.timeout;
        Ok(Bootstrap::join_unless(
            &self.0,
            RankInfo {
                rank,
                ranks,
                timeout,
            },
            interrupt,
        )?)
    }
}

impl Communicator {
    /// Makes one rank, on the GPU of `context`, and waits for all others.
    ///
    /// If any fails to start, or if they differ in version, in
    /// schedules or in a setting for which no value suits all, all fail. If all are threads of one process,
    /// the result is that of [`Self::on_gpus`].
    pub fn join_gpu(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        context: &Arc<CudaContext>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        Self::join_gpu_with_sm_budget(id, rank, ranks, (context, u32::MAX), settings)
    }

    /// As [`Self::join_gpu`], with a context and the most SMs that the rank may use.
    #[doc(hidden)]
    pub fn join_gpu_with_sm_budget(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        share: (&Arc<CudaContext>, u32),
        settings: &Settings,
    ) -> Result<Self, Error> {
        Self::join_unless(id, rank, ranks, Some(share), settings, Interrupt::default())
    }

    /// As [`Self::join_gpu_with_sm_budget`], or [`Self::join_host`] with no `gpu`. Its waits end at `interrupt`.
    #[doc(hidden)]
    pub fn join_unless(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        gpu: Option<(&Arc<CudaContext>, u32)>,
        settings: &Settings,
        interrupt: Interrupt,
    ) -> Result<Self, Error> {
        Self::join(id.meet(rank, ranks, settings, interrupt)?, gpu, settings)
    }

    /// As [`Self::join_gpu`], for a rank that works on CPU memory.
    pub fn join_host(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        settings: &Settings,
    ) -> Result<Self, Error> {
        Self::join_unless(id, rank, ranks, None, settings, Interrupt::default())
    }

    /// `gpu` is the rank's context, and the most SMs that it may use.
    pub(crate) fn join(
        bootstrap: Bootstrap,
        gpu: Option<(&Arc<CudaContext>, u32)>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let bootstrap = Arc::new(bootstrap);
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let start = || {
            let backend = gpu.map_or("host", |_| "cuda");
            let settings = &agreement::on_settings(&bootstrap, backend, settings)?;
            let mut communicator = match gpu {
                Some((context, most)) => {
                    if let Some(occasion) = one_process(&bootstrap, settings)? {
                        let wish = Wish {
                            rank,
                            colour: Some(0),
                            key: 0,
                            gpu: Some((context.clone(), most)),
                            settings: settings.clone(),
                        };
                        let all: Vec<_> = (0..ranks).collect();
                        let is_aborted = || bootstrap.is_interrupted();
                        return together::meet(&occasion, &all, wish, &is_aborted)?
                            .ok_or(Error::Aborted);
                    }
                    let (world, gpu) = GpuRank::join(&bootstrap, context, most, settings)?;
                    Self::new(&world, rank, Backend::Gpu(gpu))
                }
                None => {
                    let site = site(&bootstrap, false, settings)?;
                    let fabric = Fabric::Host {
                        network: site.needs_network(),
                    };
                    let connect = |layout| Mesh::join_cpu(&bootstrap, &site, layout);
                    let world =
                        World::new(&site.topology, fabric, settings, Some(&bootstrap), connect)?;
                    Self::new(&world, rank, Backend::Host(HostRank::start(&world, rank)?))
                }
            };
            communicator.standby = Some(ReconnectListener::open(&bootstrap)?);
            Ok(communicator)
        };
        start().inspect_err(|error: &Error| bootstrap.fail(&error.to_string()))
    }
}

/// Finds out which ranks share a host. Ranks without GPUs have no `p2p` links.
pub(crate) fn site(
    bootstrap: &Bootstrap,
    has_gpus: bool,
    settings: &Settings,
) -> Result<Site, Error> {
    let own = settings.host_id.clone().unwrap_or_else(|| {
        let name = nix::unistd::gethostname().unwrap_or_default();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        format!("{} {}", name.display(), boot.trim())
    });
    let mut paths = settings.paths();
    paths.p2p &= has_gpus;
    Ok(Site::survey(bootstrap, own, paths, settings.network())?)
}

/// A name for the ranks' meeting, if they are all in this process and claim one host.
fn one_process(bootstrap: &Bootstrap, settings: &Settings) -> Result<Option<Occasion>, Error> {
    let own = (this_process(), settings.host_id.clone());
    let random = RandomState::new().hash_one(());
    let all = bootstrap.gather("to name its process", &(own.clone(), random))?;
    let is_one = all.iter().all(|(process, _)| *process == own);
    Ok(is_one.then_some(Occasion::Join(all[0].1)))
}
