//! Runs the passes in order. The crate's README lists what a new one needs.

use std::collections::BTreeSet;

use oxccl_algorithms::Collective;
use oxccl_algorithms::dataflow::{Dataflow, Origin};

use super::graph::Classes;
use super::passes::depth::depths;
use super::passes::form::Form;
use super::passes::{classes, direct, fuse, in_place, progress};
use super::summary::Counter;
use super::{MAX_OPERANDS, Plan, PlanSummary, Shape};

pub(super) fn plan(flow: &Dataflow, literal: bool) -> Plan {
    let (summary, shapes, [staged, direct]) = run(flow, literal, Goal::Tables);
    Plan {
        summary,
        shapes,
        reduces: FlowProperties::of(flow).reduces,
        staged: staged.expect("tables were asked for"),
        direct,
        traced: None,
    }
}

impl PlanSummary {
    /// The summary that [`Plan::new`] would give, made far more quickly. It counts the direct form
    /// only if `with_direct`.
    pub fn new(flow: &Dataflow, literal: bool, with_direct: bool) -> Self {
        run(flow, literal, Goal::Summary { with_direct }).0
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Tables,
    Summary { with_direct: bool },
}

/// Gives the summary, the shapes in order, and for [`Goal::Tables`] the staged and the direct form.
fn run(flow: &Dataflow, literal: bool, goal: Goal) -> (PlanSummary, Vec<Shape>, [Option<Form>; 2]) {
    let (properties, ranks) = (FlowProperties::of(flow), flow.outputs.len());
    let aliases = in_place::Aliases::new(flow.collective, properties.reduces);
    let classes = classes::find(flow, !literal);
    // Classes are independent, so a summary takes one at a time and keeps only its counts. That
    // stays within the CPU's cache at a thousand ranks.
    let split = (goal != Goal::Tables).then(|| classes::split(flow, &classes));
    let (parts, part_classes) = match &split {
        Some(parts) => (&parts[..], Classes::one_of(&classes)),
        None => (std::slice::from_ref(flow), classes),
    };
    let mut forms = [None, None];

    // Narrower tasks come in fewer shapes, so the width halves until the shapes fit the code budget.
    let mut width = (!literal).then_some(MAX_OPERANDS);
    let (staged, shapes) = 'width: loop {
        let (mut counter, mut shapes) = (Counter::new(ranks), BTreeSet::new());
        for part in parts {
            let mut graph = fuse::fuse(part, &part_classes, width);
            if !fuse::shapes_fit(&graph, &mut shapes) {
                width = width.map(|width| width / 2);
                continue 'width;
            }
            let safety = in_place::repair(&mut graph, &aliases, properties.reads_output);
            let depths = depths(&graph);
            counter.add(&graph, &depths);
            forms[0] = (goal == Goal::Tables).then(|| Form::new(&graph, &depths, &shapes, safety));
        }
        break (counter.finish(), shapes);
    };

    let wants_direct = !literal && goal != Goal::Summary { with_direct: false };
    let direct = (wants_direct && properties.can_be_direct).then(|| {
        let (mut counter, traffic) = (
            Counter::new(ranks),
            direct::Traffic::new(ranks, &staged.hops),
        );
        for part in parts {
            let mut graph = fuse::fuse(part, &part_classes, width);
            direct::skip_staging(&mut graph, &traffic);
            let depths = depths(&graph);
            counter.add(&graph, &depths);
            forms[1] = (goal == Goal::Tables).then(|| {
                let safety = in_place::judge(&graph, &depths, &aliases);
                Form::new(&graph, &depths, &shapes, safety)
            });
        }
        counter.finish()
    });

    for (form, summary) in forms
        .iter()
        .flatten()
        .zip([&staged].into_iter().chain(&direct))
    {
        assert_eq!(
            progress::prove(form, summary),
            Ok(()),
            "the compiler made a bad plan"
        );
    }
    let summary = PlanSummary {
        classes,
        staged,
        direct,
    };
    (summary, shapes.into_iter().collect(), forms)
}

/// What the passes must know about a data flow as a whole.
struct FlowProperties {
    reduces: bool,
    reads_output: bool,
    can_be_direct: bool,
}

impl FlowProperties {
    fn of(flow: &Dataflow) -> Self {
        let values = || flow.values.iter().map(|value| value.origin);
        let custom = flow.collective == Collective::Custom;
        let custom_sums = custom && values().any(|origin| matches!(origin, Origin::Sum(..)));
        let reads_output = values().any(|origin| matches!(origin, Origin::PriorOutput(_)));
        Self {
            reduces: custom_sums || (flow.collective.has_operator() && !custom),
            reads_output,
            // Peers cannot store into an output that the schedule reads, or that differs from what it sends on.
            can_be_direct: !custom_sums && !reads_output,
        }
    }
}
