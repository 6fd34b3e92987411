//! What a communicator's GPU ranks in this process share: their tables and their latest calls.

use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use oxccl_kernels::cuda::Tables;
use oxccl_transports::Transport;
use oxccl_transports::idle::LatestCall;

use crate::selection::Candidate;
use crate::{Error, lock};

/// A schedule, and its tables for each local rank.
type Uploaded = (Arc<Candidate>, Vec<Arc<Tables>>);

pub(super) struct LocalRanks {
    contexts: Vec<Arc<CudaContext>>,
    latest_calls: Vec<LatestCall>,
    /// No table is freed early, since a graph may refer to it.
    tables: Mutex<Vec<Uploaded>>,
    pub(super) transport: Arc<Transport>,
}

impl LocalRanks {
    pub(super) fn new(
        contexts: &[Arc<CudaContext>],
        transport: &Arc<Transport>,
    ) -> Result<Self, Error> {
        let latest_calls = contexts.iter().map(LatestCall::new);
        Ok(Self {
            contexts: contexts.into(),
            latest_calls: latest_calls.collect::<Result<_, _>>()?,
            tables: Mutex::default(),
            transport: transport.clone(),
        })
    }

    fn index(&self, rank: usize) -> usize {
        rank - self.transport.mesh.local_ranks().start
    }

    pub(super) fn latest_call(&self, rank: usize) -> &LatestCall {
        &self.latest_calls[self.index(rank)]
    }

    /// `rank`'s tables for `candidate`. The first rank to ask uploads them for all, since its own
    /// kernel could soon hold up a copy.
    pub(super) fn tables(
        &self,
        candidate: &Arc<Candidate>,
        rank: usize,
    ) -> Result<Arc<Tables>, Error> {
        let mut tables = lock(&self.tables);
        if let Some((_, uploaded)) = tables
            .iter()
            .find(|(known, _)| Arc::ptr_eq(known, candidate))
        {
            return Ok(uploaded[self.index(rank)].clone());
        }
        let upload =
            |(rank, context)| Tables::upload(context, candidate.plan(), rank).map(Arc::new);
        let uploaded = self
            .transport
            .mesh
            .local_ranks()
            .zip(&self.contexts)
            .map(upload);
        let uploaded: Vec<_> = uploaded.collect::<Result<_, _>>()?;
        let own = uploaded[self.index(rank)].clone();
        tables.push((candidate.clone(), uploaded));
        Ok(own)
    }

    pub(super) fn table_bytes(&self, rank: usize) -> usize {
        lock(&self.tables)
            .iter()
            .map(|(_, tables)| tables[self.index(rank)].bytes())
            .sum()
    }
}
