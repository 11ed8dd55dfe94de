//! Loads and launches kernels. A module holds one kernel, so one handle stands for both.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use ignis_cuda::sys::*;

use crate::audit::{Table, violation};
use crate::ptx::Program;
use crate::stream::{self, Stream};
use crate::{Out, device, require, valid};

static MODULES: Table<(usize, Arc<Program>)> = Table::new("module");

exports! {
    fn cuModuleLoadData(module: Out<u64>, image: *const c_char) {
        let device = device::current()?;
        stream::drain(device);
        // SAFETY: PTX is a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let program = Program::parse(&text).map_err(|why| violation(CUDA_ERROR_INVALID_PTX, why))?;
        module.set(MODULES.add((device, Arc::new(program))))
    }

    fn cuModuleGetFunction(function: Out<u64>, module: u64, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        require(MODULES.get(module)?.1.name == name, CUDA_ERROR_NOT_FOUND)?;
        function.set(module)
    }

    fn cuLaunchKernel(
        function: u64,
        blocks: u32, grid_y: u32, grid_z: u32,
        threads: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32,
        stream: u64,
        parameters: *const *const u64,
        extra: u64,
    ) {
        let ((device, program), stream) = (MODULES.get(function)?, Stream::find(stream)?);
        require(device == stream.device(), CUDA_ERROR_INVALID_HANDLE)?;
        valid([grid_y, grid_z, block_y, block_z] == [1; 4] && extra == 0 && !parameters.is_null())?;
        valid(blocks > 0 && (1..=program.most_threads).contains(&threads))?;
        // SAFETY: there is one pointer for each parameter, and the parser admits only 64-bit ones.
        let arguments: Vec<u64> = (0..program.parameters).map(|at| unsafe { **parameters.add(at) }).collect();
        stream.push(move |view| program.run(blocks, threads, &arguments, view))
    }
}
