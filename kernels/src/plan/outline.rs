//! A plan's counts without its tables, for predictions.
//!
//! Classes have nothing to do with each other, so the passes run on one at a time and each is
//! forgotten once it is counted. That stays within the CPU's cache, also at a thousand ranks.

use std::collections::BTreeSet;

use oxccl_algorithms::dataflow::Dataflow;

use super::depth::depths;
use super::direct::{self, Traffic};
use super::fuse::{fuse, note_shapes, within_budget};
use super::in_place::{self, Aliases, Safety};
use super::tally::Tally;
use super::{Classes, Nature, Plan, classes};

impl Plan {
    /// A plan that cannot run, but is cut and predicted exactly as that of [`Plan::new`]. Only if
    /// `with_direct` does it have a direct form.
    pub fn outline(flow: &Dataflow, literal: bool, with_direct: bool) -> Self {
        let (nature, ranks) = (Nature::of(flow), flow.outputs.len());
        let classes = classes::find(flow, !literal);
        let parts = classes::split(flow, &classes);
        let alone = Classes {
            run: 1,
            count: 1,
            repeats: 1,
            ..classes
        };
        let aliases = Aliases::new(flow.collective, nature.reduces);

        let ((width, staged), shapes) = within_budget(literal, |width| {
            let (mut tally, mut shapes) = (Tally::new(ranks), BTreeSet::new());
            for part in &parts {
                let mut graph = fuse(part, &alone, width);
                note_shapes(&graph, &mut shapes)?;
                in_place::repair(&mut graph, &aliases, nature.reads_output);
                tally.add(&graph, &depths(&graph));
            }
            Some(((width, tally.into_form(Vec::new(), Safety::Unsafe)), shapes))
        });
        let direct = (with_direct && !literal && nature.can_be_direct).then(|| {
            let (mut tally, traffic) = (Tally::new(ranks), Traffic::new(ranks, &staged.hops));
            for part in &parts {
                let mut graph = fuse(part, &alone, width);
                direct::skip_staging(&mut graph, &traffic);
                tally.add(&graph, &depths(&graph));
            }
            tally.into_form(Vec::new(), Safety::Unsafe)
        });
        Self {
            classes,
            shapes,
            reduces: nature.reduces,
            staged,
            direct,
            traced: None,
        }
    }
}
