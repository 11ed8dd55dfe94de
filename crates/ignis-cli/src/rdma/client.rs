//! The active end of a test, which does the timing.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ignis::rdma::{Adapter, Buffers, ErrorKind, RemoteRegion, Request};
use serde::Serialize;

use super::connection::{CREDIT, Connection, WINDOW};
use super::params::{Measure, Operation, TestParams};
use crate::Result;

/// The result of a test whose data was checked and found right.
#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub params: TestParams,
    /// For a send's latency, half a round trip. Otherwise, the time per request.
    pub mean_us: f64,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub gigabytes_per_second: f64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let TestParams { operation, bytes, iterations, .. } = self.params;
        let operation = format!("{operation:?}").to_lowercase();
        let [mean, median, p99] = [Some(self.mean_us), self.median_us, self.p99_us]
            .map(|time| time.map_or("-".into(), |time| format!("{time:.2}")));
        let rate = self.gigabytes_per_second;
        write!(f, "{operation:<9} {bytes:>10} {iterations:>11} {mean:>10} {median:>10} {p99:>10} {rate:>9.3}")
    }
}

struct Client {
    connection: Connection,
    remote: RemoteRegion,
    posted: u64,
}

pub fn run(adapter: &Adapter, server: SocketAddr, params: TestParams) -> Result<Report> {
    let connection = Connection::new(adapter, params)?;
    for _ in 0..=WINDOW / CREDIT {
        connection.qp.receive(connection.sink()?, 0)?;
    }
    let reply =
        adapter.create_connector()?.connect(&connection.qp, server, &params.encode()).map_err(|error| {
            let reason = String::from_utf8_lossy(error.private_data());
            match error.kind() {
                ErrorKind::Rejected => format!("{error}: {:?}", reason.trim_end_matches('\0')),
                ErrorKind::Unreachable => format!("{error}; start `ignis rdma serve` there"),
                _ => error.to_string(),
            }
        })?;
    let mut client = Client { connection, remote: RemoteRegion::from_bytes(&reply)?, posted: 0 };

    let (mean, mut times) = match params.measure {
        Measure::Latency => {
            let times = (0..params.total()).map(|_| client.time_one()).collect::<Result<Vec<_>>>()?;
            let times = times[params.warm_up() as usize..].to_vec();
            (times.iter().sum::<Duration>() / params.iterations, times)
        }
        Measure::Bandwidth => {
            client.stream(params.warm_up())?;
            (client.stream(params.iterations)? / params.iterations, Vec::new())
        }
    };
    client.verify()?;
    times.sort_unstable();
    let micros = |time: &Duration| time.as_nanos() as f64 / 1e3;
    Ok(Report {
        params,
        mean_us: micros(&mean),
        median_us: times.get(times.len() / 2).map(micros),
        p99_us: times.get(times.len() * 99 / 100).map(micros),
        gigabytes_per_second: params.bytes as f64 / 1e3 / micros(&mean),
    })
}

impl Client {
    fn post(&mut self) -> Result<()> {
        let connection = &self.connection;
        self.posted += 1;
        Ok(connection.qp.post(match connection.params.operation {
            Operation::Send => Request::send(connection.source()?),
            Operation::Write => {
                Request::write(connection.source()?, self.remote.slice(connection.params.bytes..)?)
            }
            Operation::Read => Request::read(connection.sink()?, self.remote),
        })?)
    }

    fn time_one(&mut self) -> Result<Duration> {
        if self.connection.params.operation != Operation::Send {
            let start = Instant::now();
            self.post()?;
            self.connection.step()?;
            return Ok(start.elapsed());
        }
        // Each echo must bring back the number of its round.
        let (connection, round) = (&mut self.connection, self.posted + 1);
        let stamp = &round.to_le_bytes()[..connection.params.bytes.min(8)];
        connection.region.write(stamp, 0)?;
        let start = Instant::now();
        connection.send_unsignalled(0)?;
        connection.await_message(round)?;
        let time = start.elapsed() / 2;
        if connection.last_len != connection.params.bytes || !connection.sink_holds(stamp)? {
            return Err(format!("round {round} came back changed").into());
        }
        connection.qp.receive(connection.sink()?, 0)?;
        self.posted = round;
        Ok(time)
    }

    fn stream(&mut self, count: u32) -> Result<Duration> {
        let (start, goal) = (Instant::now(), self.posted + u64::from(count));
        while self.connection.finished < goal {
            let Connection { finished, received, params, .. } = self.connection;
            let freed =
                if params.operation == Operation::Send { finished.min(received * CREDIT) } else { finished };
            if self.posted < goal.min(freed + WINDOW) {
                self.post()?;
            } else {
                self.step()?;
            }
        }
        Ok(start.elapsed())
    }

    /// Takes a completion. If a credit message arrived, this posts a new receive for the next one.
    fn step(&mut self) -> Result<()> {
        let before = self.connection.received;
        self.connection.step()?;
        if self.connection.received > before {
            self.connection.qp.receive(self.connection.sink()?, 0)?;
        }
        Ok(())
    }

    /// Checks what arrived here, and asks the server about what arrived there.
    fn verify(mut self) -> Result<()> {
        let (params, connection) = (self.connection.params, &mut self.connection);
        let (intact, messages) = match (params.operation, params.measure) {
            (Operation::Read, _) => (connection.sink_holds(&params.pattern())?, 0),
            (Operation::Write, _) => (true, 0),
            (Operation::Send, Measure::Bandwidth) => (true, params.total() / CREDIT),
            (Operation::Send, Measure::Latency) => {
                let mut sent = vec![0; params.bytes];
                connection.region.read(&mut sent, 0)?;
                (connection.sink_holds(&sent)?, params.total())
            }
        };
        connection.qp.post(Request::send(Buffers::new()).unsignalled())?;
        connection.await_message(messages + 1)?;
        if intact && connection.last_len == 1 { Ok(()) } else { Err("the data arrived changed".into()) }
    }
}
