//! A fabric as a graph of GPUs, switches and links: what it allows at best, and how traffic loads it.
//!
//! Rates are GB/s in each direction. Switches only forward, and latency is ignored.
//!
//! ```
//! use oxccl_algorithms::graph::{Link, LinkGraph};
//! use oxccl_algorithms::{Collective, Rank};
//!
//! let to_switch = |gpu| Link { ends: [gpu, 4], rate: 300.0 };
//! let graph = LinkGraph::new(4, 1, (0..4).map(to_switch).collect())?;
//! let best = graph.optimum(Collective::AllGather, Rank(0)).unwrap();
//! assert_eq!(best.algbw, 400.0);
//! # Ok::<(), oxccl_algorithms::graph::GraphError>(())
//! ```

pub(crate) mod flow;
mod links;
mod optimum;
mod paths;
mod routing;

pub use links::{Edge, GraphError, Link, LinkGraph};
pub use optimum::{Cut, Optimum};
pub use routing::{Route, Routing};
