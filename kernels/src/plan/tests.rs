use oxccl_algorithms::{Algorithm, Collective, Nodes, Request, verify};
use oxccl_transports::link::LinkLayout;

use super::passes::{fuse, progress};
use super::summary::FormSummary;
use super::*;
use crate::DataType;
use crate::plan::table::{Table, place};

fn plan(
    algorithm: Algorithm,
    collective: Collective,
    ranks: u32,
    channels: u32,
    literal: bool,
) -> Plan {
    let request = Request::new(collective, ranks).with_channels(channels);
    Plan::new(
        &verify(algorithm.generate(&request).unwrap()).unwrap(),
        literal,
    )
}

/// Each task's depth, and how many sources and sinks it has.
fn tasks_of(table: &Table) -> Vec<(u32, u8, u8)> {
    table
        .tasks
        .iter()
        .map(|task| (task.depth, task.sources, task.sinks))
        .collect()
}

#[test]
fn two_shot_collapses_to_one_direct_task_on_each_rank() {
    let plan = plan(Algorithm::AllPairs, Collective::AllReduce, 8, 3, false);
    assert_eq!(
        (plan.summary.classes.count, plan.summary.classes.columns()),
        (8, 24)
    );
    assert_eq!(plan.summary.form(Protocol::Direct).local.cells, 0);
    assert!(plan.is_direct_in_place());
    for table in &plan.form(Protocol::Direct).tables {
        assert_eq!(tasks_of(table), [(0, 8, 8)]);
    }
}

#[test]
fn a_literal_plan_merges_and_fuses_nothing() {
    let plan = plan(Algorithm::AllPairs, Collective::AllReduce, 4, 2, true);
    assert_eq!(
        (plan.summary.classes.run, plan.summary.classes.count),
        (1, 8)
    );
    for (rank, table) in plan.form(Protocol::Direct).tables.iter().enumerate() {
        assert!(table.tasks.iter().all(|task| task.sources <= 2));
        assert!(
            table
                .operands
                .iter()
                .all(|operand| operand.is_cell() || operand.peer() == rank)
        );
    }
}

#[test]
fn a_direct_ring_stages_only_partial_sums() {
    let plan = plan(Algorithm::Ring, Collective::AllReduce, 8, 1, false);
    assert_eq!(
        (
            plan.summary.staged.depth,
            plan.summary.staged.local.cells,
            plan.summary.staged.local.hold
        ),
        (14, 14, 1)
    );
    assert_eq!(
        (
            plan.summary.form(Protocol::Direct).depth,
            plan.summary.form(Protocol::Direct).local.cells
        ),
        (12, 6)
    );
}

#[test]
fn receivers_pull_from_a_root_and_senders_push_to_it() {
    let broadcast = plan(Algorithm::AllPairs, Collective::Broadcast, 4, 1, false);
    let pulled = broadcast.form(Protocol::Direct).tables[3].operands[0];
    assert_eq!((pulled.peer(), pulled.place()), (0, place::INPUT));
    let gather = plan(Algorithm::AllPairs, Collective::Gather, 4, 1, false);
    let pushed = gather.form(Protocol::Direct).tables[3].operands[1];
    assert_eq!(
        (pushed.peer(), pushed.place(), pushed.index),
        (0, place::OUTPUT, 3)
    );
}

#[test]
fn in_place_hazards_order_ticks_and_forbid_direct_access() {
    for (algorithm, collective, has_hazard) in [
        (Algorithm::OneShot, Collective::AllReduce, true),
        (Algorithm::AllPairs, Collective::AllToAll, true),
        (Algorithm::AllPairs, Collective::AllGather, false),
        (Algorithm::Ring, Collective::AllReduce, false),
    ] {
        let plan = plan(algorithm, collective, 4, 1, false);
        assert_eq!(
            plan.staged.orders_ticks(true),
            has_hazard,
            "{algorithm} {collective}"
        );
        assert_eq!(
            plan.is_direct_in_place(),
            !has_hazard,
            "{algorithm} {collective}"
        );
        assert!(!plan.staged.orders_ticks(false));
    }
}

#[test]
fn no_task_has_more_operands_than_a_warp_has_lanes() {
    let plan = plan(Algorithm::AllPairs, Collective::AllReduce, 70, 1, false);
    let tasks = [&plan.staged, plan.form(Protocol::Direct)]
        .into_iter()
        .flat_map(|form| &form.tables)
        .flat_map(|table| &table.tasks);
    let widest = tasks.map(|task| task.sources.max(task.sinks)).max();
    assert_eq!(widest, Some(MAX_OPERANDS as u8));
    assert!(plan.shapes.iter().map(Shape::sources).sum::<usize>() <= fuse::CODE_BUDGET);
    assert_eq!(
        plan.payload(Protocol::Direct),
        plan.payload(Protocol::Simple)
    );
}

