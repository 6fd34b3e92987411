//! Stock NCCL's C interface, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, ptr};

use anyhow::{Context, Result, anyhow, bail};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nix::libc;
use oxccl::algorithms::printable;
use oxccl::cudarc::driver::sys::CUstream;

const FILE_NAME: &str = "libnccl.so.2";

pub const HOW_TO_GET: &str =
    "get one with `pip install -U nvidia-nccl-cu13`, or name one with --nccl PATH";

pub type Comm = *mut c_void;
/// `ncclResult_t`; 0 is success.
pub type Code = c_int;

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// Input, output, count and type, then what the call adds, then communicator and stream.
/// Device pointers are `u64`, which 64-bit Linux passes as it does pointers.
pub type Plain = unsafe extern "C" fn(u64, u64, usize, c_int, Comm, CUstream) -> Code;
pub type WithOne = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Code;
type WithTwo = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, c_int, Comm, CUstream) -> Code;
type PointToPoint = unsafe extern "C" fn(u64, usize, c_int, c_int, Comm, CUstream) -> Code;

/// The functions of `nccl.h`. Those that came after 2.12 are optional.
pub struct Api {
    pub path: PathBuf,
    /// Major x 10000 + minor x 100 + patch.
    pub version: c_int,
    error_string: unsafe extern "C" fn(Code) -> *const c_char,
    last_error: Option<unsafe extern "C" fn(Comm) -> *const c_char>,
    group_start: unsafe extern "C" fn() -> Code,
    group_end: unsafe extern "C" fn() -> Code,
    mem_alloc: Option<unsafe extern "C" fn(*mut u64, usize) -> Code>,
    pub init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Code,
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Code,
    pub init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> Code,
    pub async_error: unsafe extern "C" fn(Comm, *mut Code) -> Code,
    pub register: Option<unsafe extern "C" fn(Comm, u64, usize, *mut *mut c_void) -> Code>,
    pub register_window:
        Option<unsafe extern "C" fn(Comm, u64, usize, *mut *mut c_void, c_int) -> Code>,
    pub create_premul_sum: unsafe extern "C" fn(*mut c_int, *mut u64, c_int, c_int, Comm) -> Code,
    pub all_reduce: WithOne,
    pub reduce_scatter: WithOne,
    pub broadcast: WithOne,
    pub reduce: WithTwo,
    pub all_gather: Plain,
    pub all_to_all: Option<Plain>,
    pub gather: Option<WithOne>,
    pub scatter: Option<WithOne>,
    pub send: PointToPoint,
    pub recv: PointToPoint,
}

