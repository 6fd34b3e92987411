//! How far apart two devices of one node are, in NCCL's words.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A kind of path between two devices, nearest first. As a setting, the farthest that is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Level {
    /// Within one device.
    Loc,
    /// NVLink, directly or through NVSwitches.
    Nvl,
    /// NVLink through a third GPU.
    Nvb,
    /// A chip-to-chip link to the CPU.
    C2c,
    /// At most one PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// A chip-to-chip link to the CPU, then PCIe.
    P2c,
    /// NVLink to another GPU, then PCIe.
    Pxn,
    /// PCIe through a CPU.
    Phb,
    /// From one NUMA node to another.
    Sys,
}

impl Level {
    const ALL: [Self; 10] = {
        use Level::*;
        [Loc, Nvl, Nvb, C2c, Pix, Pxb, P2c, Pxn, Phb, Sys]
    };
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// Accepts a word in any letter case, or one of the numbers that NCCL used before it had words.
impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(number) = text.parse::<usize>() {
            let numbered = [Self::Loc, Self::Pix, Self::Pxb, Self::Phb];
            return Ok(numbered.get(number).copied().unwrap_or(Self::Sys));
        }
        let words = Self::ALL.map(|level| level.to_string());
        let found = words.iter().position(|it| it.eq_ignore_ascii_case(text));
        (found.map(|index| Self::ALL[index]))
            .ok_or_else(|| format!("`{text}` is not a number or one of {}", words.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_numbers_are_nccls() {
        let read = |text: &str| text.parse::<Level>();
        let words = "LOC NVL NVB C2C PIX PXB P2C PXN PHB SYS".split(' ');
        let levels: Vec<_> = words.clone().flat_map(read).collect();
        assert!(levels.is_sorted_by(|a, b| a < b));
        assert!(levels.iter().map(Level::to_string).eq(words));
        let numbered = ["0", "1", "2", "3", "4", "9", "nvl"].map(|text| read(text).unwrap());
        let words = numbered.map(|level| level.to_string()).join(" ");
        assert_eq!(words, "LOC PIX PXB PHB SYS SYS NVL");
        assert!(read("-1").unwrap_err().contains("one of LOC, NVL"));
    }
}
