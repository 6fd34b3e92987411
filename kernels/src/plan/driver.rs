//! Runs the passes in order. The crate's README lists what a new one needs.

use std::collections::BTreeSet;

use oxccl_algorithms::Verified;
use oxccl_algorithms::dataflow::Dataflow;

use super::graph::{Classes, FlowProperties, TaskGraph};
use super::passes::depth::depths;
use super::passes::form::Form;
use super::passes::in_place::Safety;
use super::passes::{classes, direct, fuse, in_place, network, progress};
use super::summary::Counter;
use super::{IsRemote, MAX_OPERANDS, Plan, PlanSummary, Shape};

impl Plan {
    /// Compiles a schedule. A `literal` plan merges no chunks, fuses no steps and stages everything.
    pub fn new(verified: &Verified, literal: bool) -> Self {
        Self::across(verified, literal, &|_, _| false)
    }

    /// As [`Self::new`], for ranks of which some have network links.
    pub fn across(verified: &Verified, literal: bool, is_remote: IsRemote) -> Self {
        let flow = verified.dataflow();
        let passed = run(flow, literal, is_remote, Goal::Tables, Form::new);
        Self::from_forms(flow, literal, passed)
    }

    /// Proves that the finished forms cannot deadlock, and puts the plan together.
    pub(super) fn from_forms(flow: &Dataflow, literal: bool, passed: Passed<Form>) -> Self {
        let (summary, shapes, forms) = passed;
        let summaries = [&summary.staged].into_iter().chain(&summary.direct);
        for (form, summary) in forms.iter().flatten().zip(summaries) {
            assert_eq!(
                progress::prove(form, summary),
                Ok(()),
                "the compiler made a bad plan"
            );
        }
        let [staged, direct] = forms;
        Self {
            scales_first: literal || summary.classes.custom,
            summary,
            shapes: shapes.into_iter().collect(),
            reduces: FlowProperties::of(flow).reduces,
            staged: staged.expect("tables were asked for"),
            direct,
            members: None,
            traced: None,
        }
    }
}

impl PlanSummary {
    /// The summary that [`Plan::across`] would give, made far more quickly. It counts the direct form
    /// only if `with_direct`.
    pub fn new(flow: &Dataflow, literal: bool, is_remote: IsRemote, with_direct: bool) -> Self {
        let goal = Goal::Summary { with_direct };
        run(flow, literal, is_remote, goal, Form::new).0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    Tables,
    Summary { with_direct: bool },
}

/// The summary, the shapes, and for [`Goal::Tables`] the staged and the direct form.
pub(super) type Passed<F> = (PlanSummary, BTreeSet<Shape>, [Option<F>; 2]);

/// Fuses each of `flows`, and has `take` add its tasks to a state. Also gives the width and the shapes.
///
/// Narrower tasks come in fewer shapes, so it starts over with half the width until the shapes fit the
/// code budget.
pub(super) fn fuse_all<S>(
    flows: &[Dataflow],
    classes: &Classes,
    literal: bool,
    start: impl Fn() -> S,
    take: impl Fn(&mut S, TaskGraph, &BTreeSet<Shape>),
) -> (S, Option<usize>, BTreeSet<Shape>) {
    let mut width = (!literal).then_some(MAX_OPERANDS);
    'width: loop {
        let (mut state, mut shapes) = (start(), BTreeSet::new());
        for flow in flows {
            let graph = fuse::fuse(flow, classes, width);
            if !fuse::shapes_fit(&graph, &mut shapes) {
                width = width.map(|width| width / 2);
                continue 'width;
            }
            take(&mut state, graph, &shapes);
        }
        return (state, width, shapes);
    }
}

/// `form` takes each form's finished tasks, with their depths.
pub(super) fn run<F>(
    flow: &Dataflow,
    literal: bool,
    is_remote: IsRemote,
    goal: Goal,
    form: impl Fn(&TaskGraph, &[u32], &BTreeSet<Shape>, Safety) -> F,
) -> Passed<F> {
    let (properties, ranks) = (FlowProperties::of(flow), flow.outputs.len());
    let classes = classes::find(flow, !literal);
    // Classes are independent, so a summary takes one at a time and keeps only its counts. That
    // stays within the CPU's cache at a thousand ranks.
    let split = (goal != Goal::Tables).then(|| classes::split(flow, &classes));
    let (flows, flow_classes) = match &split {
        Some(flows) => (&flows[..], Classes::one_of(&classes)),
        None => (std::slice::from_ref(flow), classes),
    };

    let start = || (Counter::new(ranks), None);
    let finish = |(counter, last): &mut (Counter, _), mut graph, shapes: &_| {
        network::mark(&mut graph, is_remote);
        let safety = in_place::repair(&mut graph, &properties);
        let depths = depths(&graph);
        counter.add(&graph, &depths);
        *last = (goal == Goal::Tables).then(|| form(&graph, &depths, shapes, safety));
    };
    let ((counter, staged), width, shapes) = fuse_all(flows, &flow_classes, literal, start, finish);
    let (mut forms, staged) = ([staged, None], counter.finish());

    let is_all_remote = staged.remote.cells > 0 && staged.local.cells == 0;
    let wants_direct = !literal && !is_all_remote && goal != Goal::Summary { with_direct: false };
    let direct = (wants_direct && properties.can_be_direct).then(|| {
        let (mut counter, traffic) = (
            Counter::new(ranks),
            direct::TransferCounts::new(ranks, &staged.hops),
        );
        for flow in flows {
            let mut graph = fuse::fuse(flow, &flow_classes, width);
            // This fixes the depths, so a network link sees no difference between the forms.
            network::mark(&mut graph, is_remote);
            direct::skip_staging(&mut graph, &traffic);
            let depths = depths(&graph);
            counter.add(&graph, &depths);
            forms[1] = (goal == Goal::Tables).then(|| {
                let safety = in_place::judge(&graph, &depths, &properties);
                form(&graph, &depths, &shapes, safety)
            });
        }
        counter.finish()
    });

    let summary = PlanSummary {
        classes,
        staged,
        direct,
    };
    (summary, shapes, forms)
}
