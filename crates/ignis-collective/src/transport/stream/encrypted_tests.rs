use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use ignis_os::socket::Socket;

use super::{Stream, as_uninit, socket};
use crate::net::Channel;
use crate::net::harness::sessions;
use crate::transport::testing::{soon, tcp_sockets};
use crate::transport::{Direction, WaitSet};

fn channels(sockets: [Socket; 2]) -> [Channel; 2] {
    let mut channels = sockets.map(|socket| Channel::new(socket).trust());
    channels.iter_mut().zip(sessions()).for_each(|(channel, session)| channel.encrypt(session));
    channels
}

fn streams(sockets: [Socket; 2]) -> [Box<dyn Stream>; 2] {
    channels(sockets).map(|channel| socket::over(channel).0)
}

fn read(stream: &mut dyn Stream, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; most];
    // SAFETY: a stream writes only initialised bytes.
    let count = stream.read(unsafe { as_uninit(&mut bytes) })?;
    bytes.truncate(count);
    Ok(bytes)
}

#[test]
fn writes_of_any_shape_arrive_in_order_through_a_full_socket() {
    let (mut rng, [mut sender, mut receiver]) = (fastrand::Rng::with_seed(1), streams(tcp_sockets()));
    let mut pattern = vec![0; 300_007];
    rng.fill(&mut pattern);
    let (mut sent, mut received) = (Vec::new(), Vec::<u8>::new());
    for _ in 0..2 {
        loop {
            let mut part = || &pattern[rng.usize(..7)..][..[0, 40, 2000, 70_000, 300_000][rng.usize(..5)]];
            let parts = [part(), part(), part()];
            let (all, taken) = (parts.concat(), sender.write(&parts.map(IoSlice::new)).unwrap());
            sent.extend_from_slice(&all[..taken]);
            if taken < all.len() {
                break;
            }
        }
        // What does not wait for a flush arrives without one.
        let passed_on = sent.len() - sender.flush().unwrap() as usize;
        for goal in [passed_on, sent.len()] {
            soon(|| {
                (goal > passed_on).then(|| sender.flush().unwrap());
                received.extend(read(&mut *receiver, 1 << rng.usize(..20)).unwrap());
                (received.len() >= goal).then_some(())
            });
        }
    }
    assert!(sent == received && sender.flush().unwrap() == 0);
}

#[test]
fn a_stream_continues_the_session_of_its_channel() {
    let [mut sender, mut receiver] = channels(tcp_sockets());
    let long: Vec<u32> = (0..200_000).collect();
    sender.send(&long);
    sender.send(&"last");
    let mut sender = socket::over(sender).0;
    soon(|| {
        (sender.flush().unwrap(), receiver.receive::<Vec<u32>>().unwrap()).1.map(|it| assert!(it == long))
    });
    soon(|| (sender.write(&[IoSlice::new(b"bytes")]).unwrap() == 5).then_some(()));
    assert_eq!(soon(|| (sender.flush().unwrap(), receiver.receive::<String>().unwrap()).1), "last");
    let mut receiver = socket::over(receiver).0;
    assert_eq!(soon(|| Some(read(&mut *receiver, 9).unwrap()).filter(|it| !it.is_empty())), b"bytes");
}

#[test]
fn a_reader_is_woken_for_what_has_left_the_socket() {
    #[derive(Default)]
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let (mut receiver, _sender) = relayed(|records| records.concat());
    let is_woken = |receiver: &mut dyn Stream| {
        let flag = Arc::new(Flag::default());
        receiver.arm(
            Direction::Receive,
            &Arc::clone(&flag).into(),
            &mut WaitSet::new(std::time::Duration::MAX),
        );
        flag.0.load(Relaxed)
    };
    // First part of a record is left, and then whole ones.
    soon(|| read(&mut *receiver, 2).unwrap().pop());
    assert!(is_woken(&mut *receiver));
    assert_eq!(read(&mut *receiver, 1).unwrap(), b"e");
    assert!(is_woken(&mut *receiver));
    assert_eq!(read(&mut *receiver, 100).unwrap(), b"twosix");
    assert!(!is_woken(&mut *receiver));
}

/// A stream to which a relay has sent what `tamper` made of three records, and the relay's socket.
fn relayed(tamper: impl Fn([Vec<u8>; 3]) -> Vec<u8>) -> (Box<dyn Stream>, Socket) {
    let ([sending, tap], [onward, receiving]) = (tcp_sockets(), tcp_sockets());
    let [mut sender, receiver] = streams([sending, receiving]);
    let records = [b"one", b"two", b"six"].map(|text| {
        assert_eq!(sender.write(&[IoSlice::new(text)]).unwrap(), 3);
        let mut record = [0; 100];
        let length = soon(|| Some(tap.receive(&mut record).unwrap()).filter(|&length| length > 0));
        record[..length].to_vec()
    });
    let wire = tamper(records);
    assert_eq!(onward.send(&[IoSlice::new(&wire)]).unwrap(), wire.len());
    (receiver, onward)
}

#[test]
fn nothing_is_given_from_the_first_record_that_a_relay_has_tampered_with() {
    type Tampering = fn([Vec<u8>; 3]) -> Vec<u8>;
    let tamperings: [Tampering; 6] = [
        |[one, two, six]| [&one[..], &[!two[0]], &two[1..], &six].concat(),
        |[one, two, six]| [&one[..], &two[..19], &[!two[19]], &two[20..], &six].concat(),
        |[one, two, six]| [&one[..], &two[..19], &two[20..], &six].concat(),
        |[one, _, six]| [one, six].concat(),
        |[one, two, _]| [one.clone(), one, two].concat(),
        |[one, two, six]| [one, six, two].concat(),
    ];
    for tamper in tamperings {
        let ((mut receiver, _relay), mut received) = (relayed(tamper), Vec::<u8>::new());
        let error = soon(|| read(&mut *receiver, 100).map(|bytes| received.extend(bytes)).err());
        assert_eq!((&received[..], error.kind()), (&b"one"[..], io::ErrorKind::InvalidData));
        assert_eq!(read(&mut *receiver, 100).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
