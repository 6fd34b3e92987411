//! The generated source, given to the real compiler. This needs NVRTC but no GPU.

use std::collections::HashSet;

use oxccl::algorithms::{Algorithm, Verified};
use oxccl::tools::{self, Variant};
use oxccl::{Collective, DataType, Protocol, Settings};
use oxccl_tests::{
    Failures, Op, base_settings, built_in, built_ins, code_of, parallel_map, pass_in_processes,
};

use crate::corpus::FILES;
use crate::settings::logged;

/// A kernel's source, with a name for reports.
struct Kernel {
    name: String,
    source: String,
    /// Whether it reduces 8-bit floats, which sm_80 cannot.
    needs_sm_90: bool,
}

impl Kernel {
    fn of_source(name: String, source: String) -> Self {
        Self {
            name,
            source,
            needs_sm_90: false,
        }
    }

    fn new(
        name: &str,
        schedule: &Verified,
        protocol: Protocol,
        data_type: DataType,
        op: Op,
    ) -> Self {
        let collective = schedule.schedule().collective;
        let variant = Variant {
            protocol: Some(protocol),
            data_type,
            op: op.of_rank(data_type, 0),
            ..Variant::default()
        };
        Self {
            name: format!("{name} for {collective}, {protocol}, {data_type} {op:?}"),
            source: tools::emit(schedule, variant),
            needs_sm_90: data_type.is_float() && data_type.size() == 1,
        }
    }

    fn float_sum(name: &str, schedule: &Verified, protocol: Protocol) -> Self {
        Self::new(name, schedule, protocol, DataType::F32, Op::Sum)
    }

    fn over_network(name: &str, schedule: &Verified, protocol: Protocol) -> Self {
        let collective = schedule.schedule().collective;
        let name = format!("{name} for {collective}, {protocol}, over a network");
        let variant = Variant {
            protocol: Some(protocol),
            network: true,
            ..Variant::default()
        };
        Self::of_source(name, tools::emit(schedule, variant))
    }

    fn list(schedule: &Verified, protocols: &[Protocol], network: bool) -> Self {
        Self {
            name: format!("a list of calls with {protocols:?}, network {network}"),
            source: tools::list_source(schedule, protocols, network),
            needs_sm_90: false,
        }
    }

    fn general(protocol: Protocol) -> Self {
        let name = format!("the general kernel for {protocol}");
        Self::of_source(name, tools::general_source(protocol))
    }

    fn transfers(network: bool) -> Self {
        let name = format!("sendrecv, network {network}");
        Self::of_source(name, tools::transfers_source(network))
    }

    fn all_to_all_v() -> Self {
        Self::of_source("all-to-all-v".into(), tools::all_to_all_v_source())
    }
}

/// A cached kernel would not test the compiler.
fn uncached() -> Settings {
    let mut settings = base_settings();
    settings.cache_dir = None;
    settings
}

/// Compiles each distinct kernel for the architectures that `targets` gives for its index.
fn compile_all(mut kernels: Vec<Kernel>, targets: fn(usize) -> &'static [u32]) {
    let mut seen = HashSet::new();
    kernels.retain(|kernel| seen.insert(code_of(&kernel.source)));
    let mut jobs = Vec::new();
    for (index, kernel) in kernels.iter().enumerate() {
        let targets = if kernel.needs_sm_90 {
            &[90]
        } else {
            targets(index)
        };
        jobs.extend(targets.iter().map(|&sm| (kernel, sm)));
    }
    let settings = uncached();
    let outcomes = parallel_map(
        &jobs,
        |_, &(Kernel { name, source, .. }, sm)| match settings.compiler().cubin(source, sm) {
            Ok(cubin) if cubin.starts_with(b"\x7fELF") => Ok(()),
            Ok(_) => Err(format!("{name}, sm_{sm}: the result is no cubin")),
            Err(error) => Err(format!("{name}, sm_{sm}: {error}")),
        },
    );
    let mut failures = Failures::default();
    outcomes
        .into_iter()
        .for_each(|outcome| failures.note(outcome));
    failures.finish();
}

fn both(_: usize) -> &'static [u32] {
    &[80, 90]
}

fn alternately(index: usize) -> &'static [u32] {
    [&[80], &[90]][index / 3 % 2]
}

#[test]
#[ignore = "needs NVRTC"]
fn each_built_in_compiles_on_each_protocol() {
    let mut kernels = vec![Kernel::transfers(false), Kernel::transfers(true)];
    kernels.push(Kernel::all_to_all_v());
    kernels.extend(Protocol::ALL.map(Kernel::general));
    kernels.push(Kernel::of_source(
        "the service kernels".into(),
        tools::service_source(),
    ));
    let ring = built_in(Algorithm::Ring, Collective::AllReduce, 8, 0);
    kernels.push(Kernel::list(&ring, &Protocol::ALL, false));
    kernels.push(Kernel::list(&ring, &Protocol::ALL, true));
    for (algorithm, collective) in built_ins() {
        let schedule = built_in(algorithm, collective, 8, 0);
        let over_network = |it| Kernel::over_network(algorithm.name(), &schedule, it);
        kernels.extend([Protocol::Ll, Protocol::Simple].map(over_network));
        kernels
            .extend(Protocol::ALL.map(|each| Kernel::float_sum(algorithm.name(), &schedule, each)));
    }
    compile_all(kernels, both);
}

