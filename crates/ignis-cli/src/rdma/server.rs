//! The passive end of a test.

use ignis::rdma::{Adapter, Buffers, ConnectionRequest, Request};

use super::connection::{CREDIT, Connection, PEER_TIMEOUT, WINDOW};
use super::params::{Measure, Operation, TestParams};
use crate::Result;

/// Runs the test that `request` asks for. The last message tells the client whether the data was right.
pub fn serve(adapter: &Adapter, request: ConnectionRequest) -> Result<()> {
    let mut connection =
        match TestParams::decode(request.private_data()).and_then(|params| prepare(adapter, params)) {
            Ok(connection) => connection,
            Err(error) => {
                let reason = error.to_string().into_bytes();
                request.reject(&reason[..reason.len().min(adapter.capabilities().max_reply_data)])?;
                return Err(error);
            }
        };
    request.accept(&connection.qp, &connection.region.remote()?.to_bytes())?;

    let params = connection.params;
    let mut intact = true;
    if params.operation == Operation::Send {
        for number in 1..=params.total() {
            connection.await_message(number)?;
            intact &= connection.last_len == params.bytes;
            if params.measure == Measure::Latency {
                connection.send_unsignalled(params.bytes)?;
            }
            connection.qp.receive(connection.sink()?, 0)?;
            if params.measure == Measure::Bandwidth && number % CREDIT == 0 {
                connection.qp.post(Request::send(Buffers::new()).unsignalled())?;
            }
        }
        connection.await_message(params.total() + 1)?;
    } else {
        // The server sees no completions for reads and writes, so it cannot set a timeout for them.
        connection.sleep(None)?;
    }
    let checked_by_client = params.operation == Operation::Read
        || (params.operation, params.measure) == (Operation::Send, Measure::Latency);
    intact &= checked_by_client || connection.sink_holds(&params.pattern())?;
    let answer = connection.region.span(..usize::from(intact))?;
    connection.qp.post(Request::send(answer).unsignalled())?;
    connection.qp.wait_disconnected(PEER_TIMEOUT)?;
    if intact { Ok(()) } else { Err("the data arrived changed".into()) }
}

fn prepare(adapter: &Adapter, params: TestParams) -> Result<Connection> {
    let connection = Connection::new(adapter, params)?;
    // The extra receive is for the client's last message.
    for _ in 0..=WINDOW {
        connection.qp.receive(connection.sink()?, 0)?;
    }
    Ok(connection)
}
