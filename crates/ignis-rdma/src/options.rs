#![forbid(unsafe_code)]

use std::time::Duration;

use crate::error::check_limit;
use crate::{Capabilities, Result};

/// The sizes and settings of a queue pair. [`Capabilities`] has the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct QueuePairOptions {
    pub(crate) send_depth: usize,
    pub(crate) recv_depth: usize,
    pub(crate) sge_count: usize,
    pub(crate) inline_bytes: usize,
    pub(crate) read_limit: usize,
    pub(crate) crc: bool,
    pub(crate) is_patient: bool,
    pub(crate) network: NetworkOptions,
}

/// How a card sends a connection's packets. What is not set is left to the connection manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NetworkOptions {
    /// The least wait for an acknowledgement: 4.096 µs times two to this power.
    pub ack_timeout: u8,
    pub traffic_class: Option<u8>,
}

impl Default for QueuePairOptions {
    fn default() -> Self {
        Self {
            send_depth: 64,
            recv_depth: 64,
            sge_count: 1,
            inline_bytes: 64,
            read_limit: 16,
            crc: false,
            is_patient: false,
            network: NetworkOptions::default(),
        }
    }
}

impl QueuePairOptions {
    /// How many sends, reads and writes may be outstanding. The default is 64.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be outstanding. The default is 64.
    pub fn recv_depth(self, recv_depth: usize) -> Self {
        Self { recv_depth, ..self }
    }

    /// How many buffers one request may have. The default is 1.
    pub fn sge_count(self, sge_count: usize) -> Self {
        Self { sge_count, ..self }
    }

    /// How many bytes an inline request may have, lowered to the adapter's limit. The default is 64.
    pub fn inline_bytes(self, inline_bytes: usize) -> Self {
        Self { inline_bytes, ..self }
    }

    /// How many reads may be on the wire in each direction, lowered to what both ends allow.
    /// Further reads wait in the send queue. The default is 16.
    pub fn read_limit(self, read_limit: usize) -> Self {
        Self { read_limit, ..self }
    }

    /// Has `soft` add a CRC to every frame, on top of TCP's checksum. Cards decide this themselves.
    pub fn crc(self, crc: bool) -> Self {
        Self { crc, ..self }
    }

    /// Has the connection outlast a silent peer, for a user who has another way to detect failures.
    /// `soft` then sets no limit, and `verbs` resends for at least 34 seconds.
    #[doc(hidden)]
    pub fn patient(self) -> Self {
        self.outlasting(Duration::from_secs(30))
    }

    /// As [`patient`](Self::patient), where `verbs` resends for at least `silence`. A card tries eight times, so a
    /// packet that was merely lost may wait an eighth of that.
    #[doc(hidden)]
    pub fn outlasting(self, silence: Duration) -> Self {
        let units = silence.as_nanos().div_ceil(8 * 4096).next_power_of_two();
        let ack_timeout = units.ilog2().min(31) as u8;
        Self { is_patient: true, network: NetworkOptions { ack_timeout, ..self.network }, ..self }
    }

    /// The traffic class of the connection's packets on RoCE: the DSCP times four, plus the ECN bits. Only `verbs`
    /// uses it. The default is the host's.
    pub fn traffic_class(self, class: impl Into<Option<u8>>) -> Self {
        Self { network: NetworkOptions { traffic_class: class.into(), ..self.network }, ..self }
    }

    pub(crate) fn within(self, limits: &Capabilities) -> Result<Self> {
        check_limit("send_depth", self.send_depth, 1, limits.max_send_depth)?;
        check_limit("recv_depth", self.recv_depth, 1, limits.max_receive_depth)?;
        check_limit("sge_count", self.sge_count, 1, limits.max_sge)?;
        Ok(Self {
            inline_bytes: self.inline_bytes.min(limits.max_inline_bytes),
            read_limit: self.read_limit.min(limits.max_inbound_reads).min(limits.max_outbound_reads),
            ..self
        })
    }
}

#[test]
fn eight_tries_outlast_the_silence() {
    let power = |silence| QueuePairOptions::default().outlasting(silence).network.ack_timeout;
    assert_eq!([1, 30, 34, 35, 600].map(Duration::from_secs).map(power), [15, 20, 20, 21, 25]);
    assert_eq!([Duration::ZERO, Duration::MAX].map(power), [0, 31]);
}
