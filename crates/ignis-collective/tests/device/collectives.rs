//! Every call, on every path, gives the bits that the same call gives in host memory.

use ignis::cuda::{Allocation, DeviceBuffer, DevicePath, DeviceSlice, Stream, Waiting};
use ignis::dynamic::{Call, Collective, Counts, DeviceTuning, ElementType, Region, Regions, Work};
use ignis::{DataType, ErrorKind, LinkKind, Op, bf16, f16};

use crate::job::{CHUNK, HOST_WAITS, Job, Rank, SMALL, gpu};

/// One call as all ranks know it.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    collective: Collective,
    data_type: DataType,
    op: Op,
    count: usize,
    uneven: bool,
    in_place: bool,
    scaled: bool,
    /// Elements by which the buffers miss their alignment.
    skew: usize,
}

impl Case {
    pub fn sum(collective: Collective, data_type: DataType, count: usize) -> Self {
        Self {
            collective,
            data_type,
            op: Op::Sum,
            count,
            uneven: false,
            in_place: false,
            scaled: false,
            skew: 0,
        }
    }

    /// The call with no memory yet, and how many elements its input and output have.
    fn describe(self, rank: usize, size: usize) -> (Call, [usize; 2]) {
        use Collective::*;
        let pair = |one: usize, other: usize| {
            if self.uneven { self.count * ((one + other) % 3) / 2 } else { self.count }
        };
        let counts: Vec<usize> =
            (0..size).map(|other| pair(other, if self.collective == AllToAll { rank } else { 1 })).collect();
        let (own, whole) = (counts[rank], counts.iter().sum());
        let lens = match self.collective {
            AllGather | Gather => [own, whole],
            ReduceScatter | Scatter => [whole, own],
            AllToAll => [whole; 2],
            _ => [self.count; 2],
        };
        let call = Call {
            op: self.op,
            root: size - 1,
            uneven: self.uneven.then(|| Box::new(Counts { counts: counts.clone(), receive_counts: counts })),
            factor: self.scaled.then_some([0x3b + rank as u8; 8]),
            ..Call::new(self.collective, self.data_type, Regions::InPlace(Region::EMPTY))
        };
        (call, lens)
    }

    /// Runs it on random bits, in one block of memory with guard bytes, and compares the whole block.
    pub fn check(self, this: &mut Rank) {
        let (call, lens) = self.describe(this.rank, this.size);
        let [input, output] = lens.map(|len| len * self.data_type.size());
        let (start, gap) = (16 + self.skew * self.data_type.size(), input.next_multiple_of(16) + 16);
        let at = |base: *const u8| {
            let region = |offset: usize, bytes| Region::new(base.wrapping_add(start + offset), bytes);
            let apart = Regions::Apart(region(0, input), region(gap, output));
            Call {
                regions: if self.in_place { Regions::InPlace(region(0, input.max(output))) } else { apart },
                ..call.clone()
            }
        };
        let mut random = fastrand::Rng::with_seed((self.count * 8 + this.rank) as u64);
        // Exponents stay close, so that the order of a sum shows in its result.
        let element = |index: usize| match self.data_type.is_float()
            && (index + 1).is_multiple_of(self.data_type.size())
        {
            true if random.u8(..) > 0 => 0x3e | random.u8(..) & 0x81,
            _ => random.u8(..),
        };
        let mut expected: Vec<u8> = (0..start + gap + output + 16).map(element).collect();
        let buffer = this.upload(&expected);
        // Freeing waits for the whole GPU, so no rank's kernel may be waiting there before the last case is freed.
        this.host.barrier().unwrap();
        // SAFETY: both blocks outlive the calls.
        unsafe {
            this.comm
                .dynamic()
                .queue_on_stream(Work::Collective(at(buffer.device_ptr() as _)), &this.stream)
                .unwrap();
            this.comm.synchronize().unwrap();
            this.host.raw().run(&at(expected.as_mut_ptr()), None).unwrap();
        }
        assert!(this.download(&buffer) == expected, "rank {} differs for {self:?}", this.rank);
    }
}

