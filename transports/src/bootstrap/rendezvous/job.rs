//! Tells apart the jobs that share one agreed address, by their launchers' variables.
//!
//! A communicator may span several jobs on purpose, as a trainer's and an inference server's do. So
//! a variable counts only if its launcher has started exactly the communicator's ranks, and only
//! between two ranks for which it counts.

use crate::bootstrap::ranks::RankInfo;
use crate::bootstrap::socket::JobHashes;

/// The variables that name a job, in the order of their hashes.
const NAMES: [&str; JobHashes::LENGTH] = [
    "TORCHELASTIC_RUN_ID",
    // torchrun's default id is `none`. `MASTER_ADDR` may be spelt differently on each node.
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    // Before Open MPI 5 the namespace is a short hash, but this is random.
    "OMPI_MCA_orte_precondition_transports",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PBS_JOBID",
    "LSB_JOBID",
];

/// What the `variable`s of a rank's process say of its job.
pub(super) fn identify(info: RankInfo, variable: impl Fn(&str) -> Option<String>) -> JobHashes {
    let number = |name| variable(name)?.parse::<usize>().ok();
    let has_started =
        |rank, ranks| (number(rank), number(ranks)) == (Some(info.rank), Some(info.ranks));
    let torchrun = has_started("RANK", "WORLD_SIZE");
    let open_mpi = has_started("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    let mpi = open_mpi || has_started("PMI_RANK", "PMI_SIZE");
    let srun = has_started("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
    // Each node starts a torchrun of its own, perhaps from another of the scheduler's jobs.
    let nodes = number("GROUP_WORLD_SIZE").filter(|_| torchrun);
    let fills_allocation = nodes.is_some() && nodes == number("SLURM_JOB_NUM_NODES");
    // Each part of a heterogeneous job has its own id.
    let has_one_id = variable("SLURM_HET_SIZE").is_none();
    let counts = [
        torchrun,
        torchrun,
        mpi || srun,
        open_mpi,
        has_one_id && (mpi || srun || fills_allocation),
        has_one_id && srun,
        mpi,
        mpi,
    ];
    JobHashes(std::array::from_fn(|index| {
        let value = variable(NAMES[index]).filter(|value| counts[index] && !value.is_empty());
        value.map_or(0, |value| {
            let [a, b, c, d, ..] = *blake3::hash(value.as_bytes()).as_bytes();
            u32::from_le_bytes([a, b, c, d]).max(1)
        })
    }))
}

/// A variable which shows that two ranks are of different jobs.
pub(super) fn difference(ours: JobHashes, theirs: JobHashes) -> Option<&'static str> {
    let pairs = ours.0.into_iter().zip(theirs.0);
    (NAMES.into_iter().zip(pairs))
        .find_map(|(name, (a, b))| (a != 0 && b != 0 && a != b).then_some(name))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Compares ranks 0 and 1 of 2. In their `variables`, `#` stands for the rank.
    fn differs(variables: &str) -> Option<&'static str> {
        let [first, second] = [0, 1].map(|rank| {
            let (ranks, timeout) = (2, Duration::MAX);
            let info = RankInfo {
                rank,
                ranks,
                timeout,
            };
            let text = variables.replace('#', &rank.to_string());
            identify(info, |name| {
                let mut pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
            })
        });
        difference(first, second)
    }

    const TORCHRUN: &str = "RANK=# WORLD_SIZE=2 GROUP_WORLD_SIZE=2";
    const SRUN: &str = "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=2";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2";
    const MPICH: &str = "PMI_RANK=# PMI_SIZE=2";

    #[test]
    fn a_launcher_that_has_started_all_ranks_tells_jobs_apart() {
        for (launcher, name) in [
            (TORCHRUN, "TORCHELASTIC_RUN_ID"),
            (TORCHRUN, "MASTER_PORT"),
            (&format!("{TORCHRUN} SLURM_JOB_NUM_NODES=2"), "SLURM_JOB_ID"),
            (SRUN, "SLURM_JOB_ID"),
            (SRUN, "SLURM_STEP_ID"),
            (OPEN_MPI, "PMIX_NAMESPACE"),
            (OPEN_MPI, "OMPI_MCA_orte_precondition_transports"),
            (OPEN_MPI, "LSB_JOBID"),
            (MPICH, "PBS_JOBID"),
        ] {
            assert_eq!(differs(&format!("{launcher} {name}=7#")), Some(name));
            assert_eq!(differs(&format!("{launcher} {name}=7")), None);
        }
    }

    #[test]
    fn ranks_that_no_one_launcher_has_started_may_be_of_different_jobs() {
        for variables in [
            "SLURM_JOB_ID=7# PBS_JOBID=7# MASTER_PORT=7#",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7#",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7#",
            "RANK=# WORLD_SIZE=8 TORCHELASTIC_RUN_ID=7#",
            &format!("{TORCHRUN} SLURM_JOB_NUM_NODES=1 SLURM_JOB_ID=7# MASTER_ADDR=n#"),
            &format!("{SRUN} SLURM_HET_SIZE=2 SLURM_JOB_ID=7#"),
        ] {
            assert_eq!(differs(variables), None, "{variables}");
        }
    }
}
