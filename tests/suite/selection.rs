//! Which schedule serves a call, and what the user is told about the others.

use std::fs;
use std::path::PathBuf;

use oxccl::algorithms::{Algorithm, SizeRange, xml};
use oxccl::{Call, Choice, Collective, Communicator, Error, Protocol, Settings};
use oxccl_tests::{Backend, Case, Setup, Team, built_in};
use tempfile::TempDir;

use crate::processes::assert_says;

const RANKS: usize = 4;
const ALL_SIZES: SizeRange = SizeRange { min: 0, max: None };

/// Schedule files for `MSCCL_XML_FILES`.
struct Files {
    folder: TempDir,
    paths: Vec<PathBuf>,
}

impl Files {
    fn new() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
            paths: Vec::new(),
        }
    }

    /// Adds a ring whose file names LL128. If it has a root, that is 2.
    fn with(mut self, name: &str, collective: Collective, ranks: usize, sizes: SizeRange) -> Self {
        let mut schedule = built_in(Algorithm::Ring, collective, ranks, 2)
            .schedule()
            .clone();
        (schedule.sizes, schedule.protocol) = (sizes, oxccl::algorithms::Protocol::Ll128);
        let path = self.folder.path().join(name);
        fs::write(&path, xml::write(&schedule)).unwrap();
        self.paths.push(path);
        self
    }

    fn one_ring() -> Self {
        Self::new().with("ring.xml", Collective::AllReduce, RANKS, ALL_SIZES)
    }

    fn connect(&self, variables: &[(&str, &str)]) -> Result<Communicator, Error> {
        let list = std::env::join_paths(&self.paths).unwrap();
        let files = [("MSCCL_XML_FILES", list.to_str().unwrap())];
        let settings = Settings::from_pairs(variables.iter().chain(&files).copied()).unwrap();
        Ok(Communicator::on_host(RANKS, &settings)?.remove(0))
    }
}

/// A float32 call whose larger buffer has this length.
fn call(collective: Collective, bytes: usize) -> Call {
    Case::new(collective, bytes / 4 / collective.shares(RANKS)).call(0)
}

fn all_reduce(rank: &Communicator, bytes: usize) -> Choice {
    rank.explain(&call(Collective::AllReduce, bytes)).unwrap()
}

fn reasons(choice: &Choice) -> Vec<String> {
    let passed_over = choice.passed_over.iter();
    passed_over
        .map(|each| format!("{}: {}", each.schedule, each.reason))
        .collect()
}

fn is_built_in(choice: &Choice) -> bool {
    choice.algorithm.parse::<Algorithm>().is_ok()
}

#[test]
fn the_first_match_wins() {
    let files = Files::one_ring().with("later.xml", Collective::AllReduce, RANKS, ALL_SIZES);
    let choice = all_reduce(&files.connect(&[]).unwrap(), 1024);
    assert_eq!(choice.algorithm, "ring.xml");
    assert_eq!(reasons(&choice), ["later.xml: ring.xml matches first"]);
}

#[test]
fn sizes_are_those_of_the_larger_buffer_and_include_both_bounds() {
    let sizes = SizeRange {
        min: 1024,
        max: Some(4096),
    };
    for collective in [Collective::AllReduce, Collective::AllGather] {
        let files = Files::new().with("some.xml", collective, RANKS, sizes);
        let rank = files.connect(&[]).unwrap();
        let choice = |bytes| rank.explain(&call(collective, bytes)).unwrap();
        let served = [1008, 1024, 4096, 4112].map(|bytes| !is_built_in(&choice(bytes)));
        assert_eq!(served, [false, true, true, false]);
        assert_eq!(
            reasons(&choice(16)),
            ["some.xml: it is for sizes from 1024 to 4096 bytes"]
        );
    }
}

#[test]
fn other_collectives_rank_counts_and_roots_are_passed_over_with_reasons() {
    let files = Files::one_ring()
        .with("three.xml", Collective::Broadcast, 3, ALL_SIZES)
        .with("rooted.xml", Collective::Broadcast, RANKS, ALL_SIZES);
    let rank = files.connect(&[]).unwrap();
    let broadcast = call(Collective::Broadcast, 64);
    let from = |root| rank.explain(&Call { root, ..broadcast }).unwrap();
    assert_eq!(from(2).algorithm, "rooted.xml");
    assert!(is_built_in(&from(0)));
    let expected = [
        "ring.xml: it is for all_reduce",
        "three.xml: it is for 3 ranks, not 4",
        "rooted.xml: it is for root 2",
    ];
    assert_eq!(reasons(&from(0)), expected);
}

#[test]
fn msccl_alone_makes_an_unserved_call_an_error() {
    let mut rank = Files::one_ring()
        .connect(&[("NCCL_ALGO", "MSCCL")])
        .unwrap();
    assert_eq!(all_reduce(&rank, 64).algorithm, "ring.xml");
    for collective in [
        Collective::AllGather,
        Collective::AllToAll,
        Collective::Custom,
    ] {
        let error = rank.prepare(&call(collective, 64)).unwrap_err();
        assert!(matches!(error, Error::Unserved { .. }), "{error}");
        assert_says(Err::<(), _>(error), "ring.xml: it is for all_reduce");
    }
}

