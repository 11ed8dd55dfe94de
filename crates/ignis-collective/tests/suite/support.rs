use std::time::Duration;

use ignis::{Builder, Communicator, Error, ErrorKind, Transport};

/// Long enough for a loaded or emulated machine, and short enough that a broken test ends.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);

pub fn builders() -> Vec<Builder> {
    let builder = Communicator::builder().timeout(TIME_LIMIT).peer_timeout(TIME_LIMIT);
    match std::env::var_os("IGNIS_TRANSPORT") {
        Some(_) => vec![builder],
        None => [Transport::SharedMemory, Transport::Tcp, Transport::Rdma]
            .map(|transport| builder.clone().transport(transport).rdma_provider(ignis::rdma::Provider::Soft))
            .into(),
    }
}

/// Runs `work` on a thread for each rank, and keeps every communicator open until all are done.
pub fn run_each<T: Send>(ranks: &mut [Communicator], work: impl Fn(&mut Communicator) -> T + Sync) -> Vec<T> {
    struct AbortOnPanic(ignis::AbortHandle);
    impl Drop for AbortOnPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                self.0.abort();
            }
        }
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = (ranks.iter_mut())
            .map(|comm| {
                scope.spawn(|| {
                    let _guard = AbortOnPanic(comm.abort_handle());
                    work(comm)
                })
            })
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `work` on each rank of a new communicator of each size, on each transport.
pub fn on_ranks(sizes: &[usize], work: impl Fn(&mut Communicator) + Sync) {
    // An emulated machine has time for only one size of each test.
    let few = std::env::var_os("IGNIS_TEST_FEW_RANKS").and_then(|_| sizes.iter().find(|&&size| size > 1));
    let sizes = few.map_or(sizes, std::slice::from_ref);
    for builder in builders() {
        for &size in sizes {
            run_each(&mut builder.local(size).unwrap(), &work);
        }
    }
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}
