//! This test has its own process, because it forks.
#![cfg(target_os = "linux")]

use std::time::Duration;

use ignis_rdma::{Access, Adapter, Buffers, ErrorKind, Provider, QueuePairOptions, UnforkedMemory};

fn flags_of_mapping_at(address: usize) -> String {
    let holds_it = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(
            (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?).contains(&address),
        )
    };
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = maps.lines().skip_while(|line| holds_it(line) != Some(true));
    lines.find_map(|line| line.strip_prefix("VmFlags:")).unwrap().into()
}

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
    let region = adapter.register_memory(UnforkedMemory::new(8).unwrap(), Access::LOCAL).unwrap();
    let (start, spare) = (region.as_ptr(), region.buffer(4..).unwrap());
    assert!(flags_of_mapping_at(start.addr()).split(' ').any(|flag| flag == "dc"));
    to.receive(region.buffer(..4).unwrap(), 1).unwrap();
    let shared = adapter.register_memory(ignis_memory::SharedMemory::<u8>::new(8).unwrap(), Access::LOCAL);
    let mut shared = shared.unwrap().buffer(..).unwrap();
    shared.fill(1);

    // SAFETY: the child only calls this crate, and leaves without running the test harness's code.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            from.send(Buffers::new(), 0).err().map(Into::into),
            cq.poll().err(),
            region.read(&mut [0], 0).err(),
            adapter.close().err(),
        ];
        let refused = errors.iter().flatten().filter(|error| error.kind() == ErrorKind::Closed).count();
        // The address is free in the child. What it maps there must outlast the drops.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: these flags replace no mapping.
        let was_free = unsafe { libc::mmap(start.cast(), 8, libc::PROT_READ, flags, -1, 0) } == start.cast();
        // The child has the very same pages, so its buffer must not reach them.
        shared.fill(2);
        drop((from, to, listener, shared, spare, region, cq, adapter));
        // SAFETY: the byte was mapped above.
        let is_intact = was_free && unsafe { start.read_volatile() } == 0;
        // SAFETY: `_exit` ends the child without running the test harness's code.
        unsafe { libc::_exit(i32::from(refused != 4 || !is_intact)) };
    }
    let mut status = -1;
    // SAFETY: `status` is ours to write.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(*shared, [1; 8]);
    from.send(spare, 2).unwrap();
    for _ in 0..2 {
        assert_eq!(cq.wait(timeout).unwrap().result().unwrap(), 4);
    }
}
