use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::extensions::socket_option;

/// `None` for a socket that is not TCP's.
fn tcp_info(socket: &socket2::Socket) -> Option<libc::tcp_connection_info> {
    // SAFETY: the structure holds only integers.
    unsafe { socket_option(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_CONNECTION_INFO).ok() }
}

/// A local socket keeps nothing in its send buffer, so it gives 0.
pub fn unacknowledged(socket: &socket2::Socket) -> Option<usize> {
    // SAFETY: the option is an integer.
    let bytes =
        unsafe { socket_option::<libc::c_int>(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_NWRITE) };
    Some(bytes.ok()? as usize)
}

pub fn is_window_closed(socket: &socket2::Socket) -> bool {
    tcp_info(socket).is_some_and(|info| info.tcpi_snd_wnd == 0)
}

pub fn round_trip(socket: &socket2::Socket) -> Duration {
    Duration::from_millis(tcp_info(socket).map_or(0, |info| info.tcpi_srtt.into()))
}

pub fn host_silence(_socket: &socket2::Socket) -> Duration {
    Duration::ZERO
}
