//! What two endpoints say on their control connection.

use serde::{Deserialize, Serialize};

use super::InterfaceAddress;
use crate::transport::Lane;

#[derive(Serialize, Deserialize)]
pub enum Frame {
    /// For the port with this number.
    Port(u32, PortFrame),
    /// For the data connection with this id.
    Connection(u64, Vec<u8>),
    /// The sender has given up the data connection with this id, and may dial a new one.
    Reset(u64),
    /// The sender cannot dial the receiver, and asks it to keep a sentinel connection.
    Undialable,
}

#[derive(Serialize, Deserialize)]
pub enum PortFrame {
    /// Each of two ports sends this first, and nothing else until it has the other's.
    Hello {
        port: u32,
        rank: usize,
    },
    Message(Vec<u8>),
    /// The sender has made ready for a link on the data connection with this id.
    Open(Lane, u64),
    /// The sender wants a link, and may be unable to dial the data connection for it.
    Want(Lane),
    /// The rank `caller` cannot dial `callee`, and asks that one to dial it. Other ranks pass this on.
    CallBack {
        caller: usize,
        callee: usize,
    },
    /// The sender's port, which has this number, is closing. The answer is `Closed`.
    Close(u32),
    /// The port that the receiver has written to no longer talks to it.
    Closed,
    /// In place of `Hello`, for a listening port. The `Hello` that answers it comes from a new port.
    Connect {
        port: u32,
        address: Box<InterfaceAddress>,
        introduction: Vec<u8>,
    },
}
