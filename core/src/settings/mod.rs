//! Everything a user can set, and the one place where the environment is read.

mod allowed;
mod debug;
mod variables;
mod verbs;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oxccl_algorithms::{SizeRange, Verified};
use oxccl_kernels::Protocol;
use oxccl_transports::bootstrap::Secret;
use oxccl_transports::topology::Level;
use oxccl_transports::{NetworkSettings, Paths, VerbsSettings};

pub use allowed::{Allowed, Family};
pub(crate) use debug::{LogLevel, LogSettings};
pub use variables::SettingsError;
use variables::Variables;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How a communicator behaves. Its ranks must agree on those that steer a choice.
///
/// [`Settings::from_env`] reads NCCL's, MSCCL's and oxccl's variables. [`Settings::default`] is
/// what that gives when none is set. Either can be changed field by field. A variable that has no
/// field, such as `NCCL_IB_HCA`, can be given to [`Settings::from_pairs`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where schedules come from. The first schedule that matches a call serves it.
    pub schedules: Vec<ScheduleSource>,
    /// The algorithms that may serve a call (`NCCL_ALGO`).
    pub algorithms: Allowed<Family>,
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
    /// How long a rank waits for a peer before the call fails, or [`Duration::MAX`] for no
    /// deadline (`OXCCL_TIMEOUT`).
    pub timeout: Duration,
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
    /// The farthest path between two GPUs that such a link may take, if the user has said
    /// (`NCCL_P2P_LEVEL`).
    pub(crate) p2p_level: Option<Level>,
    /// Whether GPUs, or processes, may have links in host memory (`NCCL_SHM_DISABLE` turns it off).
    pub host_links: bool,
    /// What ranks on one host have in common, or `None` for its name and boot (`NCCL_HOSTID`).
    pub host_id: Option<String>,
    /// The network interfaces on which a [`UniqueId`](crate::UniqueId) may be served, and that `tcp`
    /// links may use (`NCCL_SOCKET_IFNAME`).
    pub interfaces: Option<String>,
    /// The only network that may join hosts: `IB`, `Socket` or a plugin's name (`NCCL_NET`).
    pub network: Option<String>,
    /// How RDMA devices are used (`NCCL_IB_*` and `NCCL_NET_GDR_LEVEL`).
    #[doc(hidden)]
    pub verbs: VerbsSettings,
    /// NCCL network plugins to try, separated by commas, or `none` (`NCCL_NET_PLUGIN`).
    pub network_plugins: Option<String>,
    /// How many threads serve `tcp` links besides the proxy, or `None` for up to two if there are
    /// cores for them (`NCCL_SOCKET_NTHREADS`).
    pub socket_threads: Option<usize>,
    /// The `HOST:PORT` at which rank 0 listens for the others (`NCCL_COMM_ID`).
    pub rendezvous: Option<String>,
    /// What admits a rank there (`OXCCL_JOB_TOKEN`).
    pub(crate) job_secret: Secret,
    variables: Vec<(String, String)>,
    ignored: Vec<String>,
}

/// A place that schedules are loaded from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ScheduleSource {
    /// One MSCCL XML file, for the sizes it names.
    File(PathBuf),
    /// An `MSCCL_CONFIG` file, which lists schedule files with their sizes and protocols.
    Config(PathBuf),
    /// Every file in a directory, in order of name.
    Directory(PathBuf),
    /// A schedule that the program has verified itself.
    Given {
        /// What reports call it.
        name: String,
        /// The schedule.
        schedule: Arc<Verified>,
        /// The call sizes it serves, in place of its own.
        sizes: SizeRange,
    },
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            schedules: Vec::new(),
            algorithms: Allowed::all(),
            protocols: Allowed::all(),
            buffer_bytes: None,
            min_blocks: None,
            max_blocks: None,
            literal: false,
            traces: false,
            timeout: DEFAULT_TIMEOUT,
            cache_dir: dirs::cache_dir().map(|dir| dir.join("oxccl")),
            nvrtc: None,
            toolkits: vec!["/usr/local/cuda".into()],
            name: None,
            log: LogSettings::default(),
            p2p_links: true,
            p2p_level: None,
            host_links: true,
            host_id: None,
            interfaces: None,
            socket_threads: None,
            network: None,
            verbs: VerbsSettings::default(),
            network_plugins: None,
            rendezvous: None,
            job_secret: Secret::from_token(&[]),
            variables: Vec::new(),
            ignored: Vec::new(),
        }
    }
}

impl Settings {
    /// Reads the environment and, beneath it, NCCL's configuration files.
    pub fn from_env() -> Result<Self, SettingsError> {
        Self::read(Variables::of_process()?, DEFAULT_TIMEOUT)
    }

