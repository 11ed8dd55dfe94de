//! Passes one port number through the key-value store that torchrun keeps on `MASTER_PORT`.
//!
//! The store outlives restarts, so a port found there may be that of a rank 0 that is gone. Each rank therefore
//! adds one to a counter of requests, and rank 0 keeps publishing its port with that counter's value. A rank
//! takes only a port whose count includes its own request.
//!
//! A message to the store is a type byte and its arguments. Numbers are little-endian, and text follows a
//! 64-bit length.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::Stop;
use crate::{Error, ErrorKind, Result};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub struct TorchStore(TcpStream);

/// Keeps the thread that answers requests running.
pub struct Publisher {
    _running: mpsc::Sender<()>,
}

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
        Err(store_error(failure))
    }

    /// Answers every request for the port until the result is dropped.
    pub fn publish(mut self, key: String, port: u16) -> Result<Publisher> {
        let (running, stopped) = mpsc::channel::<()>();
        let mut answered = self.answer(&key, port, None).map_err(store_error)?;
        let begun = Instant::now();
        // If the store is lost, the other ranks find that out for themselves.
        let serve = move || -> io::Result<()> {
            while stopped.recv_timeout(pause(begun)) == Err(mpsc::RecvTimeoutError::Timeout) {
                answered = self.answer(&key, port, Some(answered))?;
            }
            Ok(())
        };
        let spawned = std::thread::Builder::new().name("ignis-store".into()).spawn(serve);
        spawned.map_err(|error| Error::system("start a thread", error))?;
        Ok(Publisher { _running: running })
    }

    /// Publishes the port with the number of requests so far, unless that many are `answered`. Returns the number.
    fn answer(&mut self, key: &str, port: u16, answered: Option<u64>) -> io::Result<u64> {
        let requests = self.add(&format!("{key}/requests"), 0)?;
        if answered != Some(requests) {
            self.0.write_all(&[vec![SET], text(key), text(&format!("{requests} {port}"))].concat())?;
        }
        Ok(requests)
    }

    /// Waits for a port that rank 0 has published since this call began.
    pub fn wait_for(&mut self, key: &str, timeout: Option<Duration>, stop: Stop<'_>) -> Result<u16> {
        let (begun, request) =
            (Instant::now(), self.add(&format!("{key}/requests"), 1).map_err(store_error)?);
        loop {
            if let Some((_, port)) =
                self.look_up(key).map_err(store_error)?.filter(|answer| answer.0 >= request)
            {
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
            std::thread::sleep(pause(begun));
        }
    }

    /// Returns the counter's new value.
    fn add(&mut self, key: &str, amount: u64) -> io::Result<u64> {
        self.0.write_all(&[vec![ADD], text(key), amount.to_le_bytes().to_vec()].concat())?;
        self.read_number()
    }

    /// The latest answer: how many requests it covers, and the port.
    fn look_up(&mut self, key: &str) -> io::Result<Option<(u64, u16)>> {
        self.0.write_all(&[vec![CHECK], 1u64.to_le_bytes().to_vec(), text(key)].concat())?;
        let (mut state, mut value) = ([0], [0; 32]);
        self.0.read_exact(&mut state)?;
        if state != [READY] {
            return Ok(None);
        }
        self.0.write_all(&[vec![GET], text(key)].concat())?;
        let value = value.get_mut(..self.read_number()? as usize).ok_or(io::ErrorKind::InvalidData)?;
        self.0.read_exact(value)?;
        let parse = |(requests, port): (&str, &str)| requests.parse().ok().zip(port.parse().ok());
        let answer = String::from_utf8_lossy(value).split_once(' ').and_then(parse);
        answer.map(Some).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn read_number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

fn pause(begun: Instant) -> Duration {
    (begun.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn store_error(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Connection,
        format!("cannot use torchrun's store at MASTER_ADDR and MASTER_PORT: {error}"),
    )
}
