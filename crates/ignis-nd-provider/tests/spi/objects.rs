//! Making, asking and releasing objects.

use std::ptr::{null, null_mut};

use crate::support::*;

#[test]
fn the_library_may_be_unloaded_only_after_its_last_object() {
    // A copy has a count of its own.
    let copy = dll().with_file_name("ignis_nd_provider_copy.dll");
    std::fs::copy(dll(), &copy).unwrap();
    unsafe {
        let library = libloading::Library::new(&copy).unwrap();
        let can_unload = library.get::<extern "system" fn() -> i32>(b"DllCanUnloadNow").unwrap();
        assert_eq!(can_unload(), 0);
        let queue = End::of(&provider_in(&library)).queue.clone();
        assert_eq!(can_unload(), 1);
        assert!(queue.cast::<IND2Overlapped>().is_ok() && queue.cast::<IND2Listener>().is_err());
        drop(queue);
        assert_eq!(can_unload(), 0);
    }
}

#[test]
fn size_queries_say_how_much_room_is_needed() {
    let (end, provider, mut size) = (End::new(), provider(), 0);
    unsafe {
        assert_eq!((end.adapter.Query(null_mut(), &mut size), size), (Status::BUFFER_OVERFLOW, 96));
        for (info_version, status) in [(1, OK), (0x2_0000, OK), (0, Status::NOT_SUPPORTED)] {
            assert_eq!(
                end.adapter.Query(&mut AdapterInfo { info_version, ..Default::default() }, &mut size),
                status
            );
        }

        assert_eq!(provider.QueryAddressList(null_mut(), &mut size), Status::BUFFER_OVERFLOW);
        let mut room = vec![0u64; size.div_ceil(8) as usize];
        let list = room.as_mut_ptr().cast::<SOCKET_ADDRESS_LIST>();
        assert_eq!(end.adapter.QueryAddressList(list, &mut (size - 1)), Status::BUFFER_OVERFLOW);
        assert_eq!(((*list).iAddressCount, end.adapter.QueryAddressList(list, &mut size)), (0, OK));
        let entries = std::slice::from_raw_parts(
            (&raw const (*list).Address).cast::<SOCKET_ADDRESS>(),
            (*list).iAddressCount as usize,
        );
        assert!(
            entries.iter().any(
                |it| Sockaddr::read(it.lpSockaddr.cast(), it.iSockaddrLength as u32) == loopback(0).get()
            )
        );

        assert_eq!(provider.ResolveAddress(&loopback(0), 15, &mut 0), Status::INVALID_ADDRESS);
        assert_eq!(
            try_create::<IND2Adapter>(|iid, out| provider.OpenAdapter(iid, 99, out)).err(),
            Some(Status::INVALID_PARAMETER)
        );
        assert_eq!(
            try_create::<IND2Listener>(|iid, out| end.adapter.CreateMemoryWindow(iid, out)).err(),
            Some(Status::NOINTERFACE)
        );
    }
}

#[test]
fn a_bad_argument_of_a_new_object_is_named_by_its_place() {
    let (end, other) = (End::new(), End::new());
    let (queue, other_queue, region) = (end.queue.as_raw(), other.queue.as_raw(), end.region.as_raw());
    let pair = |receive, send, [a, b, c, d, e]: [u32; 5]| {
        try_create::<IND2QueuePair>(|iid, out| unsafe {
            end.adapter.CreateQueuePair(iid, receive, send, 0, a, b, c, d, e, out)
        })
        .err()
    };
    assert_eq!(pair(other_queue, queue, [1; 5]), Some(Status::INVALID_PARAMETER_2));
    assert_eq!(pair(queue, region, [1; 5]), Some(Status::INVALID_PARAMETER_3));
    let limits = [1 << 14, 1 << 14, 16, 16, 256];
    assert_eq!(pair(queue, queue, limits), None);
    for place in 0..5 {
        let mut past = limits;
        past[place] += 1;
        assert_eq!(pair(queue, queue, past), Some(Status(Status::INVALID_PARAMETER_5.0 + place as u32)));
    }
    for (file, depth, status) in [
        (end.file(), u32::MAX, Status::INVALID_PARAMETER_3),
        (other.file(), 1, Status::INVALID_HANDLE),
        (null_mut(), 1, Status::INVALID_HANDLE),
    ] {
        let made = try_create::<IND2CompletionQueue>(|iid, out| unsafe {
            end.adapter.CreateCompletionQueue(iid, file, depth, 0, 0, out)
        });
        assert_eq!(made.err(), Some(status));
    }
}

#[test]
fn a_bad_registration_has_its_status() {
    static READ_ONLY: [u8; 4] = *b"text";
    let end = End::new();
    let register =
        |start, size, flags| finish(&end.region, |it| unsafe { end.region.Register(start, size, flags, it) });
    let deregister = || finish(&end.region, |it| unsafe { end.region.Deregister(it) });
    assert_eq!(register(end.at(0), 8, 0), Status::INVALID_DEVICE_STATE);
    assert_eq!([deregister(), deregister()], [OK, Status::INVALID_DEVICE_STATE]);
    assert_eq!(register(null(), 0, 0), Status::INVALID_PARAMETER);
    assert_eq!(register(end.at(0), 0, 0), Status::INVALID_BUFFER_SIZE);
    assert_eq!(register(end.at(0), 8, 0x1000_0000), Status::INVALID_PARAMETER_3);
    assert_eq!(register(end.at(0), 1 << 40, 0), Status::ACCESS_VIOLATION);
    assert_eq!(
        register(READ_ONLY.as_ptr().cast(), 4, ND_MR_FLAG_ALLOW_REMOTE_WRITE),
        Status::ACCESS_VIOLATION
    );
    assert_eq!(
        register(READ_ONLY.as_ptr().cast(), 4, ND_MR_FLAG_ALLOW_REMOTE_READ | ND_MR_FLAG_DO_NOT_SECURE_VM),
        OK
    );
}
