//! Captured calls replay any number of times, among other calls, and fail as loudly as those do.

use std::time::Duration;

use ignis::cuda::{DeviceBuffer, DeviceCommunicator, Event, Stream};
use ignis::dynamic::DeviceTuning;
use ignis::{ErrorKind, Op};
use ignis_cuda_stand_in::harness::{self, Graph};

use crate::faults::failure;
use crate::job::*;

fn capture(stream: &Stream, work: impl FnOnce()) -> Graph {
    let _current = stream.device().enter().unwrap();
    // SAFETY: the stream is live, and its context is current.
    unsafe { Graph::capture(stream.as_raw(), work) }
}

fn replay(graph: &Graph, stream: &Stream) {
    let _current = stream.device().enter().unwrap();
    // SAFETY: the stream is live, and each test waits for it before it drops its buffers.
    unsafe { graph.launch(stream.as_raw()) };
    stream.is_idle().unwrap();
}

fn sum_of(comm: &mut DeviceCommunicator, buffer: &DeviceBuffer<u64>, stream: &Stream) -> Graph {
    capture(stream, || comm.all_reduce(&mut raw(buffer), Op::Sum, stream).unwrap())
}

/// Two graphs and calls that are not captured take turns on one stream, and the CPU runs ahead of them all.
fn replays_among_other_calls(this: &mut Rank) {
    let (rank, size) = (this.rank as u64, this.size as u64);
    let (next, previous) = ((this.rank + 1) % this.size, (this.rank + this.size - 1) % this.size);
    let (small, large) = (this.upload(&[rank + 1; 3]), this.upload(&[1u64; 3 * CHUNK]));
    let (token, arrived, all) =
        (this.upload(&[rank; 300]), this.upload(&[0; 300]), this.upload(&vec![0; 300 * this.size]));
    let (comm, stream) = (&mut this.comm, &this.stream);
    let first = sum_of(comm, &small, stream);
    let second = capture(stream, || {
        comm.all_reduce(&mut raw(&large), Op::Sum, stream).unwrap();
        comm.group().send(&raw(&token), next).receive(&mut raw(&arrived), previous).queue(stream).unwrap();
        comm.all_reduce((&raw(&arrived), &mut raw(&token)), Op::Sum, stream).unwrap();
        comm.all_gather((&raw(&token), &mut raw(&all)), stream).unwrap();
    });
    assert_eq!(small.to_vec(stream).unwrap(), [rank + 1; 3], "capturing runs nothing");
    this.host.barrier().unwrap();
    for _ in 0..4 {
        replay(&first, stream);
        comm.all_reduce(&mut raw(&small), Op::Sum, stream).unwrap();
        replay(&second, stream);
        replay(&first, stream);
        comm.all_to_all_uneven(&mut raw(&all), &vec![300; this.size], &vec![300; this.size], stream).unwrap();
    }
    // The replays that are queued outlive their graphs.
    drop((first, second));
    assert_eq!(this.download(&small), [size * (size + 1) / 2 * size.pow(11); 3]);
    assert!(this.download(&large) == [size.pow(4); 3 * CHUNK]);
    assert!(this.download(&all) == vec![size * (size - 1) / 2 * size.pow(3); 300 * this.size]);
}

#[test]
fn replays_take_turns_with_other_calls() {
    Job::threads(3).in_each_way().run(replays_among_other_calls);
}

#[test]
fn replays_between_processes() {
    Job::processes(2).run(replays_among_other_calls);
}

#[test]
fn replays_through_tcp() {
    Job::processes(2)
        .with(&[("IGNIS_CUDA_PATH", "staging"), ("IGNIS_TRANSPORT", "tcp")])
        .run(replays_among_other_calls);
}

#[test]
fn a_graph_replays_many_times_after_a_long_pause() {
    Job::threads(2).in_each_way().run(|this| {
        let buffer = this.upload(&[1u64]);
        let graph = sum_of(&mut this.comm, &buffer, &this.stream);
        this.host.barrier().unwrap();
        std::thread::sleep(Duration::from_millis(400));
        // The driver queues few replays of a graph with a host function. The next holds up every thread's launches.
        for _ in 0..12 {
            (0..5).for_each(|_| replay(&graph, &this.stream));
            this.stream.synchronize().unwrap();
        }
        assert_eq!(this.download(&buffer), [1 << 60]);
    });
}

/// The program forks a stream for the first call, and joins it only after the second.
#[test]
fn calls_on_the_branches_of_a_graph_keep_their_order() {
    Job::threads(2).in_each_way().run(|this| {
        let (buffer, device) = (this.upload(&[this.rank as u64 + 1; CHUNK]), this.comm.device());
        let (side, event) = (Stream::new(device).unwrap(), Event::new(device).unwrap());
        this.host.barrier().unwrap();
        let (comm, stream) = (&mut this.comm, &this.stream);
        let graph = capture(stream, || {
            event.record(stream).and_then(|()| side.wait_for(&event)).unwrap();
            comm.all_reduce(&mut raw(&buffer), Op::Product, &side).unwrap();
            comm.all_reduce(&mut raw(&buffer), Op::Sum, stream).unwrap();
            event.record(&side).and_then(|()| stream.wait_for(&event)).unwrap();
        });
        (0..3).for_each(|_| replay(&graph, stream));
        assert!(this.download(&buffer) == [2048; CHUNK]);
    });
}

