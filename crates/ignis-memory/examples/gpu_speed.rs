//! Times pinned copies and the reduction kernel on GPU 0, for `scripts/gpu-check`.
//!
//! Usage: `gpu_speed [MiB]`. Prints the GPU's name, then one `name GB/s` line for each measurement.

use std::ptr;
use std::time::Instant;

use ignis_cuda::step::{self, Format, Operator, Step};
use ignis_memory::cuda::{Device, DeviceBuffer, HostBlock, Stream};
use ignis_memory::{PinnedMemory, Pinning, Result};

const ROUNDS: usize = 15;
/// Launches on the device are timed in batches, so that the time to start one does not count.
const BATCH: usize = 10;

/// Prints the median speed of `work`, which moves `bytes` bytes.
fn report(name: &str, bytes: usize, stream: &Stream, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    let mut seconds = Vec::new();
    for _ in 0..ROUNDS {
        let begun = Instant::now();
        work()?;
        stream.synchronize()?;
        seconds.push(begun.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    println!("{name} {:.3}", bytes as f64 / seconds[ROUNDS / 2] / 1e9);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bytes = std::env::args().nth(1).map_or(Ok(256), |text| text.parse::<usize>())? << 20;
    let (device, count) = (Device::new(0)?, bytes / size_of::<f32>());
    let (stream, info) = (Stream::new(device)?, device.info()?);
    println!("{}", info.name);

    let mut result = DeviceBuffer::<f32>::zeroed(&stream, count)?;
    let mut host = Some(PinnedMemory::new(bytes)?).filter(|host| host.pinning() == Pinning::Cuda);
    for name in ["host_to_device", "device_to_host"] {
        report(name, bytes, &stream, || {
            let pinned = host.take().expect("the driver pins the memory");
            let copying = match name {
                "host_to_device" => result.start_write(&stream, pinned, 0)?,
                _ => result.start_read(&stream, pinned, 0)?,
            };
            host = Some(copying.wait()?);
            Ok(())
        })?;
    }

    // Both of these count bytes read plus bytes written.
    let operand = DeviceBuffer::from_slice(&stream, &vec![1.0f32; count])?;
    let other = DeviceBuffer::from_slice(&stream, &vec![2.0f32; count])?;
    let (driver, raw_stream) = (device.enter()?, stream.as_raw());
    report("device_copy", 2 * bytes * BATCH, &stream, || {
        // SAFETY: both buffers hold `bytes` bytes, and `report` waits for the stream.
        let copy = |_| unsafe {
            driver.cuMemcpyDtoDAsync(result.device_ptr(), operand.device_ptr(), bytes, raw_stream)
        };
        Ok((0..BATCH).try_for_each(copy)?)
    })?;

    let sources = [operand.device_ptr(), other.device_ptr()];
    let sum = Step::reduce(Operator::Sum, Format::F32, sources, result.device_ptr(), count);
    let (block, kernel) = (HostBlock::new(device, size_of::<Step>())?, device.kernel()?);
    // SAFETY: the block holds a step, and is aligned to a page.
    unsafe { block.start().cast::<Step>().write(sum) };
    let (mut address, mut number) = (block.device_address()?, sum.number);
    let mut arguments = [(&raw mut address).cast(), (&raw mut number).cast()];
    let (blocks, arguments) = (step::blocks(bytes, info.multiprocessors), arguments.as_mut_ptr());
    report("reduce", 3 * bytes * BATCH, &stream, || {
        // SAFETY: the step names live buffers, and `report` waits for the stream.
        let launch = |_| unsafe {
            driver.cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                step::THREADS,
                1,
                1,
                0,
                raw_stream,
                arguments,
                ptr::null_mut(),
            )
        };
        Ok((0..BATCH).try_for_each(launch)?)
    })?;
    assert!(result.to_vec(&stream)?.iter().all(|&sum| sum == 3.0), "the kernel's sums are wrong");
    Ok(())
}
