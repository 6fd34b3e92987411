//! Ranks with a process each. The test binary starts itself again, to run the same test as a rank.

use std::env;
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use oxccl::{Communicator, Error, Settings, UniqueId};

use crate::Backend;
use crate::backend::PLACE;

/// How a rank that has done its part ends. A binary that finds no such test ends with 0.
const DONE: i32 = 42;
/// The variable that names the file of the processes' test wire.
pub(crate) const WIRE_FILE: &str = "WIRE_FILE";

/// A process's place in a test.
pub struct Place {
    /// Its rank.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    ids: Vec<UniqueId>,
}

impl Place {
    /// Joins the test's next communicator on the host backend.
    pub fn join(&mut self, settings: &Settings) -> Result<Communicator, Error> {
        self.join_on(Backend::Host, settings)
    }

    /// Joins the test's next communicator.
    pub fn join_on(
        &mut self,
        backend: Backend,
        settings: &Settings,
    ) -> Result<Communicator, Error> {
        let id = self.ids.pop().expect("the test asks for too few ids");
        backend.join(&id, self.rank, self.ranks, settings)
    }
}

/// The defaults, on loopback and with a deadline that a busy machine meets.
pub fn local_settings() -> Settings {
    let mut settings = Settings::default();
    (settings.interfaces, settings.timeout) = (Some("lo".into()), Duration::from_secs(120));
    settings.verbs.enabled = false;
    settings
}

/// Runs `part` in each of `ranks` processes, which can join `ids` communicators. Returns the ranks
/// that did not get through it, with how they ended. A test can call this once.
#[must_use]
pub fn in_processes(
    ranks: usize,
    ids: usize,
    part: impl FnOnce(Place),
) -> Vec<(usize, ExitStatus)> {
    if let Ok(place) = env::var(PLACE) {
        let mut words = place.split_whitespace();
        let rank = words.next().unwrap().parse().unwrap();
        let bytes: Vec<u8> = words.map(|word| word.parse().unwrap()).collect();
        let id = |bytes: &[u8]| UniqueId::from_bytes(bytes.try_into().unwrap()).unwrap();
        let ids = bytes.chunks(128).map(id).collect();
        part(Place { rank, ranks, ids });
        std::process::exit(DONE);
    }
    // The last id waits for its first rank through all of the test.
    let mut settings = local_settings();
    settings.timeout = Duration::from_secs(3600);
    let bytes = (0..ids).flat_map(|_| UniqueId::new(&settings).unwrap().to_bytes());
    let ids = bytes
        .map(|byte| byte.to_string())
        .collect::<Vec<_>>()
        .join(" ");
    let test = std::thread::current().name().unwrap().to_owned();
    let wire = memfd_create("wire", MFdFlags::MFD_CLOEXEC).unwrap();
    let wire_path = format!("/proc/{}/fd/{}", std::process::id(), wire.as_raw_fd());
    let start = |rank| {
        let mut program = this_program();
        // This process may have asked for more connections than MPS can give to each of several.
        if ranks > 1 {
            program.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
        }
        program
            .args([&test, "--exact", "--nocapture", "--include-ignored"])
            .env(PLACE, format!("{rank} {ids}"))
            .env(WIRE_FILE, &wire_path)
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..ranks).map(start).collect();
    let ends = children.into_iter().map(|mut child| child.wait().unwrap());
    ends.enumerate()
        .filter(|(_, status)| status.code() != Some(DONE))
        .collect()
}

/// A command that starts the test binary again, under the emulator if it is for another processor.
fn this_program() -> Command {
    let program = env::current_exe().unwrap();
    let Some(emulator) = env::var_os("OXCCL_TEST_EMULATOR") else {
        return Command::new(program);
    };
    let mut command = Command::new(emulator);
    command.arg(program);
    command
}

/// As [`in_processes`], where every rank must get through.
#[track_caller]
pub fn pass_in_processes(ranks: usize, ids: usize, part: impl FnOnce(Place)) {
    assert_eq!(in_processes(ranks, ids, part), []);
}

/// Waits until `rank` has heard of a failure.
pub fn await_failure(rank: &Communicator) -> Error {
    for _ in 0..12_000 {
        match rank.status() {
            Ok(()) => std::thread::sleep(Duration::from_millis(5)),
            Err(error) => return error,
        }
    }
    panic!("rank {} has heard of no failure", rank.rank());
}

impl Backend {
    /// Runs `test` in a process of its own, which has no log yet and has loaded no kernel.
    pub fn in_new_process(self, test: impl FnOnce()) {
        let _turn = self.reserve_for_processes();
        pass_in_processes(1, 0, |_| test());
    }
}
