//! A listener, and the peers that wait to be accepted.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ignis_nd_sys::{IND2Connector, IND2Listener, Sockaddr, Status};
use windows_core::Interface;

use super::device::NdDevice;
use super::loader::create;
use super::reactor::Call;
use super::status::check;
use crate::provider::{ConnectRequest, Listener, start_or_null};
use crate::waiters::Waiters;
use crate::{Error, ErrorKind, Result, lock};

pub struct NdListener {
    /// The pending `GetConnectionRequest`, and the connector that it fills.
    next: Mutex<Option<(Call, IND2Connector)>>,
    listener: IND2Listener,
    address: SocketAddr,
    waiters: Arc<Waiters>,
    device: NdDevice,
}

pub struct NdRequest {
    /// This is `None` once the peer has been accepted or rejected.
    connector: Option<IND2Connector>,
    pub peer: SocketAddr,
    private_data: Vec<u8>,
    _device: NdDevice,
}

fn address_from(name: &str, call: impl FnOnce(*mut Sockaddr, *mut u32) -> Status) -> Result<SocketAddr> {
    let mut address = Sockaddr::default();
    check(name, call(&mut address, &mut (size_of::<Sockaddr>() as u32)))?;
    address.get().ok_or_else(|| Error::new(ErrorKind::Provider, format!("{name} gave no IP address")))
}

/// The peer's private data. Cards give all that their transport carries, which may be more than
/// the adapter's stated limit.
pub fn private_data_of(connector: &IND2Connector) -> Result<Vec<u8>> {
    let mut data = vec![0; 512];
    loop {
        let mut size = data.len() as u32;
        // SAFETY: the buffer has the stated size.
        let status = unsafe { connector.GetPrivateData(data.as_mut_ptr(), &mut size) };
        let needs_more = status == Status::BUFFER_OVERFLOW && size as usize > data.len();
        if !needs_more {
            data.truncate(size as usize);
            return check("GetPrivateData", status).map(|()| data);
        }
        data.resize(size as usize, 0);
    }
}

impl NdListener {
    pub fn new(device: NdDevice, port: u16, waiters: Arc<Waiters>) -> Result<Self> {
        let (reactor, address) = (&device.reactor, Sockaddr::from(device.at(port)));
        // SAFETY: every pointer is to a live value of the stated size.
        unsafe {
            let listener: IND2Listener = create("CreateListener", |iid, out| {
                reactor.adapter().CreateListener(iid, reactor.file(), out)
            })?;
            check("Bind", listener.Bind(&address, address.size()))?;
            // A backlog of 0 means no limit.
            check("Listen", listener.Listen(0))?;
            let address = address_from("GetLocalAddress", |out, size| listener.GetLocalAddress(out, size))?;
            Ok(Self { next: Mutex::default(), listener, address, waiters, device })
        }
    }

    fn request_next(&self) -> Result<(Call, IND2Connector)> {
        let connector = self.device.create_connector()?;
        // SAFETY: the reactor keeps the `OVERLAPPED`, and the connector is kept until the call ends.
        let begin =
            |overlapped| unsafe { self.listener.GetConnectionRequest(connector.as_raw(), overlapped) };
        let waiters = self.waiters.clone();
        Ok((self.device.reactor.start(&self.listener, begin, move || waiters.wake_all()), connector))
    }

    fn read_request(&self, connector: IND2Connector) -> Result<NdRequest> {
        // SAFETY: `address_from` passes valid pointers.
        let peer =
            address_from("GetPeerAddress", |out, size| unsafe { connector.GetPeerAddress(out, size) })?;
        let private_data = private_data_of(&connector)?;
        Ok(NdRequest::new(self.device.clone(), connector, peer, private_data))
    }
}

impl Listener for NdListener {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn take_request(&self) -> Result<Option<Box<dyn ConnectRequest>>> {
        let mut next = lock(&self.next);
        loop {
            let (call, connector) = match &*next {
                Some(asked) => asked.clone(),
                None => next.insert(self.request_next()?).clone(),
            };
            let Some(status) = call.status() else { return Ok(None) };
            *next = None;
            check("GetConnectionRequest", status)?;
            match self.read_request(connector) {
                // This peer has given up already, so the loop asks for the next.
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                request => return Ok(Some(Box::new(request?))),
            }
        }
    }
}

impl Drop for NdListener {
    fn drop(&mut self) {
        if let Some((call, connector)) = lock(&self.next).take()
            && call.cancel(&self.listener).is_none()
        {
            std::mem::forget(connector);
        }
    }
}

impl NdRequest {
    pub fn new(device: NdDevice, connector: IND2Connector, peer: SocketAddr, private_data: Vec<u8>) -> Self {
        Self { connector: Some(connector), peer, private_data, _device: device }
    }

    pub fn into_connector(mut self) -> IND2Connector {
        self.connector.take().expect("a request is answered once")
    }

    fn refuse(&mut self, data: &[u8]) -> Result<()> {
        let Some(connector) = self.connector.take() else { return Ok(()) };
        // SAFETY: the data has the stated size.
        match unsafe { connector.Reject(start_or_null(data), data.len() as u32) } {
            // The call has no `OVERLAPPED`, so the provider finishes by itself.
            Status::PENDING => Ok(()),
            status => check("Reject", status),
        }
    }
}

impl ConnectRequest for NdRequest {
    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) -> Result<()> {
        self.refuse(private_data)
    }
}

impl Drop for NdRequest {
    fn drop(&mut self) {
        let _ = self.refuse(&[]);
    }
}
