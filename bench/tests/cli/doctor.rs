//! `doctor`, with no GPU in sight.

use crate::Shell;

/// The verdict and the words on a topic.
fn finding<'a>(report: &'a str, topic: &str) -> (&'a str, String) {
    let mut lines = report
        .lines()
        .skip_while(|line| !line.get(8..).unwrap_or("").starts_with(topic));
    let first = lines
        .next()
        .unwrap_or_else(|| panic!("no {topic} in\n{report}"));
    let rest = lines.take_while(|line| line.starts_with(' '));
    (first[..8].trim(), [first].into_iter().chain(rest).collect())
}

#[test]
fn every_topic_is_covered_and_all_that_is_amiss_has_a_remedy() {
    let shell = Shell::new().with("OXCCL_NVRTC", "absent.so");
    let shell = shell
        .with("NCCL_PROTO", "Simple")
        .with("NCCL_NVLS_ENABLE", "0");
    let report = shell.ok("doctor --nccl absent.so");
    for (topic, words) in [
        ("Driver", "--backend host"),
        ("NVRTC", "absent.so"),
        ("GPUs", "none"),
        ("P2P", "no two GPUs"),
        ("Fabric Manager", "NVSwitch"),
        ("MPS", "daemon|no GPU"),
        ("RDMA", "MTU|TCP"),
        ("Locked memory", "unlimited|KiB"),
        ("Stock NCCL", "pip install"),
        ("Settings", "NCCL_PROTO=Simple"),
        ("Settings", "No effect on oxccl: NCCL_NVLS_ENABLE"),
        ("Trial", "2 CPU ranks is right"),
    ] {
        let (verdict, text) = finding(&report, topic);
        assert!(words.split('|').any(|words| text.contains(words)), "{text}");
        assert_eq!(verdict == "ok", !text.contains("Remedy: "), "{text}");
    }
}

#[test]
fn bad_settings_are_findings() {
    for (name, value, topic, words) in [
        ("NCCL_ALGO", "Rng", "Settings", "is not one of"),
        ("MSCCL_XML_FILES", "absent.xml", "Trial", "absent.xml"),
    ] {
        let report = Shell::new().with(name, value).ok("doctor");
        let (verdict, text) = finding(&report, topic);
        assert!(verdict == "problem" && text.contains(words), "{report}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_nvrtc_that_will_be_used_is_named() {
    let library = std::env::var("OXCCL_NVRTC").unwrap();
    let report = Shell::new().with("OXCCL_NVRTC", &library).ok("doctor");
    let (verdict, text) = finding(&report, "NVRTC");
    assert!(
        verdict == "ok" && text.contains("sm_90 gets NVRTC 1") && text.ends_with(&library),
        "{report}"
    );
}
