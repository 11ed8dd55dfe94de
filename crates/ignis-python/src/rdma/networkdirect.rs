//! `ignis.rdma.networkdirect`, whose Python side has the constants and the documentation.

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::path::PathBuf;

use ignis::rdma::networkdirect;
use pyo3::prelude::*;

use super::{Adapter, parse_address};
use crate::arguments::argument;
use crate::error::{Raise, invalid, rdma_exception};

#[pyfunction]
pub fn nd_load_error(py: Python<'_>) -> Option<String> {
    py.detach(networkdirect::load_error)
}

#[pyfunction]
pub fn nd_startup(py: Python<'_>, #[pyo3(from_py_with = argument)] dll: Option<PathBuf>) -> PyResult<()> {
    py.detach(|| dll.map_or_else(networkdirect::startup, networkdirect::startup_with)).map_err(Raise::raise)
}

#[pyfunction]
pub fn nd_cleanup() -> PyResult<()> {
    networkdirect::cleanup().map_err(Raise::raise)
}

#[pyfunction]
pub fn nd_query_address_list(py: Python<'_>) -> PyResult<Vec<String>> {
    let addresses = py.detach(networkdirect::query_address_list).map_err(Raise::raise)?;
    Ok(addresses.iter().map(IpAddr::to_string).collect())
}

#[pyfunction]
pub fn nd_open_adapter(py: Python<'_>, #[pyo3(from_py_with = argument)] address: &str) -> PyResult<Adapter> {
    let address = parse_address(address)?;
    py.detach(|| networkdirect::open_adapter(address)).map(Adapter::from).map_err(Raise::raise)
}

#[pyfunction]
pub fn nd_check_status(
    status: &Bound<'_, PyAny>,
    #[pyo3(from_py_with = argument)] context: &str,
) -> PyResult<u32> {
    // ctypes gives an `HRESULT` as a signed number.
    let bits = status.extract::<u32>().or_else(|_| status.extract::<i32>().map(i32::cast_unsigned));
    let bits =
        bits.map_err(|_| invalid(format!("the status is {status:?}; give a whole number of 32 bits")))?;
    networkdirect::check_status(bits, context).map_err(|error| rdma_exception("RdmaError", &error))
}
