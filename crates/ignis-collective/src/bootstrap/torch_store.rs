//! Passes one port number through the key-value store that torchrun keeps on `MASTER_PORT`.
//!
//! The store outlives restarts, so a port found there may be that of a rank 0 that is gone. Each rank therefore
//! adds one to a counter of requests, and rank 0 keeps publishing its port with that counter's value. A rank
//! takes only a port whose count includes its own request.
//!
//! A message to the store is a type byte and its arguments. Numbers are little-endian, and text follows a
//! 64-bit length. Every exchange ends with a reply and may be repeated, so one whose connection fails is made again
//! on a new one.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ignis_os::{descriptors, limits, thread};

use super::Stop;
use super::lookup::{HostName, Lookup};
use crate::base::clock::RunningClock;
use crate::base::error::list;
use crate::base::settings::Settings;
use crate::{Error, ErrorKind, Result};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;

/// How long a read blocks before `Stop` is asked.
const TICK: Duration = Duration::from_millis(50);
/// How long one attempt to connect blocks. It must exceed any round trip.
const CONNECT_TICK: Duration = Duration::from_secs(1);

pub struct TorchStore {
    /// Only the one that has worked, once one has.
    addresses: Vec<SocketAddr>,
    stream: Option<TcpStream>,
    /// How long the store may be silent. Time in which this rank was stopped is left out.
    limit: Duration,
}

/// Why an exchange has not ended.
enum Fault {
    Stopped(Error),
    Connection(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Connection(error)
    }
}

/// One exchange on one connection.
struct Exchange<'a> {
    stream: &'a TcpStream,
    /// How long a read waits before the connection counts as cut.
    patience: Duration,
    stop: Stop<'a>,
    clock: &'a mut RunningClock,
}

/// Keeps the thread that answers requests running.
pub struct Publisher {
    _running: mpsc::Sender<()>,
}

impl TorchStore {
    /// Returns the address that worked too. A `name` is looked up again until the store answers or the join times out.
    pub fn connect(
        addresses: &[SocketAddr],
        name: Option<HostName>,
        settings: &Settings,
        stop: Stop<'_>,
    ) -> Result<(Self, SocketAddr)> {
        let mut store = Self { addresses: addresses.to_vec(), stream: None, limit: settings.peer_timeout };
        let lookup = name.map(|name| Lookup::new(name, addresses.to_vec()));
        let limit = if lookup.is_some() { settings.timeout.unwrap_or(Duration::MAX) } else { store.limit };
        store.persist(lookup, limit, stop, |exchange| exchange.has("/ignis"))?;
        let address = store.addresses[0];
        Ok((store, address))
    }

    fn exchange<T>(
        &mut self,
        stop: Stop<'_>,
        talk: impl Fn(&mut Exchange<'_>) -> Result<T, Fault>,
    ) -> Result<T> {
        self.persist(None, self.limit, stop, talk)
    }

    /// Repeats an exchange until it succeeds, the store is known to be gone, or `limit` has passed.
    fn persist<T>(
        &mut self,
        mut lookup: Option<Lookup>,
        limit: Duration,
        stop: Stop<'_>,
        talk: impl Fn(&mut Exchange<'_>) -> Result<T, Fault>,
    ) -> Result<T> {
        use io::ErrorKind::{ConnectionRefused, InvalidData, TimedOut};
        let (mut clock, begun) = (RunningClock::new(), Instant::now());
        let patience = if lookup.is_some() { CONNECT_TICK * 5 } else { Duration::MAX }.min(self.limit / 3);
        loop {
            if let Some(lookup) = &mut lookup
                && lookup.poll(Duration::ZERO)?
            {
                self.addresses.clone_from(&lookup.addresses);
            }
            let outcome =
                self.stream.take().map_or_else(|| self.dial(&mut clock, stop), Ok).and_then(|stream| {
                    Ok((talk(&mut Exchange { stream: &stream, patience, stop, clock: &mut clock })?, stream))
                });
            let error = match outcome {
                Ok((value, stream)) => {
                    self.addresses.truncate(1);
                    self.stream = Some(stream);
                    return Ok(value);
                }
                Err(Fault::Stopped(error)) => return Err(error),
                Err(Fault::Connection(error)) => error,
            };
            clock.advance(TICK * 4);
            let is_gone = lookup.is_none() && matches!(error.kind(), ConnectionRefused | InvalidData);
            if limits::is_exhaustion(&error) {
                return Err(Error::system("connect to torchrun's store", error));
            } else if is_gone || clock.now() >= limit {
                let setting = if lookup.is_some() { "IGNIS_TIMEOUT" } else { "IGNIS_PEER_TIMEOUT" };
                let why = match error.kind() {
                    TimedOut => format!("it has not answered for {limit:?} ({setting})"),
                    _ => error.to_string(),
                };
                let unresolved = lookup.and_then(|mut lookup| lookup.never_resolved(limit));
                return Err(unresolved.unwrap_or_else(|| self.error(&why)));
            }
            stop().map_or(Ok(()), Err)?;
            // An address that takes connections but does not answer must not keep the others from their turn.
            let turn = self.addresses.len().min(1);
            self.addresses.rotate_left(turn);
            std::thread::sleep(pause(begun));
        }
    }

    /// Connects to the first address that lets it, and puts that one first.
    fn dial(&mut self, clock: &mut RunningClock, stop: Stop<'_>) -> Result<TcpStream, Fault> {
        use io::ErrorKind::{AddrNotAvailable, TimedOut};
        let mut failures = Vec::new();
        for (index, address) in self.addresses.iter().enumerate() {
            stop().map_or(Ok(()), |error| Err(Fault::Stopped(error)))?;
            let connected =
                descriptors::open(|| TcpStream::connect_timeout(address, CONNECT_TICK.min(self.limit)));
            clock.advance(CONNECT_TICK * 2);
            match connected {
                Ok(mut stream) => {
                    self.addresses.swap(0, index);
                    stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(TICK)))?;
                    stream.write_all(&[&[VALIDATE][..], &MAGIC.to_le_bytes()].concat())?;
                    return Ok(stream);
                }
                Err(error) => failures.push(error),
            }
        }
        // An address that is silent may yet answer. One of a family that this host lacks says least.
        let rank = |error: &io::Error| match error.kind() {
            TimedOut => 0,
            io::ErrorKind::ConnectionRefused => 1,
            _ => 2,
        };
        Err(failures.into_iter().min_by_key(rank).unwrap_or(AddrNotAvailable.into()).into())
    }

