//! `plugin` links between CPU ranks, over the plugin in `tests/plugin`.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use libloading::Library;
use oxccl::{Collective, Communicator, Error, Protocol, Settings, UniqueId};
use oxccl_tests::{Case, Setup, Source, local_settings, pass_in_processes, run_own_part};

use crate::network::on_node;
use crate::processes::{all_reduce, assert_says, conform_with, kill, on_threads};

static PLUGIN: LazyLock<String> = LazyLock::new(|| build("plain", &[]));

fn build(variant: &str, macros: &[&str]) -> String {
    let source = include_str!("../plugin/socket.c");
    build_plugin(source, &format!("socket-{variant}"), macros)
}

/// Compiles C `source` with these macros and flags, and gives the library's path. Other tests may
/// be doing the same, and this binary may have been copied to a machine without the project.
pub fn build_plugin(source: &str, name: &str, macros: &[&str]) -> String {
    let program = std::env::current_exe().unwrap();
    let path = format!("{}-{name}.so", program.display());
    let (process, thread) = (std::process::id(), std::thread::current().id());
    let fresh = format!("{path}.{process}.{thread:?}");
    let mut compiler = Command::new("cc")
        .args(["-shared", "-fPIC", "-o", &fresh, "-x", "c", "-"])
        .args(macros.iter().map(|it| match it.starts_with('-') {
            true => it.to_string(),
            false => format!("-D{it}"),
        }))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let input = compiler.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
    fs::rename(fresh, &path).unwrap();
    path
}

fn with_plugins(node: usize, plugins: &str) -> Settings {
    let mut settings = on_node(node);
    settings.network_plugins = Some(plugins.into());
    settings
}

/// Settings with which nothing but the plugin will do.
fn insisting(node: usize, plugins: &str) -> Settings {
    let mut settings = with_plugins(node, plugins);
    settings.network = Some("Loopback".into());
    settings
}

/// What `part` gives for each of two ranks, which run on threads.
pub fn in_pair<T: Send>(
    settings: [Settings; 2],
    part: impl Fn(Result<Communicator, Error>) -> T + Sync,
) -> Vec<T> {
    let id = UniqueId::new(&local_settings()).unwrap();
    let run = |rank: usize| part(Communicator::join_host(&id, rank, 2, &settings[rank]));
    on_threads(0..2, run)
}

#[test]
fn two_ranks_conform() {
    conform_with(2, &[Protocol::Simple], |rank| insisting(rank, &PLUGIN));
}

#[test]
fn five_ranks_conform_over_mixed_links() {
    conform_with(5, &[Protocol::Simple], |rank| insisting(rank % 3, &PLUGIN));
}

/// The value of a variable of the plugin at `path`.
fn read<T: Copy>(path: &str, variable: &str) -> T {
    // SAFETY: the plugin has no initialiser, and the callers name their variables' types.
    unsafe {
        **Library::new(path)
            .unwrap()
            .get::<*const T>(variable)
            .unwrap()
    }
}

#[test]
fn every_version_sends_long_writes_whole_and_over_all_devices() {
    const COUNT: usize = 1_500_001;
    let setup = Setup::new(2, Source::Any, None);
    let trials = [3, COUNT].map(|it| Case::new(Collective::AllReduce, it).trial(&setup, 1));
    for version in 6..=12 {
        let plugin = build(&format!("v{version}"), &[&format!("VERSION={version}")]);
        let mut settings = [0, 1].map(|node| insisting(node, &plugin));
        for settings in &mut settings {
            (settings.buffer_bytes, settings.max_blocks) = (Some(8 << 20), Some(1));
        }
        in_pair(settings, |rank| {
            run_own_part(&mut rank.unwrap(), trials.to_vec()).unwrap();
        });
        // Messages that the proxy fills are never long. Each rank sends as much as it holds.
        let [first, second] = read::<[usize; 2]>(&plugin, "long_bytes");
        let sent = 2 * COUNT * size_of::<f32>();
        assert!(
            first + second > sent * 9 / 10,
            "v{version}: {first} {second}"
        );
        assert!(first.min(second) > sent / 3, "v{version}: {first} {second}");
        assert_eq!(read::<u64>(&plugin, "contexts"), 0);
    }
}

