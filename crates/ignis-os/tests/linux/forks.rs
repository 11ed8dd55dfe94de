use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, OnceLock};

use ignis_os::fork::{self, ForkSafe};
use ignis_os::segment::Mapping;
use ignis_os::shared::SharedRegion;
use ignis_os::socket::Socket;
use ignis_os::thread;

use crate::{Child, eventually, in_child};

#[test]
fn a_child_keeps_free_locks_and_replaces_held_ones() {
    static FREE: ForkSafe<Mutex<Vec<u8>>> = ForkSafe::new(Mutex::new(Vec::new()));
    static HELD: ForkSafe<Mutex<Vec<u8>>> = ForkSafe::new(Mutex::new(Vec::new()));
    static SET: ForkSafe<OnceLock<u8>> = ForkSafe::new(OnceLock::new());
    static BEING_SET: ForkSafe<OnceLock<u8>> = ForkSafe::new(OnceLock::new());
    FREE.lock().unwrap().push(1);
    SET.set(1).unwrap();
    let meeting = Barrier::new(2);
    let hold = || {
        let mut held = HELD.lock().unwrap();
        held.push(1);
        meeting.wait();
        meeting.wait();
        1
    };
    thread::scope(|scope| {
        scope.spawn("holder", || BEING_SET.get_or_init(hold)).unwrap();
        meeting.wait();
        let child = Child::fork(|| {
            assert_eq!((&FREE.lock().unwrap()[..], SET.get()), (&[1][..], Some(&1)));
            HELD.lock().unwrap().push(2);
            assert_eq!(*BEING_SET.get_or_init(|| 2), 2);
            in_child(|| assert_eq!(*HELD.lock().unwrap(), [2]));
        });
        meeting.wait();
        child.succeeds();
    });
    assert_eq!((&HELD.lock().unwrap()[..], BEING_SET.get()), (&[1][..], Some(&1)));
}

#[test]
fn work_that_postpones_forks_may_itself_fork() {
    in_child(|| fork::postpone(|| in_child(|| fork::postpone(|| in_child(|| ())))));
}

fn has_a_listener() -> bool {
    (3..256).any(|number| {
        let (mut listens, mut size) = (0, 4);
        // SAFETY: the pointer and the size describe `listens`.
        unsafe {
            libc::getsockopt(
                number,
                libc::SOL_SOCKET,
                libc::SO_ACCEPTCONN,
                (&raw mut listens).cast(),
                &mut size,
            )
        };
        listens == 1
    })
}

#[test]
fn a_child_can_make_whatever_other_threads_were_making_and_holds_none_of_their_sockets() {
    let make = || {
        let region = SharedRegion::new(1).unwrap();
        assert!(SharedRegion::containing(region.mapping().start(), 1).is_some());
        thread::spawn("test", || ()).unwrap().join().unwrap();
    };
    let listen = || drop(Socket::listen(([127, 0, 0, 1], 0).into()).unwrap());
    let find = || drop(SharedRegion::containing(std::ptr::dangling(), 1));
    in_child(|| {
        let (has_ended, _findable) = (AtomicBool::new(false), SharedRegion::new(1).unwrap());
        let repeat = |work: fn()| {
            while !has_ended.load(SeqCst) {
                work();
            }
        };
        thread::scope(|scope| {
            for work in [make, listen, find] as [fn(); 3] {
                scope.spawn("racer", move || repeat(work)).unwrap();
            }
            let start = |_| {
                Child::fork(|| {
                    assert!(!has_a_listener());
                    make();
                })
            };
            let children: Vec<_> = (0..100).map(start).collect();
            has_ended.store(true, SeqCst);
            children.into_iter().for_each(Child::succeeds);
        });
    });
}

fn first_byte(view: &Mapping) -> u8 {
    // SAFETY: a mapping holds at least one byte.
    unsafe { view.start().read_volatile() }
}

/// A region that holds a 7, and a peer's view of it.
fn exported() -> (std::sync::Arc<SharedRegion>, Mapping) {
    let region = SharedRegion::new(4096).unwrap();
    // SAFETY: the region is not empty.
    unsafe { region.mapping().start().write(7) };
    let view = Mapping::read_only(region.handle(), 4096).unwrap();
    (region, view)
}

#[test]
#[cfg_attr(posix, ignore = "POSIX cannot free pages that are mapped")]
fn a_peer_s_view_does_not_keep_a_region_s_pages() {
    in_child(|| {
        let (region, peer) = exported();
        drop(region);
        assert_eq!(first_byte(&peer), 0);
    });
}

#[test]
#[cfg_attr(posix, ignore = "POSIX cannot free pages that are mapped")]
fn a_region_keeps_its_pages_until_both_parent_and_child_are_done() {
    in_child(|| {
        let (region, peer) = exported();
        let mut region = Some(region);
        in_child(|| region = None);
        assert_eq!(first_byte(&peer), 7);

        let (mut reader, mut writer) = io::pipe().unwrap();
        let child = Child::fork(|| {
            reader.read_exact(&mut [0]).unwrap();
            assert_eq!(first_byte(region.as_ref().unwrap().mapping()), 7);
        });
        drop(region);
        writer.write_all(&[0]).unwrap();
        // The child exits without dropping the region.
        child.succeeds();
        eventually(|| first_byte(&peer) == 0);
    });
}
