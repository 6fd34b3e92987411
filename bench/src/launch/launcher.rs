//! What torchrun, Open MPI, MPICH or Slurm says about this process.

use std::fs;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// The names of one launcher's variables.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    nodes: NodeVariable,
    /// The variables that together identify a job, and are the same on all nodes.
    job: &'static [&'static str],
    mpi: Option<Mpi>,
}

/// The kinds of MPI, each with a binary interface of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    Open,
    Mpich,
}

/// The variable that shows whether a job spans nodes.
enum NodeVariable {
    RanksHere(&'static str),
    Count(&'static str),
}

/// The ports for Slurm's steps: above the well-known ones, and below those that Linux hands out.
const SLURM_PORTS: std::ops::Range<usize> = 20_000..30_000;

/// The one variable that only torchrun sets. Images and scripts leave its others set too.
const RUN_ID: &str = "TORCHELASTIC_RUN_ID";

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    rank: "RANK",
    ranks: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    nodes: NodeVariable::RanksHere("LOCAL_WORLD_SIZE"),
    job: &[RUN_ID],
    mpi: None,
};

/// The launchers that torchrun may run inside. They nest too, so the innermost comes first.
const OTHERS: [Launcher; 3] = [
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        nodes: NodeVariable::RanksHere("OMPI_COMM_WORLD_LOCAL_SIZE"),
        // Before release 5 the first two are a short hash, but the last is random.
        job: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
        mpi: Some(Mpi::Open),
    },
    Launcher {
        name: "MPICH",
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        nodes: NodeVariable::RanksHere("MPI_LOCALNRANKS"),
        job: &["PMIX_NAMESPACE", "PMI_JOBID"],
        mpi: Some(Mpi::Mpich),
    },
    Launcher {
        name: "Slurm",
        rank: "SLURM_PROCID",
        // A batch script has the job's task count, but not a step's.
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        nodes: NodeVariable::Count("SLURM_STEP_NUM_NODES"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        mpi: None,
    },
];

/// A variable's value in this process.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Launcher {
    fn is_present(&self, variable: Variables) -> bool {
        let names = [self.rank, self.ranks, self.local_rank];
        names.iter().all(|name| variable(name).is_some())
    }

    /// Whether torchrun's variables come from something that this launcher has started.
    fn has_torchrun_inside(&self, variable: Variables) -> bool {
        match variable(RUN_ID) {
            Some(id) => !self.was_given(&format!("{RUN_ID}={id}")),
            // A step of one task is a shell or a script, which starts the ranks itself.
            None => self.mpi.is_none() && variable(self.ranks).is_some_and(|tasks| tasks == "1"),
        }
    }

    /// Whether the launcher's own process has `assignment` in its environment. That process is our
    /// nearest ancestor without a rank.
    fn was_given(&self, assignment: &str) -> bool {
        let parent = |&pid: &i32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
            pid.trim().parse().ok()
        };
        let ancestors = std::iter::successors(Some(nix::unistd::getppid().as_raw()), parent);
        let rank = format!("{}=", self.rank);
        (ancestors.map(|pid| words_of(pid, "environ")))
            .find(|environment| !environment.iter().any(|it| it.starts_with(&rank)))
            .is_some_and(|environment| environment.iter().any(|it| it == assignment))
    }

    /// The launcher's name for the job, and a key that tells the job from others on this node.
    fn job(&self, variable: Variables) -> (String, String) {
        let values = |names: &[&str]| Vec::from_iter(names.iter().filter_map(|it| variable(it)));
        let socket = variable("PMI_FD").filter(|_| self.mpi == Some(Mpi::Mpich));
        let pid = launcher_pid(socket.as_deref());
        let names = match socket {
            // MPICH's own launcher sets no name. But its helper on each node is told where it listens.
            Some(_) => {
                let arguments = words_of(pid, "cmdline").into_iter();
                let rest = arguments.skip_while(|word| word != "--control-port");
                rest.skip(1).take(1).collect()
            }
            None => values(self.job),
        };
        let mut here = match self.name == TORCHRUN.name {
            true => values(&["MASTER_ADDR", "MASTER_PORT"]),
            false => Vec::new(),
        };
        here.extend(names.iter().cloned());
        if here.is_empty() {
            here.push(pid.to_string());
        }
        let job = names.join(" ");
        (job, format!("{} {here:?}", self.name))
    }
}

