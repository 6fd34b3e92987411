//! The builder. It raises each mistake at once, so that the traceback shows the line.

use oxccl::Collective;
use oxccl::algorithms::{self, Chunk};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::schedule::{Refused, Verified, named, value_error};

/// A buffer's name, a rank and an index.
type Place = (PyBackedStr, u32, u32);

fn chunk((buffer, rank, index): Place) -> PyResult<Chunk> {
    match &*buffer {
        "input" => Ok(Chunk::input(rank, index)),
        "output" => Ok(Chunk::output(rank, index)),
        "scratch" => Ok(Chunk::scratch(rank, index)),
        other => Err(value_error(format!(
            "{other:?} is not input, output or scratch"
        ))),
    }
}

#[pyclass(module = "oxccl._native")]
pub(crate) struct Builder(algorithms::Builder);

impl Builder {
    fn raise_mistake(&mut self, py: Python<'_>) -> PyResult<()> {
        let error = |mistake| Err(Refused::of(None, mistake).into_error(py));
        self.0.take_mistake().map_or(Ok(()), error)
    }
}

#[pymethods]
impl Builder {
    #[new]
    fn new(py: Python<'_>, ranks: u32) -> PyResult<Self> {
        let mut builder = Self(algorithms::Builder::new(ranks));
        builder.raise_mistake(py).map(|()| builder)
    }

    fn copy(&mut self, py: Python<'_>, src: Place, dst: Place) -> PyResult<()> {
        self.0.copy(chunk(src)?, chunk(dst)?);
        self.raise_mistake(py)
    }

    fn add(&mut self, py: Python<'_>, src: Place, local: Place, dst: Place) -> PyResult<()> {
        self.0.add(chunk(src)?, chunk(local)?, chunk(dst)?);
        self.raise_mistake(py)
    }

    fn end_round(&mut self) {
        self.0.end_round();
    }

    fn end_channel(&mut self) {
        self.0.end_channel();
    }

    fn build(
        &self,
        py: Python<'_>,
        name: String,
        collective: &str,
        chunks: u32,
    ) -> PyResult<Verified> {
        let (builder, collective) = (self.0.clone(), named(collective, &Collective::ALL)?);
        Verified::by(py, move || {
            (builder.clone().build(&name, collective, chunks)).map_err(|refusal| {
                let mut schedule = builder.checked(&name, collective, chunks).ok();
                // The refusal is of the run out of place.
                schedule.iter_mut().for_each(|it| it.in_place = false);
                Refused::of(schedule, refusal)
            })
        })
    }
}
