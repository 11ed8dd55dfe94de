//! The calls that make a connection, one after another.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_nd_sys::{IND2Connector, IND2QueuePair, OVERLAPPED, Sockaddr, Status};
use windows_core::Interface;

use super::connection::Connection;
use super::listener::{NdRequest, private_data_of};
use super::reactor::{Call, never_completed};
use super::status::check;
use crate::provider::alarms::Alarm;
use crate::provider::{Attempt, Setup, start_or_null};
use crate::{Error, Result};

/// How often a connect is repeated when the card could not resolve the address. MS-MPI's default is the same.
const BAD_NAME_RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 100 });

pub struct NdAttempt {
    stage: Stage,
    deadline: Option<Alarm>,
    peer: SocketAddr,
    private_data: Vec<u8>,
    bad_names: u32,
    connection: Arc<Connection>,
}

enum Stage {
    /// `Connect` is under way.
    Requesting(Step),
    /// `Connect` will be repeated.
    Pausing(Alarm),
    /// The last call is under way, and the listener's private data is known. If the call fails, the queue pair
    /// cannot be used again.
    Concluding(Step, Vec<u8>),
}

/// One call that waits for the peer. Dropping it cancels the call.
struct Step {
    name: &'static str,
    connector: IND2Connector,
    /// This is `None` once the call has been waited for.
    call: Option<Call>,
}

impl NdAttempt {
    pub fn connect(connection: &Arc<Connection>, peer: SocketAddr, setup: Setup) -> Result<Self> {
        let step = Step::request(connection, peer, setup.private_data)?;
        Ok(Self::new(connection, Stage::Requesting(step), peer, setup))
    }

    pub fn accept(connection: &Arc<Connection>, request: NdRequest, setup: Setup) -> Result<Self> {
        let (peer, data, reads) = (request.peer, setup.private_data, connection.read_limit);
        // SAFETY: the data has the stated size, and is copied during the call.
        let step = Step::start(
            "Accept",
            connection,
            request.into_connector(),
            |connector, pair, overlapped| unsafe {
                connector.Accept(
                    pair.as_raw(),
                    reads,
                    reads,
                    start_or_null(data),
                    data.len() as u32,
                    overlapped,
                )
            },
        )?;
        Ok(Self::new(connection, Stage::Concluding(step, Vec::new()), peer, setup))
    }

    fn new(connection: &Arc<Connection>, stage: Stage, peer: SocketAddr, setup: Setup) -> Self {
        let deadline = setup.deadline().map(|at| connection.device.reactor.alarm(at, &connection.liveness));
        let (private_data, connection) = (setup.private_data.to_vec(), connection.clone());
        Self { stage, deadline, peer, private_data, bad_names: 0, connection }
    }

    /// What follows a `Connect` that has ended with `status`.
    ///
    /// A card gives up on a busy peer after a time of its own, so timeouts are retried until the caller's deadline.
    fn after_request(&mut self, connector: IND2Connector, status: Status) -> Result<Stage> {
        let connection = &self.connection;
        self.bad_names += u32::from(status == Status::BAD_NETWORK_NAME);
        let may_pass = matches!(status, Status::TIMEOUT | Status::IO_TIMEOUT)
            || status == Status::BAD_NETWORK_NAME && self.bad_names <= BAD_NAME_RETRIES;
        if may_pass && self.deadline.as_ref().is_none_or(|deadline| deadline.left() > RETRY_PAUSE) {
            let again = Instant::now() + RETRY_PAUSE;
            return Ok(Stage::Pausing(connection.device.reactor.alarm(again, &connection.liveness)));
        }
        let answer = private_data_of(&connector).unwrap_or_default();
        // A port with no listener gives the same status, and on RoCE private data that is all zeros.
        if status == Status::CONNECTION_REFUSED && answer.iter().any(|&byte| byte != 0) {
            return Err(Error::rejected(answer));
        }
        check("Connect", status)?;
        // SAFETY: the reactor keeps the `OVERLAPPED` alive until the call ends.
        let step =
            Step::start("CompleteConnect", connection, connector, |connector, _, overlapped| unsafe {
                connector.CompleteConnect(overlapped)
            })?;
        Ok(Stage::Concluding(step, answer))
    }
}

impl Attempt for NdAttempt {
    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let connection = &self.connection;
            let is_late = self.deadline.as_ref().is_some_and(Alarm::is_due);
            self.stage = match &mut self.stage {
                Stage::Requesting(step) => {
                    let Some(status) = step.status(connection, is_late) else { return Ok(None) };
                    let connector = step.connector.clone();
                    self.after_request(connector, status?)?
                }
                Stage::Pausing(until) if !until.is_due() && !connection.liveness.has_ended() => {
                    return Ok(None);
                }
                Stage::Pausing(_) => {
                    Stage::Requesting(Step::request(connection, self.peer, &self.private_data)?)
                }
                Stage::Concluding(step, answer) => {
                    let Some(status) = step.status(connection, is_late) else { return Ok(None) };
                    let concluded = status.and_then(|status| {
                        // At this stage, a refusal means that the peer has given up.
                        let has_left = status == Status::CONNECTION_REFUSED;
                        check(step.name, if has_left { Status::CONNECTION_ABORTED } else { status })
                    });
                    if concluded.is_err() || !connection.watch(&step.connector) {
                        connection.end();
                    }
                    return concluded.map(|()| Some(std::mem::take(answer)));
                }
            };
        }
    }
}

impl Step {
    fn start(
        name: &'static str,
        connection: &Connection,
        connector: IND2Connector,
        begin: impl FnOnce(&IND2Connector, &IND2QueuePair, *mut OVERLAPPED) -> Status,
    ) -> Result<Self> {
        let call = connection.start(&connector, |pair, overlapped| begin(&connector, pair, overlapped));
        check(name, if call.is_some() { Status::SUCCESS } else { Status::CANCELED })?;
        Ok(Self { name, connector, call })
    }

    /// Calls `Connect` once, on a new connector.
    fn request(connection: &Connection, peer: SocketAddr, data: &[u8]) -> Result<Self> {
        let (connector, reads) = (connection.device.create_connector()?, connection.read_limit);
        let (local, peer) = (Sockaddr::from(connection.device.at(0)), Sockaddr::from(peer));
        // SAFETY: the address has the stated size.
        check("Bind", unsafe { connector.Bind(&local, local.size()) })?;
        // SAFETY: the address and the data have the stated sizes, and are copied during the call.
        Self::start("Connect", connection, connector, |connector, pair, overlapped| unsafe {
            let (data, size) = (start_or_null(data), data.len() as u32);
            connector.Connect(pair.as_raw(), &peer, peer.size(), reads, reads, data, size, overlapped)
        })
    }

    /// The call's status, once it has one. The call is cancelled if it `is_late` or the connection has ended.
    fn status(&mut self, connection: &Connection, is_late: bool) -> Option<Result<Status>> {
        let has_ended = connection.liveness.has_ended();
        let call = self.call.take_if(|call| call.status().is_some() || has_ended || is_late)?;
        Some(match call.cancel(&self.connector) {
            Some(Status::CANCELED) if is_late && !has_ended => Err(Error::unanswered()),
            Some(status) => Ok(status),
            None => {
                connection.end();
                Err(never_completed(self.name))
            }
        })
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if let Some(call) = &self.call {
            call.cancel(&self.connector);
        }
    }
}
