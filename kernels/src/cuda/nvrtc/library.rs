//! One NVRTC library. A process may need two releases, and cudarc can open only one.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::Error;

type Status = c_int;
type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status;

/// What NVRTC makes, for an architecture such as 90. The greater is the better for a GPU that runs both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Code {
    Ptx(u32),
    Cubin(u32),
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ptx(sm) => write!(f, "compute_{sm}"),
            Self::Cubin(sm) => write!(f, "sm_{sm}"),
        }
    }
}

/// The functions that give the length of one of a program's outputs, and that copy it.
#[derive(Clone, Copy)]
struct Output(
    unsafe extern "C" fn(Program, *mut usize) -> Status,
    unsafe extern "C" fn(Program, *mut u8) -> Status,
);

/// A loaded NVRTC library, which is never unloaded.
#[derive(Clone)]
pub(super) struct Nvrtc {
    pub(super) path: PathBuf,
    pub(super) version: (i32, i32),
    /// The architectures that it compiles for, such as 90, in ascending order.
    pub(super) architectures: Vec<u32>,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    create: Create,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    log: Output,
    cubin: Output,
    ptx: Output,
}

fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the path is NVRTC's, by its name or on the user's word.
    let library = unsafe { Library::new(path) }.map_err(|error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// The file that the loader took `address` from.
fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the struct is plain pointers, and the name lives as long as its library.
    unsafe {
        let mut info: nix::libc::Dl_info = std::mem::zeroed();
        (nix::libc::dladdr(address, &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Nvrtc {
    /// Loads the NVRTC at `path`. Its library of built-ins lies beside it, on the loader's path or in one of `folders`.
    pub(super) fn open(path: &Path, folders: &[PathBuf]) -> Result<Self, String> {
        let library = load(path)?;
        macro_rules! function {
            ($name:literal) => {
                *library.get($name).or(Err(concat!("it lacks ", $name)))?
            };
        }
        // SAFETY: each type is as `nvrtc.h` declares it, and each output has the room that it asks for.
        let nvrtc = unsafe {
            let version: unsafe extern "C" fn(*mut i32, *mut i32) -> Status =
                function!("nvrtcVersion");
            let (mut major, mut minor, mut length) = (0, 0, 0);
            if version(&mut major, &mut minor) != 0 || major < 12 {
                return Err(format!(
                    "it is {major}.{minor}, and oxccl needs 12 or later"
                ));
            }
            type Fill = unsafe extern "C" fn(*mut u32) -> Status;
            let (count, list): (Fill, Fill) = (
                function!("nvrtcGetNumSupportedArchs"),
                function!("nvrtcGetSupportedArchs"),
            );
            count(&mut length);
            let mut architectures = vec![0; length as usize];
            if length == 0 || list(architectures.as_mut_ptr()) != 0 {
                return Err("it lists no architecture".into());
            }
            Self {
                path: file_of(version as *const c_void).unwrap_or(path.into()),
                version: (major, minor),
                architectures,
                describe: function!("nvrtcGetErrorString"),
                create: function!("nvrtcCreateProgram"),
                compile: function!("nvrtcCompileProgram"),
                destroy: function!("nvrtcDestroyProgram"),
                log: Output(
                    function!("nvrtcGetProgramLogSize"),
                    function!("nvrtcGetProgramLog"),
                ),
                cubin: Output(function!("nvrtcGetCUBINSize"), function!("nvrtcGetCUBIN")),
                ptx: Output(function!("nvrtcGetPTXSize"), function!("nvrtcGetPTX")),
            }
        };
        // NVRTC opens this by name, which finds a library that is open. If none is, compiling says so.
        let builtins = format!(
            "libnvrtc-builtins.so.{}.{}",
            nvrtc.version.0, nvrtc.version.1
        );
        let mut folders =
            (nvrtc.path.parent().into_iter()).chain(folders.iter().map(PathBuf::as_path));
        folders.find(|folder| load(&folder.join(&builtins)).is_ok());
        Ok(nvrtc)
    }

    /// Compiles `source` to a cubin, or to PTX that ends with a NUL.
    pub(super) fn compile(
        &self,
        source: &str,
        code: Code,
        option: Option<&str>,
    ) -> Result<Vec<u8>, Error> {
        let terminated =
            |text: &str| CString::new(text).map_err(|error| Error::Compile(error.to_string()));
        let architecture = format!("--gpu-architecture={code}");
        let options = [architecture.as_str(), "--std=c++17", "--disable-warnings"];
        // oxccl has its own cache. A hit in NVRTC's would leave NVRTC's set-up, and so its exit
        // handlers, to a background compile, which an exit would then crash.
        let no_cache = (self.version >= (12, 9)).then_some("--no-cache");
        let options = (options.into_iter().chain(no_cache).chain(option)).map(terminated);
        let (source, options) = (terminated(source)?, options.collect::<Result<Vec<_>, _>>()?);
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, which is used only between its creation and its end.
        let outcome = unsafe {
            let name = c"oxccl.cu".as_ptr();
            let created = (self.create)(&mut program, source.as_ptr(), name, 0, null(), null());
            self.check(created).map_err(Error::Compile)?;
            let compiled = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let outcome = match (self.check(compiled), code) {
                (Ok(()), Code::Cubin(_)) => self.read(program, self.cubin),
                (Ok(()), Code::Ptx(_)) => self.read(program, self.ptx),
                (Err(error), _) => {
                    let log = self.read(program, self.log).unwrap_or_default();
                    Err(format!("{error} for {code}\n{}", text(&log)))
                }
            };
            (self.destroy)(&mut program);
            outcome
        };
        outcome.map_err(Error::Compile)
    }

    /// # Safety
    ///
    /// The program must be alive.
    unsafe fn read(&self, program: Program, output: Output) -> Result<Vec<u8>, String> {
        let mut length = 0;
        // SAFETY: the caller's promise, and the buffer has the length that NVRTC asks for.
        unsafe {
            self.check(output.0(program, &mut length))?;
            let mut bytes = vec![0; length];
            self.check(output.1(program, bytes.as_mut_ptr()))
                .map(|()| bytes)
        }
    }

    fn check(&self, status: Status) -> Result<(), String> {
        match status {
            0 => Ok(()),
            // SAFETY: NVRTC has a static string for any number.
            _ => Err(text(
                unsafe { CStr::from_ptr((self.describe)(status)) }.to_bytes(),
            )),
        }
    }
}
