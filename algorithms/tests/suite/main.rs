//! Tests of the crate through its public interface.

mod builder;
mod convert;
mod corpus;
mod fixture;
mod generators;
mod graphs;
mod interleavings;
mod meaning;
mod mutants;
mod plans;
mod rails;
mod refusals;
mod replication;
mod symmetry;
mod synthesis;
mod unread;
mod xml_files;
