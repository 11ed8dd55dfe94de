//! Who is at the other end of a Unix socket, and passing descriptors over it.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::{HandleMessage, MOST_HANDLES, to_bytes, word_at};
use crate::extensions::{peer_process, peer_user};
use crate::liveness::LivenessWatch;
use crate::process::Process;
use crate::socket::{self, Socket};
use crate::{Handle, descriptors, fork};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_HANDLES));
/// rustix has no name for this flag on macOS.
const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);

pub fn watch_listener(_name: &str) -> Option<LivenessWatch> {
    None
}

pub fn is_other_user(socket: &Socket) -> bool {
    !peer_user(socket.inner.as_raw_fd()).is_ok_and(|user| user == rustix::process::geteuid().as_raw())
}

pub fn peer_id(socket: &Socket) -> io::Result<Option<u32>> {
    match peer_process(socket.inner.as_raw_fd()) {
        // macOS forgets a peer that has closed its end.
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(None),
        found => found.map(Some),
    }
}

pub fn inherited_peer_id(descriptor: i32) -> Option<u32> {
    peer_process(descriptor).ok()
}

pub fn send_handles(
    socket: &Socket,
    _peer: &Process,
    words: [u64; 2],
    handles: &[&Handle],
) -> io::Result<()> {
    let borrowed: Vec<_> = handles.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&borrowed));
    // A Unix socket never splits a write this small.
    let bytes = to_bytes(&words);
    let send = || match net::sendmsg(&socket.inner, &[IoSlice::new(&bytes)], &mut ancillary, NO_SIGNAL) {
        // macOS says so when the room that is left is too small for the descriptors.
        Err(Errno::MSGSIZE) => Err(Errno::AGAIN.into()),
        sent => Ok(sent?),
    };
    // The soft limit on open descriptors also bounds those that are on their way.
    descriptors::open_inside(send).map(drop)
}

pub fn receive_handles(socket: &Socket) -> io::Result<Option<HandleMessage>> {
    // A lack of descriptors is an error only if a message is waiting.
    match socket::ready(socket.inner.peek(&mut [MaybeUninit::uninit()]))? {
        None => return Ok(None),
        Some(0) => return Err(socket::closed()),
        Some(_) => {}
    }
    // The kernel drops descriptors that do not fit, so there is no second try. A child must not inherit the copies.
    fork::postpone(|| {
        descriptors::open_inside(|| {
            (0..MOST_HANDLES).map(|_| socket.inner.try_clone()).collect::<io::Result<Vec<_>>>()
        })
        .map(drop)
    })?;
    let mut bytes = [0; 16];
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    #[cfg(linux)]
    let flags = RecvFlags::CMSG_CLOEXEC;
    // Close-on-exec is set afterwards, so no fork may come between.
    #[cfg(posix)]
    let (flags, _postponed) = (RecvFlags::empty(), fork::Postponed::new());
    let result = net::recvmsg(&socket.inner, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags);
    // This is how macOS says that the descriptors did not fit.
    let result = result.map_err(|code| if code == Errno::MSGSIZE { Errno::MFILE } else { code });
    let Some(received) = socket::ready(result.map_err(Into::into))? else { return Ok(None) };
    let mut handles = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            #[cfg(posix)]
            let received =
                received.inspect(|it| _ = rustix::io::fcntl_setfd(it, rustix::io::FdFlags::CLOEXEC));
            handles.extend(received.map(descriptors::move_above_standard));
        }
    }
    match received.bytes {
        0 => Err(socket::closed()),
        // Another thread has taken the descriptors that were free a moment ago.
        _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        16 => Ok(Some(HandleMessage {
            words: [word_at(&bytes, 0), word_at(&bytes, 1)],
            handles: handles.into_iter().collect::<io::Result<_>>()?,
        })),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a message with descriptors was cut short")),
    }
}