#[test]
fn the_proof_refuses_tables_that_could_hang_or_overwrite() {
    let plan = plan(Algorithm::Ring, Collective::AllReduce, 3, 1, false);
    let refusal = |damage: fn(&mut Form, &mut FormSummary)| {
        let (mut form, mut summary) = (plan.staged.clone(), plan.summary.staged.clone());
        damage(&mut form, &mut summary);
        progress::prove(&form, &summary).unwrap_err()
    };
    assert!(refusal(|_, summary| summary.local.hold = 0).contains("outside its ticks"));
    assert!(refusal(|form, _| form.tables[1].neighbours[0].lag = 0).contains("same tick"));
    assert!(refusal(|form, _| form.tables[0].neighbours[1].needs_progress = 0).contains("silent"));
    assert!(refusal(|_, summary| summary.local.cells -= 1).contains("no place"));
    assert!(refusal(|form, _| _ = form.tables[0].tasks.remove(0)).contains("nobody fills"));
    assert!(refusal(|form, _| _ = form.tables[0].tasks.pop()).contains("nobody reads"));
}

#[test]
fn a_network_hop_takes_two_ticks_and_holds_no_cell_within_a_node() {
    let request = Request::new(Collective::AllReduce, 12);
    let schedule =
        Algorithm::Hierarchical.generate_on(&request, &Nodes::consecutive(12, 4).unwrap());
    let is_remote = |a: Rank, b: Rank| a.0 / 4 != b.0 / 4;
    let plan = Plan::across(&verify(schedule.unwrap()).unwrap(), false, &is_remote);
    let FormSummary {
        depth,
        local,
        remote,
        ..
    } = plan.summary.staged;
    assert_eq!((depth, local.hold, remote.hold, remote.cells), (6, 1, 2, 2));
    assert_eq!(plan.summary.form(Protocol::Direct).local.cells, 0);
    for protocol in [Protocol::Simple, Protocol::Direct] {
        let [remote, _] = &plan.form(protocol).tables[1].remotes[..] else {
            panic!("a rank has one peer on each other node");
        };
        assert_eq!((remote.peer, &remote.fills[..]), (5, &[1, 3][..]));
        // With one slice, the tick between the two fills is neither announced nor awaited.
        assert!(remote.filled(3, 1).is_empty());
        assert_eq!(
            [2, 3, 4, 5].map(|tick| remote.needed_for_data(tick, 1)),
            [0, 2, 2, 4]
        );
    }
}

#[test]
fn calls_overlap_on_a_network_link_only_while_their_slices_fit_its_frames() {
    let schedule = Algorithm::Ring.generate(&Request::new(Collective::Broadcast, 2));
    let plan = Plan::across(&verify(schedule.unwrap()).unwrap(), false, &|_, _| true);
    let layout = LinkLayout::new(1, 2, 1 << 20, 1 << 20);
    let extent = plan.summary.extent(10_240, DataType::F32).unwrap();
    let cut = |slices| (plan.summary).cut(&extent, Protocol::Simple, &layout, 1, slices);
    assert_eq!([4, 5].map(|it| cut(it).unwrap().calls_in_flight()), [8, 1]);
}

/// All that cuts and predictions take from a form.
fn counts(form: &FormSummary) -> impl PartialEq + std::fmt::Debug + use<> {
    let mut hops = form.hops.clone();
    hops.sort_unstable();
    let workload = form.workload.clone();
    (form.depth, form.local, form.remote, workload, hops)
}

#[test]
fn the_summary_of_a_built_in_counts_what_its_plan_does() {
    // Beyond 32 ranks, sums and copies to all become chains of tasks.
    for (ranks, per_node, channels, literal) in [
        (1, 1, 1, false),
        (5, 2, 3, false),
        (6, 3, 2, true),
        (8, 8, 5, true),
        (24, 8, 1, false),
        (32, 32, 1, false),
        (35, 35, 1, false),
        (67, 2, 1, false),
    ] {
        let nodes = Nodes::consecutive(ranks, per_node).unwrap();
        let pairs = Algorithm::ALL.map(|algorithm| Collective::ALL.map(|it| (algorithm, it)));
        for (algorithm, collective) in pairs.into_iter().flatten() {
            let request = Request::new(collective, ranks).with_channels(channels);
            let request = request.with_root(Rank(ranks / 2));
            let Ok(flow) = algorithm.dataflow(&request, &nodes) else {
                assert!(!algorithm.serves(collective));
                continue;
            };
            let schedule = algorithm.generate_on(&request, &nodes).unwrap();
            let is_remote = |a: Rank, b: Rank| a.0 / per_node != b.0 / per_node;
            let plan = Plan::across(&verify(schedule).unwrap(), literal, &is_remote);
            let summary = PlanSummary::new(&flow, literal, &is_remote, true);
            assert_eq!(summary.classes, plan.summary.classes);
            let fits = |table: &Table| table.tasks.is_empty() || table.rounds().is_some();
            let all_fit = plan.staged.tables.iter().all(fits);
            let has_rounds = all_fit && ranks as usize <= rounds::ROUND_RANKS;
            assert_eq!(summary.has_rounds(), has_rounds, "{algorithm}, {request:?}");
            for protocol in [Protocol::Simple, Protocol::Direct] {
                let form = plan.summary.form(protocol);
                let mut in_tables = form.clone();
                in_tables.hops = plan.form(protocol).transfers().collect();
                assert!(counts(&in_tables) == counts(form));
                assert!(
                    counts(summary.form(protocol)) == counts(form),
                    "{algorithm}, {request:?}, {protocol:?}"
                );
            }
        }
    }
}
