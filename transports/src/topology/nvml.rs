//! The few calls of NVIDIA's management library that tell where NVLinks lead, and whether they work.
//!
//! They use the raw bindings. `nvml-wrapper` lacks fabric info, misreads the type of a link's far end,
//! and shuts the library down when dropped.

use std::ffi::{CString, OsStr};
use std::mem::MaybeUninit;

use nvml_wrapper_sys::bindings::{
    self as sys, NvmlLib, nvmlEnableState_enum_NVML_FEATURE_ENABLED as ENABLED,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as SWITCH,
    nvmlReturn_enum_NVML_SUCCESS as SUCCESS,
};

/// More than any GPU has. The library refuses the numbers that a GPU lacks.
const MOST_LINKS: u32 = 64;
const MOST_GPUS: u32 = 64;

/// Calls a function of the library whose last argument is its output. Gives the output, or why
/// there is none. An older driver may lack the function.
macro_rules! query {
    ($library:expr, $function:ident($($argument:expr),*)) => {{
        let mut output = MaybeUninit::zeroed();
        // SAFETY: each use passes the library's own handles, and zeros are valid for every output.
        unsafe {
            match $library.$function.as_ref().map(|call| call($($argument,)* output.as_mut_ptr())) {
                Ok(SUCCESS) => Ok(output.assume_init()),
                Ok(code) => Err(format!("error {code}")),
                Err(_) => Err(format!("it lacks {}", stringify!($function))),
            }
        }
    }};
}

/// What Fabric Manager has done for a node's NVSwitches, without which CUDA cannot use them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FabricManager {
    /// Fabric Manager has registered every GPU.
    Ready,
    /// Some GPU is not registered, for this reason.
    NotReady(String),
    /// No GPU says: there are no NVSwitches, or the GPUs are older than Hopper, or NVML is missing.
    Unreported,
}

/// What an NVLink is plugged into.
pub(super) enum NvLinkEnd {
    Switch,
    /// A GPU, or a CPU's bridge, at this PCI address.
    Device(String),
}

/// The library, started. It is never shut down, since the program may be using it too.
pub(super) struct Nvml(&'static NvmlLib);

impl Nvml {
    pub(super) fn load(path: &OsStr) -> Result<Self, String> {
        // SAFETY: NVIDIA's library has sound initialisers.
        let library = unsafe { NvmlLib::new(path) };
        let library = library.map_err(|_| format!("{} cannot be loaded", path.display()))?;
        let library = &*Box::leak(Box::new(library));
        let lacks = |name| format!("it lacks {name}");
        let start = (library.nvmlInit_v2.as_ref()).map_err(|_| lacks("nvmlInit_v2"))?;
        // SAFETY: the function takes no arguments.
        match unsafe { start() } {
            SUCCESS => {}
            code => return Err(format!("it could not start (error {code})")),
        }
        // Without one of these, a GPU would seem to have no NVLinks.
        let knows_links = library.nvmlDeviceGetNvLinkState.is_ok()
            && library.nvmlDeviceGetNvLinkRemoteDeviceType.is_ok()
            && library.nvmlDeviceGetNvLinkRemotePciInfo_v2.is_ok();
        (knows_links.then_some(Self(library))).ok_or_else(|| lacks("NVLink's functions"))
    }

    pub(super) fn fabric_manager(&self) -> FabricManager {
        let info_of = |number| {
            let device = query!(self.0, nvmlDeviceGetHandleByIndex_v2(number)).ok()?;
            let info = query!(self.0, nvmlDeviceGetGpuFabricInfo(device)).ok()?;
            Some((number, info))
        };
        let mut state = FabricManager::Unreported;
        for (number, info) in (0..MOST_GPUS).filter_map(info_of) {
            let fault = match (info.state.into(), info.status) {
                (sys::NVML_GPU_FABRIC_STATE_NOT_STARTED, _) => "has not begun".into(),
                (sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS, _) => "has not ended".into(),
                (sys::NVML_GPU_FABRIC_STATE_COMPLETED, SUCCESS) => {
                    state = FabricManager::Ready;
                    continue;
                }
                (sys::NVML_GPU_FABRIC_STATE_COMPLETED, code) => {
                    format!("has failed with NVML's error {code}")
                }
                _ => continue,
            };
            return FabricManager::NotReady(format!("the registration of GPU {number} {fault}"));
        }
        state
    }

    /// The far end of each working NVLink of the GPU at a PCI `address`.
    pub(super) fn links(&self, address: &str) -> Result<Vec<NvLinkEnd>, String> {
        let name = CString::new(address).unwrap_or_default();
        let device = query!(self.0, nvmlDeviceGetHandleByPciBusId_v2(name.as_ptr()))
            .map_err(|why| format!("it could not find the GPU at {address} ({why})"))?;
        let end = |link| {
            if query!(self.0, nvmlDeviceGetNvLinkState(device, link)) != Ok(ENABLED) {
                return None;
            }
            if query!(self.0, nvmlDeviceGetNvLinkRemoteDeviceType(device, link)) == Ok(SWITCH) {
                return Some(NvLinkEnd::Switch);
            }
            let info = query!(self.0, nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link)).ok()?;
            // A virtual machine is not shown the switches, whose address is then all ones.
            Some(match info.domain {
                u32::MAX => NvLinkEnd::Switch,
                domain => NvLinkEnd::Device(super::pci::address(domain, info.bus, info.device)),
            })
        };
        Ok((0..MOST_LINKS).filter_map(end).collect())
    }
}
