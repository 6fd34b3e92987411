//! Compiles CUDA source with NVRTC, which is loaded when first needed.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;
use libloading::Library;

use super::listing::LISTING_TITLE;
use super::{cache, search};
use crate::Error;

/// Where to find NVRTC and to keep its output.
#[derive(Clone, Debug)]
pub struct Compiler {
    /// NVRTC's library, if it is not to be searched for.
    pub library: Option<PathBuf>,
    /// CUDA toolkits and Python environments. They are searched after the loader's path, and after
    /// the wheels beside a PyTorch that the process has loaded.
    pub toolkits: Vec<PathBuf>,
    /// The cubin cache.
    pub cache: Option<PathBuf>,
}

impl Compiler {
    /// Machine code for architecture `sm`, such as 90.
    pub fn cubin(&self, source: &str, sm: u32) -> Result<Vec<u8>, Error> {
        let (major, minor) = self.load()?;
        let code = source
            .split_once(LISTING_TITLE)
            .map_or(source, |(code, _)| code);
        let key = blake3::hash(format!("nvrtc {major}.{minor} sm_{sm}\n{code}").as_bytes());
        if let Some(cubin) = self
            .cache
            .as_deref()
            .and_then(|folder| cache::read(folder, &key))
        {
            return Ok(cubin);
        }
        let started = std::time::Instant::now();
        let program = Program::compile(source, &format!("sm_{sm}"), None)?;
        let cubin = program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?;
        let elapsed = started.elapsed();
        log::info!(target: "oxccl::init", "NVRTC {major}.{minor} compiled a kernel for sm_{sm} in {elapsed:.2?}");
        if let Some(folder) = &self.cache {
            cache::keep(folder, &key, &cubin);
        }
        Ok(cubin)
    }

    /// As [`Self::cubin`], but slow code is better than none: ptxas's optimiser can run out of
    /// predicate registers on valid source.
    pub fn cubin_to_run(&self, source: &str, sm: u32) -> Result<Vec<u8>, Error> {
        const OUT_OF_REGISTERS: &str = "C7600";
        match self.cubin(source, sm) {
            Err(Error::Compile(log)) if log.contains(OUT_OF_REGISTERS) => {
                log::warn!(target: "oxccl::init", "NVRTC could not optimise a kernel (ptxas {OUT_OF_REGISTERS}), so its calls will be slow");
                let program = Program::compile(source, &format!("sm_{sm}"), Some("-Xptxas=-O0"))?;
                Ok(program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?)
            }
            outcome => outcome,
        }
    }

    /// PTX for architecture `sm`.
    pub fn ptx(&self, source: &str, sm: u32) -> Result<String, Error> {
        self.load()?;
        let program = Program::compile(source, &format!("compute_{sm}"), None)?;
        Ok(text(
            &program.output(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)?,
        ))
    }

    /// Loads NVRTC once for the process, and returns its version.
    pub fn load(&self) -> Result<(i32, i32), Error> {
        static VERSION: Mutex<Option<(i32, i32)>> = Mutex::new(None);
        let mut version = oxccl_transports::lock(&VERSION);
        if let Some(version) = *version {
            return Ok(version);
        }
        let folders = match &self.library {
            Some(path) => path.parent().map(Path::to_owned).into_iter().collect(),
            None => search::folders(&self.toolkits),
        };
        // cudarc asks the loader by name, which finds a library that is already open.
        match &self.library {
            Some(path) => {
                keep_open(path).map_err(|reason| Error::BadNvrtc(path.clone(), reason))?
            }
            None => {
                let names = ["libnvrtc.so.13", "libnvrtc.so.12"];
                let folders = [Path::new("")]
                    .into_iter()
                    .chain(folders.iter().map(PathBuf::as_path));
                let mut paths = folders.flat_map(|folder| names.map(|name| folder.join(name)));
                paths.find(|path| keep_open(path).is_ok());
            }
        }
        // SAFETY: this only loads NVIDIA's library, whose initialisers are sound.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoNvrtc);
        }
        if let Some(path) = &self.library
            && !is_in_use(path)
        {
            let reason = "another NVRTC on the loader's path takes its place".into();
            return Err(Error::BadNvrtc(path.clone(), reason));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        if major < 12 {
            return Err(Error::NoNvrtc);
        }
        // NVRTC opens this by name. If it is not here, compiling says so.
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        (folders.iter()).find(|folder| keep_open(&folder.join(&builtins)).is_ok());
        Ok(*version.insert((major, minor)))
    }
}

fn keep_open(path: &Path) -> Result<(), String> {
    // SAFETY: the path is NVRTC's, by its name or on the user's word.
    let library = unsafe { Library::new(path) }.map_err(|error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    })?;
    std::mem::forget(library);
    Ok(())
}

/// Whether cudarc, which has its own order of names to try, has opened the library at `path`.
fn is_in_use(path: &Path) -> bool {
    // SAFETY: both libraries are open already, and the symbol is only compared.
    let address = |library: &Library| unsafe {
        library
            .get::<*const ()>(b"nvrtcVersion")
            .ok()
            .map(|symbol| *symbol)
    };
    // SAFETY: as above.
    unsafe { Library::new(path).is_ok_and(|named| address(&named) == address(sys::culib())) }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

struct Program {
    handle: sys::nvrtcProgram,
    _source: CString,
}

impl Program {
    fn compile(source: &str, architecture: &str, option: Option<&str>) -> Result<Self, Error> {
        let source = CString::new(source).map_err(|error| Error::Compile(error.to_string()))?;
        let program = Self {
            handle: result::create_program(&source, Some(c"oxccl.cu"))?,
            _source: source,
        };
        let target = format!("--gpu-architecture={architecture}");
        let mut options = vec![target.as_str(), "--std=c++17", "--disable-warnings"];
        options.extend(option);
        // SAFETY: the program is alive.
        if let Err(error) = unsafe { result::compile_program(program.handle, &options) } {
            let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
            return Err(Error::Compile(format!(
                "{:?} for {architecture}\n{}",
                error.0,
                text(&log)
            )));
        }
        Ok(program)
    }

    fn output(
        &self,
        length_of: unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult,
        copy_to: unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult,
    ) -> Result<Vec<u8>, NvrtcError> {
        let mut length = 0;
        // SAFETY: the program is alive, and the buffer has the length that NVRTC asks for.
        unsafe {
            length_of(self.handle, &mut length).result()?;
            let mut bytes = vec![0u8; length];
            copy_to(self.handle, bytes.as_mut_ptr().cast()).result()?;
            Ok(bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours and is not used again.
        let _ = unsafe { result::destroy_program(self.handle) };
    }
}

impl From<NvrtcError> for Error {
    fn from(error: NvrtcError) -> Self {
        Self::Compile(format!("{:?}", error.0))
    }
}