pub fn every_call(this: &mut Rank) {
    for collective in Collective::ALL.into_iter().filter(|&collective| collective != Collective::Barrier) {
        let has_blocks = collective.blocks(2) != [1, 1];
        let large = if has_blocks { 9 * CHUNK / 4 + 3 } else { 9 * CHUNK + 3 };
        for (index, count) in [0, 1, large, large + 1].into_iter().enumerate() {
            let case =
                Case { in_place: index == 2, skew: index % 2, ..Case::sum(collective, DataType::F32, count) };
            case.check(this);
            if has_blocks && count > 0 {
                Case { uneven: true, in_place: index == 3, ..case }.check(this);
            }
        }
        // A scan is staged through the host, so the GPU does none of its arithmetic.
        if collective.reduces() && !collective.scans() {
            Case { scaled: true, ..Case::sum(collective, DataType::F16, large) }.check(this);
            Case { op: Op::Avg, in_place: true, ..Case::sum(collective, DataType::I8, large) }.check(this);
            Case { scaled: true, in_place: true, ..Case::sum(collective, DataType::F8E4M3, large) }
                .check(this);
            Case { op: Op::Max, ..Case::sum(collective, DataType::Bf16, large) }.check(this);
        }
    }
    messages(this);
}

/// Every rank draws the same calls, with sizes on both sides of each threshold.
pub fn random_calls(this: &mut Rank, seed: u64, calls: usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..calls {
        let collective = random
            .choice(Vec::from_iter(Collective::ALL.into_iter().filter(|&it| it != Collective::Barrier)))
            .unwrap();
        let data_type = random.choice([&DataType::ALL[..], &DataType::FLOAT8].concat()).unwrap();
        let applies = |&op: &Op| op.supports(data_type) && !(op == Op::Avg && collective.scans());
        let op = random.choice(Vec::from_iter(Op::ALL.into_iter().filter(applies))).unwrap();
        let has_blocks = collective.blocks(this.size) != [1, 1];
        let most_bytes = (16 << random.u32(..12)) / if has_blocks { this.size } else { 1 };
        let (count, skew) = (random.usize(..=most_bytes) / data_type.size(), random.usize(..3));
        let (uneven, in_place, scaled) =
            (has_blocks && random.bool(), random.bool(), op == Op::Sum && random.bool());
        Case { collective, data_type, op, count, uneven, in_place, scaled, skew }.check(this);
    }
}

fn messages(this: &mut Rank) {
    let (rank, size) = (this.rank, this.size);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let contents =
        |rank: usize, len: usize| -> Vec<u16> { (0..len).map(|index| (index * 7 + rank) as u16).collect() };
    let lens = [5 * CHUNK + 1, 0, 3];
    let sent = lens.map(|len| this.upload(&contents(rank, len)));
    let mut received = lens.map(|len| this.upload(&vec![0u16; len]));
    this.host.barrier().unwrap();
    let group = received.iter_mut().fold(this.comm.group(), |group, buffer| group.receive(buffer, previous));
    sent.iter().fold(group, |group, buffer| group.send(buffer, next)).queue(&this.stream).unwrap();
    this.comm.barrier(&this.stream).unwrap();
    assert_eq!(
        received.each_ref().map(|buffer| this.download(buffer)),
        lens.map(|len| contents(previous, len))
    );
}

pub fn every_type_and_operator(this: &mut Rank) {
    for data_type in DataType::ALL.into_iter().chain(DataType::FLOAT8) {
        for op in Op::ALL.into_iter().filter(|op| op.supports(data_type)) {
            Case { op, ..Case::sum(Collective::AllReduce, data_type, 301) }.check(this);
        }
    }
}

pub fn assert_paths(this: &Rank, expected: impl Fn(usize) -> DevicePath) {
    for peer in 0..=this.size {
        let exists = peer != this.rank && peer < this.size;
        assert_eq!(this.comm.path(peer), exists.then(|| expected(peer)), "from {} to {peer}", this.rank);
    }
}

#[test]
fn one_rank() {
    Job::processes(1).run(every_call);
}

#[test]
fn through_vmm() {
    Job { ranks_per_gpu: 3, ..Job::processes(3) }.run(|this| {
        assert_paths(this, |_| DevicePath::Vmm);
        every_call(this);
    });
}

