//! Which NVRTC compiles for a GPU, and for which architecture.

use std::fmt;

use super::library::{Code, Nvrtc};
use crate::Error;

impl Code {
    /// The best that an NVRTC of `version`, which knows `architectures`, makes for `sm`. The driver's
    /// version is written like 12080.
    fn best(
        version: (i32, i32),
        architectures: &[u32],
        sm: u32,
        driver: Option<i32>,
    ) -> Option<Self> {
        let driver = driver.map_or(version, |driver| (driver / 1000, driver % 1000 / 10));
        // Some later minors are for Tegra, whose code runs on no other GPU.
        let mut majors = architectures.iter().filter(|&&it| it % 10 == 0 && it <= sm);
        match majors.next_back() {
            _ if version.0 > driver.0 => None,
            _ if architectures.contains(&sm) => Some(Self::Cubin(sm)),
            Some(&major) if sm - major < 10 => Some(Self::Cubin(major)),
            // The driver translates PTX, but none that is newer than itself.
            major => major.filter(|_| version <= driver).map(|&it| Self::Ptx(it)),
        }
    }
}

/// How the kernels for one architecture are compiled.
#[derive(Clone)]
pub struct Target {
    pub(super) sm: u32,
    pub(super) nvrtc: Nvrtc,
    pub(super) code: Code,
}

impl Target {
    /// The first of `libraries` that knows `sm`, or else the one that comes closest.
    pub(super) fn choose(
        libraries: impl Iterator<Item = Nvrtc>,
        sm: u32,
        driver: Option<i32>,
    ) -> Result<Self, Error> {
        let (mut best, mut unfit) = (None::<Self>, Vec::new());
        for nvrtc in libraries {
            let (version @ (major, minor), known) = (nvrtc.version, &nvrtc.architectures);
            match Code::best(version, known, sm, driver) {
                Some(code) if code == Code::Cubin(sm) => return Ok(Self { sm, nvrtc, code }),
                Some(code) if best.as_ref().is_some_and(|best| best.code >= code) => {}
                Some(code) => best = Some(Self { sm, nvrtc, code }),
                None if sm < known[0] => {
                    unfit.push(format!("{major}.{minor} begins at sm_{}", known[0]))
                }
                None => unfit.push(format!("{major}.{minor} is newer than the driver")),
            }
        }
        unfit.sort();
        unfit.dedup();
        best.ok_or_else(|| match unfit.is_empty() {
            true => Error::NoNvrtc,
            false => Error::Compile(format!(
                "no release that was found makes code for this sm_{sm} GPU: {}. Install another, \
                 such as with `pip install nvidia-cuda-nvrtc-cu12` in an active environment",
                unfit.join(", and ")
            )),
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sm, (major, minor), path) = (self.sm, self.nvrtc.version, self.nvrtc.path.display());
        write!(f, "sm_{sm} gets NVRTC {major}.{minor} from {path}")?;
        match self.code {
            Code::Cubin(own) if own == sm => Ok(()),
            code @ Code::Cubin(_) => write!(f, ", with machine code for {code}"),
            code @ Code::Ptx(_) => write!(f, ", with PTX for {code} that the driver translates"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Code::{self, Cubin, Ptx};

    #[test]
    fn code_fits_the_gpu_and_the_driver() {
        let old = ((12, 8), &[70, 75, 80, 89, 90, 100, 101, 120][..]);
        let new = ((13, 2), &[75, 80, 89, 90, 100, 103, 110, 120, 121][..]);
        for ((version, known), sm, driver, expected) in [
            (old, 89, 12000, Some(Cubin(89))),
            (old, 103, 13000, Some(Cubin(100))),
            (old, 121, 13000, Some(Cubin(120))),
            (old, 110, 13000, Some(Ptx(100))),
            (new, 130, 13020, Some(Ptx(120))),
            (new, 130, 13010, None),
            (new, 103, 13000, Some(Cubin(103))),
            (new, 90, 12080, None),
            (new, 70, 13020, None),
        ] {
            assert_eq!(
                Code::best(version, known, sm, Some(driver)),
                expected,
                "{sm}"
            );
        }
    }
}
