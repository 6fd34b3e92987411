//! The folders in which NVRTC may lie.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where NVIDIA's wheels for CUDA 13 and 12 put NVRTC, below a folder of Python packages.
const WHEELS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// The wheels beside the packages that this process has loaded come first, since they fit its
/// driver. Then come `prefixes`, which are toolkits or Python environments, and last
/// toolkits such as `cuda-12.8` that lie beside a prefix named `cuda`.
pub(super) fn folders(prefixes: &[PathBuf]) -> Vec<PathBuf> {
    folders_for(&fs::read("/proc/self/maps").unwrap_or_default(), prefixes)
}

fn folders_for(maps: &[u8], prefixes: &[PathBuf]) -> Vec<PathBuf> {
    let mapped = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = line.iter().position(|&byte| byte == b'/')?;
        Some(Path::new(OsStr::from_bytes(&line[start..])))
    });
    let is_package = |folder: &&Path| folder.ends_with("torch") || folder.ends_with("nvidia");
    // Any folder may have our name, and what lies beside it is not to be trusted.
    let is_ours = |it: &&Path| it.ends_with("oxccl") && it.join("_native.abi3.so").exists();
    let package_of =
        |file| (Path::parent(file).filter(is_ours)).or(file.ancestors().find(is_package));
    let mut packages: Vec<_> = mapped
        .filter_map(|file| package_of(file)?.parent())
        .collect();
    packages.dedup();
    let wheels = |packages: &Path| WHEELS.map(|wheel| packages.join(wheel));
    let mut folders: Vec<_> = packages.into_iter().flat_map(wheels).collect();
    for prefix in prefixes {
        folders.extend(["lib64", "lib"].map(|name| prefix.join(name)));
        for python in entries(&prefix.join("lib"), "python") {
            folders.extend(wheels(&python.join("site-packages")));
        }
    }
    for parent in (prefixes.iter().filter(|it| it.ends_with("cuda"))).filter_map(|it| it.parent()) {
        folders.extend(entries(parent, "cuda-").iter().map(|it| it.join("lib64")));
    }
    folders.retain(|folder| folder.is_dir());
    folders
}

/// The entries of `folder` whose names have this `beginning`, in descending order.
fn entries(folder: &Path, beginning: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|it| it.file_name().as_bytes().starts_with(beginning.as_bytes()));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_beside_pytorch_come_before_toolkits_and_environments() {
        let root = tempfile::tempdir().unwrap();
        let expected = [
            "my packages/nvidia/cu13/lib",
            "my packages/nvidia/cuda_nvrtc/lib",
            "cuda/lib64",
            "venv/lib",
            "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
            "cuda-13.0/lib64",
            "cuda-12.8/lib64",
        ]
        .map(|folder| root.path().join(folder));
        for folder in &expected {
            fs::create_dir_all(folder).unwrap();
        }
        let torch = root.path().join("my packages/torch/lib/libtorch_cuda.so");
        let line = format!("7f00-7f10 r-xp 00000000 fe:00 12    {}\n", torch.display());
        let maps = format!("7e00-7e10 rw-p 00000000 00:00 0\n{line}{line}");
        let prefixes = ["cuda", "absent", "venv"].map(|name| root.path().join(name));
        assert_eq!(folders_for(maps.as_bytes(), &prefixes), expected);
    }

    #[test]
    fn wheels_beside_our_package_count_but_not_those_beside_any_folder_of_its_name() {
        let root = tempfile::tempdir().unwrap();
        let [package, wheel] = ["oxccl", WHEELS[0]].map(|name| root.path().join(name));
        fs::create_dir_all(&package).unwrap();
        fs::create_dir_all(&wheel).unwrap();
        let maps = format!("7f00-7f10 r-xp 0 fe:00 12 {}/libnccl.so", package.display());
        assert!(folders_for(maps.as_bytes(), &[]).is_empty());
        fs::write(package.join("_native.abi3.so"), "").unwrap();
        assert_eq!(folders_for(maps.as_bytes(), &[]), [wheel]);
    }
}
