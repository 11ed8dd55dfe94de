use std::env;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use ignis_cuda_stand_in::harness::{Process, again, isolated, role};
use ignis_memory::Error;
use ignis_memory::cuda::sys::{CUipcEventHandle, CUipcMemHandle};
use ignis_memory::cuda::{Allocation, DeviceBuffer, Event, MemoryHandle};

use crate::stream_on;

const LONG: Duration = Duration::from_secs(120);

#[test]
fn an_importer_reads_and_writes_the_exporters_memory() {
    isolated("", || {
        let stream = stream_on(0);
        if role().unwrap() == "importer" {
            let handle = MemoryHandle::fetch(&env::var("TICKET").unwrap(), LONG).unwrap();
            let view = handle.import_read_only::<i32>(stream.device()).unwrap();
            assert_eq!(view.to_vec(&stream).unwrap(), [1, 2, 3]);
            assert!(matches!(handle.import::<u64>(stream.device()), Err(Error::PartialElement { .. })));
            return handle.import::<i32>(stream.device()).unwrap().write(&stream, &[-2], 1).unwrap();
        }
        let mut buffer = DeviceBuffer::allocate(&stream, 3, Allocation::Shareable).unwrap();
        buffer.write(&stream, &[1i32, 2, 3], 0).unwrap();
        let offer = buffer.export().unwrap().offer().unwrap();
        Process::start(again("importer").env("TICKET", format!(" {}\n", offer.ticket()))).succeeds();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [1, -2, 3]);
    });
}

#[test]
fn imported_memory_outlives_its_killed_exporter() {
    isolated("", || {
        let stream = stream_on(0);
        if role().unwrap() == "exporter" {
            let mut buffer = DeviceBuffer::allocate(&stream, 2, Allocation::Shareable).unwrap();
            buffer.write(&stream, &[4u8, 5], 0).unwrap();
            let offer = buffer.export().unwrap().offer().unwrap();
            eprintln!("{}", offer.ticket());
            return std::thread::sleep(LONG);
        }
        let mut exporter = Process::start(again("exporter").stderr(Stdio::piped()));
        let ticket = BufReader::new(exporter.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        let mut buffer = MemoryHandle::fetch(&ticket, LONG).unwrap().import::<u8>(stream.device()).unwrap();
        drop(exporter);
        buffer.write(&stream, &[6], 1).unwrap();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [4, 6]);
    });
}

#[test]
fn only_the_ticket_of_a_live_offer_fetches() {
    isolated("", || {
        let stream = stream_on(0);
        let plain = DeviceBuffer::<u8>::zeroed(&stream, 1).unwrap();
        assert!(matches!(plain.export(), Err(Error::WrongAllocation { .. })));
        let buffer = DeviceBuffer::<u8>::allocate(&stream, 1, Allocation::Shareable).unwrap();
        assert!(matches!(buffer.ipc_handle(), Err(Error::WrongAllocation { .. })));

        let offer = buffer.export().unwrap().offer().unwrap();
        let ticket = offer.ticket().to_owned();
        for text in ["", "ignis-vmm1:1", "ignis-vmm2:1:2", "ignis-vmm1:x:y", &format!("{ticket}:0")] {
            assert!(matches!(MemoryHandle::fetch(text, LONG), Err(Error::BadTicket)), "{text}");
        }
        let wrong_secret = format!("{}:0", ticket.rsplit_once(':').unwrap().0);
        assert!(matches!(MemoryHandle::fetch(&wrong_secret, LONG), Err(Error::NoOffer)));
        assert_eq!(MemoryHandle::fetch(&ticket, LONG).unwrap().size(), 1);
        drop(offer);
        assert!(matches!(MemoryHandle::fetch(&ticket, LONG), Err(Error::NoOffer)));
    });
}

#[test]
fn legacy_handles_share_a_plain_buffer_and_an_event() {
    let encode = |bytes: [u8; 64]| bytes.map(|byte| byte.to_string()).join(" ");
    let decode = |name| {
        let bytes: Vec<u8> = env::var(name).unwrap().split(' ').map(|byte| byte.parse().unwrap()).collect();
        bytes.try_into().unwrap()
    };
    isolated("", || {
        let stream = stream_on(0);
        if role().unwrap() == "opener" {
            let (device, memory) = (stream.device(), CUipcMemHandle { reserved: decode("MEMORY") });
            // SAFETY: the parent keeps both until this process has ended.
            let (mut buffer, event, too_long) = unsafe {
                (
                    DeviceBuffer::<u16>::open_ipc(device, memory, 2).unwrap(),
                    Event::open_ipc(device, CUipcEventHandle { reserved: decode("EVENT") }).unwrap(),
                    DeviceBuffer::<u16>::open_ipc(device, memory, 1 << 30),
                )
            };
            assert!(matches!(too_long, Err(Error::OutOfBounds { .. })));
            stream.wait_for(&event).unwrap();
            assert_eq!(buffer.to_vec(&stream).unwrap(), [1, 2]);
            return buffer.write(&stream, &[3], 0).unwrap();
        }
        let buffer = DeviceBuffer::from_slice(&stream, &[1u16, 2]).unwrap();
        let (event, event_handle) = Event::interprocess(stream.device()).unwrap();
        event.record(&stream).unwrap();
        let handles = [("MEMORY", buffer.ipc_handle().unwrap().reserved), ("EVENT", event_handle.reserved)];
        Process::start(again("opener").envs(handles.map(|(name, bytes)| (name, encode(bytes))))).succeeds();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [3, 2]);
    });
}

mod stand_in {
    use super::*;

    #[test]
    fn a_gpu_with_no_peer_access_cannot_import() {
        isolated("peer-group=2", || {
            let streams = [0, 1, 2].map(stream_on);
            let buffer = DeviceBuffer::<u8>::allocate(&streams[0], 1, Allocation::RdmaCapable).unwrap();
            let handle = buffer.export().unwrap();
            assert_eq!((handle.size(), handle.allocated()), (1, 2 << 20));
            assert_eq!(handle.import::<u8>(streams[1].device()).unwrap().to_vec(&streams[1]).unwrap(), [0]);
            assert!(handle.import::<u8>(streams[2].device()).is_err());
        });
    }
}