#[test]
fn ranks_may_have_different_numbers_of_devices_and_versions() {
    let other = build("single", &["DEVICES=1", "VERSION=11"]);
    let trial =
        Case::new(Collective::AllReduce, 500_001).trial(&Setup::new(2, Source::Any, None), 1);
    in_pair([insisting(0, &PLUGIN), insisting(1, &other)], |rank| {
        run_own_part(&mut rank.unwrap(), vec![trial.clone()]).unwrap();
    });
}

#[test]
fn all_nodes_name_a_killed_rank() {
    kill(4, |rank| insisting(rank, &PLUGIN));
}

#[test]
fn a_plugin_that_cannot_be_used_is_explained() {
    for (plugin, words) in [
        ("absent".into(), "no absent or libnccl-net-absent.so"),
        ("/dev/null".into(), "/dev/null: "),
        (
            build("tuner", &["SYMBOL=tuner"]),
            "no ncclNetPlugin_v6 to v12",
        ),
        (build("failing", &["FAIL_INIT"]), "could not find a card"),
        (build("empty", &["DEVICES=0"]), "it has no device"),
        (build("offload", &["OFFLOAD=1"]), "NCCL's own kernels"),
        (build("gpu", &["MEMORIES=GPU"]), "neither host memory nor"),
    ] {
        let settings = [with_plugins(0, &PLUGIN), with_plugins(1, &plugin)];
        in_pair(settings, |rank| {
            let mut rank = rank.unwrap();
            let notice = rank.link_notice().unwrap();
            assert!(notice.contains(words), "{notice}");
            assert_ne!(rank.link_kinds(), ["plugin"]);
            all_reduce(&mut rank, 1).unwrap();
        });
        let settings = [0, 1].map(|node| insisting(node, &plugin));
        in_pair(settings, |rank| assert_says(rank, words));
    }
}

#[test]
fn ranks_with_different_plugins_use_neither() {
    let other = build("stranger", &["NAME=\"Stranger\""]);
    in_pair(
        [with_plugins(0, &PLUGIN), with_plugins(1, &other)],
        |rank| {
            let mut rank = rank.unwrap();
            let notice = rank.link_notice().unwrap();
            assert!(notice.contains("rank 1 has another plugin"), "{notice}");
            all_reduce(&mut rank, 1).unwrap();
        },
    );
}

#[test]
fn the_list_gives_the_first_plugin_that_works_and_has_the_name_asked_for() {
    let list = format!("absent,{},{}", build("other", &["NAME=\"Other\""]), *PLUGIN);
    let devices = |settings_of: fn(usize, &str) -> Settings| {
        let settings = [0, 1].map(|node| settings_of(node, &list));
        in_pair(settings, |rank| rank.unwrap().network_devices().join(", "))
    };
    assert_eq!(devices(with_plugins), ["loop0 of Other, loop1 of Other"; 2]);
    assert!(devices(insisting)[0].starts_with("loop0 of Loopback"));
}

#[test]
fn a_link_that_fails_ends_the_call_in_words() {
    let variants = [
        ("down", &["FAIL_AFTER=1"][..], "could not reach the switch"),
        (
            "silently-down",
            &["FAIL_AFTER=1", "LINGER"],
            "could not reach the switch",
        ),
        ("garbling", &["GARBLE"], "outside its link"),
        ("unpinning", &["FAIL_REGISTER"], "raise `ulimit -l`"),
    ];
    pass_in_processes(2, variants.len(), |mut place| {
        for (variant, macros, words) in variants {
            // The sound end fails too when the other closes, which must not hide the cause.
            let plugin = match place.rank {
                0 => PLUGIN.clone(),
                _ => build(variant, macros),
            };
            let calls = |mut rank| (0..3).try_for_each(|seed| all_reduce(&mut rank, seed));
            let outcome = place
                .join(&with_plugins(place.rank, &plugin))
                .and_then(calls);
            assert_says(outcome, words);
        }
    });
}

