//! A [`log`] backend that writes lines in NCCL's shape: `host:pid:tid [device] OXCCL INFO text`.
//!
//! A record's target names its subsystem, as in `oxccl::tuning`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, OnceLock};

use cudarc::driver::sys;
use log::{Level, LevelFilter, Log, Metadata, Record};
use oxccl_algorithms::printable;

use super::debug::{LogLevel, LogSettings};
use crate::{Settings, lock};

/// Installs the backend, unless the program has its own, and logs the settings' warnings. As in
/// NCCL, the first settings decide what is logged.
pub(crate) fn init(settings: &Settings) {
    static LOGGER: Logger = Logger(OnceLock::new());
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| log::set_logger(&LOGGER).is_ok());

    if *IS_OURS {
        LOGGER.0.get_or_init(|| {
            let sink = Sink::open(settings);
            log::set_max_level(sink.max_level());
            sink
        });
    }
    settings.warnings().iter().for_each(|text| warn_once(text));
}

/// Logs a warning, unless this process has logged the same text before.
pub(crate) fn warn_once(text: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = log::max_level() >= Level::Warn && lock(&GIVEN).insert(text.to_owned());
    if is_new {
        log::warn!(target: "oxccl::env", "{text}");
    }
}

struct Logger(OnceLock<Sink>);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.0.get().is_some_and(|sink| sink.wants(metadata))
    }

    fn log(&self, record: &Record<'_>) {
        if let Some(sink) = self.0.get() {
            sink.log(record);
        }
    }

    fn flush(&self) {}
}

/// Creates or empties the log file, unless it is one of the `inputs` or looks like one.
fn create_log(path: &Path, inputs: &[PathBuf]) -> io::Result<File> {
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path)?.take(256).read_to_end(&mut start)?;
    }
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let is_input = path.is_file() && inputs.iter().any(|it| identity(it) == identity(path));
    match start.iter().copied().find(u8::is_ascii_graphic) {
        Some(b'<') => Err(io::Error::other("it holds XML, such as a schedule")),
        Some(b'{') => Err(io::Error::other("it holds JSON, such as a plan")),
        _ if start.starts_with(b"\x7fELF") => {
            Err(io::Error::other("it holds a program or library"))
        }
        _ if is_input => Err(io::Error::other("this run reads it")),
        _ => File::create(path),
    }
}

struct Sink {
    settings: LogSettings,
    hostname: String,
    file: Option<File>,
}

impl Sink {
    fn open(all: &Settings) -> Self {
        let settings = &all.log;
        let full_name = nix::unistd::gethostname().unwrap_or_default();
        let full_name = full_name.display().to_string();
        let hostname = full_name.split('.').next().unwrap_or_default().to_owned();
        let path = (settings.file.as_ref())
            .filter(|_| settings.level >= LogLevel::Warn)
            .map(|pattern| expand(pattern, &hostname, std::process::id()));
        let mut sink = Self {
            settings: settings.clone(),
            hostname,
            file: None,
        };
        if let Some(path) = path {
            match create_log(&path, &all.inputs()) {
                Ok(file) => sink.file = Some(file),
                Err(cause) => {
                    let path = printable(path.display());
                    let text = format!("NCCL_DEBUG_FILE={path}: {cause}; using standard output");
                    sink.write(&sink.line("WARN", &text));
                }
            }
        }
        if settings.level >= LogLevel::Version {
            sink.write(concat!("OXCCL version ", env!("CARGO_PKG_VERSION"), "\n"));
        }
        sink
    }

    fn max_level(&self) -> LevelFilter {
        match self.settings.level {
            LogLevel::Quiet | LogLevel::Version | LogLevel::Warn => LevelFilter::Warn,
            LogLevel::Info => LevelFilter::Info,
            LogLevel::Trace => LevelFilter::Trace,
        }
    }

    fn wants(&self, metadata: &Metadata<'_>) -> bool {
        let mut path = metadata.target().split("::");
        let is_ours = path.next().is_some_and(|name| name.starts_with("oxccl"));
        let is_warning = metadata.level() <= Level::Warn;
        is_ours
            && metadata.level() <= self.max_level()
            && (is_warning || self.settings.shows(path.next().unwrap_or_default()))
    }

    fn log(&self, record: &Record<'_>) {
        if !self.wants(record.metadata()) {
            return;
        }
        let level = match record.level() {
            Level::Error | Level::Warn => "WARN",
            Level::Info => "INFO",
            Level::Debug | Level::Trace => "TRACE",
        };
        let line = self.line(level, record.args());
        if self.settings.level < LogLevel::Warn {
            let _ = io::stderr().write_all(line.as_bytes());
        } else {
            self.write(&line);
        }
    }

