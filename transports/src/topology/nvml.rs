//! The few calls of NVIDIA's management library that tell where NVLinks lead, and whether they work.

use std::ffi::{CString, OsStr, c_char, c_void};
use std::ptr::null_mut;

use libloading::Library;

/// More than any GPU has. The library refuses the numbers that a GPU lacks.
const MOST_LINKS: u32 = 64;
const MOST_GPUS: u32 = 64;
const SUCCESS: i32 = 0;
const ENABLED: u32 = 1;
/// Of `nvmlIntNvLinkDeviceType_t`.
const SWITCH: u32 = 2;

type Device = *mut c_void;
type AskLink<T> = unsafe extern "C" fn(Device, u32, *mut T) -> i32;

/// `nvmlPciInfo_t`.
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    short_name: [u8; 16],
    domain: u32,
    bus: u32,
    slot: u32,
    model: [u32; 2],
    name: [u8; 32],
}

/// `nvmlGpuFabricInfo_t`.
#[derive(Default)]
#[repr(C)]
struct FabricInfo {
    cluster: [u8; 16],
    status: i32,
    clique: u32,
    state: u8,
}

/// What Fabric Manager has done for a host's NVSwitches, without which CUDA cannot use them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FabricManager {
    /// It has registered every GPU.
    Ready,
    /// It has not, as these words say.
    NotReady(String),
    /// No GPU says: there are no NVSwitches, or the GPUs are older than Hopper, or NVML is missing.
    Unreported,
}

/// What an NVLink is plugged into.
pub(super) enum End {
    Switch,
    /// A GPU, or a CPU's bridge, at this PCI address.
    Device(String),
}

/// The library, started. It is never shut down, since the program may be using it too.
pub(super) struct Nvml {
    device_number: unsafe extern "C" fn(u32, *mut Device) -> i32,
    /// Older drivers lack it.
    fabric_info: Option<unsafe extern "C" fn(Device, *mut FabricInfo) -> i32>,
    device_at: unsafe extern "C" fn(*const c_char, *mut Device) -> i32,
    link_state: AskLink<u32>,
    remote_type: AskLink<u32>,
    remote_address: AskLink<PciInfo>,
}

/// # Safety
///
/// `T` must be the function's type.
unsafe fn function<T: Copy>(library: &'static Library, name: &str) -> Result<T, String> {
    // SAFETY: the caller's promise, and the library stays loaded.
    let symbol = unsafe { library.get::<T>(name) };
    symbol
        .map(|symbol| *symbol)
        .map_err(|_| format!("it lacks {name}"))
}

fn check(code: i32, action: &str) -> Result<(), String> {
    match code {
        SUCCESS => Ok(()),
        _ => Err(format!("it could not {action} (error {code})")),
    }
}

impl Nvml {
    pub(super) fn load(path: &OsStr) -> Result<Self, String> {
        // SAFETY: NVIDIA's library has sound initialisers, and each type is as `nvml.h` declares it.
        unsafe {
            let library =
                Library::new(path).map_err(|_| format!("{} cannot be loaded", path.display()))?;
            let library = &*Box::leak(Box::new(library));
            let start = function::<unsafe extern "C" fn() -> i32>(library, "nvmlInit_v2")?;
            check(start(), "start")?;
            Ok(Self {
                device_number: function(library, "nvmlDeviceGetHandleByIndex_v2")?,
                fabric_info: function(library, "nvmlDeviceGetGpuFabricInfo").ok(),
                device_at: function(library, "nvmlDeviceGetHandleByPciBusId_v2")?,
                link_state: function(library, "nvmlDeviceGetNvLinkState")?,
                remote_type: function(library, "nvmlDeviceGetNvLinkRemoteDeviceType")?,
                remote_address: function(library, "nvmlDeviceGetNvLinkRemotePciInfo_v2")?,
            })
        }
    }

    fn device(&self, address: &str) -> Result<Device, String> {
        let (name, mut device) = (CString::new(address).unwrap_or_default(), null_mut());
        // SAFETY: both pointers are to locals.
        let code = unsafe { (self.device_at)(name.as_ptr(), &mut device) };
        check(code, &format!("find the GPU at {address}")).map(|()| device)
    }

    pub(super) fn fabric_manager(&self) -> FabricManager {
        let info_of = |number| {
            let (mut device, mut info) = (null_mut(), FabricInfo::default());
            // SAFETY: the pointers are to locals, and the handle is the library's own.
            let is_known = unsafe {
                (self.device_number)(number, &mut device) == SUCCESS
                    && self.fabric_info?(device, &mut info) == SUCCESS
            };
            is_known.then_some((number, info))
        };
        let mut verdict = FabricManager::Unreported;
        for (number, info) in (0..MOST_GPUS).filter_map(info_of) {
            let fault = match (info.state, info.status) {
                (1, _) => "has not begun".into(),
                (2, _) => "has not ended".into(),
                (3, SUCCESS) => {
                    verdict = FabricManager::Ready;
                    continue;
                }
                (3, code) => format!("has failed with NVML's error {code}"),
                _ => continue,
            };
            return FabricManager::NotReady(format!("the registration of GPU {number} {fault}"));
        }
        verdict
    }

    /// The far end of each working NVLink of the GPU at a PCI `address`.
    pub(super) fn links(&self, address: &str) -> Result<Vec<End>, String> {
        let device = self.device(address)?;
        let end = |link| {
            if ask(self.link_state, device, link) != Some(ENABLED) {
                return None;
            }
            if ask(self.remote_type, device, link) == Some(SWITCH) {
                return Some(End::Switch);
            }
            let info = ask(self.remote_address, device, link)?;
            // A guest is not shown the switches, whose address is then all ones.
            Some(match info.domain {
                u32::MAX => End::Switch,
                domain => End::Device(super::pci::address(domain, info.bus, info.slot)),
            })
        };
        Ok((0..MOST_LINKS).filter_map(end).collect())
    }
}

fn ask<T: Default>(question: AskLink<T>, device: Device, link: u32) -> Option<T> {
    let mut answer = T::default();
    // SAFETY: the handle is the library's own, and the pointer is to a local of the right type.
    (unsafe { question(device, link, &mut answer) } == SUCCESS).then_some(answer)
}
