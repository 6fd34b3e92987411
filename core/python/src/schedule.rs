//! Verified schedules, and the exception for those that are refused.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxccl::Collective;
use oxccl::algorithms::{
    self, Algorithm, Finding, Nodes, Rank, Refusal, Request, Schedule, SizeRange, tools, xml,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::detached;

pub(crate) fn value_error(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The one of `choices` that the command would take `text` for.
pub(crate) fn named<T: Copy + Display>(text: &str, choices: &[T]) -> PyResult<T> {
    oxccl_cli::named(text, choices).map_err(|reason| value_error(format!("{text:?}: {reason}")))
}

/// A size as the command takes it, such as `64M`.
#[pyfunction]
pub(crate) fn bytes_of(text: &str) -> PyResult<usize> {
    oxccl_cli::size(text).map_err(|reason| value_error(format!("size {text:?}: {reason}")))
}

fn lines(findings: &[Finding]) -> Vec<String> {
    findings.iter().map(Finding::to_string).collect()
}

/// What it takes to draw a refused schedule.
#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Page(Arc<Refused>);

pub(crate) struct Refused {
    pub(crate) path: PathBuf,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) refusal: Refusal,
}

impl Refused {
    pub(crate) fn of(schedule: Option<Schedule>, refusal: Refusal) -> Box<Self> {
        let path = PathBuf::new();
        Box::new(Self {
            path,
            schedule,
            refusal,
        })
    }

    /// The package's `Refusal`.
    pub(crate) fn into_error(self, py: Python<'_>) -> PyErr {
        let verdict = self.refusal.verdict().to_string();
        let arguments = (verdict, lines(self.refusal.findings()), Page(self.into()));
        let module = py.import("oxccl._schedule");
        let made = module.and_then(|module| module.call_method1("Refusal", arguments));
        made.map_or_else(|error| error, PyErr::from_value)
    }
}

#[pymethods]
impl Page {
    fn html(&self, py: Python<'_>, size: u64) -> PyResult<String> {
        let it = self.0.clone();
        detached::run(py, move |_| {
            oxccl_cli::page(&it.path, it.schedule.clone(), Err(it.refusal.clone()), size)
        })
    }
}

/// A schedule that is proved right.
#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Verified(pub(crate) Arc<algorithms::Verified>);

pub(crate) type Outcome = Result<algorithms::Verified, Box<Refused>>;

impl Verified {
    /// Runs `make` detached, and raises its refusal.
    pub(crate) fn by(
        py: Python<'_>,
        make: impl FnOnce() -> Outcome + Send + 'static,
    ) -> PyResult<Self> {
        match detached::run(py, |_| make())? {
            Ok(verified) => Ok(Self(verified.into())),
            Err(refused) => Err(refused.into_error(py)),
        }
    }

    fn schedule(&self) -> &Schedule {
        self.0.schedule()
    }
}

fn verify(schedule: Schedule) -> Outcome {
    algorithms::verify(schedule).map_err(|refusal| Refused::of(None, refusal))
}

fn verify_read(read: Result<xml::Reading, Refusal>, path: &Path) -> Outcome {
    let schedule = read.as_ref().ok().map(|read| read.schedule.clone());
    tools::verify_file(read, path).map_err(|refusal| {
        let path = path.into();
        Box::new(Refused {
            path,
            schedule,
            refusal,
        })
    })
}

#[pyfunction]
pub(crate) fn load(py: Python<'_>, path: PathBuf) -> PyResult<Verified> {
    Verified::by(py, move || verify_read(tools::read_path(&path), &path))
}

#[pyfunction]
pub(crate) fn load_bytes(py: Python<'_>, data: &[u8], name: PathBuf) -> PyResult<Verified> {
    let data = data.to_vec();
    Verified::by(py, move || verify_read(tools::read_from(&*data), &name))
}

#[pyfunction]
pub(crate) fn generate(
    py: Python<'_>,
    algorithm: &str,
    collective: &str,
    ranks: u32,
    ranks_per_node: Option<u32>,
    root: Option<u32>,
    channels: u32,
) -> PyResult<Verified> {
    let algorithm = named(algorithm, &Algorithm::ALL)?;
    let collective = named(collective, &Collective::ALL)?;
    if root.is_some() && !collective.has_root() {
        return Err(value_error(format!("{collective} has no root")));
    }
    let request = Request::new(collective, ranks)
        .with_root(Rank(root.unwrap_or(0)))
        .with_channels(channels);
    let schedule = detached::run(py, move |_| match ranks_per_node {
        Some(each) => algorithm.generate_on(&request, &Nodes::consecutive(ranks, each)?),
        None => algorithm.generate(&request),
    })?;
    let schedule = schedule.map_err(value_error)?;
    Verified::by(py, || verify(schedule))
}

#[pymethods]
impl Verified {
    fn name(&self) -> &str {
        &self.schedule().name
    }

    fn collective(&self) -> &str {
        self.schedule().collective.name()
    }

    fn ranks(&self) -> usize {
        self.schedule().ranks()
    }

    fn chunks(&self) -> u32 {
        self.schedule().chunks
    }

    fn root(&self) -> Option<u32> {
        self.0.root().map(|rank| rank.0)
    }

    fn placements(&self) -> (bool, bool) {
        (self.schedule().in_place, self.schedule().out_of_place)
    }

    fn sizes(&self) -> (u64, Option<u64>) {
        (self.schedule().sizes.min, self.schedule().sizes.max)
    }

    fn notes(&self) -> Vec<String> {
        lines(self.0.notes())
    }

    fn with_sizes(&self, py: Python<'_>, least: u64, most: Option<u64>) -> PyResult<Self> {
        let verified = self.0.clone();
        Self::by(py, move || {
            let mut schedule = verified.schedule().clone();
            schedule.sizes = SizeRange {
                min: least,
                max: most,
            };
            verify(schedule)
        })
    }

    fn xml(&self, py: Python<'_>) -> PyResult<String> {
        let verified = self.0.clone();
        detached::run(py, move |_| xml::write(verified.schedule()))
    }

    fn html(&self, py: Python<'_>, size: u64) -> PyResult<String> {
        let it = self.0.clone();
        detached::run(py, move |_| {
            let schedule = Some(it.schedule().clone());
            oxccl_cli::page(Path::new(""), schedule, Ok((*it).clone()), size)
        })
    }
}
