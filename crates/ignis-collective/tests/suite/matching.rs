//! Probes, receives that learn the length or the tag, and many messages at once.

use std::time::Duration;

use ignis::{Communicator, ErrorKind, InFlight, Source, Tag, wait_any};

use crate::support::{TIME_LIMIT, assert_error, builders, on_ranks, run_each};

const COUNTS: [usize; 5] = [0, 3, 8192, 8193, 100_000];

fn message(mark: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| (index << 8 | mark) as u32).collect()
}

#[test]
fn every_kind_of_receive_reports_the_source_the_tag_and_the_count() {
    on_ranks(&[2], |comm| {
        for (count, way) in COUNTS.into_iter().flat_map(|count| (0..5).map(move |way| (count, way))) {
            let (sent, tag) = (message(way, count), u32::MAX - way as u32);
            if comm.rank() == 1 {
                comm.send(&sent, 0, tag).unwrap();
                continue;
            }
            let mut room = vec![7u32; 100_001];
            let received = match way {
                0 => comm.receive_up_to(&mut room, 1, tag).unwrap(),
                1 => comm.group().receive_up_to(&mut room, Source::Any, Tag::Any).run().unwrap()[0],
                2 => {
                    let found = comm.probe(Source::Any, Tag::Any).unwrap();
                    assert_eq!(comm.try_probe(1, tag).unwrap(), Some(found));
                    assert_eq!(
                        comm.receive(&mut room[..found.count], found.source, found.tag).unwrap(),
                        found
                    );
                    found
                }
                3 => {
                    let (back, received) =
                        comm.start_receive_up_to(room, 1, Tag::Any).unwrap().wait().unwrap();
                    room = back;
                    received
                }
                _ => {
                    let (all, received) = comm.receive_vec(Source::Any, tag).unwrap();
                    room[..all.len()].copy_from_slice(&all);
                    received
                }
            };
            assert_eq!(
                (received.source, received.tag, received.count, received.bytes),
                (1, tag, count, 4 * count)
            );
            assert!(room[..count] == sent && room[count..].iter().all(|&it| it == 7), "{count}, way {way}");
        }
    });
}

