//! Which launcher counts, and which processes belong to one job.

use crate::bench::{assert_all_right, column};
use crate::processes::{succeed_together, without_the_stranger};
use crate::{MPICH, OPEN_MPI, Shell, free_port};

const BENCH: &str = "bench all_gather --sizes 1K -n 2";

#[test]
fn two_jobs_with_one_address_do_not_join_each_other() {
    // A launcher's names for the rank and the job, then for 2 ranks, local rank 0 and two nodes.
    for names in [
        "RANK TORCHELASTIC_RUN_ID WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
        "SLURM_PROCID SLURM_JOB_ID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_NUM_NODES",
        "SLURM_PROCID SLURM_STEP_ID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_NUM_NODES",
        "OMPI_COMM_WORLD_RANK PMIX_NAMESPACE OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK \
         OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMI_RANK PMIX_NAMESPACE PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    ] {
        let port = (free_port() - 1).to_string();
        let nodes = if names.starts_with("SLURM") { "2" } else { "1" };
        let shell = |(rank, job)| {
            let shell = (Shell::new().with("MASTER_ADDR", "127.0.0.1"))
                .with("MASTER_PORT", &port)
                .with("OXCCL_TIMEOUT", "60");
            let variables = names.split(' ').zip([rank, job, "2", "0", nodes]);
            variables.fold(shell, |shell, (name, value)| shell.with(name, value))
        };
        let shells = [("0", "7"), ("1", "7"), ("1", "8")].map(shell);
        without_the_stranger(&shells, BENCH, "cannot join the other processes");
    }
}

#[test]
fn jobs_that_torchrun_calls_none_are_told_apart_unless_they_have_one_token() {
    for (name, token) in [
        ("MASTER_PORT", ""),
        ("SLURM_JOB_ID", ""),
        ("MASTER_PORT", "both"),
    ] {
        let address = format!("127.0.0.1:{}", free_port());
        let shell = |(rank, job)| {
            Shell::new().with_all(&[
                ("NCCL_COMM_ID", &address),
                ("OXCCL_TIMEOUT", "60"),
                ("OXCCL_JOB_TOKEN", token),
                ("TORCHELASTIC_RUN_ID", "none"),
                ("RANK", rank),
                ("LOCAL_RANK", "0"),
                ("WORLD_SIZE", "2"),
                ("GROUP_WORLD_SIZE", "2"),
                ("SLURM_JOB_NUM_NODES", "2"),
                (name, job),
            ])
        };
        let shells = [("0", "7"), ("1", "7"), ("1", "8")].map(shell);
        if token.is_empty() {
            without_the_stranger(&shells, BENCH, &format!("its {name} differs from rank 1's"));
        } else {
            let [first, _, other] = shells;
            assert_all_right(&succeed_together(&[first, other], BENCH), 1);
        }
    }
}

mod mpi {
    use super::*;

    /// The output of a script that must succeed.
    fn output(script: &str) -> String {
        let shell = Shell::new().with("PATH", &std::env::var("PATH").unwrap());
        let script = format!("export PATH HOME=$PWD OXCCL_TIMEOUT=60\n{script}");
        shell.script(&script).success()
    }

    fn only_a_torchrun_inside_overrules(mpirun: &str, name: &str) {
        let stale = "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0";
        for more in ["", "TORCHELASTIC_RUN_ID=outer"] {
            let table = output(&format!("{stale} {more} {mpirun} -np 2 oxccl {BENCH} -g 2"));
            assert_eq!(column(&table, 1), ["64"], "{table}");
            assert!(table.contains(&format!("# 2 processes from {name}, ")));
            assert!(table.contains("# RANK and WORLD_SIZE are ignored"));
        }
        let rank = |rank| format!("RANK={rank} LOCAL_RANK={rank} oxccl {BENCH}");
        let (job, first, second) = (format!("inner{}", free_port()), rank(0), rank(1));
        let torchrun =
            format!("export WORLD_SIZE=2 TORCHELASTIC_RUN_ID={job}; {second} & {first}; wait");
        let table = output(&format!("{mpirun} -np 1 bash -c '{torchrun}'"));
        assert!(table.contains("# 2 processes from torchrun, "), "{table}");
    }

    /// Each launch starts only one of its two ranks, and the two launches have one address.
    fn two_launches_stay_apart(mpirun: &str, rank: &str) {
        let address = format!("export NCCL_COMM_ID=127.0.0.1:{}", free_port());
        let half =
            |own| format!("{mpirun} -np 2 bash -c '[ ${rank} != {own} ] || oxccl {BENCH} -T 8'");
        let (first, second) = (half(0), half(1));
        let said = output(&format!(
            "{address}; {first} 2>&1 & {second} 2>&1 || true; wait"
        ));
        assert_eq!(said.matches("cannot join the other").count(), 2, "{said}");
        assert_all_right(
            &output(&format!("{address}; {mpirun} -np 2 oxccl {BENCH}")),
            1,
        );
    }

    #[test]
    #[ignore = "needs Open MPI"]
    fn open_mpi_decides_and_names_the_job() {
        only_a_torchrun_inside_overrules(OPEN_MPI, "Open MPI");
        two_launches_stay_apart(OPEN_MPI, "OMPI_COMM_WORLD_RANK");
    }

    #[test]
    #[ignore = "needs MPICH"]
    fn mpich_decides_and_names_the_job() {
        only_a_torchrun_inside_overrules(MPICH, "MPICH");
        two_launches_stay_apart(MPICH, "PMI_RANK");
    }
}
