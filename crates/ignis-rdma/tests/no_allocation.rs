//! This test has its own process, because it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use ignis_rdma::{Access, Adapter, Provider, QueuePairOptions};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call is forwarded to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: `GlobalAlloc` requires a layout whose size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this memory from the system's allocator, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn posting_and_polling_parts_of_a_region_allocates_nothing() {
    let timeout = Duration::from_secs(120);
    let adapter = Adapter::builder().provider(Provider::Soft).address([127, 0, 0, 1].into()).open().unwrap();
    let cq = adapter.create_completion_queue(8).unwrap();
    let [from, to] =
        [(); 2].map(|()| adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap());
    let listener = adapter.listen(0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| listener.next_request(timeout).unwrap().accept(&to, &[]).unwrap());
        adapter.create_connector().unwrap().connect(&from, listener.local_addr(), &[]).unwrap();
    });
    let region = adapter.register_memory(vec![0u8; 4096], Access::LOCAL).unwrap();
    let exchange = |round: usize| {
        to.receive(region.buffer(round * 8..round * 8 + 8).unwrap(), 0).unwrap();
        from.send(region.buffer(2048 + round * 8..2056 + round * 8).unwrap(), 0).unwrap();
        for _ in 0..2 {
            let completion = std::iter::repeat_with(|| cq.poll().unwrap()).flatten().next().unwrap();
            assert_eq!(completion.result().unwrap(), 8);
        }
    };
    // The first messages size the connection's own buffers.
    for round in 0..8 {
        exchange(round);
    }
    let before = ALLOCATIONS.get();
    for round in 8..200 {
        exchange(round);
    }
    assert_eq!(ALLOCATIONS.get(), before);
}
