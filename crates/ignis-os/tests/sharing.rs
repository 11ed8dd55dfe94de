//! Names, handles, segments and doorbells, working together.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::local::{self, Listener};
use ignis_os::segment::{self, Mapping};
use ignis_os::shared::SharedRegion;
use ignis_os::socket::Socket;

const LONG: Duration = Duration::from_secs(60);

fn when_readable<T>(socket: &Socket, attempt: impl Fn() -> Option<T>) -> T {
    let (doorbell, deadline) = (Doorbell::new().unwrap(), Instant::now() + LONG);
    loop {
        doorbell.sleep(&mut [Watch::new(socket, true, false)], LONG);
        assert!(Instant::now() < deadline, "the socket did not wake its watcher");
        if let Some(found) = attempt() {
            return found;
        }
    }
}

#[test]
fn a_message_carries_a_segment_and_a_doorbell() {
    let name = format!("ignis-test-message-{}", std::process::id());
    let listener = Listener::bind(&name).unwrap();
    let (near, cookie) = local::connect(&name).unwrap();
    assert_eq!(cookie, listener.cookie());
    let far = when_readable(listener.socket(), || listener.socket().accept().unwrap());
    assert!(!local::is_other_user(&far));

    let ((handle, mapping), doorbell) = (segment::create(4096).unwrap(), Doorbell::new().unwrap());
    // SAFETY: the mapping holds 4096 bytes.
    unsafe { mapping.start().add(4095).write(42) };
    let peer = local::peer(&far, std::process::id()).unwrap();
    local::send_handles(&far, &peer, [7, u64::MAX], &[&handle, doorbell.handle()]).unwrap();

    let mut message = when_readable(&near, || local::receive_handles(&near).unwrap());
    assert_eq!(message.words, [7, u64::MAX]);
    assert!(Mapping::read_only(&message.handles[0], 1 << 20).is_err());
    let view = Mapping::read_only(&message.handles[0], 4096).unwrap();
    // SAFETY: as above.
    assert_eq!(unsafe { view.start().add(4095).read() }, 42);

    let begun = Instant::now();
    Doorbell::from_handle(message.handles.remove(1)).ring();
    doorbell.sleep(&mut [], LONG);
    assert!(begun.elapsed() < LONG);
}

#[test]
fn a_name_has_one_holder_and_goes_with_it() {
    let name = format!("ignis-test-name-{}", std::process::id());
    let listener = Listener::bind(&name).unwrap();
    assert_eq!(Listener::bind(&name).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert!(local::numbered_names("ignis-test-name-").unwrap().contains(&std::process::id()));
    drop(listener);
    assert_eq!(local::connect(&name).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_region_is_found_only_by_ranges_inside_it() {
    let region = SharedRegion::new(8192).unwrap();
    let start = region.mapping().start().cast_const();
    assert!(SharedRegion::containing(start.wrapping_add(100), 8092).is_some());
    assert!(SharedRegion::containing(start.wrapping_add(100), 8093).is_none());
    drop(region);
    assert!(SharedRegion::containing(start, 1).is_none());
}
