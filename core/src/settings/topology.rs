//! The variables that say how a node's devices are joined, and how the network joins those.

use std::path::Path;

use oxccl_algorithms::printable;
use oxccl_transports::topology::TopologyFile;

use super::syntax::number;
use super::variables::{SettingsError, Variables};

const VARIABLE: &str = "NCCL_TOPO_FILE";
/// Where NVIDIA's topology daemon describes a virtual machine.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

pub(super) fn keeps_rails(set: &mut Variables) -> bool {
    let known = |value| (0..=2).contains(&value).then_some(value as u8);
    let read = |text: &str| number(text, None, "0, 1 or 2", known);
    set.read("NCCL_CROSS_NIC", 2, read) == Some(0)
}

/// As in NCCL, a named file that is broken is an error, and one that cannot be opened is not.
pub(super) fn file(set: &mut Variables) -> Result<Option<TopologyFile>, SettingsError> {
    let named = set.path(VARIABLE);
    let path = named.as_deref().unwrap_or(Path::new(DEFAULT_FILE));
    set.files.push(path.into());
    let cause = match (TopologyFile::read(path), named.is_some()) {
        (Ok(Ok(file)), _) if !file.is_empty() => return Ok(Some(file)),
        (Err(_), false) => return Ok(None),
        (Ok(Err(reason)), true) => {
            return Err(SettingsError::Value {
                variable: VARIABLE,
                value: printable(path.display()),
                reason: printable(reason),
            });
        }
        (Ok(Ok(_)), _) => "it has no <pci> within <system> and <cpu>".into(),
        (Ok(Err(reason)), false) => reason,
        (Err(error), true) => error.to_string(),
    };
    let name = named
        .as_ref()
        .map_or(String::new(), |_| format!("{VARIABLE}="));
    set.warn(format!("{name}{}: {cause}; using sysfs", path.display()));
    Ok(None)
}

#[cfg(test)]
mod tests {
    use crate::Settings;

    #[test]
    fn only_zero_keeps_rails() {
        for (value, keeps, warnings) in [("0", true, 0), ("1", false, 0), ("no", false, 1)] {
            let settings = Settings::from_pairs([("NCCL_CROSS_NIC", value)]).unwrap();
            let outcome = (settings.network().keeps_rails, settings.warnings().len());
            assert_eq!(outcome, (keeps, warnings), "{value}");
        }
    }

    #[test]
    fn a_broken_file_is_an_error_and_a_useless_one_a_warning() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("node.xml");
        let read = || Settings::from_pairs([("NCCL_TOPO_FILE", &path)]);
        let with = |text| {
            std::fs::write(&path, text).unwrap();
            read()
        };
        assert!(read().unwrap().warnings()[0].contains("node.xml: No such file"));
        assert!(with("<graphs/>").unwrap().warnings()[0].ends_with("; using sysfs"));
        let error = with("<system>").unwrap_err().to_string();
        assert!(error.ends_with("node.xml: line 1: the file is cut off"));
        let good = with("<system><cpu numaid='0'><pci busid='0:1:0.0'/></cpu></system>").unwrap();
        assert!(good.topology_file.is_some() && good.warnings().is_empty());
    }
}
