//! This test has its own process, because it lowers the process's limits.
#![cfg(target_os = "linux")]

use std::fs::File;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use ignis_os::limits;
use ignis_rdma::{Adapter, Error, ErrorKind, Provider, QueuePairOptions, UnforkedMemory};
use rustix::process::{Resource, Rlimit, setrlimit};

#[track_caller]
fn assert_names(error: &Error, remedy: &str) {
    assert!(error.to_string().contains(remedy), "{error}");
    let for_collectives = limits::describe(&error.exhaustion().unwrap());
    assert_eq!(for_collectives.matches(remedy).count(), 1, "{for_collectives}");
}

fn lower(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
}

#[test]
fn running_out_of_descriptors_or_address_space_is_an_error_that_names_the_limit() {
    let open = || Adapter::builder().provider(Provider::Soft).address(Ipv4Addr::LOCALHOST.into()).open();
    let adapter = open().unwrap();
    let cq = adapter.create_completion_queue(8).unwrap();
    let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap();
    let listener = adapter.listen(0).unwrap();

    lower(Resource::Nofile, 64);
    let mut spare: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    assert_names(&open().unwrap_err(), "ulimit -n");
    assert_names(&adapter.listen(0).unwrap_err(), "ulimit -n");
    let connector = adapter.create_connector().unwrap();
    assert_names(&connector.connect(&qp, listener.local_addr(), &[]).unwrap_err(), "ulimit -n");

    spare.pop();
    let _waiting = TcpStream::connect(listener.local_addr()).unwrap();
    let wait = || listener.next_request(Duration::from_millis(10)).unwrap_err();
    let error = (0..12_000).map(|_| wait()).find(|error| error.exhaustion().is_some()).unwrap();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_names(&error, "ulimit -n");
    drop(spare);
    std::thread::scope(|scope| {
        scope.spawn(|| listener.next_request(Duration::from_secs(120)).unwrap().reject(b"back").unwrap());
        assert_eq!(connector.connect(&qp, listener.local_addr(), &[]).unwrap_err().private_data(), b"back");
    });

    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    let used = pages.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64;
    lower(Resource::As, used + (1 << 20));
    assert_names(&UnforkedMemory::new(2 << 20).unwrap_err(), "ulimit -v");
    assert_names(&adapter.create_completion_queue(1 << 19).unwrap_err(), "ulimit -v");
    // These would fit, and only Linux's back end refuses them to leave room for small allocations.
    if !ignis_os::IS_PORTABLE {
        let deep = QueuePairOptions::default().send_depth(1 << 14);
        assert_names(&adapter.create_queue_pair(&cq, &cq, deep).unwrap_err(), "ulimit -v");
        assert_names(&open().unwrap_err(), "ulimit -v");
    }
}
