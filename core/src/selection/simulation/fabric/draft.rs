//! A fabric while it is put together, and the checks that finish it.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_algorithms::graph::{Link, LinkGraph};

use super::{Cable, CableKind, Fabric};

/// The fields are a [`Fabric`]'s, unchecked.
#[derive(Clone, Debug, Default)]
pub(crate) struct Draft {
    pub(crate) gpus: u32,
    pub(crate) switches: u32,
    pub(crate) names: Vec<String>,
    pub(crate) cables: Vec<Cable>,
    /// By default, GPUs share a node if links other than a network's join them.
    pub(crate) nodes: Option<Vec<Vec<u32>>>,
    pub(crate) assumptions: Vec<String>,
}

impl Draft {
    pub(crate) fn new(gpus: u32) -> Self {
        Self {
            gpus,
            ..Self::default()
        }
    }

    /// Adds a switch, and gives its vertex.
    pub(crate) fn switch(&mut self, name: &str) -> u32 {
        self.names.push(name.into());
        self.switches += 1;
        self.gpus + self.switches - 1
    }

    /// Adds a link whose rate has been computed, and so is rounded to what a file would say.
    pub(crate) fn link(&mut self, ends: [u32; 2], rate: f64, kind: CableKind) {
        self.cables.push(Cable {
            ends,
            rate: (rate.clamp(1e-6, 1e6) * 1e9).round() / 1e9,
            kind,
            latency: None,
        });
    }

    pub(crate) fn assume(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.assumptions.contains(&what) {
            self.assumptions.push(what);
        }
    }

    /// A sound draft with only its first `ranks` GPUs, and `per_node` of them on each node.
    pub(crate) fn for_ranks(mut self, ranks: u32, per_node: Option<u32>) -> Result<Self, String> {
        let all = self.gpus;
        if ranks > all {
            return Err(format!("it has {all} GPUs, too few for {ranks} ranks"));
        }
        if let Some(per_node) = per_node {
            let ranks = Vec::from_iter(0..ranks);
            self.nodes = Some(ranks.chunks(per_node as usize).map(Vec::from).collect());
        }
        if ranks == all {
            return Ok(self);
        }
        self.assume(format!(
            "ranks take the first {ranks} of its {all} GPUs, and the others forward nothing"
        ));
        if self.names.is_empty() {
            self.names =
                Vec::from_iter((all..all + self.switches).map(|it| format!("switch {it}")));
        }
        if let Some(nodes) = &mut self.nodes {
            (nodes.iter_mut()).for_each(|node| node.retain(|&gpu| gpu < ranks));
            nodes.retain(|node| !node.is_empty());
        }
        let kept = (0..ranks).chain(all..all + self.switches);
        Ok(self.keeping(kept.collect()).simplified())
    }

    /// The same without switches that lead nowhere, and with one link for a switch that has only two.
    pub(crate) fn simplified(mut self) -> Self {
        let vertices = self.gpus + self.switches;
        let mut cables_at = vec![BTreeSet::new(); vertices as usize];
        for (index, cable) in self.cables.iter().enumerate() {
            for end in cable.ends {
                cables_at[end as usize].insert(index);
            }
        }
        let mut kept = BTreeSet::from_iter(0..vertices);
        let mut pending = Vec::from_iter(self.gpus..vertices);
        while let Some(switch) = pending.pop() {
            let far = |&index: &usize| {
                let [a, b] = self.cables[index].ends;
                (index, if a == switch { b } else { a })
            };
            let own = Vec::from_iter(cables_at[switch as usize].iter().map(far));
            let is_dead_end = own.iter().all(|it| it.1 == own[0].1);
            if !(is_dead_end || own.len() == 2) || !kept.remove(&switch) {
                continue;
            }
            for &(index, neighbour) in &own {
                cables_at[neighbour as usize].remove(&index);
                pending.extend((neighbour >= self.gpus).then_some(neighbour));
            }
            if let (&[(first, a), (second, b)], false) = (&own[..], is_dead_end) {
                let (one, other) = (self.cables[first], self.cables[second]);
                self.cables[first] = Cable {
                    ends: [a, b],
                    rate: one.rate.min(other.rate),
                    kind: one.kind.max(other.kind),
                    latency: [one.latency, other.latency]
                        .into_iter()
                        .flatten()
                        .reduce(|a, b| a + b),
                };
                cables_at[a as usize].insert(first);
                cables_at[b as usize].insert(first);
            }
        }
        self.keeping(kept.into_iter().collect())
    }

