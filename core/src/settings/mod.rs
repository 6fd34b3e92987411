//! Everything a user can set, and the one place where the environment is read.

mod allowed;
mod blocks;
pub(crate) mod catalog;
mod conf;
mod debug;
mod inputs;
mod kernels;
pub(crate) mod logging;
mod network;
mod syntax;
#[cfg(test)]
mod tests;
mod topology;
mod variables;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oxccl_kernels::Protocol;
use oxccl_kernels::cuda::Compiler;
use oxccl_transports::bootstrap::Secret;
use oxccl_transports::topology::{Level, TopologyFile};
use oxccl_transports::{AutomaticMapping, NetworkSettings, Paths, VerbsSettings};

pub use allowed::{Allowed, Family};
pub(crate) use allowed::{AllowedSet, FixedOrder};
pub use catalog::{CatalogError, ScheduleSource};
use debug::LogSettings;
pub use kernels::Kernels;
pub use variables::SettingsError;
use variables::Variables;

use crate::timeouts::DEFAULT_TIMEOUT;

/// How a communicator behaves. Where its ranks differ in one that affects selection, they agree on
/// one value, or fail to start if there is none that suits all.
///
/// [`Settings::from_env`] reads NCCL's, MSCCL's and oxccl's variables. [`Settings::default`] is
/// what that gives when none is set. Either can be changed field by field. A variable that has no
/// field, such as `NCCL_IB_HCA`, can be given to [`Settings::from_pairs`].
///
/// A value that NCCL runs with is never an error. If it cannot be used as it is, the log gets a
/// warning when the first id or communicator is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where schedules come from. The first schedule that matches a call serves it.
    pub schedules: Vec<ScheduleSource>,
    /// The algorithms that may serve a call (`NCCL_ALGO`).
    pub algorithms: Allowed<Family>,
    /// Where `NCCL_ALGO` and the block limits ask for one reduction order at all call sizes.
    pub(crate) fixed_order: FixedOrder,
    /// The protocols that may serve a call (`NCCL_PROTO`).
    pub protocols: Allowed<Protocol>,
    /// Bytes in the Simple FIFO that each block has for each peer (`NCCL_BUFFSIZE`).
    pub buffer_bytes: Option<usize>,
    /// The fewest thread blocks a rank should use (`NCCL_MIN_CTAS`).
    pub min_blocks: Option<u32>,
    /// The most thread blocks a rank may use (`NCCL_MAX_CTAS`).
    pub max_blocks: Option<u32>,
    /// Run schedules as written, without optimising them (`OXCCL_LITERAL`).
    pub literal: bool,
    /// For `bench --trace`: every collective records what it does.
    #[doc(hidden)]
    pub traces: bool,
    /// For tests: a job on several nodes counts as large however few its ranks. All ranks must agree.
    #[doc(hidden)]
    pub counts_as_large: bool,
    /// For tests: the most blocks of a CPU rank that joins others. All ranks must agree.
    #[doc(hidden)]
    pub cpu_blocks: Option<u32>,
    /// For the C interface: overrides a config's `blocking` (`NCCL_COMM_BLOCKING`).
    #[doc(hidden)]
    pub blocking: Option<bool>,
    /// How long a rank waits for a peer before the call fails, or [`Duration::MAX`] for no
    /// deadline (`OXCCL_TIMEOUT`).
    pub timeout: Duration,
    /// Which kernels serve collectives (`OXCCL_KERNELS`).
    pub kernels: Kernels,
    /// Where compiled kernels are kept, or `None` to keep none (`OXCCL_CACHE_DIR`).
    pub cache_dir: Option<PathBuf>,
    /// The NVRTC library, or `None` to search for it (`OXCCL_NVRTC`).
    pub nvrtc: Option<PathBuf>,
    /// The toolkits and Python environments to search (`CUDA_HOME` and others).
    pub(crate) toolkits: Vec<PathBuf>,
    /// What the log calls the communicator.
    pub name: Option<String>,
    /// What is logged, and where (`NCCL_DEBUG` and its companions).
    pub(crate) log: LogSettings,
    /// Whether links may lie in GPU memory (`NCCL_P2P_DISABLE` turns it off).
    pub p2p_links: bool,
    /// Whether plain calls have other processes map buffers that are not registered
    /// (`NCCL_LOCAL_REGISTER`).
    pub local_register: bool,
    /// The same for calls that are captured into a graph (`NCCL_GRAPH_REGISTER`).
    pub graph_register: bool,
    /// The farthest path between two GPUs that a `p2p` link may take, if the user has set it
    /// (`NCCL_P2P_LEVEL`).
    pub(crate) p2p_level: Option<Level>,
    /// Whether GPUs, or processes, may have links in host memory (`NCCL_SHM_DISABLE` turns it off).
    pub host_links: bool,
    /// What identifies this node, or `None` for its name and boot id (`NCCL_HOSTID`).
    pub host_id: Option<String>,
    /// The network interfaces on which a [`UniqueId`](crate::UniqueId) may be served, and that `tcp`
    /// links may use (`NCCL_SOCKET_IFNAME`).
    pub interfaces: Option<String>,
    /// The only network that may join nodes: `IB`, `Socket` or a plugin's name (`NCCL_NET`).
    pub network: Option<String>,
    /// Whether traffic must stay between devices of one rail (`NCCL_CROSS_NIC=0`).
    #[doc(hidden)]
    pub keeps_rails: bool,
    /// Where this node's devices sit, if a file says (`NCCL_TOPO_FILE`).
    topology_file: Option<Arc<TopologyFile>>,
    /// How RDMA devices are used (`NCCL_IB_*` and `NCCL_NET_GDR_LEVEL`).
    #[doc(hidden)]
    pub verbs: VerbsSettings,
    /// NCCL network plugins to try, separated by commas, or `none` (`NCCL_NET_PLUGIN`).
    pub network_plugins: Option<String>,
    /// An NCCL tuner plugin that picks among the built-in rings and trees (`NCCL_TUNER_PLUGIN`). Rank
    /// 0's counts for all.
    pub tuner_plugin: Option<String>,
    /// How many threads serve `tcp` links besides the proxy, or `None` for up to two if there are
    /// cores for them (`NCCL_SOCKET_NTHREADS`).
    pub socket_threads: Option<usize>,
    /// The `HOST:PORT` at which rank 0 listens for the others (`NCCL_COMM_ID`).
    pub rendezvous: Option<String>,
    /// What admits a rank at the rendezvous (`OXCCL_JOB_TOKEN`).
    pub(crate) job_secret: Option<Secret>,
    variables: Vec<(String, String)>,
    ignored: Vec<String>,
    /// The files that are read, besides those that other fields name.
    inputs: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::read(Variables::default(), DEFAULT_TIMEOUT).expect("no variable is set")
    }
}