#[test]
fn a_message_that_does_not_fit_stays_for_another_receive() {
    on_ranks(&[2], |comm| {
        for count in [3, 100_000] {
            if comm.rank() == 1 {
                comm.send(&message(1, count), 0, 4).unwrap();
                continue;
            }
            let mut room = [7u32; 2];
            let error = comm.receive_up_to(&mut room, 1, 4).unwrap_err();
            assert_error(
                &error,
                ErrorKind::Mismatch,
                &[&format!("sends {count} "), "up to 2 of u32", "still there"],
            );
            assert_error(
                &comm.receive_vec::<f32>(1, 4).unwrap_err(),
                ErrorKind::Mismatch,
                &["type", "still there"],
            );
            assert_eq!(room, [7; 2]);
            assert!(comm.receive_vec::<u32>(1, 4).unwrap().0 == message(1, count));
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_probe_that_finds_nothing_leaves_the_communicator_usable() {
    on_ranks(&[2], |comm| {
        let peer = 1 - comm.rank();
        assert_eq!(comm.try_probe(Source::Any, Tag::Any).unwrap(), None);
        assert_eq!(comm.try_probe(2, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
        comm.set_timeout(Duration::from_millis(20));
        let words = format!("probe(from rank {peer}, any tag)");
        assert_error(&comm.probe(peer, Tag::Any).unwrap_err(), ErrorKind::Timeout, &[&words]);
        comm.set_timeout(TIME_LIMIT);
        comm.barrier().unwrap();
        comm.send(&[1u8], peer, 9).unwrap();
        while comm.try_probe(Source::Any, 9).unwrap().is_none() {
            std::thread::yield_now();
        }
    });
}

/// MPI's rule, on one rank that sends to itself, beside a model that searches two lists.
#[test]
fn messages_and_receives_pair_up_oldest_first() {
    for seed in 0..40 {
        let (mut rng, comm) = (fastrand::Rng::with_seed(seed), Communicator::local(1).unwrap().remove(0));
        let (mut unmatched, mut waiting) =
            (Vec::<(u32, usize)>::new(), Vec::<(Tag, ignis::Receiving<u32>)>::new());
        let (mut sends, mut pairs) = (Vec::new(), Vec::new());
        let takes = |wanted: Tag, tag| wanted == Tag::Any || wanted == Tag::Value(tag);
        for mark in 0..60 {
            let tag = rng.u32(..3);
            if rng.bool() {
                sends.push(comm.start_send(vec![mark as u32; [1, 9000][rng.usize(..2)]], 0, tag).unwrap());
                match waiting.iter().position(|(wanted, _)| takes(*wanted, tag)) {
                    Some(index) => pairs.push((waiting.remove(index).1, mark)),
                    None => unmatched.push((tag, mark)),
                }
                continue;
            }
            let wanted = if rng.bool() { Tag::Any } else { tag.into() };
            let receiving = comm.receive_async(if rng.bool() { Source::Any } else { 0.into() }, wanted);
            match unmatched.iter().position(|&(tag, _)| takes(wanted, tag)) {
                Some(index) => pairs.push((receiving, unmatched.remove(index).1)),
                None => waiting.push((wanted, receiving)),
            }
        }
        for (receiving, mark) in pairs {
            assert_eq!(receiving.wait().unwrap().0[0], mark as u32, "seed {seed}");
        }
        assert!(waiting.iter().all(|(_, receiving)| !receiving.is_done()), "seed {seed}");
        comm.close().unwrap();
    }
}

#[test]
fn a_flood_on_one_tag_holds_up_no_other_tag_and_is_not_all_kept() {
    const FLOOD: usize = 1000;
    on_ranks(&[2], |comm| {
        let block = |index: usize| vec![index as u16; 16 << 10];
        if comm.rank() == 0 {
            let sends = Vec::from_iter((0..FLOOD).map(|index| comm.start_send(block(index), 1, 1).unwrap()));
            // The first of these must end with no receive, as it would without the flood.
            [4, 2].into_iter().for_each(|tag| comm.send(&block(0), 1, tag).unwrap());
            let kept = sends.iter().filter(|send| send.is_done()).count() * (32 << 10);
            assert!((7 << 20..=24 << 20).contains(&kept), "the receiver keeps {kept} bytes");
            comm.barrier().unwrap();
            // The receiver makes room, and then waits elsewhere. The sends that fit must end without their receives.
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            comm.barrier().unwrap();
        } else {
            [2, 4].into_iter().for_each(|tag| drop(comm.receive_vec::<u16>(0, tag).unwrap()));
            comm.barrier().unwrap();
            let take = |comm: &Communicator, index| {
                assert!(comm.receive_vec::<u16>(0, 1).unwrap().0 == block(index))
            };
            (0..FLOOD - 100).for_each(|index| take(comm, index));
            let reads_on = comm.receive_async::<u8>(0, 3);
            comm.barrier().unwrap();
            drop(reads_on);
            (FLOOD - 100..FLOOD).for_each(|index| take(comm, index));
        }
    });
}

#[test]
fn small_sends_never_come_to_need_their_receives() {
    // Many windows' worth, from a rank that has no receive of its own to read the credits with.
    on_ranks(&[2], |comm| {
        let mut block = vec![0u8; 32 << 10];
        for _ in 0..8 {
            let (is_sender, reads_on) =
                (comm.rank() == 0, (comm.rank() == 1).then(|| comm.receive_async::<u8>(0, 3)));
            (0..128).filter(|_| is_sender).for_each(|_| comm.send(&block, 1, 0).unwrap());
            comm.barrier().unwrap();
            drop(reads_on);
            (0..128).filter(|_| !is_sender).for_each(|_| _ = comm.receive(&mut block, 0, 0).unwrap());
            comm.barrier().unwrap();
        }
    });
}

#[test]
fn small_sends_end_while_their_receiver_waits_for_something_else() {
    on_ranks(&[3], |comm| {
        for in_a_barrier in [true, false] {
            (0..500).filter(|_| comm.rank() == 0).for_each(|index| comm.send(&[index], 1, 0).unwrap());
            match (in_a_barrier, comm.rank()) {
                (true, _) => comm.barrier().unwrap(),
                (false, 0) => comm.send(&[0u8], 2, 1).unwrap(),
                (false, 2) => comm.receive(&mut [0u8], 0, 1).and_then(|_| comm.send(&[0u8], 1, 1)).unwrap(),
                (false, _) => _ = comm.receive(&mut [0u8], 2, 1).unwrap(),
            }
            assert!(
                comm.rank() != 1 || (0..500).all(|index| comm.receive_vec::<i32>(0, 0).unwrap().0 == [index])
            );
        }
    });
}

#[test]
fn a_timeout_that_only_polls_does_not_cut_a_message_short() {
    on_ranks(&[2], |comm| {
        if comm.rank() == 0 {
            return comm.send(&vec![1u8; 4 << 20], 1, 0).unwrap();
        }
        comm.probe(0, 0).unwrap();
        comm.set_timeout(Duration::from_nanos(1));
        assert_eq!(comm.receive_vec::<u8>(0, 0).unwrap().1.count, 4 << 20);
        comm.set_timeout(TIME_LIMIT);
    });
}

#[test]
fn the_messages_of_a_rank_that_has_closed_arrive_although_it_takes_no_more_credit() {
    for builder in builders() {
        let [sender, receiver] = builder.local(2).unwrap().try_into().unwrap();
        let reads_on = receiver.receive_async::<u8>(0, 1);
        (0..100).for_each(|index| sender.send(&vec![index as u8; 32 << 10], 1, 0).unwrap());
        drop(reads_on);
        sender.close().unwrap();
        for index in 0..100 {
            assert!(receiver.receive_vec::<u8>(0, 0).unwrap().0 == [index; 32 << 10]);
        }
        receiver.close().unwrap();
    }
}

/// A search of either list would take hours here.
#[test]
fn a_hundred_thousand_pending_messages_match_in_any_order() {
    let count = if std::env::var_os("IGNIS_TEST_FEW_RANKS").is_some() { 5000 } else { 100_000 };
    run_each(&mut builders()[0].local(2).unwrap(), |comm| {
        let mut tags = Vec::from_iter(0..count);
        fastrand::Rng::with_seed(comm.rank() as u64).shuffle(&mut tags);
        // The receives with even tags wait for their messages, and the odd messages wait for their receives.
        if comm.rank() == 0 {
            comm.barrier().unwrap();
            let sends = tags.chunks(1).fold(comm.group(), |group, tag| group.send(tag, 1, tag[0]));
            sends.run().unwrap();
        } else {
            let (even, odd): (Vec<u32>, Vec<u32>) = tags.iter().partition(|&&tag| tag % 2 == 0);
            let early =
                Vec::from_iter(even.iter().map(|&tag| comm.start_receive(vec![0u32], 0, tag).unwrap()));
            comm.barrier().unwrap();
            assert!(early.into_iter().map(|receive| receive.wait().unwrap().0[0]).eq(even));
            assert!(odd.iter().all(|&tag| comm.receive_vec::<u32>(Source::Any, tag).unwrap().0 == [tag]));
        }
    });
}

#[test]
fn many_receives_time_out_together_and_spare_the_others() {
    let mut comm = Communicator::local(1).unwrap().remove(0);
    let patient = Vec::from_iter((0..200).map(|tag| comm.receive_async::<u8>(0, tag)));
    comm.set_timeout(Duration::from_millis(20));
    let hasty = Vec::from_iter((0..2000).map(|tag| comm.receive_async::<u8>(0, tag)));
    assert!(hasty.into_iter().all(|receive| receive.wait().unwrap_err().kind() == ErrorKind::Timeout));
    assert!(patient.iter().all(|receive| !receive.is_done()));
    comm.barrier().unwrap();
}

#[test]
fn wait_any_returns_each_call_as_it_ends() {
    on_ranks(&[2], |comm| {
        let other = comm.split(0, 0).unwrap().unwrap();
        for uses_both in [false, true] {
            let of = |tag: u32| if uses_both && tag % 2 == 1 { &other } else { &*comm };
            let mut receives = Vec::from_iter(
                (0..4).filter(|_| comm.rank() == 0).map(|tag| of(tag).receive_async::<u8>(1, tag)),
            );
            for tag in [2, 1, 3, 0] {
                if comm.rank() == 0 {
                    comm.send(&[0u8], 1, 9).unwrap();
                    let index = wait_any(&receives).unwrap();
                    assert_eq!(receives.swap_remove(index).wait().unwrap().1.tag, tag);
                } else {
                    comm.receive(&mut [0u8], 0, 9).unwrap();
                    of(tag).send(&[1u8], 0, tag).unwrap();
                }
            }
            assert_eq!(wait_any(&receives), None);
        }
        let (never, barrier) = (comm.receive_async::<u8>(Source::Any, 8), comm.start_barrier().unwrap());
        assert_eq!(wait_any(&[&never as &dyn InFlight, &barrier]), Some(1));
    });
}