#[test]
fn leaving_msccl_out_passes_schedules_over() {
    let rank = Files::one_ring().connect(&[("NCCL_ALGO", "Tree")]).unwrap();
    let choice = all_reduce(&rank, 64);
    assert_eq!(choice.algorithm, "tree");
    assert_eq!(reasons(&choice), ["ring.xml: NCCL_ALGO leaves out MSCCL"]);
}

#[test]
fn the_customary_list_leaves_every_named_collective_served() {
    let rank = Files::one_ring()
        .connect(&[("NCCL_ALGO", "MSCCL,RING,TREE")])
        .unwrap();
    for collective in Collective::ALL {
        let choice = rank.explain(&call(collective, 64));
        assert_eq!(
            choice.is_ok(),
            collective != Collective::Custom,
            "{choice:?}"
        );
    }
}

#[test]
fn nccl_proto_never_disables_a_schedule() {
    let files = Files::one_ring();
    for protocol in Protocol::ALL {
        let rank = files.connect(&[("NCCL_PROTO", protocol.name())]).unwrap();
        for bytes in [4, 1 << 30] {
            let choice = all_reduce(&rank, bytes);
            assert_eq!(
                (&*choice.algorithm, choice.protocol),
                ("ring.xml", protocol)
            );
        }
    }
}

#[test]
fn literal_mode_keeps_the_files_protocol_if_that_is_allowed() {
    let files = Files::one_ring();
    for (allowed, expected) in [("", Protocol::Ll128), ("Simple", Protocol::Simple)] {
        let rank = files.connect(&[("OXCCL_LITERAL", "1"), ("NCCL_PROTO", allowed)]);
        let choice = all_reduce(&rank.unwrap(), 1 << 24);
        assert_eq!(
            (&*choice.algorithm, choice.protocol),
            ("ring.xml", expected)
        );
    }
}

#[test]
fn block_limits_bound_the_choice() {
    let rank = Files::new()
        .connect(&[("NCCL_MIN_CTAS", "2"), ("NCCL_MAX_NCHANNELS", "3")])
        .unwrap();
    let blocks = [4, 1 << 30].map(|bytes| all_reduce(&rank, bytes).blocks);
    assert_eq!(blocks, [2, 3]);
}

#[test]
fn a_wrong_file_fails_creation_even_if_it_would_be_passed_over() {
    let files = Files::one_ring().with("three.xml", Collective::AllReduce, 3, ALL_SIZES);
    let text = fs::read_to_string(&files.paths[1]).unwrap();
    fs::write(
        &files.paths[1],
        text.replace("\"allreduce\"", "\"alltoall\""),
    )
    .unwrap();
    let message = files.connect(&[]).err().unwrap().to_string();
    assert!(
        message.contains("three.xml") && message.contains("wrong-result"),
        "{message}"
    );
    let rank = files.connect(&[("NCCL_MSCCL_ENABLE", "0")]).unwrap();
    assert!(is_built_in(&all_reduce(&rank, 64)));
}

/// A running sum keeps each chunk in its FIFO for as many ticks as there are chunks.
#[test]
fn a_schedule_that_needs_long_fifos_gives_up_flags_and_blocks_before_memory() {
    const CHUNKS: usize = 512;
    let step = |kind, (src, from), to, count| {
        format!(
            r#"<step s="0" type="{kind}" srcbuf="{src}" srcoff="{from}" dstbuf="o" dstoff="{to}" cnt="{count}" depid="-1" hasdep="0"/>"#
        )
    };
    let sums: String = (1..CHUNKS)
        .map(|chunk| step("re", ("o", chunk - 1), chunk, 1))
        .collect();
    let text = format!(
        r#"<algo coll="custom" nchunksperloop="{CHUNKS}" proto="LL128" inplace="0">
             <gpu id="0" s_chunks="0"><tb id="0" send="1" recv="-1" chan="0">{}</tb></gpu>
             <gpu id="1" s_chunks="0"><tb id="0" send="-1" recv="0" chan="0">{}{sums}</tb></gpu>
           </algo>"#,
        step("s", ("i", 0), 0, CHUNKS),
        step("r", ("i", 0), 0, CHUNKS),
    );
    let schedule = oxccl::algorithms::verify(xml::read(&text).unwrap()).unwrap();
    let mut setup = Setup::of_schedule("running sum", &schedule.into(), None);
    let mut team = Team::new(Backend::Host, &setup);
    assert!(team.ranks[0].memory_bytes() < 128 << 20);
    team.run(&[Case::new(Collective::Custom, 3 * CHUNKS).trial(&setup, 1)])
        .unwrap();
    setup.protocol = Some(Protocol::Ll128);
    let call = Case::new(Collective::Custom, CHUNKS << 20).call(0);
    let choice = Team::new(Backend::Host, &setup).ranks[0].explain(&call);
    assert_eq!(choice.unwrap().protocol, Protocol::Simple);
}
