//! Links `library.rs` as the shared library that `oxccl-capi` is.

use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let exports = PathBuf::from(env::var("OUT_DIR")?).join("exports.map");
    fs::write(&exports, "{ global: nccl*; pnccl*; local: *; };")?;
    let exports = format!("--version-script={}", exports.display());
    let shared = env::var("DEP_OXCCL_NCCL_LINK_ARGUMENT")?;
    for argument in ["-shared", &shared, "-Xlinker", &exports] {
        println!("cargo::rustc-link-arg-bin=libnccl-oxccl={argument}");
    }
    Ok(())
}
