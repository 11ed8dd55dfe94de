//! `ignis._native`, under the typed Python in `python/ignis`. `_native.pyi` declares it.

#![cfg(feature = "extension")]

mod arguments;
mod builder;
mod calls;
mod communicator;
mod completions;
mod cuda;
mod dlpack;
mod element;
mod error;
mod format;
mod memory;
mod messages;
mod pending;
mod rdma;
mod registration;
mod stream_end;
mod torch;
mod transfer;
mod view;
mod waiting;
mod wakeups;

// No holder of a lock in this crate waits for the GIL.
use ignis::dynamic::lock;
use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::cuda::{
        DeviceMemory, cuda_devices, cuda_load_error, device_location, device_rw_access, pinned_device_prop,
    };
    #[pymodule_export]
    use crate::memory::{PinnedMemory, SharedMemory};
    #[pymodule_export]
    use crate::rdma::networkdirect::{
        nd_check_status, nd_cleanup, nd_load_error, nd_open_adapter, nd_query_address_list, nd_startup,
    };
    #[pymodule_export]
    use crate::rdma::{
        Adapter, Completion, CompletionQueue, ConnectionRequest, Connector, Listener, MemoryRegion,
        QueuePair, RemoteRegion, SharedReceiveQueue, Slice, rdma_adapters,
    };
    #[pymodule_export]
    use crate::stream_end::{StreamEnd, is_capturing};
    #[pymodule_export]
    use crate::torch::{CallReader, DirectCalls, TensorReader};
    #[pymodule_export]
    use crate::{builder::Builder, builder::rename, calls::Collective, communicator::NativeComm, view::Raw};
    #[pymodule_export]
    use crate::{completions::Completions, pending::Pending, waiting::Cancellation, wakeups::Wakeups};

    #[pymodule_export]
    use crate::{messages::Kind, pending::wait_any};

    #[pymodule_export]
    use crate::registration::Registration;

    /// How many bytes the open communicators have read straight from their peers' memory, for tests.
    #[pyfunction]
    fn rdma_bytes_read() -> u64 {
        ignis::raw::rdma_traffic().iter().map(|card| card.read).sum()
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const DRIVER_LIBRARY: &str = ignis::cuda::DRIVER_LIBRARY;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::transfer::export(module)
    }

    /// Ends this process's communicators as a normal exit does, for one that is about to call `os._exit`.
    #[pyfunction]
    fn say_goodbye(py: Python<'_>) {
        py.detach(|| ignis::raw::say_goodbye());
    }

    /// Runs the `ignis` command. `program` starts a copy of it.
    #[pyfunction]
    fn command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> i32 {
        py.detach(|| ignis_cli::main_as(program, arguments))
    }
}

/// Reads a size, offset, count or rank. Python's own conversion would not say which was negative.
fn natural(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    value.extract().map_err(|_| {
        error::invalid(format!("the {name} is {value:?}; give a whole number from 0 to 2**64 - 1"))
    })
}

/// Makes a dictionary of some of a struct's fields.
macro_rules! fields {
    ($py:ident, $source:ident: $($field:ident),*) => {{
        let all = pyo3::types::PyDict::new($py);
        Ok(())$(.and_then(|()| all.set_item(stringify!($field).trim_start_matches("r#"), $source.$field)))*.map(|()| all)
    }};
}
use fields;