#[test]
fn through_legacy_ipc() {
    Job { ranks_per_gpu: 2, ..Job::processes(2) }.with(&[("IGNIS_CUDA_PATH", " IPC ")]).run(|this| {
        assert_paths(this, |_| DevicePath::LegacyIpc);
        every_call(this);
    });
}

#[test]
fn through_staging_and_tcp() {
    Job::processes(3).with(&[("IGNIS_CUDA_PATH", "staging"), ("IGNIS_TRANSPORT", "tcp")]).run(|this| {
        assert_paths(this, |_| DevicePath::Staging);
        assert_eq!(this.comm.link_kind((this.rank + 1) % 3), Some(LinkKind::Tcp));
        every_call(this);
    });
}

#[test]
fn all_types_and_operators() {
    Job::threads(3).run(every_type_and_operator);
}

#[test]
fn all_types_and_operators_driven_by_the_host() {
    Job::processes(2).with(HOST_WAITS).run(every_type_and_operator);
}

#[test]
fn four_ranks_share_one_gpu_and_know_it() {
    Job { ranks_per_gpu: 4, ..Job::processes(4) }.run(|this| {
        assert_eq!(this.comm.ranks_on_device(), [0, 1, 2, 3]);
        // Many calls in flight, with nothing between them but the stream's order.
        let mut buffer = this.upload(&[1i64; 700]);
        for _ in 0..20 {
            this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream).unwrap();
        }
        assert_eq!(this.download(&buffer), [4i64.pow(20); 700]);
    });
}

#[test]
fn full_size_buffers_take_several_rounds() {
    let chunk = if ignis_cuda_stand_in::harness::on_gpu() { 2 << 20 } else { 16 << 10 };
    Job { tuning: DeviceTuning { chunk, ..SMALL }, ..Job::processes(2) }
        .run(|this| Case::sum(Collective::AllReduce, DataType::F32, 9 * chunk + 1).check(this));
}

#[test]
fn half_precision_accumulates_in_f32() {
    half_precision(Job::processes(4));
}

fn half_precision(job: Job) {
    job.run(|this| {
        // Rounding after any addition, or within a peer group of two, would give 256.
        let mut sum = this.upload(&[bf16::from_f32([256.0, 1.0, 0.5, 0.25][this.rank])]);
        let mut average = this.upload(&[f16::from_f32(60000.0)]);
        this.comm.all_reduce(&mut sum, Op::Sum, &this.stream).unwrap();
        this.comm.all_reduce(&mut average, Op::Avg, &this.stream).unwrap();
        assert_eq!((this.download(&sum)[0].to_f32(), this.download(&average)[0].to_f32()), (258.0, 60000.0));
    });
}

#[test]
fn slices_raw_pointers_and_read_only_memory_are_buffers() {
    Job::processes(2).run(|this| {
        let (device, own) = (this.comm.device(), this.rank as u32 + 1);
        let mut input = DeviceBuffer::allocate(&this.stream, 2, Allocation::Shareable).unwrap();
        input.write(&this.stream, &[own, 10 * own], 0).unwrap();
        let input = input.export().unwrap().import_read_only::<u32>(device).unwrap();
        let mut output = this.upload(&[0u32; 6]);
        assert!(DeviceSlice::new(&mut output, 2..=6).is_err());
        this.comm
            .all_gather((&input, &mut DeviceSlice::new(&mut output, 1..5).unwrap()), &this.stream)
            .unwrap();
        // SAFETY: `output` outlives the calls.
        let mut last = unsafe { DeviceSlice::<u32>::from_raw(output.device_ptr() + 20, 1) };
        match this.rank {
            0 => this.comm.send(&this.upload(&[7u32]), 1, &this.stream),
            _ => this.comm.receive(&mut last, 0, &this.stream),
        }
        .unwrap();
        assert_eq!(this.download(&output), [0, 1, 10, 2, 20, 7 * this.rank as u32]);
    });
}

