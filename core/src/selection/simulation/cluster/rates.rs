//! The GB/s that NCCL and RCCL expect of a node's wires. They are below the nominal rates.

use oxccl_transports::topology::inventory::{Cpu, Device, GpuDetails};

/// NCCL's figure for a network port whose driver gives no speed.
pub(super) const UNKNOWN_PORT_MEGABITS: u32 = 10_000;
/// Within a CPU, where nothing is the limit.
pub(super) const UNLIMITED: f64 = 5000.0;

/// A device's link to its parent. What is unknown counts as PCIe 3 with 16 lanes.
pub(super) fn pcie(device: &Device) -> f64 {
    let lanes = f64::from(device.lanes.unwrap_or(16));
    match device.lane_speed.unwrap_or(8.0) {
        // PCIe 1 and 2 spend a fifth of their bits on coding.
        speed @ ..8.0 => lanes * speed * 3.0 / 40.0,
        speed => lanes * speed * 3.0 / 32.0,
    }
}

/// One NVLink or xGMI link. An unknown GPU counts as an A100.
pub(super) fn nvlink(gpu: &GpuDetails) -> f64 {
    match (gpu.gcn.trim_start_matches("gfx"), gpu.sm.unwrap_or(80)) {
        ("", 100..) => 40.1,
        ("", 90..) => 20.6,
        ("", 86) => 12.0,
        ("", 60..70) => 18.0,
        ("", _) => 20.0,
        (model, _) if model.starts_with("90a") || model == "910" => 36.0,
        (model, _) if model.starts_with("94") || model.starts_with("95") => 48.0,
        _ => 24.0,
    }
}

/// From one NUMA node to another. An unknown CPU gets the lowest figure.
pub(super) fn between_cpus(cpu: &Cpu) -> f64 {
    match (&*cpu.architecture, &*cpu.vendor, cpu.model.unwrap_or(0)) {
        ("ppc64", ..) => 32.0,
        (_, "AuthenticAMD", _) => 16.0,
        (_, "GenuineIntel", 0xcf..) => 40.0,
        (_, "GenuineIntel", 0x8f..) => 22.0,
        (_, "GenuineIntel", 0x55..) => 10.0,
        _ => 6.0,
    }
}
