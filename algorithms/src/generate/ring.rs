//! The ring. A chunk either gathers one term at each rank on its way to its owner, or starts at its
//! owner and is left behind at each rank. When every rank owns a chunk, all links are busy in every
//! round and each rank sends the least that the collective allows; the price is a hop for each rank.
//! All-reduce is the first trip followed by the second. Broadcast and reduce are one trip with the
//! root as the only owner.
//!
//! On two levels each node is a ring, and so is each rail. A trip enters each node once, and the trips
//! are spread evenly over the rails. Where every rank owns a chunk, a trip there goes both ways round.
//! That halves its hops and the chunks that share a FIFO, so each message to a network is twice as long.

use super::nodes::Nodes;
use super::span::{Rounds, Shape, Span};
use super::{Build, ChannelPart};
use crate::ir::Chunk;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let result = |owner| Chunk::output(owner, channel.chunk(owner));
    collect(builder, channel, result);
    distribute(builder, channel, result);
}

pub fn reduce_scatter(builder: &mut dyn Build, channel: ChannelPart) {
    let result = |owner| Chunk::output(owner, channel.chunk(0));
    collect(builder, channel, result);
}

pub fn all_gather(builder: &mut dyn Build, channel: ChannelPart) {
    distribute(builder, channel, |owner| {
        Chunk::input(owner, channel.chunk(0))
    });
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    // Sums go up a span, so its ranks are listed against the ring's direction.
    let reversed = |mut ranks: Vec<u32>| {
        ranks[1..].reverse();
        ranks
    };
    channel.each_part(builder, |builder, part| {
        rooted(channel, part, reversed).reduce(builder, channel, channel.chunk(part));
    });
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    channel.each_part(builder, |builder, part| {
        rooted(channel, part, |ranks| ranks).broadcast(builder, channel.chunk(part));
    });
}

/// The span of one part of a rooted collective, with the ranks of each ring put in `order`.
fn rooted(channel: ChannelPart, part: u32, order: impl Fn(Vec<u32>) -> Vec<u32>) -> Span {
    let (nodes, place) = (channel.nodes, part as usize);
    let others = (1..nodes.count()).map(|node| order(nodes.round_node(node, place)));
    Span::new(channel.root)
        .then(Shape::Chain, [order(nodes.round_node(0, 0))])
        .then(Shape::Chain, [order(nodes.along_rail(0, place))])
        .then(Shape::Chain, others)
}

/// The rank that is so many nodes `ahead` of `owner`, and so many `hops` on from its place there.
fn stop(nodes: &Nodes, owner: u32, ahead: usize, hops: usize) -> u32 {
    let (node, place) = nodes.home(owner);
    nodes.at(node + ahead, place + hops)
}

/// How each owner's chunk goes round a ring.
pub fn shape(nodes: &Nodes) -> Shape {
    match nodes.have_two_levels() {
        true => Shape::BothWays,
        false => Shape::Chain,
    }
}

/// The trips along a rail and round each node, between places that count from the first of a trip.
struct Trips {
    rail: Rounds,
    nodes: Vec<Rounds>,
}

impl Trips {
    /// Trips `inwards` end at the first place. They are the mirror image of those outwards, run
    /// backwards, so a chain keeps its direction.
    fn new(nodes: &Nodes, inwards: bool) -> Self {
        let trip = |length: usize| {
            let places = Vec::from_iter(0..length as u32);
            let mut rounds = shape(nodes).rounds(&places);
            if inwards {
                rounds.reverse();
                for (from, to) in rounds.iter_mut().flatten() {
                    (*from, *to) = (length as u32 - *to, length as u32 - *from);
                }
            }
            rounds
        };
        Self {
            rail: trip(nodes.count()),
            nodes: nodes.members().iter().map(|it| trip(it.len())).collect(),
        }
    }

    /// Calls `hop` with each owner, and each sender and receiver of its chunk along its rail.
    fn along_rails(&self, builder: &mut dyn Build, nodes: &Nodes, mut hop: impl OnHop) {
        for round in &self.rail {
            for owner in 0..nodes.ranks() {
                for &(from, to) in round {
                    let ends = [from, to].map(|ahead| stop(nodes, owner, ahead as usize, 0));
                    hop(builder, owner, ends);
                }
            }
            builder.end_round();
        }
    }

    /// The same within the nodes. A round puts one chunk on each link.
    fn round_nodes(&self, builder: &mut dyn Build, nodes: &Nodes, mut hop: impl OnHop) {
        let rounds = self.nodes.iter().map(Vec::len).fold(0, usize::max);
        for (ahead, round) in (0..nodes.count()).flat_map(|it| (0..rounds).map(move |r| (it, r))) {
            for owner in 0..nodes.ranks() {
                let trip = &self.nodes[(nodes.home(owner).0 + ahead) % nodes.count()];
                for &(from, to) in trip.get(round).into_iter().flatten() {
                    let ends = [from, to].map(|hops| stop(nodes, owner, ahead, hops as usize));
                    hop(builder, owner, ends);
                }
            }
            builder.end_round();
        }
    }
}

trait OnHop: FnMut(&mut dyn Build, u32, [u32; 2]) {}
impl<F: FnMut(&mut dyn Build, u32, [u32; 2])> OnHop for F {}

/// Sums each owner's chunk of all inputs into its `result`: round each node, and along its rail.
fn collect(builder: &mut dyn Build, channel: ChannelPart, result: impl Fn(u32) -> Chunk) {
    // Where an owner's sum is on a rank. The builder drops the scratch of one that passes it on at once.
    let sum = |owner, rank, has_added: bool| match has_added {
        false => Chunk::input(rank, channel.chunk(owner)),
        true if rank == owner => result(owner),
        true => Chunk::scratch(rank, channel.chunk(owner)),
    };
    if channel.ranks == 1 {
        builder.copy(sum(0, 0, false), result(0));
    }
    let mut has_added = vec![vec![false; channel.ranks as usize]; channel.ranks as usize];
    let mut add = |builder: &mut dyn Build, owner: u32, ends: [u32; 2]| {
        let has_added = &mut has_added[owner as usize];
        let [sent, local] = ends.map(|rank| sum(owner, rank, has_added[rank as usize]));
        builder.add(sent, local, sum(owner, ends[1], true));
        has_added[ends[1] as usize] = true;
    };
    let trips = Trips::new(channel.nodes, true);
    trips.round_nodes(builder, channel.nodes, &mut add);
    trips.along_rails(builder, channel.nodes, add);
}

/// Copies each owner's `source` into its chunk of every output: along its rail, and round each node.
fn distribute(builder: &mut dyn Build, channel: ChannelPart, source: impl Fn(u32) -> Chunk) {
    let output = |owner, rank| Chunk::output(rank, channel.chunk(owner));
    for owner in 0..channel.ranks {
        builder.copy(source(owner), output(owner, owner));
    }
    let copy = |builder: &mut dyn Build, owner: u32, [from, to]: [u32; 2]| {
        builder.copy(output(owner, from), output(owner, to));
    };
    let trips = Trips::new(channel.nodes, false);
    trips.along_rails(builder, channel.nodes, copy);
    trips.round_nodes(builder, channel.nodes, copy);
}