impl Settings {
    /// Reads the environment and, beneath it, NCCL's configuration files.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::read(conf::with_environment(), DEFAULT_TIMEOUT)
    }

    /// As [`Settings::from_env`], with values for variables that are unset. There is no deadline
    /// unless the user sets one, because a program written for NCCL keeps its own.
    #[doc(hidden)]
    pub fn for_c_interface(fallbacks: &[(&str, String)]) -> Result<Self, SettingsError> {
        let mut variables = conf::with_environment();
        for (name, value) in fallbacks {
            variables.add_fallback(name, value);
        }
        Self::read(variables, Duration::MAX)
    }

    /// Reads these names and values as [`Settings::from_env`] would, and no configuration file.
    pub fn from_pairs<K, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Result<Self, SettingsError>
    where
        K: Into<OsString>,
        V: Into<OsString>,
    {
        Self::read(Variables::new(pairs), DEFAULT_TIMEOUT)
    }

    /// The names and values of the variables that these settings were read from.
    #[doc(hidden)]
    pub fn variables(&self) -> &[(String, String)] {
        &self.variables
    }

    /// The names of the `NCCL_*` variables that were set and mean nothing to oxccl.
    #[doc(hidden)]
    pub fn ignored_variables(&self) -> &[String] {
        &self.ignored
    }

    /// Each value that is not used as it was given, with what is used instead.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.log.warnings
    }

    /// The kernel compiler, with the NVRTC and the cache that these settings name.
    #[doc(hidden)]
    pub fn compiler(&self) -> Compiler {
        Compiler {
            library: self.nvrtc.clone(),
            toolkits: self.toolkits.clone(),
            cache: self.cache_dir.clone(),
        }
    }

    /// Has this process place its devices by the topology file, if there is one.
    #[doc(hidden)]
    pub fn use_topology_file(&self) {
        if let Some(file) = &self.topology_file {
            file.use_in_this_process();
        }
    }

    pub(crate) fn automatic_mapping(&self) -> AutomaticMapping {
        AutomaticMapping {
            plain: self.local_register,
            captured: self.graph_register,
        }
    }

    pub(crate) fn paths(&self) -> Paths {
        Paths {
            p2p: self.p2p_links && self.p2p_level != Some(Level::Loc),
            host: self.host_links,
        }
    }

    pub(crate) fn network(&self) -> NetworkSettings {
        NetworkSettings {
            name: self.network.clone(),
            keeps_rails: self.keeps_rails,
            verbs: self.verbs.clone(),
            plugins: self.network_plugins.clone(),
            interfaces: self.interfaces.clone(),
            socket_threads: self.socket_threads,
        }
    }

    fn read(mut set: Variables, default_timeout: Duration) -> Result<Self, SettingsError> {
        let (min_blocks, max_blocks) = blocks::limits(&mut set);
        let algorithms = set.parse("NCCL_ALGO", allowed::algorithms)?;
        let algorithms = algorithms.unwrap_or(Allowed::all());
        let mut settings = Self {
            schedules: schedule_sources(&mut set),
            fixed_order: FixedOrder::of(&algorithms, min_blocks, max_blocks),
            algorithms,
            protocols: set
                .parse("NCCL_PROTO", allowed::protocols)?
                .unwrap_or(Allowed::all()),
            buffer_bytes: set.read(
                "NCCL_BUFFSIZE",
                "a size that suits the links",
                blocks::buffer_bytes,
            ),
            min_blocks,
            max_blocks,
            literal: set.parse("OXCCL_LITERAL", syntax::switch)? == Some(true),
            traces: false,
            counts_as_large: false,
            cpu_blocks: None,
            blocking: set.read("NCCL_COMM_BLOCKING", "a config's own", |text| {
                syntax::or_unset(syntax::switch(text))
            }),
            timeout: set
                .parse("OXCCL_TIMEOUT", syntax::seconds)?
                .unwrap_or(default_timeout),
            kernels: (set.parse("OXCCL_KERNELS", Kernels::parse)?)
                .unwrap_or(Kernels::for_loading(set.unreported("CUDA_MODULE_LOADING"))),
            cache_dir: set
                .path("OXCCL_CACHE_DIR")
                .or_else(|| Some(dirs::cache_dir()?.join("oxccl"))),
            nvrtc: set.path("OXCCL_NVRTC"),
            toolkits: ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
                .into_iter()
                .filter_map(|name| set.unreported(name).map(PathBuf::from))
                .chain(["/usr/local/cuda".into()])
                .collect(),
            name: None,
            log: LogSettings::read(&mut set),
            p2p_links: !set.switch("NCCL_P2P_DISABLE", 0, |number| number == 1),
            local_register: set.switch("NCCL_LOCAL_REGISTER", 1, |number| number != 0),
            graph_register: set.switch("NCCL_GRAPH_REGISTER", 1, |number| number != 0),
            p2p_level: set.read(
                "NCCL_P2P_LEVEL",
                "a level that suits the node",
                syntax::level,
            ),
            host_links: !set.switch("NCCL_SHM_DISABLE", 0, |number| number == 1),
            host_id: set.text("NCCL_HOSTID"),
            interfaces: set.read("NCCL_SOCKET_IFNAME", "any interface", network::interfaces),
            network: set.text("NCCL_NET"),
            keeps_rails: topology::keeps_rails(&mut set),
            topology_file: topology::file(&mut set)?.map(Arc::new),
            verbs: network::verbs(&mut set),
            network_plugins: set.text("NCCL_NET_PLUGIN"),
            tuner_plugin: set.text("NCCL_TUNER_PLUGIN"),
            socket_threads: network::socket_threads(&mut set),
            rendezvous: set.read("NCCL_COMM_ID", "no fixed address", network::rendezvous),
            job_secret: (set.unreported("OXCCL_JOB_TOKEN"))
                .map(|token| Secret::from_token(token.as_encoded_bytes())),
            ignored: set.ignored(),
            variables: set.used(),
            inputs: set.files,
        };
        settings.log.warnings = set.warnings;
        Ok(settings)
    }
}

fn schedule_sources(set: &mut Variables) -> Vec<ScheduleSource> {
    let mut sources = Vec::new();
    sources.extend(set.path("MSCCL_CONFIG").map(ScheduleSource::Config));
    if let Some(list) = set.path("MSCCL_XML_FILES") {
        let files = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
        sources.extend(files.map(ScheduleSource::File));
    }
    sources.extend(set.path("MSCCL_ALGO_DIR").map(ScheduleSource::Directory));
    if !set.switch("NCCL_MSCCL_ENABLE", 1, |number| number != 0) {
        sources.clear();
    }
    sources
}
