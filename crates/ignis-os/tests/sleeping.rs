//! A doorbell sleeps for as long as its sockets have nothing new.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use ignis_os::doorbell::{Doorbell, Watch};
use ignis_os::socket::Socket;

fn wait_for_input(doorbell: &Doorbell, socket: &Socket) {
    let mut watches = [Watch::new(socket, true, false)];
    assert!((0..100).any(|_| {
        doorbell.sleep(&mut watches, Duration::from_secs(1));
        watches[0].ready
    }));
}

#[test]
fn a_socket_that_has_been_read_lets_its_watcher_sleep() {
    let (doorbell, listener) =
        (Doorbell::new().unwrap(), Socket::listen(([127, 0, 0, 1], 0).into()).unwrap());
    let near = Socket::connect(listener.local_address().unwrap()).unwrap();
    wait_for_input(&doorbell, &listener);
    let far = listener.accept().unwrap().unwrap();
    for _ in 0..2 {
        far.send(&[IoSlice::new(b"news")]).unwrap();
        wait_for_input(&doorbell, &near);
        assert_eq!(near.receive(&mut [0; 8]).unwrap(), 4);

        let (begun, mut sleeps) = (Instant::now(), 0);
        while begun.elapsed() < Duration::from_millis(100) {
            let mut watches = [&near, &far, &listener].map(|socket| Watch::new(socket, true, false));
            doorbell.sleep(&mut watches, Duration::from_millis(100));
            assert!(watches.iter().all(|watch| !watch.ready));
            sleeps += 1;
        }
        assert!(sleeps <= 3, "it woke {sleeps} times with nothing to do");
    }
}