#[test]
#[ignore = "needs NVRTC"]
fn each_kind_of_norm_compiles() {
    let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, 8, 0);
    let fused = |(protocol, data_type, length, network)| {
        let variant = Variant {
            protocol: Some(protocol),
            data_type,
            network,
            norm: Some(length),
            has_stages: true,
            ..Variant::default()
        };
        let name = format!("a norm of {length} x {data_type} with {protocol}");
        Kernel::of_source(name, tools::emit(&schedule, variant))
    };
    let mut kernels = Vec::from(
        [
            (Protocol::Ll, DataType::Bf16, 8192, false),
            (Protocol::Direct, DataType::F16, 18432, false),
            (Protocol::Simple, DataType::F32, 100, true),
        ]
        .map(fused),
    );
    kernels.push(Kernel::of_source(
        "the norm's own".into(),
        tools::norm_source(),
    ));
    compile_all(kernels, both);
}

/// A thread has seven predicate registers, and flagged loads and scaling each want one for a source.
#[test]
#[ignore = "needs NVRTC"]
fn averages_of_about_seven_sources_compile() {
    let mut kernels = Vec::new();
    for ranks in [6, 7, 8] {
        let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, ranks, 0);
        let name = format!("allpairs on {ranks} ranks");
        kernels.extend(
            [Protocol::Ll, Protocol::Ll128]
                .map(|each| Kernel::new(&name, &schedule, each, DataType::F32, Op::Avg)),
        );
    }
    compile_all(kernels, |_| &[90]);
}

#[test]
#[ignore = "needs NVRTC"]
fn each_type_and_operator_compiles() {
    let ring = built_in(Algorithm::Ring, Collective::ReduceScatter, 2, 0);
    let mut kernels = Vec::new();
    for (t, data_type) in DataType::ALL.into_iter().enumerate() {
        for (o, op) in Op::ALL.into_iter().enumerate() {
            let protocol = Protocol::ALL[(t + o) % 4];
            kernels.push(Kernel::new("ring", &ring, protocol, data_type, op));
        }
    }
    compile_all(kernels, alternately);
}

#[test]
#[ignore = "needs NVRTC, OXCCL_CORPUS and OXCCL_PLANS"]
fn each_corpus_file_compiles_on_its_own_protocol() {
    let kernels = FILES.iter().map(|(name, schedule)| {
        Kernel::float_sum(name, schedule, schedule.schedule().protocol.into())
    });
    compile_all(kernels.collect(), both);
}

/// The opcodes of some PTX, each cut at its dots.
fn opcodes(ptx: &str) -> Vec<Vec<&str>> {
    let statements = ptx
        .lines()
        .map(|line| line.split("//").next().unwrap_or_default());
    let statements = statements.flat_map(|line| line.split([';', '{', '}']));
    let opcode = |statement| str::split_whitespace(statement).find(|word| !word.starts_with('@'));
    let opcodes = statements.filter_map(opcode);
    opcodes.map(|opcode| opcode.split('.').collect()).collect()
}

/// What one GPU would forgive and two would not: narrow scopes, cached loads and atomics.
fn unsafe_across_gpus(opcode: &[&str]) -> bool {
    let has = |words: &[&str]| opcode.iter().any(|part| words.contains(part));
    match opcode[0] {
        "atom" | "red" | "ldu" => true,
        "fence" | "membar" => !has(&["sys"]),
        "ld" | "st" if has(&["param", "shared", "local", "const"]) => false,
        "ld" | "st" => has(&["nc"]) || !has(&["sys", "volatile"]),
        _ => false,
    }
}

#[test]
fn the_reading_of_ptx_finds_what_it_looks_for() {
    let ptx = "ld.global.nc.u32 %r1, [%rd1]; @%p1 st.relaxed.gpu.global.u64 [%rd1], %rd2;
               { atom.global.add.u32 %r1, [%rd1], 1; } ld.u32 %r1, [%rd1]; membar.gl;
               ld.acquire.sys.global.u64 %rd1, [%rd2]; st.shared.u32 [%r1], 0; // ld.global.u8";
    let opcodes = opcodes(ptx);
    let found = opcodes.iter().filter(|opcode| unsafe_across_gpus(opcode));
    let found: Vec<_> = found.map(|opcode| opcode[0]).collect();
    assert_eq!(found, ["ld", "st", "atom", "ld", "membar"]);
}

