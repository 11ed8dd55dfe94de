//! GPU memory as a caller sees it, on the stand-in driver, or on a real GPU under `scripts/gpu-check`.

mod buffers;
mod kernel;
mod sharing;

use ignis_memory::cuda::{Device, Stream};

fn stream_on(ordinal: usize) -> Stream {
    Stream::new(Device::new(ordinal).unwrap()).unwrap()
}
