//! Which steps are behind each value of a data flow. Only traces ask, so it is worked out again.

use super::graph::Graph;
use super::run::Run;
use super::steps::Steps;
use super::{Verified, connections, extract};
use crate::dataflow::{Handled, ValueId};

impl Verified {
    /// Each chunk of each step that goes towards an output, in an order in which they can run.
    #[doc(hidden)]
    pub fn handled(&self) -> Vec<Handled> {
        let steps = Steps::new(&self.schedule);
        let proved = "a verified schedule runs";
        let senders = connections::pair(&steps).expect(proved);
        let graph = Graph::new(&steps, &senders);
        let placement = self.schedule.placements().next().expect(proved);
        let run = Run::new(&steps, &graph, &senders, placement);
        let live = extract::live(&run, &extract::outputs(&run, self.root()));
        let mut kept = (0..).map(ValueId);
        let ids: Vec<_> = (live.iter().map(|live| live.then(|| kept.next())?)).collect();
        let handled = run.moves.iter().filter_map(|done| {
            let name = steps.get(done.step?);
            Some(Handled {
                rank: name.rank,
                block: name.block,
                step: name.position,
                value: ids[done.value.index()]?,
            })
        });
        handled.collect()
    }
}
