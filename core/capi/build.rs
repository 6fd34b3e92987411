//! Gives the library NCCL's name, and shows the loader and the wheel's builder where it is.

use std::path::{Path, PathBuf};
use std::{env, os::unix::fs::symlink};

const LINK_ARGUMENT: &str = concat!(
    "-Wl,-soname,libnccl.so.2",
    // Its threads and its exit handler outlive any dlclose.
    ",-z,nodelete",
    // A profiler's `ncclSend` calls our `pncclSend`, which must not lead back to it.
    ",-Bsymbolic-functions",
);

fn link(target: &str, link: &Path) {
    if !link.is_symlink()
        && let Err(error) = symlink(target, link)
    {
        println!("cargo::warning=cannot link {}: {error}", link.display());
    }
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Cargo would pass `rustc-link-arg-cdylib` on to the Python module, and name that NCCL too.
    println!("cargo::rustc-link-arg={LINK_ARGUMENT}");
    println!("cargo::metadata=link_argument={LINK_ARGUMENT}");

    // OUT_DIR is PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(profile) = out.ancestors().nth(3) {
        // The loader looks for a file of that name.
        link("libnccl.so", &profile.join("libnccl.so.2"));
        // pyproject.toml takes it from here.
        link("../../../deps/libnccl.so", &out.join("libnccl.so"));
    }
}
