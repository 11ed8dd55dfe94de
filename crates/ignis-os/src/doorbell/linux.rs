use std::io;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::Watch;
use crate::Handle;

pub type Event = Handle;

pub fn open() -> io::Result<Event> {
    crate::descriptors::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
}

pub fn ring(doorbell: &Handle) {
    // This fails only when the counter is full, which is a rung doorbell.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}

pub fn sleep(doorbell: &Handle, watches: &mut [Watch<'_>], limit: Duration) -> bool {
    let mut polled = Vec::with_capacity(watches.len() + 1);
    polled.push(PollFd::new(doorbell, PollFlags::IN));
    for watch in watches.iter() {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, watch.input);
        events.set(PollFlags::OUT, watch.output);
        polled.push(PollFd::new(&watch.socket.inner, events));
    }
    let limit = Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // A signal ends the sleep early, which callers allow for.
    let _ = poll(&mut polled, Some(&limit));
    let has_rung = !polled[0].revents().is_empty();
    if has_rung {
        let _ = rustix::io::read(doorbell, &mut [0u8; 8]);
    }
    for (watch, result) in watches.iter_mut().zip(&polled[1..]) {
        watch.ready = !result.revents().is_empty();
    }
    has_rung
}
