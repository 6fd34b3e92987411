//! Plugs a rank's process into the test wire, which `tests/wire/README.md` describes.

use std::env;
use std::ffi::c_int;
use std::sync::Once;

use libloading::Library;
use oxccl::Settings;

use crate::local_settings;
use crate::processes::WIRE_FILE;

/// The two ways into the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// The stand-in for libibverbs.
    Verbs,
    /// The NCCL network plugin.
    Plugin,
}

/// What has become of a device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum Condition {
    /// It works.
    Up,
    /// No packet gets through, and no event says so.
    Cut,
    /// Its port is down.
    Down,
    /// Its newest queue pair has failed, without a completion.
    QueueFatal,
    /// It has failed, without a completion.
    DeviceFatal,
}

impl Interface {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Verbs, Self::Plugin];

    /// The kind of link that it gives.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Plugin => "plugin",
        }
    }

    fn path(self) -> String {
        let folder = env::var("OXCCL_TEST_WIRE").expect("OXCCL_TEST_WIRE must name the built wire");
        match self {
            Self::Verbs => format!("{folder}/libibverbs.so.1"),
            Self::Plugin => format!("{folder}/libnccl-net-wire.so"),
        }
    }

    /// The library is never unloaded. So the loader then gives the stand-in to whoever asks for `libibverbs.so.1`.
    fn load(self) -> Library {
        // SAFETY: the library has no initialisers.
        unsafe { Library::new(self.path()) }.unwrap()
    }

    /// # Safety
    ///
    /// `F` must be the type of the function.
    unsafe fn function<F: Copy>(self, name: &str) -> F {
        let library = self.load();
        // SAFETY: the library stays loaded, and the caller vouches for the type.
        *unsafe { library.get(name) }.unwrap()
    }

    /// Settings for a rank on `node` with which nothing but the wire will do. The first call in a
    /// process gives it its place on the wire, and `devices` in the syntax of `WIRE_DEVICES`.
    pub fn settings(self, node: usize, devices: &str) -> Settings {
        static PLACED: Once = Once::new();
        assert!(
            env::var_os(WIRE_FILE).is_some(),
            "only a rank's process has a wire"
        );
        // SAFETY: a rank's process runs one test, and oxccl's threads do not read the environment.
        PLACED.call_once(|| unsafe {
            env::set_var("WIRE_NODE", node.to_string());
            env::set_var("WIRE_DEVICES", devices);
        });
        self.load();
        let mut settings = local_settings();
        settings.host_id = Some(node.to_string());
        let base = crate::base_settings();
        (settings.nvrtc, settings.cache_dir) = (base.nvrtc, base.cache_dir);
        match self {
            Self::Verbs => (settings.network, settings.verbs.enabled) = (Some("IB".into()), true),
            Self::Plugin => {
                (settings.network, settings.network_plugins) =
                    (Some("Wire".into()), Some(self.path()));
            }
        }
        settings
    }

    /// Changes a device of this process's node.
    pub fn set_condition(self, device: c_int, condition: Condition) {
        // SAFETY: this is the signature in fabric.c.
        let set: extern "C" fn(c_int, Condition) = unsafe { self.function("wire_set_condition") };
        set(device, condition);
    }

    /// What all processes have sent through a device of this process's node.
    pub fn bytes_sent(self, device: c_int) -> u64 {
        // SAFETY: this is the signature in fabric.c.
        let count: extern "C" fn(c_int) -> u64 = unsafe { self.function("wire_bytes_sent") };
        count(device)
    }

    /// What this process alone has sent through it, by this interface.
    pub fn own_bytes_sent(self, device: c_int) -> u64 {
        // SAFETY: this is the signature in queue.c.
        let count: extern "C" fn(c_int) -> u64 = unsafe { self.function("wire_own_bytes_sent") };
        count(device)
    }

    /// What this process has moved to and from GPU memory through this interface.
    pub fn gpu_bytes(self) -> u64 {
        // SAFETY: this is the signature in memory.c.
        let count: extern "C" fn() -> u64 = unsafe { self.function("wire_gpu_bytes") };
        count()
    }
}