#[test]
fn a_factor_is_read_from_the_gpu_when_the_stream_gets_there() {
    Job::processes(2).run(|this| {
        let (values, two) = (this.upload(&[3.0f32; 5]), this.upload(&[2.0f32]));
        let mut factor = this.upload(&[0.0f32]);
        let gate = crate::job::hold_up(&this.stream);
        factor.copy_from(&this.stream, &two, 0).unwrap();
        let regions = Regions::InPlace(Region::new(values.device_ptr() as _, 20));
        let work = Work::ScaledByDevice(
            Call::new(Collective::AllReduce, DataType::F32, regions),
            factor.device_ptr(),
        );
        // SAFETY: the buffers outlive the call.
        unsafe { this.comm.dynamic().queue_on_stream(work, &this.stream).unwrap() };
        gate.open();
        assert_eq!(this.download(&values), [12.0; 5]);
    });
}

#[test]
fn booleans_have_their_own_identity_and_locations_are_refused() {
    Job::processes(2).run(|this| {
        let bytes = this.upload(&[0u8; 16]);
        let queue = |collective, element| {
            let regions = Regions::InPlace(Region::new(bytes.device_ptr() as _, 16));
            let work = Work::Collective(Call { op: Op::Min, ..Call::new(collective, element, regions) });
            // SAFETY: the buffer outlives the call.
            unsafe { this.comm.dynamic().queue_on_stream(work, &this.stream) }
        };
        let error = queue(Collective::AllReduce, ElementType::located(DataType::F32).unwrap()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("not GPU memory"));
        queue(Collective::ExclusiveScan, ElementType::BOOL).unwrap();
        this.comm.synchronize().unwrap();
        assert_eq!(this.download(&bytes), [u8::from(this.rank == 0); 16]);
    });
}

#[test]
fn compression_is_refused() {
    Job::processes(2).run(|this| {
        let values = this.upload(&[3.0f32; 5]);
        let regions = Regions::InPlace(Region::new(values.device_ptr() as _, 20));
        let call = Call::new(Collective::AllReduce, DataType::F32, regions);
        let work = Work::Collective(Call { compression: Some(ignis::Compression::Int8), ..call });
        // SAFETY: the buffer outlives the call.
        let error = unsafe { this.comm.dynamic().queue_on_stream(work, &this.stream).unwrap_err() };
        assert!(
            error.kind() == ignis::ErrorKind::InvalidArgument && error.to_string().contains("not GPU memory")
        );
        Case::sum(Collective::AllReduce, DataType::F32, 5).check(this);
    });
}

mod stand_in {
    use super::*;

    #[test]
    fn threads_use_peer_access() {
        Job { processes: &[&[0, 1, 2]], ..Job::processes(1) }.run(|this| {
            assert_paths(this, |_| DevicePath::PeerAccess);
            every_call(this);
        });
    }

    #[test]
    fn without_vmm_threads_use_peer_access_and_processes_legacy_ipc() {
        Job { processes: &[&[0, 1], &[2]], ..Job::processes(1) }.on("no-vmm").run(|this| {
            assert_paths(this, |peer| {
                if peer / 2 == this.rank / 2 { DevicePath::PeerAccess } else { DevicePath::LegacyIpc }
            });
            every_call(this);
        });
    }

    #[test]
    fn memory_imported_from_another_gpu_is_a_buffer() {
        Job::processes(1).run(|this| {
            let other = Stream::new(gpu(1)).unwrap();
            let mut foreign = DeviceBuffer::allocate(&other, 1, Allocation::Shareable).unwrap();
            foreign.write(&other, &[9u8], 0).unwrap();
            let input = foreign.export().unwrap().import_read_only::<u8>(this.comm.device()).unwrap();
            let mut output = this.upload(&[0u8]);
            this.comm.all_reduce((&input, &mut output), Op::Sum, &this.stream).unwrap();
            assert_eq!(this.download(&output), [9]);
        });
    }

    fn stages(job: Job) {
        job.run(|this| {
            assert_paths(this, |_| DevicePath::Staging);
            Case::sum(Collective::AllReduce, DataType::F32, 4096).check(this);
        });
    }

    #[test]
    fn two_ranks_without_peer_access_stage() {
        stages(Job::processes(2).on("no-peer-access"));
    }

