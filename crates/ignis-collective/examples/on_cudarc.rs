//! All-reduces memory that another CUDA library owns: here cudarc, but any that gives pointers will do.
//!
//! ```sh
//! cargo build --release --example on_cudarc
//! ignis run -n 2 -- target/release/examples/on_cudarc
//! ```

use cudarc::driver::{CudaContext, DevicePtrMut};
use ignis::cuda::{Device, DeviceSlice, Stream};
use ignis::{Communicator, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut host = Communicator::from_env()?;
    // Ask Ignis first: without a driver it gives the reason, where cudarc would panic.
    let device = Device::new(host.rank() % Device::all()?.len())?;
    let mut comm = host.for_device(device)?;

    // cudarc uses the primary context, as Ignis does.
    let theirs = CudaContext::new(device.ordinal())?.new_stream()?;
    let mut gradients = theirs.clone_htod(&vec![comm.rank() as f32 + 1.0; 1024])?;
    {
        let (address, _records_the_use) = gradients.device_ptr_mut(&theirs);
        // SAFETY: the stream and the memory outlive the `synchronize` below.
        let (stream, mut slice) = unsafe {
            (
                Stream::from_raw(device, theirs.cu_stream().cast())?,
                DeviceSlice::<f32>::from_raw(address, 1024),
            )
        };
        comm.all_reduce(&mut slice, Op::Avg, &stream)?;
    }
    comm.synchronize()?;

    let averages = theirs.clone_dtoh(&gradients)?;
    theirs.synchronize()?;
    assert_eq!(averages, [(comm.size() + 1) as f32 / 2.0; 1024]);
    println!("rank {} of {} has the average {}", comm.rank(), comm.size(), averages[0]);
    Ok(comm.close()?)
}
