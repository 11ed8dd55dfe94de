//! The GPUs of a host signal each other where that works, and the host drives the calls where it does not.

use std::time::Duration;

use ignis::cuda::{DeviceCommunicator, DevicePath, Stream, Waiting};
use ignis::dynamic::Collective;
use ignis::{Communicator, DataType, ErrorKind, Op};
use ignis_cuda_stand_in::harness;

use crate::collectives::{Case, assert_paths, every_call, random_calls};
use crate::faults::failure;
use crate::job::*;

fn signalled(job: Job) {
    job.run(|this| {
        assert_ne!(this.comm.waiting(), Waiting::Host, "{:?}", this.comm.waiting_reason());
        every_call(this);
    });
}

#[test]
fn two_threads_on_one_gpu() {
    signalled(Job::threads(2));
}

#[test]
fn behind_gates() {
    signalled(Job::threads(3).with(STREAM_WAITS));
}

#[test]
fn through_shared_pinned_memory() {
    signalled(Job::threads(3).with(THROUGH_HOST_MEMORY));
}

#[test]
fn one_rank_that_turns_peer_access_off_does_so_for_all() {
    harness::isolated("", || {
        let id = Communicator::builder().interface("127.0.0.1").unique_id().unwrap();
        let rank = |rank: usize, path: Option<DevicePath>| {
            let mut host =
                Communicator::builder().interface("127.0.0.1").cuda_path(path).join(&id, rank, 2).unwrap();
            let comm = host.for_device_tuned(gpu(0), SMALL).unwrap();
            assert_eq!(
                (comm.path(1 - rank), comm.waiting() == Waiting::Host),
                (Some(DevicePath::Staging), false)
            );
            comm.close().unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| rank(0, None));
            rank(1, Some(DevicePath::Staging));
        });
        free_caches();
    });
}

#[test]
fn processes_on_one_gpu_leave_the_waiting_to_the_host() {
    Job { ranks_per_gpu: 2, ..Job::processes(2) }.run(|this| {
        assert_eq!(this.comm.waiting(), Waiting::Host);
        assert!(this.comm.waiting_reason().unwrap().contains("take turns on one GPU"));
    });
}

/// Sizes from one element to several launches follow each other, on two streams, with nothing in between.
/// The ranks are processes, because ranks of one process that share a GPU must keep to one stream each.
#[test]
fn many_calls_in_flight_keep_their_order() {
    Job::processes(3).in_each_way().run(|this| {
        let streams = [&this.stream, &Stream::new(this.comm.device()).unwrap()];
        let (lens, mut random) = ([1, 100, 300, 4200], fastrand::Rng::with_seed(5));
        let (buffers, mut expected) = (lens.map(|len| this.upload(&vec![1u64; len])), [1u64; 4]);
        this.host.barrier().unwrap();
        for _ in 0..16 {
            let which = random.usize(..4);
            this.comm.all_reduce(&mut raw(&buffers[which]), Op::Sum, streams[random.usize(..2)]).unwrap();
            expected[which] *= 3;
        }
        for ((buffer, value), len) in buffers.iter().zip(expected).zip(lens) {
            assert!(this.download(buffer) == vec![value; len]);
        }
    });
}

/// Both calls want the shared window, and the ranks reach them in opposite orders.
#[test]
fn communicators_that_share_a_window_do_not_hold_each_other_up() {
    Job::threads(2).in_each_way().run(|this| {
        let mut second = this.host.for_device_tuned(this.comm.device(), SMALL).unwrap();
        let (other, len) = (Stream::new(this.comm.device()).unwrap(), 10 * CHUNK);
        let buffers = [this.upload(&vec![1u32; len]), this.upload(&vec![5u32; len])];
        this.host.barrier().unwrap();
        for turn in 0..8 {
            let (comm, stream) = [(&mut this.comm, &this.stream), (&mut second, &other)]
                .into_iter()
                .nth((turn + this.rank) % 2)
                .unwrap();
            comm.all_reduce(&mut raw(&buffers[(turn + this.rank) % 2]), Op::Sum, stream).unwrap();
        }
        second.close().unwrap();
        assert!(buffers.each_ref().map(|buffer| this.download(buffer)) == [vec![16; len], vec![80; len]]);
    });
}

#[test]
fn a_late_rank_times_out_and_is_named() {
    Job::threads(3).in_each_way().run(|this| {
        let mut buffer = this.upload(&[1u8]);
        this.host.barrier().unwrap();
        if this.rank == 2 {
            return harness::eventually("the timeout", || this.comm.error().is_some());
        }
        this.comm.set_timeout((this.rank == 0).then_some(Duration::from_millis(300)));
        let queued = this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream);
        assert!(failure(this, queued, ErrorKind::Timeout, &["2"]).ranks().contains(&2));
    });
}

