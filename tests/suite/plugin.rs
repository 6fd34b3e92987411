//! `plugin` links between CPU ranks, over the plugin in `tests/plugin`.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use oxccl::{Collective, Communicator, Error, Protocol, Settings, UniqueId};
use oxccl_tests::{Case, Setup, Source, local_settings, pass_in_processes, run_own_part};

use crate::network::on_node;
use crate::processes::{all_reduce, assert_says, conform_with, kill, on_threads};

static PLUGIN: LazyLock<String> = LazyLock::new(|| build("plain", &[]));

/// Compiles a variant, and gives its path. Other processes may be doing the same.
fn build(variant: &str, macros: &[&str]) -> String {
    let path = format!("{}/plugin-{variant}.so", env!("CARGO_TARGET_TMPDIR"));
    let fresh = format!("{path}.{}", std::process::id());
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-o", &fresh])
        .args(macros.iter().map(|definition| format!("-D{definition}")))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/plugin/socket.c"))
        .status();
    assert!(status.unwrap().success());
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
fn in_pair<T: Send>(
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

#[test]
fn writes_longer_than_a_message_are_cut() {
    let setup = Setup::new(2, Source::Any, None);
    let trial = Case::new(Collective::AllReduce, 5_000_001).trial(&setup, 1);
    let mut settings = [0, 1].map(|node| with_plugins(node, &PLUGIN));
    for settings in &mut settings {
        (settings.buffer_bytes, settings.max_blocks) = (Some(8 << 20), Some(1));
    }
    in_pair(settings, |rank| {
        let mut rank = rank.unwrap();
        assert_eq!(rank.link_kinds(), ["plugin"]);
        run_own_part(&mut rank, vec![trial.clone()]).unwrap();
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
        (build("tuner", &["SYMBOL=tuner"]), "no ncclNetPlugin_v7"),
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
fn nccl_net_gives_way_if_it_names_a_version_that_only_nccl_speaks() {
    let plugin = build("v10", &["SYMBOL=ncclNetPlugin_v10"]);
    in_pair([0, 1].map(|node| insisting(node, &plugin)), |rank| {
        let mut rank = rank.unwrap();
        let notice = rank.link_notice().unwrap();
        assert!(notice.starts_with("nodes talk over tcp"), "{notice}");
        assert!(notice.contains("NCCL_NET=Loopback counts as unset"));
        all_reduce(&mut rank, 1).unwrap();
    });
}

#[test]
fn the_list_gives_the_first_plugin_that_works_and_has_the_name_asked_for() {
    let list = format!("absent,{},{}", build("other", &["NAME=\"Other\""]), *PLUGIN);
    let devices = |settings_of: fn(usize, &str) -> Settings| {
        let settings = [0, 1].map(|node| settings_of(node, &list));
        in_pair(settings, |rank| rank.unwrap().network_devices().concat())
    };
    assert_eq!(devices(with_plugins), ["loop0 of Other", "loop1 of Other"]);
    assert_eq!(devices(insisting)[0], "loop0 of Loopback");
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
        ("stranger", &["NAME=\"Stranger\""], "another plugin than"),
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
