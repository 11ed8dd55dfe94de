use std::os::fd::AsRawFd;
use std::time::Duration;

/// `None` for a socket that is not TCP's.
fn tcp_info(socket: &socket2::Socket) -> Option<libc::tcp_info> {
    // SAFETY: the structure holds only integers.
    unsafe { crate::extensions::socket_option(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO).ok() }
}

pub fn unacknowledged(socket: &socket2::Socket) -> Option<usize> {
    // A local socket puts its bytes straight into the receiver's queue.
    if socket.domain().is_ok_and(|domain| domain == socket2::Domain::UNIX) {
        return Some(0);
    }
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one integer.
    (unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } == 0)
        .then_some(bytes as usize)
}

pub fn is_window_closed(socket: &socket2::Socket) -> bool {
    // With bytes waiting, nothing else leaves a connection with no packet in flight.
    tcp_info(socket).is_some_and(|info| info.tcpi_unacked == 0)
}

pub fn round_trip(socket: &socket2::Socket) -> Duration {
    Duration::from_micros(tcp_info(socket).map_or(0, |info| info.tcpi_rtt.into()))
}

pub fn host_silence(socket: &socket2::Socket) -> Duration {
    // The POSIX back end is tested with no more than macOS tells.
    if cfg!(posix) {
        return Duration::ZERO;
    }
    // A receiver with no room is probed ever more rarely. It is not silent while it has answered every probe.
    let answers_probes =
        |info: &libc::tcp_info| info.tcpi_backoff > 0 && info.tcpi_probes == 0 && info.tcpi_unacked == 0;
    let info = tcp_info(socket).filter(|info| !answers_probes(info));
    info.map_or(Duration::ZERO, |info| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}
