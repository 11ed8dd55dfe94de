//! This test has its own process, because it forks.
#![cfg(target_os = "linux")]

use std::time::Duration;

use ignis_rdma::{Access, Adapter, Buffers, ErrorKind, Provider, QueuePairOptions};

#[test]
fn a_forked_child_gets_errors_and_leaves_its_parent_unharmed() {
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
    let region = adapter.register_memory(vec![0u8; 8], Access::LOCAL).unwrap();
    to.receive(region.buffer(..4).unwrap(), 1).unwrap();

    // SAFETY: the child only calls this crate, and leaves without running the test harness's code.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors =
            [from.send(Buffers::new(), 0).err().map(Into::into), cq.poll().err(), adapter.close().err()];
        let refused = errors.iter().flatten().filter(|error| error.kind() == ErrorKind::Closed).count();
        drop((from, to, listener, region, cq, adapter));
        // SAFETY: `_exit` ends the child without running the test harness's code.
        unsafe { libc::_exit(i32::from(refused != 3)) };
    }
    let mut status = -1;
    // SAFETY: `status` is ours to write.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    from.send(region.buffer(4..).unwrap(), 2).unwrap();
    for _ in 0..2 {
        assert_eq!(cq.wait(timeout).unwrap().result().unwrap(), 4);
    }
}
