//! Versions 2 to 6 of NCCL's tuner plugin ABI. A tuner picks among NCCL's algorithms and protocols.

use std::ffi::c_int;
use std::ptr::null_mut;

use serde::{Deserialize, Serialize};

use super::abi::Object;
use super::library::{LoadError, Table, call};
use super::logger::logger;

/// The rows and columns of a table of costs. Tree and ring are the first rows.
const ALGORITHMS: usize = 7;
const PROTOCOLS: usize = 3;
/// The cost of a pair that cannot be had, and that of every other pair until the tuner changes it.
const UNAVAILABLE: f32 = -1.0;
const NEUTRAL: f32 = 1e6;

/// The places of functions in the table.
#[derive(Clone, Copy, Debug)]
#[expect(non_camel_case_types, reason = "errors give the ABI's names")]
enum Function {
    init = 1,
    getCollInfo,
    finalize,
}

/// The collectives that tuners know, by NCCL's numbers.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum TunedCollective {
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllReduce,
}

/// For tree and then ring, one value each for LL, LL128 and Simple.
type Pairs = [[bool; PROTOCOLS]; 2];

/// What a tuner wants for a call. The default leaves everything open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunerAdvice {
    /// The pairs that it finds cheapest, or none if it finds all alike.
    pub pairs: Pairs,
    /// How many channels to use.
    pub channels: Option<u32>,
}

/// A tuner plugin, started for one communicator.
pub struct Tuner {
    table: Table,
    context: Object,
}

impl Tuner {
    /// Starts plugin `name` for nodes with so many ranks each, or says why that fails.
    pub fn load(name: &str, nodes: &[usize]) -> Result<Self, String> {
        let table = Table::load("Tuner", name, 2..=6)
            .map_err(|(LoadError::Absent(why) | LoadError::Unusable(why))| why)?;
        let (ranks, mut context): (usize, Object) = (nodes.iter().sum(), null_mut());
        let sizes = [Some(&nodes.len()), nodes.iter().min(), nodes.iter().max()];
        let mut domains = sizes.map(|it| it.map_or(0, |&it| it as c_int));
        // These constants steer NCCL's own model, and not ours.
        let (id, mut constants) = (getrandom::u64().unwrap_or(0), [0f64; 256]);
        // SAFETY: these are each version's arguments, and the logger is never gone.
        unsafe {
            match table.version {
                ..=4 => call!(table, Function::init; ranks, nodes.len(), logger(), &mut context),
                _ => {
                    call!(table, Function::init; &mut context, id, ranks, nodes.len(), logger(), &mut domains, &mut constants)
                }
            }
        }?;
        Ok(Self { table, context })
    }

    /// The tuner's name for itself.
    pub fn name(&self) -> String {
        self.table.name()
    }

    /// Its advice for a call of so many `bytes`, if these pairs are `offered`.
    pub fn advise(
        &mut self,
        collective: TunedCollective,
        bytes: usize,
        offered: Pairs,
    ) -> Result<TunerAdvice, String> {
        let mut costs = [[UNAVAILABLE; PROTOCOLS]; ALGORITHMS];
        costs[..2].copy_from_slice(
            &offered.map(|it| it.map(|is| if is { NEUTRAL } else { UNAVAILABLE })),
        );
        let (table, context, collective) = (self.table, self.context, collective as c_int);
        let (function, mut channels, mut pair): (_, c_int, [c_int; 2]) =
            (Function::getCollInfo, 0, [-1; 2]);
        let [calls, rows, columns, no] = [1, ALGORITHMS, PROTOCOLS, 0].map(|it| it as c_int);
        let [algorithm, protocol] = &mut pair;
        // SAFETY: these are each version's arguments. The table of costs is flat, despite its C type.
        unsafe {
            match table.version {
                2 => {
                    call!(table, function; context, collective, bytes, no, no, calls, algorithm, protocol, &mut channels)
                }
                3 => {
                    call!(table, function; context, collective, bytes, calls, &mut costs, rows, columns, &mut channels)
                }
                _ => {
                    call!(table, function; context, collective, bytes, calls, &mut costs, rows, columns, no, &mut channels)
                }
            }
        }?;
        if let [algorithm @ 0..2, protocol @ 0..3] = pair {
            costs[algorithm as usize][protocol as usize] = 0.0;
        }
        let cost = |row: usize, column: usize| {
            Some(costs[row][column]).filter(|&it| it >= 0.0 && offered[row][column])
        };
        let all = (0..2).flat_map(|row| (0..PROTOCOLS).map(move |column| (row, column)));
        let least = all
            .filter_map(|(row, column)| cost(row, column))
            .reduce(f32::min);
        let is_least = |row, column| least.is_some() && cost(row, column) == least;
        let pairs: Pairs = [0, 1].map(|row| [0, 1, 2].map(|column| is_least(row, column)));
        let has_opinion = pairs != offered || least < Some(NEUTRAL);
        Ok(TunerAdvice {
            pairs: if has_opinion { pairs } else { Pairs::default() },
            channels: u32::try_from(channels).ok().filter(|&it| it > 0),
        })
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and this is its last use.
        let _ = unsafe { call!(self.table, Function::finalize; self.context) };
    }
}