#[test]
fn a_call_that_the_host_drives_does_not_pair_with_a_kernel() {
    Job::threads(2).run(|this| {
        let mut buffer = this.upload(&[1u8; 2]);
        this.host.barrier().unwrap();
        let queued = match this.rank {
            0 => this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream),
            _ => this.comm.gather_uneven(&mut buffer, &[1, 1], 0, &this.stream),
        };
        failure(this, queued, ErrorKind::Mismatch, &["all_reduce", "gather_uneven"]);
    });
}

#[test]
fn a_rank_that_has_closed_ends_the_wait() {
    Job::threads(2).run_on_hosts(|mut host| {
        let stream = Stream::new(gpu(host.rank())).unwrap();
        let mut comm = host.for_device_tuned(stream.device(), SMALL).unwrap();
        if host.rank() == 1 {
            comm.close().unwrap();
        } else {
            let error = comm.barrier(&stream).and_then(|()| comm.synchronize()).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
            stream.synchronize().unwrap();
        }
    });
}

mod stand_in {
    use super::*;

    #[test]
    fn processes_use_vmm() {
        signalled(Job::processes(4));
    }

    #[test]
    fn processes_without_peer_access_use_pinned_memory_behind_gates() {
        signalled(Job::processes(2).on("no-peer-access watchdog"));
    }

    /// Sixteen ranks fill every list of the kernel, and a reduction loads its sources in two batches.
    #[test]
    fn sixteen_ranks() {
        const ALL: &[&[usize]] = &[&[0, 1, 2, 3, 4, 5, 6, 7], &[8, 9, 10, 11, 12, 13, 14, 15]];
        Job { processes: ALL, ranks_per_gpu: 8, ..Job::processes(2) }.run(|this| {
            assert_eq!(this.comm.waiting(), USUAL_WAITING);
            for (collective, count) in
                [(Collective::AllReduce, 5), (Collective::AllReduce, 301), (Collective::AllToAll, 9)]
            {
                Case::sum(collective, DataType::F32, count).check(this);
            }
        });
    }

    /// `IGNIS_TEST_SEEDS=0..100` runs more.
    #[test]
    fn random_calls_give_the_cpus_bits() {
        let seeds = std::env::var("IGNIS_TEST_SEEDS").unwrap_or("0..1".into());
        let (first, end) = seeds
            .split_once("..")
            .map(|(first, end)| (first.parse::<u64>().unwrap(), end.parse().unwrap()))
            .unwrap();
        Job::processes(3)
            .in_each_way()
            .run(|this| (first..end).for_each(|seed| random_calls(this, seed, 25)));
    }

    #[test]
    fn a_call_is_one_operation_on_its_stream() {
        Job::processes(2).with(&[("IGNIS_CUDA_WAIT", "kernel")]).run(|this| {
            let (small, large) = (this.upload(&[1u32; 8]), this.upload(&[1u32; 20 * CHUNK]));
            let (comm, stream) = (&mut this.comm, &this.stream);
            for buffer in [&small, &large, &small] {
                assert_eq!(
                    harness::operations_of(|| comm.all_reduce(&mut raw(buffer), Op::Sum, stream).unwrap()),
                    1
                );
            }
            assert_eq!(harness::operations_of(|| comm.all_gather(&mut raw(&large), stream).unwrap()), 1);
            assert_eq!(harness::operations_of(|| comm.barrier(stream).unwrap()), 1);
            // A call on another stream first waits for the last one, if that is still to run.
            let (gate, other) = (hold_up(stream), Stream::new(stream.device()).unwrap());
            comm.barrier(stream).unwrap();
            assert_eq!(harness::operations_of(|| comm.barrier(&other).unwrap()), 2);
            gate.open();
            assert_eq!((this.download(&small), this.download(&large)[0]), (vec![4; 8], 2));
        });
    }

    #[test]
    fn the_usual_machine_needs_no_gate() {
        Job::processes(2).run(|this| {
            assert_eq!(this.comm.waiting(), USUAL_WAITING);
            assert_eq!(this.comm.waiting_reason().is_none(), USUAL_WAITING == Waiting::Kernel);
        });
    }

