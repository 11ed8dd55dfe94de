//! The active end of a test, which does the timing.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ignis::rdma::{Adapter, Buffers, ErrorKind, RemoteRegion, Request};
use serde::Serialize;

use super::station::{CREDIT, Station, WINDOW};
use super::trial::{Measure, Operation, Trial};
use crate::Result;

/// The result of a test whose data was checked and found right.
#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub trial: Trial,
    /// For a send's latency, half a round trip. Otherwise, the time per request.
    pub mean_us: f64,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub gigabytes_per_second: f64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Trial { operation, bytes, iterations, .. } = self.trial;
        let operation = format!("{operation:?}").to_lowercase();
        let [mean, median, p99] = [Some(self.mean_us), self.median_us, self.p99_us]
            .map(|time| time.map_or("-".into(), |time| format!("{time:.2}")));
        let rate = self.gigabytes_per_second;
        write!(f, "{operation:<9} {bytes:>10} {iterations:>11} {mean:>10} {median:>10} {p99:>10} {rate:>9.3}")
    }
}

struct Client {
    station: Station,
    remote: RemoteRegion,
    posted: u64,
}

pub fn run(adapter: &Adapter, server: SocketAddr, trial: Trial) -> Result<Report> {
    let station = Station::new(adapter, trial)?;
    for _ in 0..=WINDOW / CREDIT {
        station.qp.receive(station.sink()?, 0)?;
    }
    let reply =
        adapter.create_connector()?.connect(&station.qp, server, &trial.encode()).map_err(|error| {
            let reason = String::from_utf8_lossy(error.private_data());
            match error.kind() {
                ErrorKind::Rejected => format!("{error}: {:?}", reason.trim_end_matches('\0')),
                ErrorKind::Unreachable => format!("{error}; start `ignis rdma serve` there"),
                _ => error.to_string(),
            }
        })?;
    let mut client = Client { station, remote: RemoteRegion::from_bytes(&reply)?, posted: 0 };

    let (mean, mut times) = match trial.measure {
        Measure::Latency => {
            let times = (0..trial.total()).map(|_| client.time_one()).collect::<Result<Vec<_>>>()?;
            let times = times[trial.warm_up() as usize..].to_vec();
            (times.iter().sum::<Duration>() / trial.iterations, times)
        }
        Measure::Bandwidth => {
            client.stream(trial.warm_up())?;
            (client.stream(trial.iterations)? / trial.iterations, Vec::new())
        }
    };
    client.verify()?;
    times.sort_unstable();
    let micros = |time: &Duration| time.as_nanos() as f64 / 1e3;
    Ok(Report {
        trial,
        mean_us: micros(&mean),
        median_us: times.get(times.len() / 2).map(micros),
        p99_us: times.get(times.len() * 99 / 100).map(micros),
        gigabytes_per_second: trial.bytes as f64 / 1e3 / micros(&mean),
    })
}

impl Client {
    fn post(&mut self) -> Result<()> {
        let station = &self.station;
        self.posted += 1;
        Ok(station.qp.post(match station.trial.operation {
            Operation::Send => Request::send(station.source()?),
            Operation::Write => Request::write(station.source()?, self.remote.slice(station.trial.bytes..)?),
            Operation::Read => Request::read(station.sink()?, self.remote),
        })?)
    }

    fn time_one(&mut self) -> Result<Duration> {
        if self.station.trial.operation != Operation::Send {
            let start = Instant::now();
            self.post()?;
            self.station.step()?;
            return Ok(start.elapsed());
        }
        // Each echo must bring back the number of its round.
        let (station, round) = (&mut self.station, self.posted + 1);
        let stamp = &round.to_le_bytes()[..station.trial.bytes.min(8)];
        station.region.write(stamp, 0)?;
        let start = Instant::now();
        station.send_quietly(0)?;
        station.await_message(round)?;
        let time = start.elapsed() / 2;
        if station.last_len != station.trial.bytes || !station.sink_holds(stamp)? {
            return Err(format!("round {round} came back changed").into());
        }
        station.qp.receive(station.sink()?, 0)?;
        self.posted = round;
        Ok(time)
    }

    fn stream(&mut self, count: u32) -> Result<Duration> {
        let (start, goal) = (Instant::now(), self.posted + u64::from(count));
        while self.station.finished < goal {
            let Station { finished, received, trial, .. } = self.station;
            let freed =
                if trial.operation == Operation::Send { finished.min(received * CREDIT) } else { finished };
            if self.posted < goal.min(freed + WINDOW) {
                self.post()?;
            } else {
                self.step()?;
            }
        }
        Ok(start.elapsed())
    }

    /// Takes a completion, and replaces the receive if it was a credit's.
    fn step(&mut self) -> Result<()> {
        let before = self.station.received;
        self.station.step()?;
        if self.station.received > before {
            self.station.qp.receive(self.station.sink()?, 0)?;
        }
        Ok(())
    }

    /// Checks what arrived here, and asks the server about what arrived there.
    fn verify(mut self) -> Result<()> {
        let (trial, station) = (self.station.trial, &mut self.station);
        let (intact, messages) = match (trial.operation, trial.measure) {
            (Operation::Read, _) => (station.sink_holds(&trial.pattern())?, 0),
            (Operation::Write, _) => (true, 0),
            (Operation::Send, Measure::Bandwidth) => (true, trial.total() / CREDIT),
            (Operation::Send, Measure::Latency) => {
                let mut sent = vec![0; trial.bytes];
                station.region.read(&mut sent, 0)?;
                (station.sink_holds(&sent)?, trial.total())
            }
        };
        station.qp.post(Request::send(Buffers::new()).unsignalled())?;
        station.await_message(messages + 1)?;
        if intact && station.last_len == 1 { Ok(()) } else { Err("the data arrived changed".into()) }
    }
}