#[test]
fn different_graphs_do_not_pair_up() {
    Job::threads(2).in_each_way().run(|this| {
        let buffers = [this.upload(&[1u64]), this.upload(&[10u64])];
        let graphs = buffers.each_ref().map(|buffer| sum_of(&mut this.comm, buffer, &this.stream));
        this.host.barrier().unwrap();
        replay(&graphs[this.rank], &this.stream);
        failure(this, Ok(()), ErrorKind::Mismatch, &["not captured together"]);
        assert_eq!(buffers[this.rank].to_vec(&this.stream).unwrap(), [u64::MAX]);
    });
}

#[test]
fn a_replay_does_not_pair_with_a_call_that_was_not_captured() {
    Job::threads(2).in_each_way().run(|this| {
        let buffer = this.upload(&[1u64]);
        this.host.barrier().unwrap();
        match this.rank {
            0 => replay(&sum_of(&mut this.comm, &buffer, &this.stream), &this.stream),
            _ => this.comm.all_reduce(&mut raw(&buffer), Op::Sum, &this.stream).unwrap(),
        }
        failure(this, Ok(()), ErrorKind::Mismatch, &["graph capture", "from a graph"]);
    });
}

#[test]
fn replays_that_overlap_fail() {
    // Behind a gate, neither kernel would run before rank 1 has come.
    Job { ways: &[&[("IGNIS_CUDA_WAIT", "kernel")], HOST_WAITS], ..Job::threads(2) }.run(|this| {
        let (buffer, other) = (this.upload(&[1u64]), Stream::new(this.comm.device()).unwrap());
        let graphs = [(); 2].map(|()| sum_of(&mut this.comm, &buffer, &this.stream));
        this.host.barrier().unwrap();
        if this.rank == 1 {
            return harness::eventually("the failure", || this.comm.error().is_some());
        }
        replay(&graphs[0], &this.stream);
        replay(&graphs[1], &other);
        other.synchronize().unwrap();
        failure(this, Ok(()), ErrorKind::InvalidUsage, &["at the same time"]);
        assert_eq!(buffer.to_vec(&this.stream).unwrap(), [u64::MAX]);
    });
}

#[test]
fn a_replay_times_out() {
    Job::threads(2).in_each_way().run(|this| {
        let buffer = this.upload(&[1u64]);
        let graph = sum_of(&mut this.comm, &buffer, &this.stream);
        this.comm.set_timeout(Duration::from_millis(300));
        this.host.barrier().unwrap();
        if this.rank == 1 {
            return harness::eventually("the timeout", || this.comm.error().is_some());
        }
        replay(&graph, &this.stream);
        failure(this, Ok(()), ErrorKind::Timeout, &["rank"]);
    });
}

/// Windows needs a query of the stream after each call.
#[test]
fn a_call_and_a_query_leave_the_capture_of_another_stream_alone() {
    Job::threads(2).in_each_way().run(|this| {
        let (buffer, other) = (this.upload(&[1u64]), Stream::new(this.comm.device()).unwrap());
        this.host.barrier().unwrap();
        let _graph = capture(&other, || {
            this.comm.all_reduce(&mut raw(&buffer), Op::Sum, &this.stream).unwrap();
            harness::eventually("the call", || this.stream.is_idle().unwrap());
        });
        assert_eq!(this.download(&buffer), [2]);
    });
}

#[test]
fn closing_waits_for_a_launched_replay_and_poisons_later_ones() {
    Job::threads(2).in_each_way().run_on_hosts(|mut host| {
        let stream = Stream::new(gpu(host.rank())).unwrap();
        let mut comm = host.for_device_tuned(stream.device(), SMALL).unwrap();
        let buffer = DeviceBuffer::from_slice(&stream, &[1u64]).unwrap();
        let graph = sum_of(&mut comm, &buffer, &stream);
        host.barrier().unwrap();
        std::thread::sleep(Duration::from_millis(200) * host.rank() as u32);
        replay(&graph, &stream);
        comm.close().unwrap();
        assert_eq!(buffer.to_vec(&stream).unwrap(), [2]);
        host.barrier().unwrap();
        if host.rank() == 0 {
            (0..2).for_each(|_| replay(&graph, &stream));
            assert_eq!(buffer.to_vec(&stream).unwrap(), [u64::MAX]);
        }
    });
}

mod stand_in {
    use super::*;

    #[test]
    fn replays_between_hosts() {
        let tuning = DeviceTuning { as_several_hosts: true, ..SMALL };
        Job { tuning, ..Job::processes(3).on("peer-group=2") }.run(replays_among_other_calls);
    }

    #[test]
    fn a_dead_peer_ends_a_replay_and_every_later_one() {
        Job { victim: Some(1), ..Job::processes(2) }.in_each_way().run(|this| {
            let mut buffer = this.upload(&[1u64; CHUNK]);
            let graph = sum_of(&mut this.comm, &buffer, &this.stream);
            replay(&graph, &this.stream);
            assert!(this.download(&buffer) == [2; CHUNK]);
            let _ = this.host.barrier();
            if this.rank == 1 {
                std::process::exit(9);
            }
            for _ in 0..3 {
                buffer.write(&this.stream, &[1; CHUNK], 0).unwrap();
                replay(&graph, &this.stream);
                assert_eq!(failure(this, Ok(()), ErrorKind::RankLost, &["rank 1"]).ranks(), [1]);
                assert!(buffer.to_vec(&this.stream).unwrap() == [u64::MAX; CHUNK]);
            }
        });
    }
}