    #[test]
    fn under_a_watchdog_no_kernel_waits_for_a_late_rank() {
        Job::processes(2).on("watchdog").run(|this| {
            assert_eq!(this.comm.waiting(), Waiting::Stream);
            let buffer = this.upload(&[1u32; 8]);
            let call = |comm: &mut DeviceCommunicator| {
                assert_eq!(
                    harness::operations_of(|| comm
                        .all_reduce(&mut raw(&buffer), Op::Sum, &this.stream)
                        .unwrap()),
                    2
                );
            };
            if this.rank == 0 {
                call(&mut this.comm);
                for _ in 0..100 {
                    assert!(harness::running_kernels(0) == 0 && !this.stream.is_idle().unwrap());
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            this.host.barrier().unwrap();
            if this.rank == 1 {
                call(&mut this.comm);
            }
            assert_eq!(this.download(&buffer), [2; 8]);
        });
    }

    /// The clock is slow enough for the trial on a loaded machine, and no timeout is set.
    #[test]
    fn under_a_watchdog_a_kernel_gives_up_on_a_gpu_that_stands_still() {
        Job::processes(2).on("watchdog slowdown=4").run(|this| {
            let mut buffer = this.upload(&[1u8]);
            this.comm.set_timeout(None);
            let queued = harness::with_kernels_held(1, || {
                let queued = this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream);
                harness::eventually("the kernel's report", || this.comm.error().is_some());
                queued
            });
            assert_eq!(failure(this, queued, ErrorKind::Timeout, &["after a second"]).ranks(), [1]);
        });
    }

    #[test]
    fn without_a_watchdog_a_kernel_outwaits_a_gpu_that_stands_still() {
        Job::processes(2).on("no-watchdog slowdown=1").with(STREAM_WAITS).run(|this| {
            let mut buffer = this.upload(&[1u8]);
            harness::with_kernels_held(1, || {
                this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream).unwrap();
                std::thread::sleep(Duration::from_secs(2));
            });
            assert_eq!(this.download(&buffer), [2]);
        });
    }

    /// Rank 0 finds the mismatch, and then waits in vain to learn from rank 1 which count differs.
    #[cfg(target_os = "linux")]
    #[test]
    fn a_kernel_that_gives_up_after_a_mismatch_has_not_succeeded() {
        Job::processes(2).on("watchdog slowdown=4").run(|this| {
            let (mut buffer, counts, mut id) =
                (this.upload(&[1u8; 7]), [[3, 4], [5, 2]][this.rank], [std::process::id()]);
            this.host.broadcast(&mut id, 1).unwrap();
            // SAFETY: the call takes no pointers, and the process is this test's.
            let signal = |signal| unsafe { libc::kill(id[0] as i32, signal) };
            harness::with_kernels_held(0, || {
                this.comm.all_gather_uneven(&mut buffer, &counts, &this.stream).unwrap();
                if this.rank == 1 {
                    harness::eventually("the kernel", || harness::running_kernels(1) > 0);
                    std::thread::sleep(Duration::from_millis(200));
                    signal(libc::SIGSTOP);
                } else {
                    let state = || std::fs::read_to_string(format!("/proc/{}/stat", id[0])).unwrap();
                    harness::eventually("rank 1 to stop", || state().contains(") T "));
                }
            });
            this.stream.synchronize().unwrap();
            let outcome = this.comm.synchronize();
            signal(libc::SIGCONT);
            assert!(outcome.is_err());
        });
    }

