//! Reads the settings that Python gives as keywords, and joins with them.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use pyo3::prelude::*;

use crate::arguments::argument;
use crate::communicator::NativeComm;
use crate::error::{Raise, invalid};
use crate::natural;
use crate::waiting::{duration, interruptibly};

#[pyclass(frozen, module = "ignis._native")]
pub struct Builder(pub ignis::dynamic::Options);

fn parse<T: FromStr<Err: Display>>(name: &str, text: &str) -> PyResult<T> {
    text.trim().parse().map_err(|error| invalid(format!("the {name} is {text:?}; {error}")))
}

fn parse_unless_auto<T: FromStr<Err: Display>>(name: &str, text: &str) -> PyResult<Option<T>> {
    if text.trim().eq_ignore_ascii_case("auto") { Ok(None) } else { parse(name, text).map(Some) }
}

/// Gives a communicator's later errors a framework's own name and numbers for its group.
#[pyfunction]
pub fn rename(comm: &NativeComm, name: Option<&str>, global_ranks: Vec<usize>) {
    comm.inner.rename(name, &global_ranks);
}

/// Makes a keyword of each `ignis::Builder` option. A row has its Python type, and how that is converted.
macro_rules! keywords {
    ($($name:ident: $type:ty => $value:expr,)*) => {
        #[pymethods]
        impl Builder {
            #[new]
            #[pyo3(signature = (*, $($name=None),*))]
            #[allow(clippy::too_many_arguments)]
            fn new(py: Python<'_>, $(#[pyo3(from_py_with = argument)] $name: Option<$type>),*) -> Self {
                let (mut builder, mut problem) = (ignis::Builder::default(), None);
                // The good settings still apply after a bad one, since they may be needed to reach the other ranks.
                $(match $name.map(|$name| PyResult::Ok($value)) {
                    Some(Ok(value)) => builder = builder.$name(value),
                    Some(Err(error)) => problem = problem.or(Some(error.value(py).to_string())),
                    None => {}
                })*
                Self(problem.into_iter().fold(builder.dynamic().clone(), ignis::dynamic::Options::with_problem))
            }

            fn for_group(&self, name: Option<&str>, global_ranks: Vec<usize>) -> Self {
                Self(self.0.for_group(name, &global_ranks).or_interface_from("GLOO_SOCKET_IFNAME"))
            }

            fn silence_limits(&self) -> (f64, f64) {
                self.0.silence_limits().map(|limit| limit.as_secs_f64()).into()
            }

            /// Calls `fetch`, and meanwhile shows the rank in `ignis status`.
            fn await_id<'py>(&self, job: &str, rank: usize, size: usize, fetch: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
                let _shown = self.0.await_id(job, rank, size).map_err(Raise::raise)?;
                fetch.call0()
            }

            fn unique_id(&self) -> PyResult<String> {
                self.0.unique_id().map(|id| id.to_string()).map_err(Raise::raise)
            }

            fn join(&self, #[pyo3(from_py_with = argument)] id: &str, rank: &Bound<'_, PyAny>, size: &Bound<'_, PyAny>) -> PyResult<NativeComm> {
                let (py, rank, size) = (rank.py(), natural("rank", rank)?, natural("size", size)?);
                interruptibly(py, |stop| self.0.join(Some((&id.parse()?, rank, size)), stop)).map(NativeComm::new)
            }

            fn published_id(&self) -> PyResult<String> {
                self.0.published_id().map_err(Raise::raise)
            }

            fn join_published(&self, py: Python<'_>, id: &str, rank: usize, size: usize) -> PyResult<NativeComm> {
                interruptibly(py, |stop| self.0.join_published(id, rank, size, stop)).map(NativeComm::new)
            }

            fn join_launched(&self, py: Python<'_>) -> PyResult<NativeComm> {
                interruptibly(py, |stop| self.0.join(None, stop)).map(NativeComm::new)
            }

            fn local(&self, py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<Vec<NativeComm>> {
                let size = natural("size", size)?;
                Ok(interruptibly(py, |_| self.0.local(size))?.into_iter().map(NativeComm::new).collect())
            }
        }
    };
}

keywords! {
    transport: &str => parse("transport", transport)?,
    interface: &str => interface,
    ports: Bound<'_, PyAny> => ports.str()?,
    advertise: &str => advertise,
    encrypt: bool => encrypt,
    timeout: f64 => duration(timeout)?,
    peer_timeout: f64 => duration(peer_timeout)?,
    token: &str => token,
    reproducible: bool => reproducible,
    log: &str => log,
    algorithm: &str => algorithm,
    rdma_provider: &str => parse("RDMA provider", rdma_provider)?,
    rdma_address: &str => parse("RDMA address", rdma_address)?,
    rdma_addresses: Vec<String> => {
        rdma_addresses.iter().map(|it| parse("RDMA address", it)).collect::<PyResult<Vec<_>>>()?
    },
    rdma_traffic_class: Bound<'_, PyAny> => rdma_traffic_class.extract().map_err(|_| {
        invalid(format!("the RDMA traffic class is {rdma_traffic_class:?}; give a number from 0 to 255"))
    })?,
    nd_provider: PathBuf => nd_provider,
    cuda_path: &str => parse_unless_auto("CUDA path", cuda_path)?,
    cuda_wait: &str => parse_unless_auto("CUDA wait", cuda_wait)?,
    cuda_on_failure: &str => parse_unless_auto("action on a CUDA failure", cuda_on_failure)?,
}
