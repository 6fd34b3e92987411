//! Finding a plugin's library and its table of functions, and calling those.

use std::ffi::{CStr, c_char};
use std::ops::RangeInclusive;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::abi::Status;
use super::logger;

/// Calls the function at a place of a [`Table`]. The arguments' types make its signature.
macro_rules! call {
    ($table:expr, $function:expr; $($argument:expr),*) => {
        $table.call($function as usize, &$function, |address| {
            type Status = super::abi::Status;
            let function: unsafe extern "C" fn($(call!(@type $argument)),*) -> Status =
                std::mem::transmute::<usize, _>(address);
            function($($argument),*)
        })
    };
    (@type $argument:expr) => { _ };
}
pub(super) use call;

/// Why there is no plugin of some name.
pub(super) enum LoadError {
    /// The loader finds none of the plugin's file names.
    Absent(String),
    Unusable(String),
}

/// What a plugin exports for one version of an ABI: its name, and then its functions.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub address: usize,
    pub version: u32,
}

/// A name is tried as it is and, unless it is a path or a library's name, as a suffix.
fn file_names(kind: &str, name: &str) -> Vec<String> {
    let is_whole = name.contains('/') || (name.starts_with("lib") && name.ends_with(".so"));
    let suffixed = (!is_whole).then(|| format!("libnccl-{}-{name}.so", kind.to_lowercase()));
    [name.to_owned()].into_iter().chain(suffixed).collect()
}

fn open_library(kind: &str, name: &str) -> Result<Library, LoadError> {
    let files = file_names(kind, name);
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
pub(super) unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

impl Table {
    /// The latest of `versions` that plugin `name` exports. Its `kind` is `Net` or `Tuner`.
    pub fn load(kind: &str, name: &str, versions: RangeInclusive<u32>) -> Result<Self, LoadError> {
        // The library stays loaded, since its threads may run until the process ends.
        let library = std::mem::ManuallyDrop::new(open_library(kind, name)?);
        let symbol = |version| format!("nccl{kind}Plugin_v{version}");
        let find = |version| {
            // SAFETY: only the symbol's address is taken.
            let address = *unsafe { library.get::<usize>(&*symbol(version)) }.ok()?;
            Some(Self { address, version })
        };
        let (first, last) = (symbol(*versions.start()), *versions.end());
        (versions.rev().find_map(find))
            .ok_or_else(|| LoadError::Unusable(format!("it has no {first} to v{last}")))
    }

    /// A plugin that wraps others fills in its table as it starts, so nothing of it is copied.
    ///
    /// # Safety
    ///
    /// The table's version must have this place.
    unsafe fn entry(self, place: usize) -> usize {
        // SAFETY: the caller's promise, and the library stays loaded.
        unsafe { (self.address as *const usize).add(place).read() }
    }

    pub fn name(self) -> String {
        // SAFETY: every table starts with its name, which is null or a C string.
        unsafe { text(self.entry(0) as _) }
    }

    /// Gives `call` the address of the function at `place`, and puts a failure into words.
    ///
    /// # Safety
    ///
    /// The table's version must have this place.
    pub unsafe fn call(
        self,
        place: usize,
        name: &dyn std::fmt::Debug,
        call: impl FnOnce(usize) -> Status,
    ) -> Result<(), String> {
        // SAFETY: the caller's promise.
        let address @ 1.. = (unsafe { self.entry(place) }) else {
            return Err(format!("plugin {} has no {name:?}", self.name()));
        };
        let (status, warning) = (call(address), logger::take_warning());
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
            "{name:?} of plugin {} has failed with {meaning}{}",
            self.name(),
            words.unwrap_or_default()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_is_also_a_suffix() {
        assert_eq!(file_names("Net", "ofi"), ["ofi", "libnccl-net-ofi.so"]);
        for whole in ["libofi.so", "/opt/ofi", "./ofi.so.1"] {
            assert_eq!(file_names("Net", whole), [whole]);
        }
    }
}
