//! NVIDIA's daemons: Fabric Manager and MPS. `proc` is where procfs is mounted.

use std::fs;
use std::path::Path;

use oxccl::cudarc::driver::sys::CUdevice_attribute;
use oxccl::tools::FabricManager;

use super::observation::Observation;
use crate::harness::machine::devices::OpenGpu;

/// Whether a process has this name, of which Linux keeps only the first 15 bytes.
fn is_running(proc: &Path, name: &str) -> bool {
    let mut processes = fs::read_dir(proc).into_iter().flatten().flatten();
    let name = name.get(..15).unwrap_or(name);
    processes
        .any(|it| fs::read_to_string(it.path().join("comm")).is_ok_and(|its| its.trim() == name))
}

/// `state` is what NVML says, and `refusal` why the driver does not start, if it does not.
pub fn fabric_manager(proc: &Path, state: FabricManager, refusal: Option<&String>) -> Observation {
    const START: &str =
        "on the host, `systemctl start nvidia-fabricmanager`. Its version must be the driver's";
    let switches =
        fs::read_dir(proc.join("driver/nvidia-nvswitch/devices")).map_or(0, Iterator::count);
    match state {
        FabricManager::Ready => Observation::ok("it has set up the NVSwitches"),
        FabricManager::NotReady(why) => Observation::problem(why, START),
        _ if refusal.is_some_and(|why| why.contains("CUDA_ERROR_SYSTEM_NOT_READY")) => {
            Observation::problem("the driver says that the NVSwitches are not set up", START)
        }
        _ if is_running(proc, "nv-fabricmanager") => {
            Observation::ok(format!("running, for {switches} NVSwitches"))
        }
        _ if switches == 0 => Observation::ok("not needed: no NVSwitch is in sight"),
        _ => Observation::note(
            format!("not seen running, for {switches} NVSwitches. A container would hide it"),
            START,
        ),
    }
}

pub fn mps(proc: &Path, gpu: Option<&OpenGpu>) -> Observation {
    // Drivers before CUDA 12.3 do not know this attribute.
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
    let is_client = gpu.and_then(|gpu| gpu.context.attribute(attribute).ok());
    match (is_client, is_running(proc, "nvidia-cuda-mps-control")) {
        (Some(1..), _) => Observation::ok("in use"),
        (None, true) => Observation::ok("its daemon is running"),
        (Some(_), true) => Observation::note(
            "its daemon is running, but does not serve this process",
            "set CUDA_MPS_PIPE_DIRECTORY to the daemon's",
        ),
        _ if gpu.is_none() => Observation::ok("off, and there is no GPU to share"),
        (_, false) => Observation::note(
            "off, so processes that share a GPU take turns on it",
            "if they are to share one, `nvidia-cuda-mps-control -d`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::observation::Severity;
    use super::*;

    #[test]
    fn the_daemons_are_judged_by_switches_processes_and_the_driver() {
        let folder = tempfile::tempdir().unwrap();
        let proc = folder.path();
        let start = |pid: &str, name: &str| {
            fs::create_dir(proc.join(pid)).unwrap();
            fs::write(proc.join(pid).join("comm"), name).unwrap();
        };
        let fabric = |refusal| fabric_manager(proc, FabricManager::Unreported, refusal).severity;
        let refusal = "system not yet initialized (CUDA_ERROR_SYSTEM_NOT_READY)".into();
        assert_eq!(fabric(None), Severity::Ok);
        assert!(mps(proc, None).text.starts_with("off"));
        fs::create_dir_all(proc.join("driver/nvidia-nvswitch/devices/0000:05:00.0")).unwrap();
        start("7", "nvidia-cuda-mps\n");
        assert_eq!(fabric(None), Severity::Note);
        assert!(mps(proc, None).text.ends_with("is running"));
        start("8", "nv-fabricmanage\n");
        assert_eq!(fabric(None), Severity::Ok);
        assert_eq!(fabric(Some(&refusal)), Severity::Problem);
    }
}
