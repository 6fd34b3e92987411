//! How many cores a rank can count on.

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use super::tree::Bootstrap;
use crate::Error;

/// The rank's share of the cores that it may run on. Nodes can be containers on one machine. All ranks must call this.
pub(crate) fn own_cores(bootstrap: &Bootstrap) -> Result<usize, Error> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let cores = format!("{boot:?} {:?}", sched_getaffinity(Pid::from_raw(0)));
    let own = *blake3::hash(cores.as_bytes()).as_bytes();
    let all = bootstrap.gather("to name its cores", &own)?;
    let sharers = all.iter().filter(|&&other| other == own).count();
    Ok(std::thread::available_parallelism().map_or(1, usize::from) / sharers.max(1))
}