    fn line(&self, level: &str, text: &dyn Display) -> String {
        format!(
            "{}:{}:{} [{}] OXCCL {level} {text}\n",
            self.hostname,
            std::process::id(),
            nix::unistd::gettid(),
            current_device().unwrap_or(-1),
        )
    }

    /// One write per line keeps threads' lines whole. A log that fails must not fail a call.
    fn write(&self, line: &str) {
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stdout().write_all(line.as_bytes()),
        };
    }
}

fn expand(pattern: &Path, hostname: &str, pid: u32) -> PathBuf {
    let mut path = Vec::new();
    let mut bytes = pattern.as_os_str().as_bytes().iter().copied();
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            path.push(byte);
            continue;
        }
        match bytes.next() {
            Some(b'h') => path.extend(hostname.bytes()),
            Some(b'p') => path.extend(pid.to_string().bytes()),
            Some(b'%') | None => path.push(b'%'),
            Some(other) => path.extend([b'%', other]),
        }
    }
    OsString::from_vec(path).into()
}

/// The GPU whose context is current on this thread.
fn current_device() -> Option<i32> {
    // SAFETY: this only tries to load the CUDA driver.
    static HAS_DRIVER: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    if !*HAS_DRIVER {
        return None;
    }
    let mut device = 0;
    // SAFETY: the driver is there, and the call writes one integer or returns an error.
    let result = unsafe { sys::cuCtxGetDevice(&mut device) };
    result.result().ok().map(|()| device)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that a fixed set of records leaves in the log file, after the version.
    fn logged(level: &str, subsystems: &str) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let pairs = [
            ("NCCL_DEBUG", level),
            ("NCCL_DEBUG_SUBSYS", subsystems),
            ("NCCL_DEBUG_FILE", path.to_str().unwrap()),
        ];
        let sink = Sink::open(&Settings::from_pairs(pairs).unwrap());
        for (level, target) in [
            (Level::Warn, "oxccl::tuning"),
            (Level::Warn, "other_crate"),
            (Level::Info, "oxccl::init"),
            (Level::Info, "oxccl::tuning"),
            (Level::Debug, "oxccl_kernels::cache"),
        ] {
            let mut record = Record::builder();
            record.level(level).target(target);
            sink.log(&record.args(format_args!("{target}")).build());
        }
        let text = std::fs::read_to_string(path).unwrap();
        assert!(text.starts_with("OXCCL version "), "{text}");
        let thread = nix::unistd::gettid();
        let prefix = format!(
            "{}:{}:{thread} [-1] OXCCL ",
            sink.hostname,
            std::process::id()
        );
        let lines = text.lines().skip(1);
        lines
            .map(|line| line.strip_prefix(&prefix).expect(line).to_owned())
            .collect()
    }

    #[test]
    fn level_and_subsystems_filter_all_but_warnings() {
        let [warning, init, tuning, cache] = [
            "WARN oxccl::tuning",
            "INFO oxccl::init",
            "INFO oxccl::tuning",
            "TRACE oxccl_kernels::cache",
        ];
        assert_eq!(logged("WARN", "ALL"), [warning]);
        assert_eq!(logged("info", ""), [warning, init]);
        assert_eq!(logged("INFO", "tuning"), [warning, tuning]);
        assert_eq!(logged("INFO", "^INIT"), [warning, tuning]);
        assert_eq!(logged("TRACE", "^ALL"), [warning]);
        assert_eq!(logged("TRACE", "ALL"), [warning, init, tuning, cache]);
    }

    #[test]
    fn warnings_pass_with_no_variable_set() {
        let sink = Sink::open(&Settings::default());
        let wants = |level| sink.wants(&Metadata::builder().level(level).target("oxccl").build());
        assert!(wants(Level::Warn));
        assert!(!wants(Level::Info));
    }

    #[test]
    fn the_log_replaces_an_old_log_but_no_schedule() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (before, after) in [
            ("OXCCL version", ""),
            ("\u{feff}\n<algo/>", "\u{feff}\n<algo/>"),
        ] {
            std::fs::write(&file, before).unwrap();
            assert_eq!(create_log(file.path(), &[]).is_ok(), after.is_empty());
            assert_eq!(std::fs::read_to_string(&file).unwrap(), after);
        }
    }

    #[test]
    fn the_file_name_takes_host_and_process() {
        let path = expand("logs/%h.%p.%%p.%x%".as_ref(), "node", 7);
        assert_eq!(path, Path::new("logs/node.7.%p.%x%"));
    }
}
