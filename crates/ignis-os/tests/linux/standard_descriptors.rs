use std::fs::File;
use std::os::fd::AsRawFd;

use ignis_os::doorbell::Doorbell;
use ignis_os::poller::Poller;
use ignis_os::raw_socket::{self, PollWaker};
use ignis_os::shared::SharedRegion;
use ignis_os::socket::Socket;
use ignis_os::{descriptors, local, segment};

use crate::{eventually, in_child, local_pair};

fn close(numbers: std::ops::Range<i32>) {
    for number in numbers {
        // SAFETY: nothing in the child owns a standard descriptor.
        unsafe { libc::close(number) };
    }
}

/// Closes the standard descriptors, and checks that they are still as good as closed after `make`.
fn check<T>(what: &str, make: impl FnOnce() -> T) {
    let errors = rustix::io::dup(std::io::stderr()).unwrap();
    close(0..3);
    let made = make();
    let is_closed = |number| {
        let target = std::fs::read_link(format!("/proc/self/fd/{number}"));
        // SAFETY: each pointer and length describe a live buffer.
        let moved = unsafe {
            match number {
                // The POSIX back end refuses only the direction in which each is used.
                0 if cfg!(posix) => libc::read(number, [0u8; 8].as_mut_ptr().cast(), 8),
                _ => libc::write(number, c"step 1\n".as_ptr().cast(), 8),
            }
        };
        let is_refused = moved < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EBADF);
        is_refused && target.ok().is_none_or(|target| target.as_os_str() == "/dev/null")
    };
    let closed = [0, 1, 2].map(is_closed);
    drop(made);
    // SAFETY: nothing in the child owns a standard descriptor.
    unsafe { libc::dup2(errors.as_raw_fd(), 2) };
    assert_eq!(closed, [true; 3], "{what}");
}

#[test]
fn nothing_takes_the_number_of_a_closed_standard_descriptor() {
    in_child(|| {
        let (near, far) = local_pair();
        let listener = Socket::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_address().unwrap();
        check("a listener", || Socket::listen(([127, 0, 0, 1], 0).into()).unwrap());
        check("a connection", || Socket::connect(address).unwrap());
        let mut accepted = None;
        check("an accepted connection", || {
            eventually(|| {
                accepted = listener.accept().unwrap();
                accepted.is_some()
            })
        });
        check("a raw socket", || raw_socket::Socket::open(socket2::Domain::IPV4).unwrap());
        check("a local connection", local_pair);
        check("a doorbell", || Doorbell::new().unwrap());
        check("a poller", || Poller::new().unwrap());
        check("a waker", || PollWaker::new().unwrap());
        check("a segment", || segment::create_sparse(4096).unwrap());
        check("a region", || SharedRegion::new(4096).unwrap());

        let (doorbell, peer) = (Doorbell::new().unwrap(), local::peer(&near, 0).unwrap());
        local::send_handles(&near, &peer, [0; 2], &[doorbell.handle(); 4]).unwrap();
        check("received descriptors", || local::receive_handles(&far).unwrap().unwrap());
    });
}

#[test]
fn a_descriptor_moves_away_if_its_number_was_closed_at_the_last_moment() {
    in_child(|| {
        let file = descriptors::open(|| {
            close(1..2);
            File::open("/dev/zero")
        });
        assert!(file.unwrap().as_raw_fd() > 2);
        assert!(std::fs::read_link("/proc/self/fd/1").is_err());
    });
}

#[test]
fn a_program_that_is_started_later_finds_them_closed() {
    in_child(|| {
        close(0..1);
        descriptors::reserve_standard();
        let shell = std::process::Command::new("sh").args(["-c", "test ! -e /proc/$$/fd/0"]).status();
        assert!(shell.unwrap().success());
    });
}
