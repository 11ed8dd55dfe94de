//! The passive end of a test.

use ignis::rdma::{Adapter, Buffers, ConnectionRequest, Request};

use super::station::{CREDIT, PATIENCE, Station, WINDOW};
use super::trial::{Measure, Operation, Trial};
use crate::Result;

/// Runs the test that `request` asks for. The last message tells the client whether the data was right.
pub fn serve(adapter: &Adapter, request: ConnectionRequest) -> Result<()> {
    let mut station = match Trial::decode(request.private_data()).and_then(|trial| prepare(adapter, trial)) {
        Ok(station) => station,
        Err(error) => {
            let reason = error.to_string().into_bytes();
            request.reject(&reason[..reason.len().min(adapter.capabilities().max_reply_data)])?;
            return Err(error);
        }
    };
    request.accept(&station.qp, &station.region.remote()?.to_bytes())?;

    let trial = station.trial;
    let mut intact = true;
    if trial.operation == Operation::Send {
        for number in 1..=trial.total() {
            station.await_message(number)?;
            intact &= station.last_len == trial.bytes;
            if trial.measure == Measure::Latency {
                station.send_quietly(trial.bytes)?;
            }
            station.qp.receive(station.sink()?, 0)?;
            if trial.measure == Measure::Bandwidth && number % CREDIT == 0 {
                station.qp.post(Request::send(Buffers::new()).unsignalled())?;
            }
        }
        station.await_message(trial.total() + 1)?;
    } else {
        // One-sided operations show nothing here, so there is no telling how long they should take.
        station.sleep(None)?;
    }
    let checked_by_client = trial.operation == Operation::Read
        || (trial.operation, trial.measure) == (Operation::Send, Measure::Latency);
    intact &= checked_by_client || station.sink_holds(&trial.pattern())?;
    let verdict = station.region.span(..usize::from(intact))?;
    station.qp.post(Request::send(verdict).unsignalled())?;
    station.qp.wait_disconnected(PATIENCE)?;
    if intact { Ok(()) } else { Err("the data arrived changed".into()) }
}

fn prepare(adapter: &Adapter, trial: Trial) -> Result<Station> {
    let station = Station::new(adapter, trial)?;
    // One more than the window, for the client's last message.
    for _ in 0..=WINDOW {
        station.qp.receive(station.sink()?, 0)?;
    }
    Ok(station)
}
