//! GPUs that an NVRTC does not know. `OXCCL_NVRTC` is release 13, and `OXCCL_TEST_NVRTC_12` is 12.8.
//! Each test has its own process, since the loader finds a library that another has opened.

use std::env;
use std::path::{Path, PathBuf};

use oxccl::{Settings, tools};
use oxccl_tests::pass_in_processes;

const SOURCE: &str = r#"extern "C" __global__ void mark(int* at) { *at = __CUDA_ARCH__; }"#;

fn release(variable: &str) -> PathBuf {
    env::var_os(variable).expect(variable).into()
}

/// With `named` as `OXCCL_NVRTC`, and `installed` as a toolkit's.
fn settings(named: &Path, installed: Option<&Path>, cache: &Path) -> Settings {
    let toolkit = installed.and_then(|library| library.ancestors().nth(2));
    let variables = [("OXCCL_NVRTC", named), ("OXCCL_CACHE_DIR", cache)].into_iter();
    Settings::from_pairs(variables.chain(toolkit.map(|it| ("CUDA_HOME", it)))).unwrap()
}

#[track_caller]
fn assert_gets(settings: &Settings, sm: u32, version: &str, architecture: u32) {
    let target = settings.compiler().target(sm).unwrap().to_string();
    assert!(target.contains(&format!("NVRTC {version}")), "{target}");
    for source in [SOURCE.into(), tools::transfers_source(false)] {
        let cubin = settings.compiler().cubin(&source, sm).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
        // The architecture is in the ELF header's flags, in a byte that depends on their version.
        assert!(cubin[48..50].contains(&(architecture as u8)), "{target}");
    }
}

#[test]
#[ignore = "needs NVRTC 13 and 12.8, and no other"]
fn a_release_that_knows_the_architecture_is_found_beside_the_one_at_hand() {
    pass_in_processes(2, 0, |place| {
        let [new, old] = ["OXCCL_NVRTC", "OXCCL_TEST_NVRTC_12"].map(release);
        let (named, installed) = [(&new, &old), (&old, &new)][place.rank];
        let cache = tempfile::tempdir().unwrap();
        let settings = &settings(named, Some(installed), cache.path());
        std::thread::scope(|scope| {
            for (sm, version) in [
                (70, "12.8"),
                (90, ["13.", "12.8"][place.rank]),
                (103, "13."),
                (121, "13."),
            ] {
                scope.spawn(move || assert_gets(settings, sm, version, sm));
            }
        });
    });
}

#[test]
#[ignore = "needs NVRTC 12.8, and no other"]
fn a_newer_architecture_gets_the_code_of_its_major_or_else_ptx() {
    pass_in_processes(1, 0, |_| {
        let cache = tempfile::tempdir().unwrap();
        let settings = settings(&release("OXCCL_TEST_NVRTC_12"), None, cache.path());
        assert_gets(&settings, 103, "12.8", 100);
        assert_gets(&settings, 121, "12.8", 120);
        // The second comes from the cache, which has machine code for sm_120 too.
        for _ in 0..2 {
            let ptx = String::from_utf8(settings.compiler().cubin(SOURCE, 130).unwrap()).unwrap();
            assert!(
                ptx.contains(".target sm_120\n") && ptx.ends_with('\0'),
                "{ptx}"
            );
        }
    });
}

#[test]
#[ignore = "needs NVRTC 13, and no other"]
fn an_older_architecture_is_told_what_to_install() {
    pass_in_processes(1, 0, |_| {
        let settings = settings(&release("OXCCL_NVRTC"), None, Path::new(""));
        let error = settings
            .compiler()
            .cubin(SOURCE, 70)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("begins at sm_75") && error.contains("nvrtc-cu12"),
            "{error}"
        );
    });
}