/// The transfer kernel without its accesses to a group's list of messages and its counters. Those are the
/// rank's own, and in PTX nothing tells them from a peer's memory.
fn transfers_without_own_memory(network: bool) -> Kernel {
    let mut kernel = Kernel::transfers(network);
    for (access, stand_in) in [
        ("(const Message*)group.overflow", "group.messages"),
        ("((Message*)group.overflow)[threadIdx.x] =", ""),
        ("atomicInc((u32*)counter,", "("),
    ] {
        assert!(kernel.source.contains(access), "{access} has been reworded");
        kernel.source = kernel.source.replace(access, stand_in);
    }
    kernel
}

/// The general kernel without its reads of a table that is too long to copy, for the same reason.
fn general_with_copied_tables(protocol: Protocol) -> Kernel {
    let (mut kernel, choice) = (Kernel::general(protocol), "return launch.table_fits;");
    assert!(kernel.source.contains(choice), "{choice} has been reworded");
    kernel.source = kernel.source.replace(choice, "return true;");
    kernel
}

#[test]
#[ignore = "needs NVRTC"]
fn every_access_to_global_memory_has_system_scope() {
    let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, 4, 0);
    // Without flags in the data, a release and an acquire must order it.
    let both = |protocol| {
        let is_fenced = matches!(protocol, Protocol::Simple | Protocol::Direct);
        let specialised = Kernel::float_sum("allpairs", &schedule, protocol);
        [specialised, general_with_copied_tables(protocol)].map(|it| (it, is_fenced))
    };
    let kernels = (Protocol::ALL.into_iter().flat_map(both))
        .chain([false, true].map(|network| (transfers_without_own_memory(network), true)))
        .chain([(Kernel::all_to_all_v(), true)])
        .chain([(Kernel::list(&schedule, &Protocol::ALL, false), true)])
        .chain(
            [Protocol::Ll, Protocol::Simple]
                .map(|it| (Kernel::over_network("allpairs", &schedule, it), true)),
        );
    let mut failures = Failures::default();
    for (Kernel { name, source, .. }, is_fenced) in kernels {
        let ptx = uncached().compiler().ptx(&source, 90).unwrap();
        let opcodes = opcodes(&ptx);
        let count = |parts: &[&str]| {
            let matches = |opcode: &&Vec<&str>| parts.iter().all(|part| opcode.contains(part));
            opcodes.iter().filter(matches).count()
        };
        let found = opcodes.iter().filter(|opcode| unsafe_across_gpus(opcode));
        let found: HashSet<String> = found.map(|opcode| opcode.join(".")).collect();
        let fences = count(&["fence", "sys"]);
        let is_ordered = ["acquire", "release"]
            .iter()
            .all(|half| count(&[half, "sys"]) + fences > 0);
        assert!(count(&["ld", "sys"]) > 0, "{name} seems to load nothing");
        failures.note(if !found.is_empty() {
            Err(format!("{name} has {found:?}"))
        } else if is_fenced && !is_ordered {
            Err(format!("{name} lacks a release or an acquire"))
        } else {
            Ok(())
        });
    }
    failures.finish();
}

#[test]
#[ignore = "needs NVRTC"]
fn only_a_traced_kernel_logs_events() {
    let schedule = built_in(Algorithm::Ring, Collective::AllReduce, 3, 0);
    for protocol in [Protocol::Ll, Protocol::Direct] {
        // All other stores to global memory are at system scope.
        let logs = |source: &str| {
            let ptx = uncached().compiler().ptx(source, 90).unwrap();
            let is_plain = |line: &str| {
                ["st.global.", "st.u", "st.v2", "st.v4"]
                    .iter()
                    .any(|store| line.trim().starts_with(store))
            };
            ptx.lines().any(is_plain)
        };
        let traced = Variant {
            protocol: Some(protocol),
            traces: true,
            ..Variant::default()
        };
        assert!(logs(&tools::emit(&schedule, traced)));
        assert!(!logs(
            &Kernel::float_sum("ring", &schedule, protocol).source
        ));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_cache_that_cannot_be_written_costs_one_warning() {
    pass_in_processes(1, 0, |_| {
        let log = tempfile::NamedTempFile::new().unwrap();
        oxccl::Communicator::on_host(1, &logged(&log, &[])).unwrap();
        // Not even root can make a folder inside a file.
        let mut settings = uncached();
        settings.cache_dir = Some(log.path().join("cache"));
        for name in ["a", "b"] {
            let source = format!("__global__ void {name}() {{}}");
            assert!(!settings.compiler().cubin(&source, 90).unwrap().is_empty());
        }
        let text = std::fs::read_to_string(log.path()).unwrap();
        assert_eq!(text.matches("OXCCL_CACHE_DIR").count(), 1, "{text}");
    });
}
