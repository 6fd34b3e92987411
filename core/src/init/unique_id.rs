//! The id by which ranks find their rendezvous.

use oxccl_transports::bootstrap::{Bootstrap, Id, Interrupt, RankInfo, Secret};

use super::components::check_size;
use crate::call::check_rank;
use crate::settings::logging;
use crate::{Error, Settings};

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
    /// rank must join within the timeout.
    ///
    /// With [`Settings::rendezvous`] set, every process gets the same id, which rank 0 serves.
    /// It turns away ranks whose launcher's variables show another job, unless `OXCCL_JOB_TOKEN` is set.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        Self::for_job("", settings)
    }

    /// As [`Self::new`]. Without `OXCCL_JOB_TOKEN`, an agreed address admits only the ranks that
    /// give the same name for their `job`.
    #[doc(hidden)]
    pub fn for_job(job: &str, settings: &Settings) -> Result<Self, Error> {
        logging::init(settings);
        Ok(Self(match (&settings.rendezvous, settings.job_secret) {
            (Some(address), Some(secret)) => Id::agreed(address, secret)?,
            (Some(address), None) => {
                Id::agreed(address, Secret::from_token(job.as_bytes()))?.for_one_job()
            }
            (None, _) => Id::serve(settings.interfaces.as_deref(), settings.timeout)?,
        }))
    }

    /// The id as bytes for sending. They are as long as `ncclUniqueId`.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self, Error> {
        let id = Id::from_bytes(bytes).map_err(|error| Error::InvalidArgument(error.to_string()));
        id.map(Self)
    }

    /// Waits for all ranks at the rendezvous, and connects them.
    pub(crate) fn rendezvous(
        &self,
        rank: usize,
        ranks: usize,
        settings: &Settings,
        interrupt: Interrupt,
    ) -> Result<Bootstrap, Error> {
        check_size(ranks)?;
        check_rank("rank", rank, ranks)?;
        logging::init(settings);
        let timeout = settings.timeout;
        let own = RankInfo {
            rank,
            ranks,
            timeout,
        };
        Ok(Bootstrap::join_unless(&self.0, own, interrupt)?)
    }
}
