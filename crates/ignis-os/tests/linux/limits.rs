use std::fs::File;
use std::io;
use std::ptr::null;

use ignis_os::descriptors::StandardError;
use ignis_os::doorbell::Doorbell;
use ignis_os::limits::{self, Limit};
use ignis_os::locked::{LockError, LockedPages};
use ignis_os::shared::SharedRegion;
use ignis_os::socket::Socket;
use ignis_os::{local, segment, thread};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, Uid, geteuid, setrlimit};

use crate::{in_child, local_pair};

fn set(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

/// The limits on threads and on descriptors in flight do not bind root.
fn give_up_root() {
    if geteuid().is_root() {
        rustix::thread::set_thread_uid(Uid::from_raw(60_000 + std::process::id() % 5000)).unwrap();
    }
}

#[track_caller]
fn names<T>(result: io::Result<T>, parts: &[&str]) {
    let error = result.map(drop).expect_err("it was not refused");
    let text = limits::describe(&error);
    assert!(limits::is_exhaustion(&error) && error.kind() != io::ErrorKind::WouldBlock, "{error:?}");
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_peer_s_faults_and_a_full_disk_are_not_exhaustion() {
    for code in [libc::ECONNRESET, libc::ECONNREFUSED, libc::EAGAIN, libc::ENOSPC, libc::EADDRNOTAVAIL] {
        assert_eq!(limits::explain(&io::Error::from_raw_os_error(code)), None);
    }
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn a_limit_shows_through_errors_that_wrap_it() {
    names::<()>(Err(io::Error::other(io::Error::from_raw_os_error(libc::ENFILE))), &["fs.file-max"]);
    let marked = Limit::Watches.caused(io::Error::from_raw_os_error(libc::ENOSPC));
    names::<()>(Err(io::Error::other(marked)), &["fs.epoll.max_user_watches"]);
}

#[test]
fn a_lack_of_descriptors_is_named_and_loses_no_message() {
    in_child(|| {
        let ((near, far), doorbell) = (local_pair(), Doorbell::new().unwrap());
        let peer = local::peer(&near, 0).unwrap();
        set(Resource::Nofile, 200);
        // Each of these is one descriptor, so none stays free, however many the child has inherited.
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        names(Doorbell::new(), &["200", "ulimit -n"]);
        names(Socket::listen(([127, 0, 0, 1], 0).into()), &["200", "ulimit -n"]);
        names(SharedRegion::new(1), &["200", "ulimit -n"]);
        assert!(local::receive_handles(&far).unwrap().is_none());

        local::send_handles(&near, &peer, [1, 2], &[doorbell.handle(); local::MOST_HANDLES]).unwrap();
        for _ in 0..local::MOST_HANDLES {
            names(local::receive_handles(&far), &["200", "ulimit -n"]);
            hoard.pop();
        }
        assert_eq!(local::receive_handles(&far).unwrap().unwrap().handles.len(), local::MOST_HANDLES);
    });
}

#[test]
fn too_many_descriptors_in_flight_are_named() {
    in_child(|| {
        let ((near, _far), doorbell) = (local_pair(), Doorbell::new().unwrap());
        let peer = local::peer(&near, 0).unwrap();
        give_up_root();
        set(Resource::Nofile, 64);
        let sent =
            (0..100).try_for_each(|_| local::send_handles(&near, &peer, [0; 2], &[doorbell.handle(); 4]));
        names(sent, &["64", "on their way", "ulimit -n"]);
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_not_a_signal() {
    in_child(|| {
        set(Resource::Fsize, 1 << 20);
        segment::create(1 << 20).unwrap();
        names(segment::create_sparse((1 << 20) + 1), &["1 MiB", "ulimit -f"]);
    });
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn a_lack_of_threads_is_named() {
    in_child(|| {
        give_up_root();
        set(Resource::Nproc, 1);
        names(thread::spawn("test", || ()), &["may have 1 ", "ulimit -u"]);
    });
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn large_allocations_leave_address_space_for_small_ones() {
    for room in (0..16 << 20).step_by(200 << 10) {
        in_child(|| {
            let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
            let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
            set(Resource::As, (pages * rustix::param::page_size() + (256 << 10) + room) as u64);
            let work = || (0..100).map(|_| vec![1u8; 1000]).collect::<Vec<_>>().len();
            match thread::spawn("test", work) {
                Ok(thread) => assert_eq!(thread.join().unwrap(), 100),
                refused => names(refused, &["ulimit -v"]),
            }
            let taken: Vec<_> = std::iter::from_fn(|| segment::create_sparse(64 << 10).ok()).collect();
            names(segment::create_sparse(64 << 10), &["ulimit -v"]);
            names(limits::reserve(&mut Vec::<u8>::new(), 1 << 20), &["ulimit -v"]);
            let Err(LockError::Allocate(refusal)) = LockedPages::new(1 << 20) else {
                panic!("it was allocated")
            };
            names::<()>(Err(refusal), &["ulimit -v"]);
            // This is what `malloc` does when it needs more.
            // SAFETY: the kernel picks an unused address.
            let spare =
                unsafe { mmap_anonymous(std::ptr::null_mut(), 4 << 20, ProtFlags::READ, MapFlags::PRIVATE) };
            assert!(taken.is_empty() || spare.is_ok());
        });
    }
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn a_lack_of_mappings_is_named() {
    let most: usize = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    if most > 1 << 20 {
        return eprintln!("skipped: vm.max_map_count is too large to reach");
    }
    in_child(|| {
        let (handle, _) = segment::create(4096).unwrap();
        let mut views = Vec::with_capacity(most);
        let refusal = loop {
            match segment::Mapping::read_only(&handle, 4096) {
                Ok(view) => views.push(view),
                Err(error) => break error,
            }
        };
        names::<()>(Err(refusal), &["vm.max_map_count", &most.to_string()]);
    });
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn a_lack_of_ports_is_named_and_a_lack_of_addresses_is_not() {
    in_child(|| {
        // SAFETY: the child has one thread, and shares no descriptor table.
        let is_alone = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
        let set = |name, value| std::fs::write(format!("/proc/sys/net/{name}"), value).is_ok();
        if !is_alone || !set("ipv4/ip_local_port_range", "40000 40003") {
            return StandardError::print_line("skipped: no network namespace can be made");
        }
        assert!(
            std::process::Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success()
        );
        let listener = Socket::listen(([127, 0, 0, 1], 5000).into()).unwrap();
        let five =
            |make: &dyn Fn() -> io::Result<Socket>| (0..5).map(|_| make()).collect::<io::Result<Vec<_>>>();
        let parts = ["ip_local_port_range", "40000 40003"];
        names(five(&|| Socket::listen(([127, 0, 0, 1], 0).into())), &parts);
        names(five(&|| Socket::connect(listener.local_address().unwrap())), &parts);

        set("ipv6/conf/lo/disable_ipv6", "1");
        assert!(!limits::is_exhaustion(&Socket::connect("[::1]:5000".parse().unwrap()).unwrap_err()));
        assert!(!limits::is_exhaustion(&Socket::listen("[::1]:0".parse().unwrap()).unwrap_err()));
    });
}

#[test]
#[cfg_attr(posix, ignore = "the limit is Linux's own")]
fn a_cgroup_s_limits_are_found_and_refuse_each_kind_of_memory() {
    in_child(|| {
        // SAFETY: the child has one thread, every string ends in a zero, and the mounts are in its own namespace.
        let has_own_proc = unsafe {
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(null(), c"/".as_ptr(), null(), libc::MS_REC | libc::MS_PRIVATE, null()) == 0
                && libc::mount(c"none".as_ptr(), c"/proc".as_ptr(), c"tmpfs".as_ptr(), 0, null()) == 0
        };
        if !has_own_proc {
            return StandardError::print_line("skipped: no mount namespace can be made");
        }
        std::fs::create_dir("/proc/self").unwrap();
        for (file, text) in [
            ("self/cgroup", "0::/\n"),
            ("self/mountinfo", "37 36 0:33 / /proc rw - cgroup2 none rw\n"),
            ("cpu.max", "50000 100000\n"),
            ("memory.max", "67108864\n"),
            ("memory.current", "33554432\n"),
            ("memory.stat", "anon 33554432\n"),
            ("memory.swap.max", "0\n"),
            ("memory.swap.current", "0\n"),
        ] {
            std::fs::write(format!("/proc/{file}"), text).unwrap();
        }
        assert_eq!(ignis_os::process::cpu_quotas()[0].thousandths, 500);
        let (too_much, parts) = (30 << 20, ["64 MiB", "/proc/memory.max", "uses 32 MiB"]);
        SharedRegion::new(5 << 20).unwrap();
        names(SharedRegion::new(too_much), &parts);
        names(segment::create_sparse(too_much).unwrap().1.commit(0..too_much), &parts);
        names(limits::reserve(&mut Vec::<u8>::new(), too_much), &parts);
        match LockedPages::new(too_much).unwrap_err() {
            LockError::Allocate(refusal) => names::<()>(Err(refusal), &parts),
            LockError::Lock(_) => {
                assert!(ignis_os::locked::limit().is_some_and(|most| most < too_much as u64))
            }
        }
    });
}
