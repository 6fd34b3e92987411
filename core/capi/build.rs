//! Gives the library NCCL's name.

use std::path::PathBuf;
use std::{env, os::unix::fs::symlink};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2");
    // Its threads and its exit handler outlive any dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // A profiler's `ncclSend` calls our `pncclSend`, which must not lead back to it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");

    // The loader looks for a file of that name. OUT_DIR is PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(link) = out.ancestors().nth(3).map(|to| to.join("libnccl.so.2"))
        && !link.is_symlink()
        && let Err(error) = symlink("libnccl.so", &link)
    {
        println!("cargo::warning=cannot link {}: {error}", link.display());
    }
}
