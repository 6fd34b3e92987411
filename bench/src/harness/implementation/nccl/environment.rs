//! The variables that stock NCCL sees. oxccl has read its own before any is changed here.

use std::env;
use std::ffi::OsStr;

use crate::harness::machine::devices::Gpus;
use crate::harness::sweep::Sweep;

/// Words of ours in `NCCL_ALGO` and `NCCL_PROTO`, at which NCCL would refuse to start.
const OUR_WORDS: [&str; 5] = ["MSCCL", "AllPairs", "OneShot", "Hierarchical", "Direct"];

/// The functions that NCCL lets those variables name.
const FUNCTIONS: [&str; 5] = [
    "Broadcast",
    "Reduce",
    "AllGather",
    "ReduceScatter",
    "AllReduce",
];

const CHOICES: [&str; 2] = ["NCCL_ALGO", "NCCL_PROTO"];

/// The most blocks that NCCL gets on a shared GPU.
const MAX_CTAS: usize = 32;

/// Sets the variables up, and returns the values of those concerned.
pub fn adapt(gpus: &Gpus, sweep: &Sweep) -> Vec<(&'static str, String)> {
    let mut concerned = CHOICES.to_vec();
    for name in CHOICES {
        if let Ok(value) = env::var(name) {
            set(name, without_our_words(&value));
        }
    }
    if sweep.team.is_split() {
        // One address cannot serve several groups.
        set("NCCL_COMM_ID", None::<&str>);
    }
    let policy = sweep.options.cta_policy;
    let mut defaults = Vec::from_iter(policy.map(|it| ("NCCL_CTA_POLICY", it.to_string())));
    if gpus.sharing() > 1 {
        let multiprocessors = gpus.all.iter().map(|gpu| gpu.multiprocessors).min();
        let ctas = ctas(multiprocessors.unwrap_or(0), gpus.sharing());
        defaults.extend([
            ("NCCL_MULTI_RANK_GPU_ENABLE", "1".into()),
            ("NCCL_SOCKET_IFNAME", "lo".into()),
            ("NCCL_MAX_CTAS", ctas.to_string()),
        ]);
    }
    for (name, value) in defaults {
        if env::var_os(name).is_none() {
            set(name, Some(value));
        }
        concerned.push(name);
    }
    let value = |name| Some((name, env::var(name).ok()?));
    concerned.into_iter().filter_map(value).collect()
}

/// Runs `create` with only this algorithm and protocol allowed. NCCL reads both for each
/// communicator that it creates.
pub fn forcing<T>(choice: [&str; 2], create: impl FnOnce() -> T) -> T {
    let before = CHOICES.map(env::var_os);
    for (name, word) in CHOICES.into_iter().zip(choice) {
        set(name, Some(word));
    }
    let created = create();
    for (name, value) in CHOICES.into_iter().zip(before) {
        set(name, value);
    }
    created
}

fn set(name: &str, value: Option<impl AsRef<OsStr>>) {
    // SAFETY: the other threads are the driver's, NCCL's and the bootstrap's. The first two are idle,
    // as no call to either is in progress, and the last never read the environment.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}

/// NCCL hangs unless the blocks of all ranks fit on the GPU, and may round up to a power of two.
fn ctas(multiprocessors: usize, ranks: usize) -> usize {
    1 << (multiprocessors / ranks).clamp(1, MAX_CTAS).ilog2()
}

/// A value like `ring;allreduce:^msccl,tree`, less what only oxccl knows. An entry with no word
/// left is dropped.
fn without_our_words(value: &str) -> Option<String> {
    let among =
        |word: &str, words: &[&str]| words.iter().any(|w| w.eq_ignore_ascii_case(word.trim()));
    let entry = |entry: &str| {
        let (prefix, list) = match entry.split_once(':') {
            Some((function, _)) if !among(function, &FUNCTIONS) => return None,
            Some((function, list)) => (format!("{}:", function.trim()), list.trim()),
            None => (String::new(), entry.trim()),
        };
        let (caret, list) = list
            .strip_prefix('^')
            .map_or(("", list), |list| ("^", list));
        let words = list.split(',').map(str::trim);
        let kept: Vec<_> = words
            .filter(|word| !word.is_empty() && !among(word, &OUR_WORDS))
            .collect();
        (!kept.is_empty()).then(|| format!("{prefix}{caret}{}", kept.join(",")))
    };
    let entries: Vec<_> = value.split(';').filter_map(entry).collect();
    (!entries.is_empty()).then(|| entries.join(";"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_words_are_hidden() {
        for (ours, theirs) in [
            ("MSCCL,RING,TREE", Some("RING,TREE")),
            ("msccl", None),
            ("^Direct", None),
            ("^direct, LL128", Some("^LL128")),
            ("CollNetDirect,AllPairs", Some("CollNetDirect")),
            ("OneShot;allreduce:tree,oneshot", Some("allreduce:tree")),
            ("ring;alltoall:ring", Some("ring")),
        ] {
            assert_eq!(without_our_words(ours).as_deref(), theirs, "{ours}");
        }
    }

    #[test]
    fn all_ranks_blocks_fit() {
        let ctas = [2, 4, 7, 8, 16, 200].map(|ranks| ctas(132, ranks));
        assert_eq!(ctas, [32, 32, 16, 16, 8, 1]);
    }
}
