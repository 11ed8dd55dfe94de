//! Blocking collectives on plain tensors, made straight from the arguments that PyTorch gives the backend.
//!
//! Any other call is declined before it has had an effect, and takes the backend's general steps. So is a bad
//! call, which those steps report and count.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ignis::Op;
use ignis::dynamic::Collective::{AllGather, Broadcast, Reduce, ReduceScatter};
use ignis::dynamic::{self, Call, Regions};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyType};

use super::attribute::Field;
use super::{Any, TensorReader};
use crate::calls::Collective;
use crate::communicator::NativeComm;
use crate::element;
use crate::view::Raw;
use crate::waiting::duration;

/// Makes one group's direct calls.
#[pyclass(frozen, module = "ignis._native")]
pub struct DirectCalls {
    host: Option<Py<NativeComm>>,
    count: AtomicU64,
}

#[pymethods]
impl DirectCalls {
    #[new]
    fn new(host: Option<Py<NativeComm>>) -> Self {
        Self { host, count: 0.into() }
    }

    /// How many calls it has begun.
    #[getter]
    fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Makes the call and waits for it, or returns false if it declines.
    fn run(&self, reader: &Bound<'_, CallReader>, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let py = arguments.py();
        let Some(host) = self.host.as_ref().map(Py::get) else { return Ok(false) };
        let (call, _tensors) = match reader.get().read(arguments) {
            Ok(Some(held)) => held,
            Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
            _ => return Ok(false),
        };
        self.count.fetch_add(1, Relaxed);
        let comm = host.ready()?;
        // SAFETY: `_tensors` holds the memory until this returns. Python cannot rule out a race on its contents.
        host.wait(py, |stop| unsafe { comm.run(&call, stop) }).map(|()| true)
    }
}

/// A call, and the tensors that keep its memory in place.
type Held = (Call, (Raw, Option<Raw>));

/// Reads the arguments of one of the backend's methods.
#[pyclass(frozen, module = "ignis._native")]
pub struct CallReader {
    collective: dynamic::Collective,
    tensors: Py<TensorReader>,
    /// The hash of each `ReduceOp` that has no factor, and its operator.
    operators: Vec<(isize, Op)>,
    options_class: Py<PyType>,
    is_async: Field,
    timeout: Field,
    op: Option<Field>,
    root: Option<Field>,
}

#[pymethods]
impl CallReader {
    #[new]
    fn new(
        collective: &Collective,
        options_class: Bound<'_, PyType>,
        tensors: Py<TensorReader>,
        operators: HashMap<isize, String>,
    ) -> PyResult<Self> {
        let (collective, option) = (collective.0, |name| Field::new(&options_class, name));
        let operators = operators.iter().map(|(&hash, name)| Ok((hash, element::named_op(name)?)));
        Ok(Self {
            collective,
            tensors,
            operators: operators.collect::<PyResult<_>>()?,
            is_async: option("asyncOp")?,
            timeout: option("timeout")?,
            op: collective.reduces().then(|| option("reduceOp")).transpose()?,
            root: matches!(collective, Broadcast | Reduce).then(|| option("rootRank")).transpose()?,
            options_class: options_class.unbind(),
        })
    }
}

impl CallReader {
    /// The arguments are a list of one tensor, or else an output and an input, and then the options.
    #[inline]
    fn read(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Option<Held>> {
        let buffers = if matches!(self.collective, AllGather | ReduceScatter) { 2 } else { 1 };
        if arguments.len() != buffers + 1 {
            return Ok(None);
        }
        let (first, options) = (arguments.get_borrowed_item(0)?, arguments.get_borrowed_item(buffers)?);
        let is_blocking = options.is_exact_instance(self.options_class.bind(arguments.py()))
            && !self.is_async.get(&options)?.is_truthy()?;
        if !is_blocking {
            return Ok(None);
        }
        let tensors = match buffers {
            1 => self.in_place(&first)?.map(|buffer| (buffer, None)),
            _ => self.apart(&arguments.get_item(1)?, &first)?.map(|(input, output)| (input, Some(output))),
        };
        let Some((input, output)) = tensors else { return Ok(None) };
        let regions = match &output {
            None => Regions::InPlace(input.region()),
            Some(output) => Regions::Apart(input.region(), output.region()),
        };
        let mut call = Call::new(self.collective, input.element, regions);
        if let Some(op) = &self.op {
            let hash = op.get(&options)?.hash()?;
            let Some(&(_, op)) = self.operators.iter().find(|(known, _)| *known == hash) else {
                return Ok(None);
            };
            call.op = element::carrier_op(input.element, op)?;
        }
        if let Some(root) = &self.root {
            call.root = root.get(&options)?.extract()?;
        }
        call.timeout = timeout(&self.timeout.get(&options)?)?;
        Ok(Some((call, (input, output))))
    }

    fn in_place(&self, tensors: &Any<'_>) -> PyResult<Option<Raw>> {
        match tensors.cast_exact::<PyList>() {
            Ok(list) if list.len() == 1 => self.tensors.get().raw_if_plain(&list.get_item(0)?),
            _ => Ok(None),
        }
    }

    /// An input that overlaps the output may need a copy, so that gives `None`.
    fn apart(&self, input: &Any<'_>, output: &Any<'_>) -> PyResult<Option<(Raw, Raw)>> {
        let tensors = self.tensors.get();
        let Some(input) = tensors.raw_if_plain(input)? else { return Ok(None) };
        let Some(output) = tensors.raw_if_plain(output)? else { return Ok(None) };
        let precedes = |first: &Raw, second: &Raw| first.address + first.bytes <= second.address;
        let is_apart = precedes(&input, &output) || precedes(&output, &input);
        Ok((is_apart && input.element == output.element).then_some((input, output)))
    }
}

/// Reads a `timedelta`. PyTorch writes "not set" as 0 or as -1 ms.
fn timeout(given: &Any<'_>) -> PyResult<Option<Duration>> {
    let py = given.py();
    if given.getattr(intern!(py, "days"))?.extract::<i64>()? < 0 || !given.is_truthy()? {
        return Ok(None);
    }
    duration(given.call_method0(intern!(py, "total_seconds"))?.extract()?).map(Some)
}
