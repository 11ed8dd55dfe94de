use std::io;
use std::os::windows::io::{AsRawHandle, AsRawSocket};
use std::ptr::null;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use windows_sys::Win32::Foundation::WAIT_OBJECT_0;
use windows_sys::Win32::Networking::WinSock::{
    FD_ACCEPT, FD_CLOSE, FD_CONNECT, FD_READ, FD_WRITE, POLLRDNORM, POLLWRNORM, SOCKET, WSAEnumNetworkEvents,
    WSAEventSelect, WSANETWORKEVENTS, WSAPOLLFD,
};
use windows_sys::Win32::System::Threading::{CreateEventW, ResetEvent, SetEvent, WaitForMultipleObjects};

use super::Watch;
use crate::socket::Socket;
use crate::{Handle, win32};

pub type Event = Handle;

pub fn open() -> io::Result<Handle> {
    // SAFETY: an unnamed auto-reset event needs no arguments, and its handle is new.
    unsafe { win32::own(CreateEventW(null(), 0, 0, null())) }
}

pub fn ring(doorbell: &Handle) {
    // SAFETY: the handle is open.
    unsafe { SetEvent(doorbell.as_raw_handle()) };
}

/// All sockets signal one event, so the limit of 64 handles in a wait does not apply.
pub fn sleep(doorbell: &Handle, watches: &mut [Watch<'_>], limit: Duration) -> bool {
    let changed = (!watches.is_empty()).then(open).and_then(Result::ok);
    let mut selected = Vec::new();
    if let Some(changed) = &changed {
        for watch in watches.iter().filter(|watch| !watch.socket.has_event.swap(true, Acquire)) {
            let input = if watch.input { FD_READ | FD_ACCEPT } else { 0 };
            let output = if watch.output { FD_WRITE } else { 0 };
            select(watch.socket, changed.as_raw_handle() as _, input | output | FD_CLOSE | FD_CONNECT);
            forget_events(watch);
            selected.push(watch.socket);
        }
        // `WSAEventSelect` also signals past events, such as the connection itself. So reset the event, and poll instead.
        // SAFETY: the handle is open.
        unsafe { ResetEvent(changed.as_raw_handle()) };
    }
    // A socket that another thread sleeps on signals only that thread, so this one must look at it again soon.
    let longest = if selected.len() < watches.len() { 1 } else { u32::MAX };
    let milliseconds =
        if mark_ready(watches) { 0 } else { longest.min(limit.as_micros().div_ceil(1000) as u32) };
    let handles: Vec<_> = [doorbell].into_iter().chain(&changed).map(AsRawHandle::as_raw_handle).collect();
    // SAFETY: the pointer and the length describe `handles`, which are all open.
    let signalled =
        unsafe { WaitForMultipleObjects(handles.len() as u32, handles.as_ptr(), 0, milliseconds) };
    mark_ready(watches);
    for socket in selected {
        select(socket, 0, 0);
        socket.has_event.store(false, Release);
    }
    signalled == WAIT_OBJECT_0
}

fn select(socket: &Socket, event: isize, events: u32) {
    // SAFETY: the socket is open, and `sleep` withdraws the event before its borrow ends.
    unsafe { WSAEventSelect(socket.inner.as_raw_socket() as SOCKET, event, events as i32) };
}

fn forget_events(watch: &Watch<'_>) {
    let mut events = WSANETWORKEVENTS::default();
    // SAFETY: the socket is open, and `events` is a live local.
    unsafe { WSAEnumNetworkEvents(watch.socket.inner.as_raw_socket() as SOCKET, 0, &mut events) };
}

fn mark_ready(watches: &mut [Watch<'_>]) -> bool {
    let describe = |watch: &Watch<'_>| WSAPOLLFD {
        fd: watch.socket.inner.as_raw_socket() as SOCKET,
        events: if watch.input { POLLRDNORM } else { 0 } | if watch.output { POLLWRNORM } else { 0 },
        revents: 0,
    };
    let mut polled: Vec<_> = watches.iter().map(describe).collect();
    if !polled.is_empty() {
        crate::raw_socket::poll(&mut polled, 0);
    }
    for (watch, result) in watches.iter_mut().zip(&polled) {
        watch.ready = result.revents != 0;
    }
    watches.iter().any(|watch| watch.ready)
}
