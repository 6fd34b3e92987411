//! `mpirun` on two pretend nodes, with no setting of oxccl's.

mod namespaces {
    use std::process::Command;

    use crate::bench::assert_all_right;

    /// With the `mpi` feature the job runs, and without it the error says what to do.
    fn on_two_nodes(launcher: &str) {
        let folder = tempfile::tempdir().unwrap();
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--net", "--uts", "--mount", "bash", "-c"])
            .args([include_str!("fixtures/mpi_nodes.sh"), "mpi_nodes"])
            .args(launcher.split(' '))
            .args([crate::OXCCL, "bench", "all_gather"])
            .args("--sizes 64,1M -n 2 --backend host".split(' '))
            .current_dir(&folder);
        let outcome = crate::Outcome::of(&mut unshare);
        let (table, errors) = (outcome.stdout, outcome.stderr);
        let has_mpi = cfg!(feature = "mpi");
        assert_eq!(outcome.status == 0, has_mpi, "{table}{errors}");
        if has_mpi {
            assert_all_right(&table, 2);
            assert!(table.contains("links: tcp\n"), "{table}");
        } else {
            let remedies = ["Set NCCL_COMM_ID", "--features mpi"];
            assert!(remedies.iter().all(|it| errors.contains(it)), "{errors}");
        }
    }

    #[test]
    #[ignore = "needs root, unshare, ip and Open MPI"]
    fn open_mpi_carries_the_id() {
        on_two_nodes("mpirun.openmpi -np 2 -H a:1,b:1");
    }

    #[test]
    #[ignore = "needs root, unshare, ip and MPICH"]
    fn mpich_carries_the_id() {
        on_two_nodes("mpirun.mpich -np 2 -hosts a:1,b:1");
    }
}
