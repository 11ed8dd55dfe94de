use std::os::windows::io::AsRawSocket;
use std::ptr;
use std::time::Duration;

use windows_sys::Win32::Networking::WinSock::{SIO_TCP_INFO, SOCKET, TCP_INFO_v0, WSAIoctl};

fn tcp_info(socket: &socket2::Socket) -> Option<TCP_INFO_v0> {
    let (version, mut info, mut written) = (0u32, TCP_INFO_v0::default(), 0);
    // SAFETY: both buffers are as long as stated. Without an OVERLAPPED, nothing is touched after the call.
    let result = unsafe {
        WSAIoctl(
            socket.as_raw_socket() as SOCKET,
            SIO_TCP_INFO,
            (&raw const version).cast(),
            size_of::<u32>() as u32,
            (&raw mut info).cast(),
            size_of::<TCP_INFO_v0>() as u32,
            &mut written,
            ptr::null_mut(),
            None,
        )
    };
    (result == 0).then_some(info)
}

pub fn unacknowledged(socket: &socket2::Socket) -> Option<usize> {
    tcp_info(socket).map(|info| info.BytesInFlight as usize)
}

pub fn is_window_closed(socket: &socket2::Socket) -> bool {
    tcp_info(socket).is_some_and(|info| info.SndWnd == 0)
}

pub fn round_trip(socket: &socket2::Socket) -> Duration {
    Duration::from_micros(tcp_info(socket).map_or(0, |info| info.RttUs.into()))
}

pub fn host_silence(_socket: &socket2::Socket) -> Duration {
    Duration::ZERO
}