    #[test]
    fn three_ranks_without_peer_access_stage() {
        stages(Job { processes: &[&[0, 1, 2]], ..Job::processes(1) }.on("no-peer-access"));
    }

    #[test]
    fn four_ranks_without_peer_access_stage() {
        stages(Job::processes(4).on("no-peer-access no-vmm"));
    }

    #[test]
    fn ranks_with_no_way_to_share_stage() {
        stages(Job::processes(2).on("no-vmm no-ipc"));
    }

    #[test]
    fn peer_groups_of_unequal_size_mix_windows_and_staging() {
        Job::processes(3).on("peer-group=2").run(|this| {
            assert_paths(
                this,
                |peer| if peer / 2 == this.rank / 2 { DevicePath::Vmm } else { DevicePath::Staging },
            );
            every_call(this);
            every_type_and_operator(this);
        });
    }

    /// Ranks 0 and 1, and ranks 2 and 3, share memory by VMM. The two pairs meet by staging onto RDMA.
    fn vmm_staging_and_rdma(settings: &'static [(&'static str, &'static str)]) {
        let tuning = DeviceTuning { as_several_hosts: true, ..SMALL };
        Job { tuning, ..Job::processes(4).on("peer-group=2").with(settings) }.run(|this| {
            assert_paths(
                this,
                |peer| if peer / 2 == this.rank / 2 { DevicePath::Vmm } else { DevicePath::Staging },
            );
            assert_eq!(this.comm.link_kind(this.rank ^ 2), Some(LinkKind::Rdma));
            let values =
                |scale: usize| -> Vec<f32> { (0..5 * CHUNK).map(|index| (index * scale) as f32).collect() };
            let mut buffer = this.upload(&values(this.rank + 1));
            this.comm.all_reduce(&mut buffer, Op::Sum, &this.stream).unwrap();
            assert!(this.download(&buffer) == values(10));
            messages(this);
        });
    }

    #[test]
    fn one_all_reduce_uses_vmm_staging_and_soft_rdma() {
        vmm_staging_and_rdma(&[("IGNIS_TRANSPORT", "rdma"), ("IGNIS_RDMA_PROVIDER", "soft")]);
    }

    #[cfg(windows)]
    #[test]
    #[ignore = "needs a NetworkDirect provider"]
    fn one_all_reduce_uses_win32_vmm_staging_and_networkdirect() {
        vmm_staging_and_rdma(&[("IGNIS_TRANSPORT", "rdma"), ("IGNIS_RDMA_PROVIDER", "networkdirect")]);
    }

    #[test]
    fn partial_sums_cross_between_peer_groups_as_f32() {
        let tuning = DeviceTuning { as_several_hosts: true, ..SMALL };
        half_precision(Job { tuning, ..Job::processes(4).on("peer-group=2") });
    }

    /// These operators give the same bits in any order.
    #[test]
    fn rounds_between_hosts_overlap_without_mixing() {
        let tuning = DeviceTuning { as_several_hosts: true, ..SMALL };
        Job { tuning, ..Job::processes(3).on("peer-group=2") }.run(|this| {
            assert_eq!(this.comm.waiting(), Waiting::Host);
            for count in [0, 1, CHUNK / 8 + 1, 3 * CHUNK / 8, 2 * CHUNK + 5, 7 * CHUNK] {
                let case = Case::sum(Collective::AllReduce, DataType::I32, count);
                case.check(this);
                Case { in_place: true, scaled: true, skew: 1, ..case }.check(this);
                Case { op: Op::Max, data_type: DataType::F8E5M2, ..case }.check(this);
                messages(this);
            }
        });
    }

    #[test]
    fn a_path_asked_for_by_name_fails_instead_of_falling_back() {
        Job::processes(2).on("no-peer-access").with(&[("IGNIS_CUDA_PATH", "vmm")]).run_on_hosts(
            |mut host| {
                let device = gpu(host.rank());
                let error = host.for_device_tuned(device, SMALL).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidSetting, "{error}");
                assert!(error.to_string().contains("IGNIS_CUDA_PATH=vmm cannot join"), "{error}");
                host.barrier().unwrap();
            },
        );
    }
}