    /// The same with only these ascending `vertices`, numbered anew. Its switches must have names.
    fn keeping(self, vertices: Vec<u32>) -> Self {
        let renumbered = |cable: &Cable| {
            let [a, b] = cable.ends.map(|end| vertices.binary_search(&end).ok());
            let ends = [a? as u32, b? as u32];
            Some(Cable { ends, ..*cable })
        };
        let (gpus, switches) = vertices.split_at(vertices.partition_point(|&it| it < self.gpus));
        let name = |switch: &u32| self.names[(switch - self.gpus) as usize].clone();
        Self {
            gpus: gpus.len() as u32,
            switches: switches.len() as u32,
            names: switches.iter().map(name).collect(),
            cables: self.cables.iter().filter_map(renumbered).collect(),
            ..self
        }
    }

    pub(crate) fn finish(mut self) -> Result<Fabric, String> {
        // Parallel links take the order of the first, as a file must have them.
        let mut orders = BTreeMap::new();
        for cable in &mut self.cables {
            let [a, b] = cable.ends;
            cable.ends = *orders.entry((a.min(b), a.max(b))).or_insert([a, b]);
        }
        let link = |&Cable { ends, rate, .. }: &Cable| Link { ends, rate };
        let links = self.cables.iter().map(link).collect();
        let graph = LinkGraph::new(self.gpus, self.switches, links).map_err(|error| {
            let assumed = self.assumptions.iter().map(|what| format!("; {what}"));
            error.to_string() + &String::from_iter(assumed)
        })?;
        let nodes = self.nodes.take().unwrap_or_else(|| self.groups(&graph));
        check_nodes(&nodes, self.gpus)?;
        if nodes.len() > 1 && !self.cables.iter().any(|it| it.kind.network().is_some()) {
            self.assume("nodes talk over verbs, since no link has the kind of a network");
        }
        Ok(Fabric {
            graph: graph.into(),
            cables: self.cables,
            names: self.names,
            nodes,
            assumptions: self.assumptions,
        })
    }

    /// The GPUs that reach each other without a network.
    fn groups(&self, graph: &LinkGraph) -> Vec<Vec<u32>> {
        let (mut groups, mut is_seen) = (BTreeMap::new(), vec![false; graph.vertices()]);
        for first in 0..self.gpus {
            let mut pending = vec![first];
            while let Some(vertex) = pending.pop() {
                if std::mem::replace(&mut is_seen[vertex as usize], true) {
                    continue;
                } else if graph.is_gpu(vertex) {
                    groups
                        .entry(first)
                        .or_insert_with(BTreeSet::new)
                        .insert(vertex);
                }
                let onward = graph.outgoing(vertex).iter();
                let near = onward.filter(|it| self.cables[it.0.link()].kind.network().is_none());
                pending.extend(near.map(|it| it.1));
            }
        }
        groups.into_values().map(Vec::from_iter).collect()
    }
}

fn check_nodes(nodes: &[Vec<u32>], gpus: u32) -> Result<(), String> {
    let mut counts = vec![0_usize; gpus as usize];
    for &gpu in nodes.iter().flatten() {
        let last = gpus - 1;
        let fault = || format!("`nodes` names {gpu}, but the GPUs are 0 to {last}");
        *counts.get_mut(gpu as usize).ok_or_else(fault)? += 1;
    }
    match counts.iter().position(|&count| count != 1) {
        Some(gpu) => Err(format!(
            "`nodes` must name each GPU once, and names GPU {gpu} {} times",
            counts[gpu]
        )),
        None if nodes.iter().any(Vec::is_empty) => Err("`nodes` has an empty node".into()),
        None => Ok(()),
    }
}