    #[test]
    fn launches_may_block_until_their_kernels_end() {
        Job::processes(2).on("blocking-launches").in_each_way().run(|this| {
            Case::sum(Collective::AllReduce, DataType::F32, 9000).check(this);
            let mut buffer = this.upload(&[1u8]);
            if this.rank == 1 {
                return harness::eventually("the timeout", || this.comm.error().is_some());
            }
            this.comm.set_timeout(Some(Duration::from_millis(300)));
            let queued = this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream);
            failure(this, queued, ErrorKind::Timeout, &["1"]);
        });
    }

    /// Each rank's first kernel waits for one that its peers have yet to launch.
    #[test]
    fn four_communicators_can_wait_on_one_gpu_at_once() {
        Job::threads(4).run(|this| {
            let (device, buffer) = (this.comm.device(), || this.upload(&[1u32; CHUNK]));
            let buffers = [buffer(), buffer(), buffer(), buffer()];
            let mut each = [(); 4]
                .map(|()| (this.host.for_device_tuned(device, SMALL).unwrap(), Stream::new(device).unwrap()));
            for which in (0..4).map(|turn| (this.rank + turn) % 4) {
                this.host.barrier().unwrap();
                let (comm, stream) = &mut each[which];
                comm.all_reduce(&mut raw(&buffers[which]), Op::Sum, stream).unwrap();
            }
            each.into_iter().for_each(|(comm, _)| comm.close().unwrap());
            assert!(buffers.iter().all(|buffer| this.download(buffer) == [4; CHUNK]));
            this.host.barrier().unwrap();
        });
    }

    #[test]
    fn dropping_a_communicator_does_not_wait_for_the_call_of_another() {
        Job::processes(2).on("unmapping-waits").in_each_way().run(|this| {
            let idle = this.host.for_device_tuned(this.comm.device(), SMALL).unwrap();
            if this.rank == 0 {
                this.comm.barrier(&this.stream).unwrap();
                drop(idle);
            }
            this.host.barrier().unwrap();
            if this.rank == 1 {
                this.comm.barrier(&this.stream).unwrap();
            }
            this.comm.synchronize().unwrap();
        });
    }

    #[test]
    fn a_subgroup_does_not_spin_on_a_gpu_that_another_process_uses() {
        Job { ranks_per_gpu: 2, ..Job::processes(4) }.run(|this| {
            let mut across = this.host.split(Some(this.rank as u64 % 2), 0).unwrap().unwrap();
            let comm = across.for_device_tuned(this.comm.device(), SMALL).unwrap();
            assert_eq!(comm.waiting(), Waiting::Stream);
            comm.close().unwrap();
        });
    }

    fn falls_back(job: Job, waiting: Waiting, path: Option<DevicePath>, why: &str) {
        job.run_on_hosts(|mut host| {
            let (rank, size, stream) = (host.rank(), host.size(), Stream::new(gpu(host.rank())).unwrap());
            let comm = host.for_device_tuned(stream.device(), SMALL).unwrap();
            let mut this = Rank { rank, size, host, comm, stream };
            let reason = this.comm.waiting_reason().unwrap();
            assert!(
                this.comm.waiting() == waiting && reason.contains(why),
                "{}: {reason}",
                this.comm.waiting()
            );
            path.inspect(|&path| assert_paths(&this, |_| path));
            for collective in [Collective::AllReduce, Collective::AllToAll] {
                Case::sum(collective, DataType::F32, 3000).check(&mut this);
            }
            this.comm.close().unwrap();
            this.host.barrier().unwrap();
        });
    }

    #[test]
    fn gpus_that_corrupt_peer_reads_use_pinned_memory() {
        falls_back(
            Job::processes(2).on("corrupt-peer-reads"),
            USUAL_WAITING,
            Some(DevicePath::Staging),
            "corrupt",
        );
    }

    #[test]
    fn so_do_threads_with_plain_memory() {
        falls_back(
            Job { ranks_per_gpu: 1, ..Job::threads(3) }.on("corrupt-peer-reads no-vmm"),
            USUAL_WAITING,
            Some(DevicePath::Staging),
            "corrupt",
        );
    }

    /// The trial waits for a sixth of the peer timeout.
    #[test]
    fn gpus_that_lose_signals_use_pinned_memory() {
        let job = Job { peer_timeout: Duration::from_secs(30), ..Job::processes(2) };
        falls_back(job.on("lost-peer-writes"), USUAL_WAITING, Some(DevicePath::Vmm), "did not arrive");
    }

    #[test]
    fn a_trial_ends_even_if_its_launch_blocks() {
        let job = Job { peer_timeout: Duration::from_secs(30), ..Job::processes(2) };
        falls_back(job.on("lost-peer-writes blocking-launches"), USUAL_WAITING, None, "did not arrive");
    }

    #[test]
    fn if_pinned_memory_fails_too_the_host_drives() {
        let job = Job::processes(2).on("corrupt-peer-reads lost-registered-writes");
        falls_back(job, Waiting::Host, Some(DevicePath::Staging), "pinned memory does not work");
    }

    fn is_refused(job: Job, words: &[&str]) {
        job.run_on_hosts(|mut host| {
            let error = host.for_device_tuned(gpu(host.rank()), SMALL).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidSetting, "{error}");
            assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
            host.barrier().unwrap();
        });
    }

    #[test]
    fn a_corrupt_path_that_is_asked_for_by_name_fails() {
        is_refused(
            Job::processes(2).on("corrupt-peer-reads").with(&[("IGNIS_CUDA_PATH", "vmm")]),
            &["corrupt"],
        );
    }

    #[test]
    fn a_way_of_waiting_that_is_asked_for_by_name_fails_instead_of_falling_back() {
        let job = Job::processes(2).on("no-peer-access lost-registered-writes").with(STREAM_WAITS);
        is_refused(job, &["IGNIS_CUDA_WAIT=stream", "pinned memory"]);
    }

    #[test]
    fn subgroups_share_the_large_window() {
        Job::processes(2).in_each_way().run(|this| {
            let (device, mut held) = (this.comm.device(), Vec::new());
            let mut add = || {
                let before = harness::bytes_on(device.ordinal());
                held.push(this.host.for_device(device).unwrap());
                (harness::bytes_on(device.ordinal()) - before) >> 20
            };
            let mebibytes = [add(), add(), add()];
            assert!(mebibytes[0] > 32 && mebibytes[1..] == [10; 2], "{mebibytes:?}");
            held.into_iter().for_each(|comm| comm.close().unwrap());
        });
    }
}
