//! Passes one port number through the key-value store that torchrun keeps on `MASTER_PORT`.
//!
//! A request is a type byte and its arguments. Numbers are little-endian, and text follows a 64-bit length.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::Stop;
use crate::{Error, ErrorKind, Result};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub struct TorchStore(TcpStream);

impl TorchStore {
    /// Returns the address that worked too.
    pub fn connect(addresses: &[SocketAddr]) -> Result<(Self, SocketAddr)> {
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in addresses {
            let attempt = TcpStream::connect_timeout(address, ANSWER_WITHIN).and_then(|mut stream| {
                stream.set_nodelay(true)?;
                stream.set_read_timeout(Some(ANSWER_WITHIN))?;
                stream.write_all(&[&[VALIDATE][..], &MAGIC.to_le_bytes()].concat())?;
                Ok(stream)
            });
            match attempt {
                Ok(stream) => return Ok((Self(stream), *address)),
                Err(error) => failure = error,
            }
        }
        Err(trouble(failure))
    }

    pub fn publish(&mut self, key: &str, port: u16) -> Result<()> {
        self.0.write_all(&[vec![SET], text(key), text(&port.to_string())].concat()).map_err(trouble)?;
        // Setting has no reply, so this is how to know that it was taken.
        self.look_up(key).map(drop).map_err(trouble)
    }

    pub fn wait_for(&mut self, key: &str, timeout: Option<Duration>, stop: Stop<'_>) -> Result<u16> {
        let begun = Instant::now();
        loop {
            if let Some(port) = self.look_up(key).map_err(trouble)? {
                return Ok(port);
            } else if let Some(error) = stop() {
                return Err(error);
            } else if let Some(limit) = timeout.filter(|&limit| begun.elapsed() >= limit) {
                return Err(Error::about(
                    ErrorKind::Timeout,
                    [0],
                    format!("rank 0 did not join within {limit:?}"),
                ));
            }
            std::thread::sleep(
                (begun.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            );
        }
    }

    fn look_up(&mut self, key: &str) -> io::Result<Option<u16>> {
        self.0.write_all(&[vec![CHECK], 1u64.to_le_bytes().to_vec(), text(key)].concat())?;
        let (mut state, mut length, mut digits) = ([0], [0; 8], [0; 5]);
        self.0.read_exact(&mut state)?;
        if state != [READY] {
            return Ok(None);
        }
        self.0.write_all(&[vec![GET], text(key)].concat())?;
        self.0.read_exact(&mut length)?;
        let digits =
            digits.get_mut(..u64::from_le_bytes(length) as usize).ok_or(io::ErrorKind::InvalidData)?;
        self.0.read_exact(digits)?;
        String::from_utf8_lossy(digits).parse().map(Some).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn trouble(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Connection,
        format!("cannot use torchrun's store at MASTER_ADDR and MASTER_PORT: {error}"),
    )
}
