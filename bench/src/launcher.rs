//! What torchrun, Open MPI, MPICH or Slurm says about this process.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    hosts: Hosts,
    /// Together they tell its jobs on one host apart.
    job: &'static [&'static str],
    mpi: Option<Mpi>,
}

/// The kinds of MPI, each with a binary interface of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    Open,
    Mpich,
}

/// The variable that shows whether a job spans hosts.
enum Hosts {
    RanksHere(&'static str),
    Count(&'static str),
}

/// The ports for Slurm's steps: above the well-known ones, and below those that Linux hands out.
const SLURM_PORTS: std::ops::Range<usize> = 20_000..30_000;

/// Launchers nest, so the innermost comes first.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        hosts: Hosts::RanksHere("LOCAL_WORLD_SIZE"),
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
        mpi: None,
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        hosts: Hosts::RanksHere("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE"],
        mpi: Some(Mpi::Open),
    },
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        hosts: Hosts::RanksHere("MPI_LOCALNRANKS"),
        job: &[],
        mpi: Some(Mpi::Mpich),
    },
    Launcher {
        rank: "SLURM_PROCID",
        // A batch script has the job's task count, but not a step's.
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        hosts: Hosts::Count("SLURM_STEP_NUM_NODES"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        mpi: None,
    },
];

/// One of several processes that a launcher has started.
#[derive(Debug, PartialEq, Eq)]
pub struct Launched {
    pub rank: usize,
    pub ranks: usize,
    /// Its rank among those on its host.
    pub local_rank: usize,
    pub spans_hosts: bool,
    /// The same for all of them, and for no other job on this host.
    pub job: String,
    pub mpi: Option<Mpi>,
}

impl Launched {
    /// Gives nothing if the process is alone.
    pub fn from_env() -> Result<Option<Self>> {
        Self::detect(variable)
    }

    fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_present = |launcher: &&Launcher| {
            let names = [launcher.rank, launcher.ranks, launcher.local_rank];
            names.iter().all(|name| variable(name).is_some())
        };
        let Some(launcher) = LAUNCHERS.iter().find(is_present) else {
            return Ok(None);
        };
        let number = |name: &str, unset: usize| {
            variable(name).map_or(Ok(unset), |text| {
                (text.parse()).with_context(|| format!("{name}={text} is not a number"))
            })
        };
        let (rank, ranks) = (number(launcher.rank, 0)?, number(launcher.ranks, 1)?);
        ensure!(
            rank < ranks,
            "{}={rank} is not below {}={ranks}",
            launcher.rank,
            launcher.ranks
        );
        let (name, on_one_host) = match launcher.hosts {
            Hosts::RanksHere(name) => (name, ranks),
            Hosts::Count(name) => (name, 1),
        };
        let spans_hosts = number(name, on_one_host)? != on_one_host;
        let local_rank = number(launcher.local_rank, 0)?;
        let mut job: Vec<_> = launcher
            .job
            .iter()
            .filter_map(|name| variable(name))
            .collect();
        if job.is_empty() {
            job.push(launcher_pid(variable("PMI_FD")).to_string());
        }
        let job = format!("{} {job:?}", launcher.rank);
        Ok((ranks > 1).then_some(Self {
            rank,
            ranks,
            local_rank,
            spans_hosts,
            job,
            mpi: launcher.mpi,
        }))
    }

    /// The `HOST:PORT` at which a job that spans hosts meets, if `NCCL_COMM_ID` does not say.
    pub fn rendezvous(&self) -> Option<String> {
        self.rendezvous_by(variable)
    }

    fn rendezvous_by(&self, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
        let number = |name| variable(name).and_then(|text| text.parse::<u32>().ok());
        if let Some((host, port)) = variable("MASTER_ADDR").zip(number("MASTER_PORT")) {
            // PyTorch's own store holds MASTER_PORT.
            let port = u64::from(port) + 1;
            return Some(match host.parse::<std::net::Ipv6Addr>() {
                Ok(_) => format!("[{host}]:{port}"),
                Err(_) => format!("{host}:{port}"),
            });
        }
        // Another launcher may run inside a step, whose first node need not hold its rank 0.
        if self.job.starts_with("SLURM")
            && let Some(nodes) = variable("SLURM_STEP_NODELIST")
        {
            let [job, step] =
                ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| number(name).unwrap_or(0) as usize);
            let port = SLURM_PORTS.start + (101 * job + step) % SLURM_PORTS.len();
            return Some(format!("{}:{port}", first_node(&nodes)));
        }
        None
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// The first name in a list such as `rack[1-2]n[07,09],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((prefix, tail)) = rest.split_once('[')
        && !prefix.contains(',')
        && let Some((numbers, suffix)) = tail.split_once(']')
    {
        name.extend([prefix].into_iter().chain(numbers.split([',', '-']).next()));
        rest = suffix;
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// MPICH names no job. But its launcher holds the other end of `PMI_FD`, even if a wrapper is our parent.
fn launcher_pid(pmi_socket: Option<String>) -> i32 {
    let socket = pmi_socket.and_then(|text| text.parse::<u16>().ok());
    // SAFETY: the descriptor is inherited and never closed here, and a wrong one only fails the query.
    let socket = socket.map(|fd| unsafe { BorrowedFd::borrow_raw(fd.into()) });
    let peer = socket.and_then(|socket| getsockopt(&socket, PeerCredentials).ok());
    peer.map_or(nix::unistd::getppid().as_raw(), |peer| peer.pid())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLURM: &str = "SLURM_PROCID=3 SLURM_LOCALID=3 SLURM_JOB_ID=9";

    fn detect(variables: &str) -> Result<Option<Launched>> {
        Launched::detect(lookup(variables))
    }

    fn lookup(variables: &str) -> impl Fn(&str) -> Option<String> {
        |name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        }
    }

    #[test]
    fn the_innermost_launcher_decides() {
        let srun = format!("{SLURM} SLURM_STEP_NUM_TASKS=4");
        let torchrun = format!("{srun} RANK=1 LOCAL_RANK=1 WORLD_SIZE=2");
        for (variables, expected) in [
            (SLURM, None),
            ("RANK=0 WORLD_SIZE=2", None),
            ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", None),
            (&srun, Some((3, 4))),
            (&torchrun, Some((1, 2))),
        ] {
            let found = detect(variables).unwrap();
            assert_eq!(found.map(|it| (it.rank, it.ranks)), expected, "{variables}");
        }
        let step = |id| detect(&format!("{srun} SLURM_STEP_ID={id}")).unwrap();
        assert_ne!(step(0), step(1));
    }

    #[test]
    fn a_job_on_several_hosts_meets_where_its_launcher_says() {
        let srun = format!("{SLURM} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_ID=2");
        let mpirun = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
        let rendezvous = |more: &str| {
            let variables = format!("{srun} {more}");
            let launched = detect(&variables).unwrap().unwrap();
            assert!(launched.spans_hosts);
            launched.rendezvous_by(lookup(&variables))
        };
        for (more, address) in [
            ("SLURM_STEP_NODELIST=a,n[1-2]", "a:20911"),
            ("SLURM_STEP_NODELIST=r[1-2]n[07,09]x,login", "r1n07x:20911"),
            ("SLURM_STEP_NODELIST=a,b MASTER_ADDR=b MASTER_PORT=5", "b:6"),
            ("MASTER_ADDR=::1 MASTER_PORT=5", "[::1]:6"),
        ] {
            assert_eq!(rendezvous(more).unwrap(), address);
        }
        let nested = format!("{mpirun} SLURM_STEP_NODELIST=a,b");
        assert_eq!(rendezvous(&nested), None);
    }

    #[test]
    fn bad_numbers_are_refused() {
        for (more, words) in [
            ("SLURM_STEP_NUM_TASKS=3", "SLURM_PROCID=3 is not below"),
            ("SLURM_STEP_NUM_TASKS=x", "SLURM_STEP_NUM_TASKS=x"),
        ] {
            let message = detect(&format!("{SLURM} {more}")).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
