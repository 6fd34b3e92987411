//! Which events come before which, and whether what they wrote is visible by then.

use super::budget::Budget;
use crate::ir::Refusal;

/// An event. Its predecessors have lower numbers.
pub type Node = u32;

/// An index of an edge.
pub type EdgeId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    None,
    /// The earlier event has run, so its reads are over. Its writes may still be on their way.
    Relaxed,
    /// Its writes are visible too.
    Fenced,
}

/// Whether the first event comes before the second, and the order that is enough.
pub type Question = (Node, Node, Order);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Single,
    /// Many threads meet.
    Join,
    /// A rank has returned from one call, and has not yet entered the next.
    BetweenCalls,
}

struct Entry {
    event: Event,
    /// Where its edges end.
    edges: u32,
    /// A join that follows it directly, or else the node itself.
    next_join: Node,
}

#[derive(Default)]
pub struct Graph {
    /// The edges into each node, one node after another.
    edges: Vec<(Node, Order)>,
    nodes: Vec<Entry>,
}

/// The sources of one sweep that reach a node, a bit for each.
#[derive(Clone, Copy, Default)]
struct Reach {
    any: u128,
    fenced: u128,
    /// Those fenced before the end of a call. A kernel's end makes them visible to all, so from
    /// there any chain will do.
    published: u128,
}

impl Graph {
    pub fn edges(&self) -> usize {
        self.edges.len()
    }

    /// Adds an edge into the node that is added next.
    pub fn edge(&mut self, from: Node, order: Order) -> EdgeId {
        self.edges.push((from, order));
        self.edges.len() - 1
    }

    /// Adds a node, with fenced edges from `after`.
    pub fn add(&mut self, event: Event, after: impl IntoIterator<Item = Node>) -> Node {
        let node = self.nodes.len() as Node;
        for from in after {
            self.edges.push((from, Order::Fenced));
            if event != Event::Single {
                self.nodes[from as usize].next_join = node;
            }
        }
        self.nodes.push(Entry {
            event,
            edges: self.edges.len() as u32,
            next_join: node,
        });
        node
    }

    pub fn node(&mut self, after: impl IntoIterator<Item = Node>) -> Node {
        self.add(Event::Single, after)
    }

    /// Says whether the edge was still there.
    pub fn remove(&mut self, edge: EdgeId) -> bool {
        std::mem::replace(&mut self.edges[edge].1, Order::None) != Order::None
    }

    fn edges_into(&self, node: Node) -> &[(Node, Order)] {
        let start = node
            .checked_sub(1)
            .map_or(0, |before| self.nodes[before as usize].edges);
        &self.edges[start as usize..self.nodes[node as usize].edges as usize]
    }

    /// The order of each pair, or a weaker one that is enough. A node is before itself.
    ///
    /// A sweep costs as much as the graph is large, and serves 128 first nodes. So it comes after a
    /// search nearby, and is first tried from their next joins, which are few.
    pub fn orders(
        &self,
        questions: &[Question],
        budget: &mut Budget,
    ) -> Result<Vec<Order>, Refusal> {
        let (mut stack, mut work) = (Vec::new(), 0);
        let nearby = |&question: &Question| self.search(question, &mut stack, &mut work);
        let mut orders = Vec::from_iter(questions.iter().map(nearby));
        budget.spend(work)?;
        for is_exact in [false, true] {
            let open = questions
                .iter()
                .enumerate()
                .filter_map(|(index, &(from, to, enough))| {
                    let from = if is_exact {
                        from
                    } else {
                        self.nodes[from as usize].next_join
                    };
                    (orders[index] < enough && from <= to).then_some((from, to, index))
                });
            self.sweep_all(open.collect(), &mut orders, budget)?;
        }
        Ok(orders)
    }

    /// Looks for a short chain that passes through no join. Gives `None` unless it is enough.
    fn search(&self, (from, to, enough): Question, stack: &mut Vec<Node>, work: &mut u64) -> Order {
        const MOST_EDGES: u64 = 256;
        if from == to {
            return Order::Fenced;
        }
        let limit = *work + MOST_EDGES;
        stack.clear();
        stack.push(to);
        while let Some(node) = stack.pop().filter(|_| *work < limit) {
            for &(earlier, order) in self.edges_into(node).iter().take(MOST_EDGES as usize) {
                *work += 1;
                if order >= enough && earlier == from {
                    return enough;
                } else if order >= enough
                    && earlier > from
                    && self.nodes[earlier as usize].event == Event::Single
                {
                    stack.push(earlier);
                }
            }
        }
        Order::None
    }

    /// Sets the order at the index of each pair that is ordered.
    fn sweep_all(
        &self,
        mut open: Vec<(Node, Node, usize)>,
        orders: &mut [Order],
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        open.sort_unstable();
        let by_source = Vec::from_iter(open.chunk_by(|a, b| a.0 == b.0));
        let mut reach = Vec::new();
        for batch in by_source.chunks(u128::BITS as usize) {
            let first = batch[0][0].0;
            let last = batch
                .iter()
                .map(|pairs| pairs[pairs.len() - 1].1)
                .fold(first, Node::max);
            reach.clear();
            reach.resize((last - first) as usize + 1, Reach::default());
            for (bit, pairs) in batch.iter().enumerate() {
                let own = &mut reach[(pairs[0].0 - first) as usize];
                (own.any, own.fenced) = (1 << bit, 1 << bit);
            }
            budget.spend(self.sweep(first, &mut reach))?;
            for (bit, pairs) in batch.iter().enumerate() {
                for &(_, to, index) in *pairs {
                    let found = reach[(to - first) as usize];
                    if (found.fenced | found.published) >> bit & 1 == 1 {
                        orders[index] = Order::Fenced;
                    } else if found.any >> bit & 1 == 1 {
                        orders[index] = Order::Relaxed;
                    }
                }
            }
        }
        Ok(())
    }

    /// Carries `reach`, which starts at the node `first`, along the edges. Gives the work done.
    fn sweep(&self, first: Node, reach: &mut [Reach]) -> u64 {
        let mut work = 0;
        for index in 0..reach.len() {
            let (node, mut own) = (first + index as Node, reach[index]);
            let edges = self.edges_into(node);
            work += 1 + edges.len() as u64;
            for &(from, order) in edges {
                if from >= first && order != Order::None {
                    let earlier = &reach[(from - first) as usize];
                    own.any |= earlier.any;
                    own.published |= earlier.published;
                    if order == Order::Fenced {
                        own.fenced |= earlier.fenced;
                    }
                }
            }
            if self.nodes[node as usize].event == Event::BetweenCalls {
                own.published |= own.fenced;
            }
            reach[index] = own;
        }
        work
    }
}