#[test]
fn both_ends_name_the_limit_if_neither_can_register_memory() {
    let plugin = build("never-pinning", &["FAIL_REGISTER"]);
    let settings = [0, 1].map(|node| insisting(node, &plugin));
    in_pair(settings, |rank| {
        assert_says(all_reduce(&mut rank.unwrap(), 1), "raise `ulimit -l`");
    });
}

mod wire {
    use oxccl_tests::wire::Interface;

    use super::*;

    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn a_plugin_on_rdma_ports_comes_after_verbs_unless_it_is_named() {
        const NOTICE: &str = "plugin Loopback drives RDMA devices";
        pass_in_processes(2, 4, |mut place| {
            let names = r#"DEVICE_NAMES="wire0","wire1+wire0""#;
            let plugin = build("wrapper", &[names, "-Wl,-soname,libnccl-net.so"]);
            // SAFETY: it has no initialiser. The loader now gives it to whoever asks for the default.
            let _default = unsafe { Library::new(&plugin) }.unwrap();
            let mut open = Interface::Verbs.settings(place.rank, "latency=1, latency=1");
            open.network = None;
            let [mut listed, mut named, mut no_ports] = [(); 3].map(|()| open.clone());
            (listed.network_plugins, named.network) = (Some(plugin), Some("Loopback".into()));
            no_ports.verbs.ports = "absent".parse().ok();
            for (settings, kind, is_told) in [
                (open, "verbs", false),
                (listed, "plugin", true),
                (named, "plugin", false),
                (no_ports, "plugin", true),
            ] {
                let mut rank = place.join(&settings).unwrap();
                let notice = rank.link_notice().unwrap_or_default();
                assert_eq!(
                    (rank.link_kinds(), notice.contains(NOTICE)),
                    (vec![kind], is_told)
                );
                all_reduce(&mut rank, 1).unwrap();
            }
        });
    }
}

mod gpu_mps {
    use oxccl_tests::{Backend, Grouping, Message, Trial, run_own_part_on};

    use super::*;

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn fifos_lie_in_the_memory_that_the_plugin_reaches() {
        let variants = [
            ("host", "MEMORIES=HOST"),
            ("both", "MEMORIES=3"),
            ("gpu", "MEMORIES=GPU"),
        ];
        pass_in_processes(2, variants.len(), |mut place| {
            let anywhere = Settings::from_pairs([("NCCL_NET_GDR_LEVEL", "SYS")]).unwrap();
            let setup = Setup::new(2, Source::Any, None);
            let all_reduce = |count| Case::new(Collective::AllReduce, count).trial(&setup, 1);
            let message = |(from, bytes)| Message {
                from,
                to: 1 - from,
                bytes,
                shifted: false,
            };
            let messages = [(0, 100), (1, 5_000_000)].map(message);
            let sends = Trial::of_messages(2, &messages, Grouping::Together, 1);
            let trials = [all_reduce(3), all_reduce(3_000_001), sends];
            for (variant, memories) in variants {
                let plugin = build(&format!("mps-{variant}"), &[memories, "VERSION=11"]);
                let mut settings = insisting(place.rank, &plugin);
                settings.verbs.gpu_direct = anywhere.verbs.gpu_direct;
                let mut rank = place.join_on(Backend::Gpu, &settings).unwrap();
                run_own_part_on(Backend::Gpu, &mut rank, trials.to_vec()).unwrap();
                assert_eq!(read::<u64>(&plugin, "flushes") > 0, variant != "host");
            }
        });
    }
}