/// One of several processes that a launcher has started.
#[derive(Debug, PartialEq, Eq)]
pub struct Launched {
    /// The launcher's name.
    pub by: &'static str,
    pub rank: usize,
    pub ranks: usize,
    /// The process's rank among those on its node.
    pub local_rank: usize,
    pub spans_nodes: bool,
    /// The launcher's name for the job, or nothing. It is the same on all nodes.
    pub job: String,
    /// A key that the job's processes on this node have, and no other job there.
    pub job_on_node: String,
    pub mpi: Option<Mpi>,
    /// Whether torchrun's variables are set, and say something else.
    pub overrules_torchrun: bool,
}

impl Launched {
    /// Reads the launcher's variables. Gives `None` if the process is alone.
    pub fn from_env() -> Result<Option<Self>> {
        Self::detect(&variable)
    }

    fn detect(variable: Variables) -> Result<Option<Self>> {
        let has_torchrun = TORCHRUN.is_present(variable);
        let launcher = match OTHERS.iter().find(|other| other.is_present(variable)) {
            Some(other) if !(has_torchrun && other.has_torchrun_inside(variable)) => other,
            _ if has_torchrun => &TORCHRUN,
            _ => return Ok(None),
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
        let (name, on_one_node) = match launcher.nodes {
            NodeVariable::RanksHere(name) => (name, ranks),
            NodeVariable::Count(name) => (name, 1),
        };
        let (job, job_on_node) = launcher.job(variable);
        let launched = Self {
            by: launcher.name,
            rank,
            ranks,
            local_rank: number(launcher.local_rank, 0)?,
            spans_nodes: number(name, on_one_node)? != on_one_node,
            job,
            job_on_node,
            mpi: launcher.mpi,
            overrules_torchrun: has_torchrun
                && variable(TORCHRUN.ranks) != variable(launcher.ranks),
        };
        Ok((ranks > 1).then_some(launched))
    }

    /// The rendezvous `HOST:PORT` of a job that spans nodes, if `NCCL_COMM_ID` gives none.
    pub fn rendezvous(&self, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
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
        if self.by == "Slurm"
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

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A process's arguments or environment. There is none if we may not read it.
fn words_of(pid: i32, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.split('\0').map(Into::into).collect()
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

/// The launcher's process id. MPICH's holds the other end of `PMI_FD`, even if a wrapper is our parent.
fn launcher_pid(pmi_socket: Option<&str>) -> i32 {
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
        Launched::detect(&lookup(variables))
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
        let stale = "RANK=1 LOCAL_RANK=1 WORLD_SIZE=2";
        let torchrun = format!("{stale} TORCHELASTIC_RUN_ID=none");
        let mpirun = "PMI_RANK=0 MPI_LOCALRANKID=0 PMI_SIZE";
        let shell = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1";
        for (variables, expected) in [
            (SLURM, None),
            ("RANK=0 WORLD_SIZE=2", None),
            ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", None),
            (&srun, Some((3, 4))),
            (stale, Some((1, 2))),
            (&format!("{srun} {stale}"), Some((3, 4))),
            (&format!("{srun} {torchrun}"), Some((1, 2))),
            (&format!("{shell} {stale}"), Some((1, 2))),
            (&format!("{srun} {mpirun}=3 {stale}"), Some((0, 3))),
            (&format!("{mpirun}=1 {stale}"), None),
            (&format!("{mpirun}=3 {torchrun}"), Some((1, 2))),
        ] {
            let found = detect(variables).unwrap();
            assert_eq!(found.map(|it| (it.rank, it.ranks)), expected, "{variables}");
        }
    }

    #[test]
    fn a_job_on_several_nodes_has_its_rendezvous_where_its_launcher_says() {
        let srun = format!("{SLURM} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_ID=2");
        let mpirun = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
        let rendezvous = |more: &str| {
            let variables = format!("{srun} {more}");
            let launched = detect(&variables).unwrap().unwrap();
            assert!(launched.spans_nodes);
            launched.rendezvous(lookup(&variables))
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
