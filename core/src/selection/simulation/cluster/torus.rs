//! The presets `torus` and `torus-AxB`: each GPU has a link to its neighbours, wrapping around.

use crate::selection::simulation::constants::MOST_TOPOLOGY_RANKS;
use crate::selection::simulation::fabric::{CableKind, Draft};

pub(super) const USUAL_GPUS: u32 = 16;
const RATE: f64 = 25.0;

/// The sides in a name like `torus-4x8` or `torus-2x4x4`.
pub(super) fn sides(name: &str) -> Option<Vec<u32>> {
    let sides = name.strip_prefix("torus-")?.split('x');
    sides.map(|side| side.parse().ok()).collect()
}

/// Two sides that are as nearly equal as `gpus` allows. A prime number gives a ring.
pub(super) fn squarest(gpus: u32) -> [u32; 2] {
    let rows = (1..=gpus.isqrt())
        .rfind(|&rows| gpus.is_multiple_of(rows))
        .unwrap_or(1);
    [rows, gpus / rows]
}

/// GPUs are numbered along the last side first.
pub(super) fn draft(sides: &[u32]) -> Result<Draft, String> {
    let gpus = (sides.iter()).fold(1_u32, |gpus, &side| gpus.saturating_mul(side));
    if !(1..=MOST_TOPOLOGY_RANKS).contains(&gpus) {
        return Err(format!("a torus has 1 to {MOST_TOPOLOGY_RANKS} GPUs"));
    }
    let (mut draft, mut stride) = (Draft::new(gpus), 1);
    for &side in sides.iter().rev().filter(|&&side| side > 1) {
        for gpu in 0..gpus {
            let place = gpu / stride % side;
            let next = gpu - place * stride + (place + 1) % side * stride;
            draft.link([gpu, next], RATE, CableKind::NvLink);
        }
        stride *= side;
    }
    Ok(draft)
}