    /// As [`Settings::from_env`], with values for variables that it finds unset. There is no deadline
    /// unless the user sets one, because a program written for NCCL keeps its own.
    #[doc(hidden)]
    pub fn for_c_interface(fallbacks: &[(&str, String)]) -> Result<Self, SettingsError> {
        let mut variables = Variables::of_process()?;
        for (name, value) in fallbacks {
            variables.add(name, value);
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

    pub(crate) fn paths(&self) -> Paths {
        Paths {
            p2p: self.p2p_links && self.p2p_level != Some(Level::Loc),
            host: self.host_links,
        }
    }

    pub(crate) fn network(&self) -> NetworkSettings {
        NetworkSettings {
            name: self.network.clone(),
            verbs: self.verbs.clone(),
            plugins: self.network_plugins.clone(),
            interfaces: self.interfaces.clone(),
            socket_threads: self.socket_threads,
        }
    }

    fn read(mut set: Variables, default_timeout: Duration) -> Result<Self, SettingsError> {
        let default = Self::default();
        let (min_blocks, max_blocks) = block_limits(&mut set)?;
        Ok(Self {
            schedules: schedule_sources(&mut set)?,
            algorithms: set
                .parse("NCCL_ALGO", allowed::algorithms)?
                .unwrap_or(default.algorithms),
            protocols: set
                .parse("NCCL_PROTO", allowed::protocols)?
                .unwrap_or(default.protocols),
            buffer_bytes: set.parse("NCCL_BUFFSIZE", variables::positive)?,
            min_blocks,
            max_blocks,
            literal: set.parse("OXCCL_LITERAL", variables::switch)? == Some(true),
            traces: false,
            timeout: set
                .parse("OXCCL_TIMEOUT", variables::seconds)?
                .unwrap_or(default_timeout),
            cache_dir: set.path("OXCCL_CACHE_DIR").or(default.cache_dir),
            nvrtc: set.path("OXCCL_NVRTC"),
            toolkits: ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
                .map(|name| PathBuf::from(set.unreported(name)))
                .into_iter()
                .filter(|path| !path.as_os_str().is_empty())
                .chain(default.toolkits)
                .collect(),
            name: None,
            log: LogSettings::read(&mut set)?,
            p2p_links: set.parse("NCCL_P2P_DISABLE", variables::switch)? != Some(true),
            p2p_level: set.parse("NCCL_P2P_LEVEL", str::parse)?,
            host_links: set.parse("NCCL_SHM_DISABLE", variables::switch)? != Some(true),
            host_id: set.parse("NCCL_HOSTID", variables::text)?,
            interfaces: set.parse("NCCL_SOCKET_IFNAME", variables::text)?,
            network: set.parse("NCCL_NET", variables::text)?,
            verbs: verbs::read(&mut set)?,
            network_plugins: set.parse("NCCL_NET_PLUGIN", variables::text)?,
            socket_threads: set.parse("NCCL_SOCKET_NTHREADS", variables::integer)?,
            rendezvous: set.parse("NCCL_COMM_ID", variables::text)?,
            job_secret: Secret::from_token(set.unreported("OXCCL_JOB_TOKEN").as_encoded_bytes()),
            ignored: set.ignored(),
            variables: set.into_used(),
        })
    }
}

fn schedule_sources(set: &mut Variables) -> Result<Vec<ScheduleSource>, SettingsError> {
    let mut sources = Vec::new();
    sources.extend(set.path("MSCCL_CONFIG").map(ScheduleSource::Config));
    if let Some(list) = set.path("MSCCL_XML_FILES") {
        let files = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
        sources.extend(files.map(ScheduleSource::File));
    }
    sources.extend(set.path("MSCCL_ALGO_DIR").map(ScheduleSource::Directory));
    if set.parse("NCCL_MSCCL_ENABLE", variables::switch)? == Some(false) {
        sources.clear();
    }
    Ok(sources)
}

/// NCCL has had three names for each limit. All are obeyed, and an upper limit beats a lower one.
fn block_limits(set: &mut Variables) -> Result<(Option<u32>, Option<u32>), SettingsError> {
    let mut least = Vec::new();
    for name in ["NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS"] {
        least.extend(set.parse(name, variables::integer::<u32>)?);
    }
    let mut most = Vec::new();
    for name in ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS"] {
        most.extend(set.parse(name, variables::positive::<u32>)?);
    }
    let most = most.into_iter().min();
    let least = least.into_iter().max().filter(|&least| least > 0);
    Ok((least.map(|least| least.min(most.unwrap_or(least))), most))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Settings {
        Settings::from_pairs(pairs.iter().copied()).unwrap()
    }

    #[test]
    fn unset_and_empty_variables_give_the_defaults() {
        let settings = read(&[("NCCL_ALGO", ""), ("OXCCL_TIMEOUT", ""), ("PATH", "/bin")]);
        assert_eq!(
            format!("{settings:?}"),
            format!("{:?}", Settings::default())
        );
    }

    #[test]
    fn plain_values_are_read() {
        let settings = read(&[
            ("NCCL_BUFFSIZE", "0x1000"),
            ("OXCCL_LITERAL", "1"),
            ("OXCCL_TIMEOUT", "0.25"),
            ("OXCCL_CACHE_DIR", "cubins"),
            ("OXCCL_NVRTC", "lib/libnvrtc.so.13"),
        ]);
        assert_eq!(settings.buffer_bytes, Some(4096));
        assert!(settings.literal);
        assert_eq!(settings.timeout, Duration::from_millis(250));
        assert_eq!(settings.cache_dir, Some("cubins".into()));
        assert_eq!(settings.nvrtc, Some("lib/libnvrtc.so.13".into()));
    }

    #[test]
    fn a_deadline_holds_if_set_and_can_be_lifted() {
        let timeout = |value, default| {
            let set = Variables::new([("OXCCL_TIMEOUT", value)]);
            Settings::read(set, default).unwrap().timeout
        };
        assert_eq!(timeout("", Duration::MAX), Duration::MAX);
        assert_eq!(timeout("5", Duration::MAX), Duration::from_secs(5));
        assert_eq!(timeout("inf", DEFAULT_TIMEOUT), Duration::MAX);
    }

    #[test]
    fn only_our_variables_are_reported() {
        let settings = read(&[
            ("NCCL_PROTO", "LL"),
            ("API_TOKEN", "secret"),
            ("OXCCL_JOB_TOKEN", "secret"),
        ]);
        assert_eq!(settings.variables(), [("NCCL_PROTO".into(), "LL".into())]);
    }

    #[test]
    fn sources_come_in_order_of_precedence() {
        let mut pairs = vec![
            ("MSCCL_ALGO_DIR", "dir"),
            ("MSCCL_XML_FILES", ":a.xml::b.xml:"),
            ("MSCCL_CONFIG", "config.xml"),
        ];
        assert_eq!(
            format!("{:?}", read(&pairs).schedules),
            r#"[Config("config.xml"), File("a.xml"), File("b.xml"), Directory("dir")]"#
        );
        pairs.push(("NCCL_MSCCL_ENABLE", "0"));
        assert!(read(&pairs).schedules.is_empty());
    }

    #[test]
    fn the_tightest_block_limits_hold() {
        let limits = |pairs: &[_]| (read(pairs).min_blocks, read(pairs).max_blocks);
        let all_names = [
            ("NCCL_MIN_CTAS", "2"),
            ("NCCL_MIN_NRINGS", "4"),
            ("NCCL_MAX_CTAS", "32"),
            ("NCCL_MAX_NCHANNELS", "16"),
        ];
        assert_eq!(limits(&all_names), (Some(4), Some(16)));
        let crossed = [("NCCL_MIN_NCHANNELS", "32"), ("NCCL_MAX_NRINGS", "8")];
        assert_eq!(limits(&crossed), (Some(8), Some(8)));
        assert_eq!(limits(&[("NCCL_MIN_NCHANNELS", "0")]), (None, None));
    }

    #[test]
    fn a_bad_value_names_its_variable_and_the_cause() {
        for (name, value, cause) in [
            ("NCCL_BUFFSIZE", "8M", "no size suffix"),
            ("NCCL_BUFFSIZE", "0", "at least 1"),
            ("NCCL_MAX_CTAS", "-1", "whole number"),
            ("NCCL_MAX_CTAS", "4294967296", "too large"),
            ("OXCCL_LITERAL", "yes", "0 or 1"),
            ("OXCCL_TIMEOUT", "0", "seconds"),
            ("OXCCL_TIMEOUT", "nan", "seconds"),
            ("NCCL_P2P_LEVEL", "NEAR", "not a number or one of LOC"),
            ("NCCL_ALGO", "Rng", "`Rng` is not one of"),
            ("NCCL_DEBUG", "LOUD", "`LOUD` is not one of"),
            ("NCCL_DEBUG_SUBSYS", "INIT,X", "`X` is not one of"),
            ("NCCL_IB_DISABLE", "yes", "0 or 1"),
            ("NCCL_IB_HCA", "mlx5_0:x", "mlx5_0:1"),
            ("NCCL_IB_GID_INDEX", "-2", "0 to 255"),
            ("NCCL_IB_TC", "256", "0 to 255"),
            ("NCCL_IB_SL", "16", "0 to 15"),
            ("NCCL_IB_TIMEOUT", "32", "0 to 31"),
            ("NCCL_IB_RETRY_CNT", "13", "0 to 7"),
            ("NCCL_IB_QPS_PER_CONNECTION", "0", "1 to 128"),
            ("NCCL_NET_GDR_LEVEL", "FAR", "PXB"),
        ] {
            let message = Settings::from_pairs([(name, value)])
                .unwrap_err()
                .to_string();
            assert!(message.starts_with(&format!("{name}={value}")), "{message}");
            assert!(message.contains(cause), "{message}");
        }
    }
}
