//! Lets `?` turn the errors of `ignis::rdma` and `ignis::cuda` into the library's own.

use ignis_rdma::Status;

use super::error::{Error, ErrorKind};

impl From<ignis_rdma::Error> for Error {
    fn from(error: ignis_rdma::Error) -> Self {
        use ignis_rdma::ErrorKind::*;
        let kind = match error.kind() {
            InvalidInput => ErrorKind::InvalidArgument,
            Unsupported | InUse | QueueFull | CompletionQueueFull | NotConnected | Closed => {
                ErrorKind::InvalidUsage
            }
            TimedOut => ErrorKind::Timeout,
            Failed(Status::LocalError) => ErrorKind::System,
            Disconnected | Unreachable | Rejected | Failed(_) => ErrorKind::Connection,
            _ => ErrorKind::System,
        };
        Self::new(kind, error.to_string())
    }
}

impl<T> From<ignis_rdma::Refused<T>> for Error {
    fn from(refused: ignis_rdma::Refused<T>) -> Self {
        refused.error.into()
    }
}

impl<B> From<ignis_memory::cuda::Refused<B>> for Error {
    fn from(refused: ignis_memory::cuda::Refused<B>) -> Self {
        refused.error.into()
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::Duration;

    use half::{bf16, f16};
    use ignis_memory::cuda::{self, DeviceBuffer, Pinned};
    use ignis_memory::{PinnedMemory, PooledMemory, SharedMemory};
    use ignis_rdma::{Access, Adapter, Buffers, DeviceRegion, MemoryRegion, Provider, RawMemory, Refused};

    use super::*;

    type Boxed = Box<dyn std::error::Error + Send + Sync>;

    /// This compiles only if `?` takes each refusal wherever a program would send it.
    const _: fn() = || {
        fn converts<E: Into<Boxed> + Into<io::Error> + Into<Error> + Into<ignis_rdma::Error>>() {}
        macro_rules! refusals {
            ($($memory:ty),*) => { $(converts::<Refused<$memory>>(); converts::<Refused<MemoryRegion<$memory>>>();)* };
        }
        refusals!(PinnedMemory, PooledMemory, SharedMemory<f32>, Pinned<u8>, RawMemory);
        refusals!(Vec<f16>, Box<[bf16]>, &'static mut [u64]);
        converts::<Refused<Buffers>>();
        converts::<Refused<DeviceBuffer<f32>>>();
        converts::<Refused<DeviceRegion<f32>>>();
        converts::<cuda::Refused<PinnedMemory>>();
        converts::<cuda::Refused<PooledMemory>>();
        converts::<cuda::Refused<Pinned<f16>>>();
        converts::<cuda::Refused<Vec<f16>>>();
    };

    #[test]
    fn an_rdma_error_keeps_its_message_and_gets_a_fitting_kind() {
        let adapter =
            Adapter::builder().provider(Provider::Soft).address([127, 0, 0, 1].into()).open().unwrap();
        let (cq, listener) = (adapter.create_completion_queue(1).unwrap(), adapter.listen(0).unwrap());
        let qp = adapter.create_queue_pair(&cq, &cq, Default::default()).unwrap();
        let check = |fail: &dyn Fn() -> ignis_rdma::Error, kind, io_kind| {
            let (original, ours, standard) = (fail(), Error::from(fail()), io::Error::from(fail()));
            assert_eq!((ours.kind(), standard.kind()), (kind, io_kind), "{original}");
            assert_eq!([ours.to_string(), standard.to_string()], [(); 2].map(|()| original.to_string()));
            assert_eq!(standard.downcast::<ignis_rdma::Error>().unwrap().kind(), original.kind());
        };
        let empty = || adapter.register_memory(Vec::<u8>::new(), Access::LOCAL).unwrap_err().error;
        check(&empty, ErrorKind::InvalidArgument, io::ErrorKind::InvalidInput);
        check(&|| cq.wait(Duration::ZERO).unwrap_err(), ErrorKind::Timeout, io::ErrorKind::TimedOut);
        let taken = || adapter.listen(listener.local_addr().port()).unwrap_err();
        check(&taken, ErrorKind::System, io::ErrorKind::AddrInUse);
        let send = || qp.send(Buffers::new(), 0).unwrap_err().error;
        check(&send, ErrorKind::InvalidUsage, io::ErrorKind::NotConnected);
        qp.disconnect();
        check(&send, ErrorKind::Connection, io::ErrorKind::ConnectionAborted);
    }
}
