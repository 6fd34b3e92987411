//! The ring. A chunk either gathers one term at each rank on its way to its owner, or starts at its
//! owner and is left behind at each rank. When every rank owns a chunk, all links are busy in every
//! round and each rank sends the least that the collective allows; the price is a hop for each rank.
//! All-reduce is the first trip followed by the second. Broadcast and reduce are one trip with the
//! root as the only owner.
//!
//! Each rank sends only to the next in its node, and to the one in its own place on the next node.
//! So each node is a ring, and so is each rail. A trip enters each node once, and the trips are
//! spread evenly over the rails.

use super::nodes::Nodes;
use super::span::{Shape, Span};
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

/// The ranks of the node that is so many `ahead` of that of `owner`.
fn length(nodes: &Nodes, owner: u32, ahead: usize) -> usize {
    nodes.ranks_of(nodes.home(owner).0 + ahead).len()
}

/// Sums each owner's chunk of all inputs into its `result`: round each node, and along its rail.
fn collect(builder: &mut dyn Build, channel: ChannelPart, result: impl Fn(u32) -> Chunk) {
    let (nodes, owners) = (channel.nodes, 0..channel.ranks);
    // Where an owner's sum is on a rank. The builder drops the scratch of one that passes it on at once.
    let sum = |owner, rank, has_added: bool| match has_added {
        false => Chunk::input(rank, channel.chunk(owner)),
        true if rank == owner => result(owner),
        true => Chunk::scratch(rank, channel.chunk(owner)),
    };
    if channel.ranks == 1 {
        builder.copy(sum(0, 0, false), result(0));
    }
    for ahead in 0..nodes.count() {
        for hops in 1..nodes.most_ranks() {
            for owner in owners.clone().filter(|&it| hops < length(nodes, it, ahead)) {
                let [from, to] = [hops, hops + 1].map(|hops| stop(nodes, owner, ahead, hops));
                let sent = sum(owner, from, hops > 1);
                builder.add(sent, sum(owner, to, false), sum(owner, to, true));
            }
            builder.end_round();
        }
    }
    for ahead in 1..nodes.count() {
        for owner in owners.clone() {
            let [from, to] = [ahead, ahead + 1].map(|ahead| stop(nodes, owner, ahead, 0));
            let sent = sum(owner, from, ahead > 1 || length(nodes, owner, ahead) > 1);
            let local = sum(owner, to, length(nodes, owner, ahead + 1) > 1);
            builder.add(sent, local, sum(owner, to, true));
        }
        builder.end_round();
    }
}

/// Copies each owner's `source` into its chunk of every output: along its rail, and round each node.
fn distribute(builder: &mut dyn Build, channel: ChannelPart, source: impl Fn(u32) -> Chunk) {
    let (nodes, owners) = (channel.nodes, 0..channel.ranks);
    let output =
        |owner, ahead, hops| Chunk::output(stop(nodes, owner, ahead, hops), channel.chunk(owner));
    for owner in owners.clone() {
        builder.copy(source(owner), output(owner, 0, 0));
    }
    for ahead in 1..nodes.count() {
        for owner in owners.clone() {
            builder.copy(output(owner, ahead - 1, 0), output(owner, ahead, 0));
        }
        builder.end_round();
    }
    for ahead in 0..nodes.count() {
        for hops in 1..nodes.most_ranks() {
            for owner in owners.clone().filter(|&it| hops < length(nodes, it, ahead)) {
                builder.copy(output(owner, ahead, hops - 1), output(owner, ahead, hops));
            }
            builder.end_round();
        }
    }
}
