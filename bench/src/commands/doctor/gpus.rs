//! The driver, the compiler, the GPUs and the paths between them.

use std::collections::BTreeSet;

use oxccl::cudarc::driver::sys;
use oxccl::{Settings, tools};

use super::observation::Observation;
use crate::harness::machine::devices::{Gpus, OpenGpu, driver_release};

/// The oldest architecture that the kernels are written for.
const OLDEST_SM: u32 = 70;
/// The architecture that NVRTC is asked about on a machine with no GPU.
const USUAL_SM: u32 = 90;

pub fn driver() -> Observation {
    match driver_release() {
        Ok(versions) => Observation::ok(versions),
        Err(why) => Observation::problem(
            why,
            "install NVIDIA's driver 525 or later, and check that nvidia-smi and CUDA_VISIBLE_DEVICES \
             show a GPU\nWithout one, `--backend host` runs schedules on the CPU",
        ),
    }
}

pub fn nvrtc(settings: &Settings, driver: Option<i32>, gpus: &[OpenGpu]) -> Observation {
    let mut architectures: BTreeSet<_> = gpus.iter().map(|gpu| gpu.sm).collect();
    if gpus.is_empty() {
        architectures.insert(USUAL_SM);
    }
    let wheel = match (driver, architectures.first()) {
        (Some(..13000), _) | (_, Some(..75)) => "`pip install nvidia-cuda-nvrtc-cu12`",
        _ => "`pip install nvidia-cuda-nvrtc`",
    };
    let remedy = format!(
        "{wheel} in an active virtual environment\nOr set CUDA_HOME to a toolkit, or OXCCL_NVRTC to its libnvrtc.so"
    );
    let targets = architectures
        .iter()
        .map(|&sm| settings.compiler().target(sm).map(|it| it.to_string()));
    match targets.collect::<Result<Vec<_>, _>>() {
        Ok(lines) => Observation::ok(lines.join("\n")),
        Err(error) => {
            // What follows the first sentence is advice, which cannot know the driver's version.
            let words = error.to_string();
            Observation::problem(words.split(". ").next().unwrap_or(&words), remedy)
        }
    }
}

/// Lists the GPUs, and gives those that could be opened.
pub fn find(has_driver: bool) -> (Observation, Vec<OpenGpu>) {
    let count = has_driver.then(Gpus::count).and_then(Result::ok);
    let (mut gpus, mut lines, mut remedy) = (Vec::new(), Vec::new(), None);
    for ordinal in 0..count.unwrap_or(0) {
        match OpenGpu::open(ordinal) {
            Ok(gpu) => {
                let (name, bus_id, sm, sms) = (&gpu.name, &gpu.bus_id, gpu.sm, gpu.multiprocessors);
                lines.push(format!("{ordinal}: {name} [{bus_id}], sm_{sm}, {sms} SMs"));
                if sm < OLDEST_SM {
                    remedy = Some("hide the GPUs below sm_70 with CUDA_VISIBLE_DEVICES");
                }
                gpus.push(gpu);
            }
            Err(error) => {
                lines.push(format!("{ordinal}: cannot be opened: {error:#}"));
                remedy = Some("look in nvidia-smi for a full GPU or an exclusive compute mode");
            }
        }
    }
    let observation = match (count, remedy) {
        (None, _) => Observation::note("none", "see Driver"),
        (_, Some(remedy)) => Observation::problem(lines.join("\n"), remedy),
        (_, None) => Observation::ok(lines.join("\n")),
    };
    (observation, gpus)
}

/// Whether the default `NCCL_P2P_LEVEL` is in force, and denies two of the GPUs a `p2p` link.
pub fn are_too_far(gpus: &[OpenGpu], settings: &Settings) -> bool {
    let is_set = |(name, _): &(String, _)| name == "NCCL_P2P_LEVEL";
    let contexts: Vec<_> = gpus.iter().map(|gpu| gpu.context.clone()).collect();
    let mut pairs = (0..gpus.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
    settings.p2p_links
        && !settings.variables().iter().any(is_set)
        && tools::Topology::of_contexts(&contexts, None)
            .is_ok_and(|topology| pairs.any(|(a, b)| topology.p2p_obstacle(a, b).is_some()))
}

pub fn paths(gpus: &[OpenGpu]) -> Observation {
    if gpus.len() < 2 {
        return Observation::ok("there are no two GPUs to join");
    }
    let look = |gpu: &OpenGpu| tools::Probe::system().cuda_gpu(gpu.context.cu_device());
    let places: Vec<_> = gpus.iter().map(look).collect();
    let mut observation = matrix(gpus.len(), |from, to| {
        let ([a, b], mut has_access) = ([from, to].map(|it| gpus[it].context.cu_device()), 0);
        // SAFETY: the pointer is to a local. A failure leaves it 0.
        unsafe { sys::cuDeviceCanAccessPeer(&mut has_access, a, b) };
        let (from, to) = (&places[from], &places[to]);
        (has_access != 0).then(|| match (from.nvlinks_to(to), from.distance(to)) {
            (0, Some(level)) => level.to_string(),
            (0, None) => "?".into(),
            (links, _) => format!("NV{links}"),
        })
    });
    (observation.text).extend(places[0].unknown.iter().map(|what| format!("\n{what}")));
    observation
}

/// A table of the paths. `path` names the one from one GPU to another, if the driver allows peer access.
fn matrix(count: usize, path: impl Fn(usize, usize) -> Option<String>) -> Observation {
    let (mut text, mut is_whole) = (format!("{:3}", ""), true);
    text.extend((0..count).map(|to| format!("{to:>6}")));
    for from in 0..count {
        text += &format!("\n{from:<3}");
        for to in 0..count {
            let cell = if from == to {
                Some("-".into())
            } else {
                path(from, to)
            };
            is_whole &= cell.is_some();
            text += &format!("{:>6}", cell.as_deref().unwrap_or("none"));
        }
    }
    text += "\nNVn is n NVLinks. PIX, PXB, PHB and SYS are ever longer PCIe paths";
    match is_whole {
        true => Observation::ok(text),
        false => Observation::note(
            text + "\nPairs with none get slower links, through host memory",
            "GeForce cards and mixed models have no peer access. Otherwise turn off the IOMMU",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::observation::Severity;
    use super::*;

    #[test]
    fn the_matrix_shows_each_path_and_notes_a_missing_one() {
        let path = |from, to| (from + to == 1).then(|| "NV4".to_owned());
        assert_eq!(matrix(2, path).severity, Severity::Ok);
        let Observation { severity, text, .. } = matrix(3, path);
        let rows: Vec<_> = text.lines().skip(1).take(3).collect();
        let expected = [
            "0       -   NV4  none",
            "1     NV4     -  none",
            "2    none  none     -",
        ];
        assert_eq!((severity, &rows[..]), (Severity::Note, &expected[..]));
    }
}
