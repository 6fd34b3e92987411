//! Finding a plugin's library, starting it, and asking for its devices.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::abi::{self, FunctionTable, Status};
use super::logger;
use crate::lock;
use crate::memory::cuda::Current;

/// The versions of the ABI that NCCL loads.
const NCCLS_VERSIONS: RangeInclusive<u32> = 6..=12;

/// Calls a function of a plugin's table, through [`Plugin::call`].
macro_rules! call {
    ($plugin:expr, $name:ident($($argument:expr),*)) => {
        $plugin.call(stringify!($name), $plugin.table.$name, |function| function($($argument),*))
    };
}
pub(super) use call;

/// Why there is no plugin of some name.
pub(super) enum LoadError {
    /// The loader finds none of the plugin's file names.
    Absent(String),
    Unusable(String),
}

/// A started plugin, as one rank calls it.
#[derive(Clone)]
pub(super) struct Plugin {
    pub name: Arc<str>,
    pub table: FunctionTable,
    /// Plugins take the calling thread's GPU for the rank's.
    context: Option<Arc<CudaContext>>,
}

pub(super) struct Device {
    pub index: c_int,
    pub name: String,
    pub pci_path: PathBuf,
    pub memories: c_int,
    pub megabits: c_int,
    pub needs_nccl_kernels: bool,
}

/// A name is tried as it is and, unless it is a path or a library's name, as a suffix.
fn file_names(name: &str) -> Vec<String> {
    let is_whole = name.contains('/') || (name.starts_with("lib") && name.ends_with(".so"));
    let suffixed = (!is_whole).then(|| format!("libnccl-net-{name}.so"));
    [name.to_owned()].into_iter().chain(suffixed).collect()
}

fn open_library(name: &str) -> Result<Library, LoadError> {
    let files = file_names(name);
    let mut failure = LoadError::Absent(format!("found no {}", files.join(" or ")));
    for file in &files {
        // SAFETY: whoever installs or names a plugin vouches for its initialisers.
        match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(library),
            Err(error) => {
                let words = std::error::Error::source(&error).unwrap_or(&error);
                let words = words.to_string();
                // A library that the plugin needs is reported in the same words, under its own name.
                if !words.starts_with(&format!("{file}: cannot open shared object file")) {
                    failure = LoadError::Unusable(words);
                }
            }
        }
    }
    Err(failure)
}

/// # Safety
///
/// `start` must be null or a C string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether NCCL would find a network called `network` in library `name`, while oxccl would not. Some
/// plugins lack version 7, and some put the version into their name.
pub(super) fn has_only_for_nccl(name: &str, network: &str) -> bool {
    let Ok(library) = open_library(name) else {
        return false;
    };
    let is_called_so = |symbol: &str| {
        // SAFETY: every version's table starts with its name, which is null or a C string.
        let name = unsafe {
            library
                .get::<*const *const c_char>(symbol)
                .map(|it| text(**it))
        };
        name.is_ok_and(|name| name.eq_ignore_ascii_case(network))
    };
    let mut symbols = NCCLS_VERSIONS.map(|version| format!("ncclNetPlugin_v{version}"));
    let found = !is_called_so(abi::SYMBOL) && symbols.any(|symbol| is_called_so(&symbol));
    // The library stays loaded, since its initialisers may have started threads.
    std::mem::forget(library);
    found
}

impl Plugin {
    pub fn load(name: &str, context: Option<&Arc<CudaContext>>) -> Result<Self, LoadError> {
        /// A version 7 plugin is started once in a process, and cannot be stopped.
        static STARTS: Mutex<BTreeMap<usize, Result<(), String>>> = Mutex::new(BTreeMap::new());

        let library = open_library(name)?;
        // SAFETY: the ABI gives the symbol this type.
        let address =
            unsafe { library.get::<*const FunctionTable>(abi::SYMBOL) }.map(|symbol| *symbol);
        let address = address.map_err(|_| {
            let symbol = abi::SYMBOL;
            LoadError::Unusable(format!(
                "it has no {symbol}, the only ABI that oxccl speaks"
            ))
        })?;
        // The library stays loaded, since its threads may run until the process ends.
        std::mem::forget(library);
        // SAFETY: the library stays loaded, and the name is a C string.
        let (table, name) = unsafe { (*address, text((*address).name).into()) };
        let mut plugin = Self {
            name,
            table,
            context: context.cloned(),
        };
        // SAFETY: the logger is a function, which is never gone.
        let start = || unsafe { call!(plugin, init(logger::logger())) };
        let outcome = (lock(&STARTS).entry(address as usize).or_insert_with(start)).clone();
        outcome.map_err(LoadError::Unusable)?;
        // SAFETY: as above. A plugin that wraps others fills in its table as it starts.
        (plugin.table, plugin.name) = unsafe { (*address, text((*address).name).into()) };
        Ok(plugin)
    }

    /// Has `call` call `function`, which the ABI knows as `name`, and puts a failure into words.
    pub fn call<F>(
        &self,
        name: &str,
        function: Option<F>,
        call: impl FnOnce(F) -> Status,
    ) -> Result<(), String> {
        let plugin = &self.name;
        let function = function.ok_or_else(|| format!("plugin {plugin} has no {name}"))?;
        let current = self.context.as_deref().map(Current::enter).transpose();
        let _current = current.map_err(|error| error.to_string())?;
        let (status, warning) = (call(function), logger::take_warning());
        let meaning = match status {
            0 => return Ok(()),
            1 => "a CUDA error",
            2 => "a system error",
            4 => "an invalid argument",
            5 => "invalid usage",
            6 => "a remote error",
            _ => "an internal error",
        };
        let words = warning.map(|words| format!(": {words}"));
        Err(format!(
            "{name} of plugin {plugin} has failed with {meaning}{}",
            words.unwrap_or_default()
        ))
    }

    pub fn devices(&self) -> Result<Vec<Device>, String> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, devices(&mut count)) }?;
        (0..count).map(|index| self.device(index)).collect()
    }

    fn device(&self, index: c_int) -> Result<Device, String> {
        // SAFETY: zeros are valid numbers and pointers, the index is that of a device, and the
        // plugin leaves null or C strings behind.
        unsafe {
            let mut found: abi::Properties = std::mem::zeroed();
            call!(self, getProperties(index, &mut found))?;
            Ok(Device {
                index,
                name: text(found.name),
                pci_path: text(found.pci_path).into(),
                memories: found.memories,
                megabits: found.megabits,
                needs_nccl_kernels: found.offload != 0,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_is_also_a_suffix() {
        assert_eq!(file_names("ofi"), ["ofi", "libnccl-net-ofi.so"]);
        for whole in ["libofi.so", "/opt/ofi", "./ofi.so.1"] {
            assert_eq!(file_names(whole), [whole]);
        }
    }
}