    fn error(&self, why: &str) -> Error {
        let message = format!(
            "cannot use torchrun's store at MASTER_ADDR and MASTER_PORT: {why}; tried {}; check that torchrun runs there, and that no firewall blocks that port",
            list(&self.addresses)
        );
        Error::new(ErrorKind::Connection, message)
    }

    /// Answers every request for the port until the result is dropped.
    pub fn publish(mut self, key: String, port: u16, stop: Stop<'_>) -> Result<Publisher> {
        let (running, stopped) = mpsc::channel::<()>();
        let mut answered = self.answer(&key, port, None, stop)?;
        let begun = Instant::now();
        // If the store is lost, the other ranks find that out for themselves.
        let serve = move || -> Result<()> {
            let is_dropped = || stopped.try_recv() == Err(mpsc::TryRecvError::Disconnected);
            let stop = || is_dropped().then(|| Error::new(ErrorKind::Aborted, "the join has ended"));
            while stopped.recv_timeout(pause(begun)) == Err(mpsc::RecvTimeoutError::Timeout) {
                answered = self.answer(&key, port, Some(answered), &stop)?;
            }
            Ok(())
        };
        thread::spawn("ignis-store", serve).map_err(|error| Error::system("start a thread", error))?;
        Ok(Publisher { _running: running })
    }

    /// Publishes the port with the number of requests so far, unless that many are `answered`. Returns the number.
    fn answer(&mut self, key: &str, port: u16, answered: Option<u64>, stop: Stop<'_>) -> Result<u64> {
        self.exchange(stop, |exchange| {
            let requests = exchange.add(&format!("{key}/requests"), 0)?;
            if answered != Some(requests) {
                exchange.send(&[vec![SET], text(key), text(&format!("{requests} {port}"))])?;
                // The store does not answer that, so only a later reply shows that it has arrived.
                exchange.has(key)?;
            }
            Ok(requests)
        })
    }

    /// Waits for a port that rank 0 has published since this call began.
    pub fn wait_for(&mut self, key: &str, timeout: Option<Duration>, stop: Stop<'_>) -> Result<u16> {
        let begun = Instant::now();
        // A request that is counted twice does no harm.
        let request = self.exchange(stop, |exchange| exchange.add(&format!("{key}/requests"), 1))?;
        loop {
            let answer = self.exchange(stop, |exchange| exchange.look_up(key))?;
            if let Some((_, port)) = answer.filter(|answer| answer.0 >= request) {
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
}

impl Exchange<'_> {
    /// Returns the counter's new value.
    fn add(&mut self, key: &str, amount: u64) -> Result<u64, Fault> {
        self.send(&[vec![ADD], text(key), amount.to_le_bytes().to_vec()])?;
        self.read_number()
    }

    fn has(&mut self, key: &str) -> Result<bool, Fault> {
        self.send(&[vec![CHECK], 1u64.to_le_bytes().to_vec(), text(key)])?;
        let mut state = [0];
        self.read(&mut state).map(|()| state == [READY])
    }

    /// The latest answer: how many requests it covers, and the port.
    fn look_up(&mut self, key: &str) -> Result<Option<(u64, u16)>, Fault> {
        if !self.has(key)? {
            return Ok(None);
        }
        self.send(&[vec![GET], text(key)])?;
        let (mut value, garbled) = ([0; 32], || Fault::Connection(io::ErrorKind::InvalidData.into()));
        let value = value.get_mut(..self.read_number()? as usize).ok_or_else(garbled)?;
        self.read(value)?;
        let parse = |(requests, port): (&str, &str)| requests.parse().ok().zip(port.parse().ok());
        String::from_utf8_lossy(value).split_once(' ').and_then(parse).map(Some).ok_or_else(garbled)
    }

    fn send(&mut self, parts: &[Vec<u8>]) -> io::Result<()> {
        self.stream.write_all(&parts.concat())
    }

    fn read(&mut self, mut into: &mut [u8]) -> Result<(), Fault> {
        use io::ErrorKind::{Interrupted, TimedOut, UnexpectedEof, WouldBlock};
        let begun = self.clock.now();
        while !into.is_empty() {
            // On Windows a read that times out may lose bytes, so the wait is a peek.
            match self.stream.peek(into).and_then(|_| self.stream.read(into)) {
                Ok(0) => return Err(io::Error::new(UnexpectedEof, "it closed the connection").into()),
                Ok(count) => into = &mut into[count..],
                Err(error) if !matches!(error.kind(), Interrupted | WouldBlock | TimedOut) => {
                    return Err(error.into());
                }
                Err(_) if self.clock.now() - begun >= self.patience => {
                    return Err(io::Error::from(TimedOut).into());
                }
                Err(_) => {}
            }
            self.clock.advance(TICK * 2);
            (self.stop)().map_or(Ok(()), |error| Err(Fault::Stopped(error)))?;
        }
        Ok(())
    }

    fn read_number(&mut self) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.read(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

fn pause(begun: Instant) -> Duration {
    (begun.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
