//! The ring, and sleeping on it, in every order that the memory model allows. `.ci/suites/recovery` runs them.
//!
//! The two loops below keep the order of `Engine::arm`, `Links::arm` and `Links::wake`.

use std::sync::atomic::Ordering::SeqCst;

use loom::cell::UnsafeCell;
use loom::sync::atomic::fence;
use loom::sync::{Arc, Condvar, Mutex};

use crate::ring::{FRAMES, Frame, Reader, Ring, Writer};

const LINE: usize = 64;

/// Stays rung until the next sleep, as the real one does.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

#[derive(Default)]
struct End {
    /// The ring that this end writes.
    ring: Ring,
    doorbell: Doorbell,
}

impl End {
    /// Loom reports a deadlock if a wake-up can be lost.
    fn wait_for<T>(&self, mut pass: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(found) = pass() {
                return found;
            }
            self.ring.set_sleeper(1);
            fence(SeqCst);
            let found = pass();
            if found.is_none() {
                let mut rung = self.doorbell.0.lock().unwrap();
                while !std::mem::take(&mut *rung) {
                    rung = self.doorbell.1.wait(rung).unwrap();
                }
            }
            self.ring.set_sleeper(0);
            fence(SeqCst);
            if let Some(found) = found {
                return found;
            }
        }
    }

    fn wake(&self) {
        fence(SeqCst);
        if self.ring.take_sleeper().is_some() {
            *self.doorbell.0.lock().unwrap() = true;
            self.doorbell.1.notify_one();
        }
    }
}

struct Link {
    sender: End,
    receiver: End,
    /// One cell for each line of the byte area. Loom reports any access that races.
    lines: Vec<UnsafeCell<usize>>,
}

/// Sends messages of so many lines each, through an area of `capacity` lines.
fn transfer(capacity: usize, messages: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(3));
    model.check(move || {
        let lines = (0..capacity).map(|_| UnsafeCell::new(usize::MAX)).collect();
        let link = Arc::new(Link { sender: End::default(), receiver: End::default(), lines });
        let theirs = Arc::clone(&link);
        let sending = loom::thread::spawn(move || {
            let (Link { sender, receiver, lines }, mut writer) = (&*theirs, Writer::new(capacity * LINE));
            for (number, &length) in messages.iter().enumerate() {
                let first = sender.wait_for(|| writer.reserve(&sender.ring, length * LINE)) / LINE;
                // SAFETY: loom checks that nothing else touches the cell.
                lines[first..][..length]
                    .iter()
                    .for_each(|line| line.with_mut(|line| unsafe { *line = number }));
                writer.publish(&sender.ring, Frame { label: number as u32, words: [(first + 1) as u64; 7] });
                receiver.wake();
            }
        });
        let (Link { sender, receiver, lines }, mut reader) = (&*link, Reader::default());
        for (number, &length) in messages.iter().enumerate() {
            let frame = receiver.wait_for(|| reader.peek(&sender.ring));
            assert_eq!(frame, Frame { label: number as u32, words: [frame.words[0]; 7] });
            for line in &lines[frame.words[0] as usize - 1..][..length] {
                // SAFETY: loom checks that nothing writes the cell meanwhile.
                assert_eq!(line.with(|line| unsafe { *line }), number);
            }
            reader.consume(&sender.ring);
            sender.wake();
        }
        sending.join().unwrap();
    });
}

#[test]
fn a_sleeping_reader_is_woken_to_a_whole_frame() {
    transfer(2, &[1]);
}

#[test]
fn a_writer_that_ran_out_of_frames_is_woken_and_reuses_them() {
    transfer(2, &[0; FRAMES + 1]);
}

#[test]
fn bytes_are_not_reused_while_they_are_read() {
    transfer(2, &[1, 1, 1]);
}

#[test]
fn bytes_that_do_not_fit_before_the_end_wrap() {
    transfer(4, &[1, 2, 2]);
}
