//! Compiles CUDA source with NVRTC, which is loaded when first needed. Any thread may compile.

mod cache;
mod library;
mod search;
mod target;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use oxccl_transports::cuda::driver_version;

use self::library::{Code, Nvrtc};
pub use self::target::Target;
use super::listing::LISTING_TITLE;
use crate::Error;

const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

/// Where to find NVRTC and to keep its output.
#[derive(Clone, Debug, PartialEq)]
pub struct Compiler {
    /// NVRTC's library. Others are searched for only if it does not suit a GPU or its driver.
    pub library: Option<PathBuf>,
    /// CUDA toolkits and Python environments. They are searched after the loader's path, and after
    /// the wheels beside a PyTorch that the process has loaded.
    pub toolkits: Vec<PathBuf>,
    /// The cubin cache.
    pub cache: Option<PathBuf>,
}

fn key(source: &str, target: &Target) -> blake3::Hash {
    let ((major, minor), architecture) = (target.nvrtc.version, target.code);
    let (code, _) = source.split_once(LISTING_TITLE).unwrap_or((source, ""));
    blake3::hash(format!("nvrtc {major}.{minor} {architecture}\n{code}").as_bytes())
}

impl Compiler {
    /// An image that the driver loads as it is on architecture `sm`, such as 90. That is machine
    /// code, or PTX and a NUL if no NVRTC makes any that runs there.
    pub fn cubin(&self, source: &str, sm: u32) -> Result<Vec<u8>, Error> {
        let target = self.target(sm)?;
        let ((major, minor), architecture) = (target.nvrtc.version, target.code);
        if let Some(cubin) = self.cached(source, sm) {
            return Ok(cubin);
        }
        let key = key(source, &target);
        let _lock = (self.cache.as_deref()).and_then(|folder| cache::lock(folder, &key));
        if let Some(cubin) = self.cached(source, sm) {
            return Ok(cubin);
        }
        let started = std::time::Instant::now();
        let cubin = target.nvrtc.compile(source, architecture, None)?;
        let elapsed = started.elapsed();
        log::info!(target: "oxccl::init", "NVRTC {major}.{minor} compiled a kernel for {architecture} in {elapsed:.2?}");
        if let Some(folder) = &self.cache {
            cache::keep(folder, &key, &cubin);
        }
        Ok(cubin)
    }

    /// What [`Self::cubin`] gives, if that needs no compilation.
    pub(super) fn cached(&self, source: &str, sm: u32) -> Option<Vec<u8>> {
        cache::read(self.cache.as_deref()?, &key(source, &self.target(sm).ok()?))
    }

    /// Has NVRTC set itself up, by compiling next to nothing.
    pub(super) fn warm_up(&self, sm: u32) {
        if let Ok(Target { nvrtc, code, .. }) = self.target(sm) {
            let _ = nvrtc.compile("__global__ void set(int* x) { *x = 1; }", code, None);
        }
    }

    /// As [`Self::cubin`], but slow code is better than none: ptxas's optimiser can run out of
    /// predicate registers on valid source.
    pub(super) fn cubin_to_run(&self, source: &str, sm: u32) -> Result<Vec<u8>, Error> {
        const OUT_OF_REGISTERS: &str = "C7600";
        match self.cubin(source, sm) {
            Err(Error::Compile(log)) if log.contains(OUT_OF_REGISTERS) => {
                log::warn!(target: "oxccl::init", "NVRTC could not optimise a kernel (ptxas {OUT_OF_REGISTERS}), so its calls will be slow");
                let Target { nvrtc, code, .. } = self.target(sm)?;
                nvrtc.compile(source, code, Some("-Xptxas=-O0"))
            }
            outcome => outcome,
        }
    }

    /// Whether kernels for architecture `sm` may have arguments beyond 4 KiB, as from CUDA 12.1 on.
    pub fn allows_long_arguments(&self, sm: u32) -> bool {
        (self.target(sm)).is_ok_and(|target| target.nvrtc.version >= (12, 1))
            && driver_version().is_ok_and(|version| version >= 12010)
    }

    /// PTX for architecture `sm`.
    pub fn ptx(&self, source: &str, sm: u32) -> Result<String, Error> {
        let Target { nvrtc, code, .. } = self.target(sm)?;
        let (Code::Cubin(sm) | Code::Ptx(sm)) = code;
        Ok(library::text(&nvrtc.compile(
            source,
            Code::Ptx(sm),
            None,
        )?))
    }

    /// The NVRTC that compiles for architecture `sm`, and to what.
    pub fn target(&self, sm: u32) -> Result<Target, Error> {
        static CHOSEN: Mutex<Vec<(Compiler, Target)>> = Mutex::new(Vec::new());
        let mut chosen = oxccl_transports::lock(&CHOSEN);
        if let Some((_, target)) = chosen.iter().find(|(by, it)| by == self && it.sm == sm) {
            return Ok(target.clone());
        }
        let folders = search::folders(&self.toolkits);
        let open_named = |path: &PathBuf| {
            Nvrtc::open(path, &folders).map_err(|reason| Error::BadNvrtc(path.clone(), reason))
        };
        let named = self.library.as_ref().map(open_named).transpose()?;
        let places = [Path::new("")]
            .into_iter()
            .chain(folders.iter().map(PathBuf::as_path));
        let paths = places.flat_map(|folder| NAMES.map(|name| folder.join(name)));
        let found = paths.filter_map(|path| Nvrtc::open(&path, &folders).ok());
        let target = Target::choose(named.into_iter().chain(found), sm, driver_version().ok())?;
        log::info!(target: "oxccl::init", "{target}");
        chosen.push((self.clone(), target.clone()));
        Ok(target)
    }
}