impl Api {
    /// Loads the library at or in `path`; without one, the loader's, or else a pip wheel's.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        Self::search(path)
            .map_err(|error| printable(format!("{error:#}")))
            .map_err(|error| anyhow!("compare needs stock NCCL: {error}; {HOW_TO_GET}"))
    }

    /// As [`Self::find`], with no advice in the error.
    pub fn search(path: Option<&Path>) -> Result<Self> {
        match path {
            Some(path) => Self::load(&Self::file_at(path)),
            None => Self::load(Path::new(FILE_NAME)).or_else(|error| match wheel() {
                Some(file) => Self::load(&file),
                None => {
                    Err(error.context("python3 has no NCCL wheel, and the loader has no library"))
                }
            }),
        }
    }

    /// The library's file, which is `path` or lies in it.
    pub fn file_at(path: &Path) -> PathBuf {
        match path.is_dir() {
            true => path.join(FILE_NAME),
            // The loader would search for a bare name.
            false => Path::new(".").join(path),
        }
    }

    fn load(path: &Path) -> Result<Self> {
        // SAFETY: the user vouches for the file being NCCL, whose header gives these types.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?;
            if is_ours(&library) {
                bail!("{} is oxccl's own library", path.display());
            }
            // The library is never unloaded, since its threads outlive any owner.
            let library = &*Box::leak(Box::new(library));
            let get_version: unsafe extern "C" fn(*mut c_int) -> Code =
                symbol(library, "ncclGetVersion")?;
            let mut version = 0;
            get_version(&mut version);
            Ok(Self {
                path: file_of(get_version as *const c_void).unwrap_or_else(|| path.into()),
                version,
                error_string: symbol(library, "ncclGetErrorString")?,
                last_error: symbol(library, "ncclGetLastError").ok(),
                group_start: symbol(library, "ncclGroupStart")?,
                group_end: symbol(library, "ncclGroupEnd")?,
                mem_alloc: symbol(library, "ncclMemAlloc").ok(),
                init_all: symbol(library, "ncclCommInitAll")?,
                get_unique_id: symbol(library, "ncclGetUniqueId")?,
                init_rank: symbol(library, "ncclCommInitRank")?,
                async_error: symbol(library, "ncclCommGetAsyncError")?,
                register: symbol(library, "ncclCommRegister").ok(),
                register_window: symbol(library, "ncclCommWindowRegister").ok(),
                create_premul_sum: symbol(library, "ncclRedOpCreatePreMulSum")?,
                all_reduce: symbol(library, "ncclAllReduce")?,
                reduce_scatter: symbol(library, "ncclReduceScatter")?,
                broadcast: symbol(library, "ncclBroadcast")?,
                reduce: symbol(library, "ncclReduce")?,
                all_gather: symbol(library, "ncclAllGather")?,
                all_to_all: symbol(library, "ncclAlltoAll").ok(),
                gather: symbol(library, "ncclGather").ok(),
                scatter: symbol(library, "ncclScatter").ok(),
                send: symbol(library, "ncclSend")?,
                recv: symbol(library, "ncclRecv")?,
            })
        }
    }

    pub fn version_text(&self) -> String {
        let version = self.version;
        format!(
            "{}.{}.{}",
            version / 10000,
            version / 100 % 100,
            version % 100
        )
    }

    /// An optional function, or an error that names it.
    pub fn need<F>(&self, function: Option<F>, name: &str) -> Result<F> {
        function.with_context(|| format!("NCCL {} has no {name}", self.version_text()))
    }

    /// Turns a result code into NCCL's own words.
    pub fn check(&self, code: Code) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both functions return strings that the library keeps.
        let (kind, detail) = unsafe {
            let detail = self
                .last_error
                .map(|last| CStr::from_ptr(last(ptr::null_mut())));
            (
                CStr::from_ptr((self.error_string)(code)),
                detail.unwrap_or_default(),
            )
        };
        let (kind, detail) = (kind.to_string_lossy(), detail.to_string_lossy());
        bail!("{}", format!("NCCL reports {kind}. {detail}").trim_end())
    }

    /// Makes calls in one group, which ends even if one of them fails.
    pub fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: takes no arguments, and is paired with the end below.
        self.check(unsafe { (self.group_start)() })?;
        let outcome = calls();
        // SAFETY: ends the group opened above.
        let ended = unsafe { (self.group_end)() };
        outcome.and_then(|()| self.check(ended))
    }

    /// Memory on the current GPU that can be registered.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mem_alloc = self.need(self.mem_alloc, "ncclMemAlloc")?;
        let mut address = 0;
        // SAFETY: it writes one pointer.
        self.check(unsafe { mem_alloc(&mut address, bytes) })?;
        Ok(address)
    }
}

/// Whether a library is oxccl's, since stock NCCL has the same file name.
pub fn is_ours(library: &Library) -> bool {
    // SAFETY: the symbol is not used.
    unsafe { library.get::<*const ()>(b"ncclOxcclVersion") }.is_ok()
}

/// # Safety
/// `F` must be the symbol's type.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    Ok(*unsafe { library.get::<F>(name) }?)
}

/// The file that a function was loaded from.
fn file_of(function: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` fills `info`, with a name that lives as long as the library.
    let name = unsafe {
        let found = libc::dladdr(function, info.as_mut_ptr()) != 0;
        found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
    };
    fs::canonicalize(name.to_str().ok()?).ok()
}

/// The library in the NCCL wheel that `python3` would import.
fn wheel() -> Option<PathBuf> {
    let script = "import nvidia.nccl as wheel; print(*wheel.__path__, sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).output().ok()?;
    let folders = String::from_utf8(output.stdout).ok()?;
    let mut files = folders
        .lines()
        .map(|folder| Path::new(folder).join("lib").join(FILE_NAME));
    files.find(|file| file.exists())
}
