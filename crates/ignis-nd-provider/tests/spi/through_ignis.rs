//! The DLL as `ignis-rdma` sees it.

use ignis_rdma::{Access, Adapter, AdapterBuilder, ErrorKind, Provider, QueuePairOptions, networkdirect};

use crate::support::{TIMEOUT, dll, listed_addresses};

fn builder() -> AdapterBuilder {
    Adapter::builder().address([127, 0, 0, 1].into()).nd_provider(dll())
}

#[test]
fn it_is_never_taken_for_a_card() {
    assert!(!builder().provider(Provider::NetworkDirect).open().unwrap().info().is_hardware);
    assert_eq!(builder().open().unwrap().info().provider, Provider::Soft);
}

#[test]
fn a_wrong_dll_is_named() {
    let system =
        std::path::Path::new(&std::env::var_os("SystemRoot").unwrap()).join(r"system32\kernel32.dll");
    for path in [dll().with_file_name("missing.dll"), system] {
        let error = builder().provider(Provider::NetworkDirect).nd_provider(&path).open().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(&format!("{}: cannot load it", path.display())), "{error}");
    }
}

/// Swapping a token's bytes on both sides of the interface would go unseen between two of a kind.
#[test]
fn tokens_work_between_networkdirect_and_soft() {
    let ends = [Provider::NetworkDirect, Provider::Soft].map(|provider| {
        let adapter = builder().provider(provider).open().unwrap();
        let cq = adapter.create_completion_queue(4).unwrap();
        let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap();
        let shown =
            adapter.register_memory(provider.name().as_bytes().to_vec(), Access::REMOTE_READ).unwrap();
        (adapter, cq, qp, shown)
    });
    let listener = ends[0].0.listen(0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| listener.next_request(TIMEOUT).unwrap().accept(&ends[0].2, &[]).unwrap());
        ends[1].0.create_connector().unwrap().connect(&ends[1].2, listener.local_addr(), &[]).unwrap();
    });
    for ((adapter, cq, qp, _), (peer, .., shown)) in ends.iter().zip(ends.iter().rev()) {
        let sink = adapter.register_memory(vec![0u8; shown.size()], Access::LOCAL).unwrap();
        qp.read(sink.buffer(..).unwrap(), shown.remote().unwrap(), 0).unwrap();
        let read = cq.wait(TIMEOUT).unwrap().into_buffer().unwrap();
        assert_eq!(*read, *peer.info().provider.name().as_bytes());
    }
}

/// Start-ups are counted for the whole process, so no other test here may make one.
#[test]
fn addresses_are_listed_and_opened_between_startup_and_the_last_cleanup() {
    let loopback = [127, 0, 0, 1].into();
    let assert_is_not_started = || {
        for error in [
            networkdirect::query_address_list().unwrap_err(),
            networkdirect::open_adapter(loopback).unwrap_err(),
            networkdirect::cleanup().unwrap_err(),
        ] {
            assert_eq!(error.native_code().unwrap().value, networkdirect::ND_DEVICE_NOT_READY);
            assert!(error.to_string().contains("call `startup`"), "{error}");
        }
    };
    let missing = networkdirect::startup_with(dll().with_file_name("missing.dll")).unwrap_err();
    assert!(missing.to_string().contains("missing.dll: cannot load it"), "{missing}");
    assert_is_not_started();

    networkdirect::startup_with(dll()).unwrap();
    networkdirect::startup().unwrap();
    assert_eq!((networkdirect::available(), networkdirect::load_error()), (true, None));
    networkdirect::cleanup().unwrap();

    let (addresses, listed) = (networkdirect::query_address_list().unwrap(), listed_addresses());
    assert!(addresses.contains(&loopback) && addresses.iter().all(|it| listed.contains(it)), "{addresses:?}");
    let adapter = networkdirect::open_adapter(loopback).unwrap();
    assert_eq!((adapter.provider(), adapter.address()), (Provider::NetworkDirect, loopback));
    // This is reserved for documentation, so the provider finds it among no local addresses.
    let foreign = networkdirect::open_adapter("2001:db8::1".parse().unwrap()).unwrap_err();
    assert!(foreign.to_string().contains("none at 2001:db8::1"), "{foreign}");

    networkdirect::cleanup().unwrap();
    assert_is_not_started();
    adapter.register_memory(vec![0u8; 8], Access::REMOTE_READ).unwrap().remote().unwrap();
}
