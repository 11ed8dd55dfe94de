#![forbid(unsafe_code)]

use std::io;

use socket2::{Domain, SockAddr};

pub use super::unix::*;
use super::{Cookie, Listener};
use crate::descriptors;
use crate::socket::Socket;

/// The socket itself holds the name.
#[derive(Debug)]
pub struct Name;

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

pub fn bind(name: &str) -> io::Result<Listener> {
    let socket = Socket::open(Domain::UNIX)?.listen_at(&address(name)?)?;
    Ok(Listener { socket, cookie: Cookie::default(), _name: Name })
}

pub fn connect(name: &str) -> io::Result<(Socket, Cookie)> {
    let socket = Socket::open(Domain::UNIX)?;
    socket.inner.connect(&address(name)?)?;
    Ok((socket, Cookie::default()))
}

pub fn numbered_names(prefix: &str) -> io::Result<Vec<u32>> {
    let table = descriptors::open_inside(|| std::fs::read("/proc/net/unix"))?;
    let number = |line: &str| line.split_once(" @")?.1.strip_prefix(prefix)?.parse().ok();
    let mut numbers: Vec<u32> = String::from_utf8_lossy(&table).lines().filter_map(number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}
