//! The kernels that every context has: between them they serve any call, on any links.

use std::thread;

use cudarc::driver::CudaContext;

use super::all_to_all_v::{ALL_TO_ALL_V_KERNEL, all_to_all_v_source};
use super::emit::{NORM_KERNEL, SCHEDULE_KERNEL, SERVICE_KERNELS, TRANSFER_KERNELS};
use super::{
    Compiler, Kernel, general_source, module, norm_source, service_source, transfers_source,
};
use crate::{Error, Protocol};

/// One context's general kernels.
#[derive(Clone, Copy)]
pub struct General {
    /// The schedule kernels, in the order of [`Protocol::ALL`].
    schedule: [Kernel; 4],
    /// The transfer kernels without network links, and with them.
    transfers: [[Kernel; 2]; 2],
    /// The kernel for all-to-all-v.
    pub all_to_all_v: Kernel,
    pub(super) probe: Kernel,
    /// The kernel that checks a graph's buffers.
    pub graph_check: Kernel,
    /// The kernel that runs an epilogue behind its all-reduce.
    pub norm: Kernel,
}

impl General {
    pub(super) fn load(context: &CudaContext, sm: u32, compiler: &Compiler) -> Result<Self, Error> {
        let [a, b, c, d] = Protocol::ALL.map(general_source);
        let sources = [
            a,
            b,
            c,
            d,
            transfers_source(false),
            transfers_source(true),
            all_to_all_v_source(),
            service_source(),
            norm_source(),
        ];
        let [a, b, c, d, plain, network, all_to_all_v, service, norm] = thread::scope(|scope| {
            let compilations = sources.each_ref().map(|source| {
                let compile = move || compiler.cubin_to_run(source, sm);
                (thread::Builder::new().spawn_scoped(scope, compile), compile)
            });
            // A source that got no thread is compiled on this one.
            compilations.map(|(thread, compile)| {
                let outcome = thread.ok().and_then(|thread| thread.join().ok());
                outcome.unwrap_or_else(compile)
            })
        });
        let schedule = |image: Vec<u8>| module::load(context, &image, SCHEDULE_KERNEL);
        let transfers = |image: Vec<u8>| module::load(context, &image, TRANSFER_KERNELS);
        let [probe, graph_check] = module::load(context, &service?, SERVICE_KERNELS)?;
        Ok(Self {
            probe,
            graph_check,
            all_to_all_v: module::load(context, &all_to_all_v?, ALL_TO_ALL_V_KERNEL)?[0],
            norm: module::load(context, &norm?, NORM_KERNEL)?[0],
            schedule: [
                schedule(a?)?[0],
                schedule(b?)?[0],
                schedule(c?)?[0],
                schedule(d?)?[0],
            ],
            transfers: [transfers(plain?)?, transfers(network?)?],
        })
    }

    /// The kernel that runs any plan with `protocol`.
    pub fn schedule(&self, protocol: Protocol) -> Kernel {
        self.schedule[protocol as usize]
    }

    /// The kernels for grouped sends and receives, with or without `network` links.
    pub fn transfers(&self, network: bool) -> [Kernel; 2] {
        self.transfers[usize::from(network)]
    }
}
