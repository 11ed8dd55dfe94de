//! Runs the collectives' tests again under each value of `IGNIS_ALGORITHM`, in a child process.

use std::collections::BTreeSet;
use std::process::Command;

use ignis::{Communicator, ErrorKind, Op, Transport};

use crate::support::{TIME_LIMIT, assert_error, on_ranks, run_each};

/// Declares a test for each algorithm: a transport on which it applies, and the collectives that it does.
/// Over TCP each rank is a domain of its own.
macro_rules! algorithms {
    ($($name:ident on $transport:ident: $($collective:ident)+;)+) => {
        const NAMES: &[&str] = &[$(stringify!($name)),+];
        mod forced {
            $(#[test]
            fn $name() {
                super::run_under(stringify!($name), stringify!($transport), &[$(stringify!($collective)),+]);
            })+
        }
    };
}

algorithms! {
    bruck on tcp: all_gather;
    chain on tcp: broadcast reduce;
    combining_tree on shm: all_reduce reduce broadcast all_gather barrier;
    direct on shm: all_reduce reduce all_gather reduce_scatter gather scatter all_to_all barrier scan exclusive_scan;
    recursive_doubling on tcp: all_reduce reduce_scatter barrier scan exclusive_scan;
    recursive_halving on tcp: all_reduce reduce_scatter barrier;
    reduce_broadcast on tcp: all_reduce barrier;
    reduce_scatter_gather on shm: all_reduce reduce scan exclusive_scan;
    ring on tcp: all_reduce all_gather reduce_scatter barrier;
    shared_buffer on shm: all_reduce all_gather broadcast;
    tree on tcp: broadcast reduce;
}

/// How the names of the tests of a collective start.
fn tests_of(collective: &str) -> &[&str] {
    match collective {
        "all_reduce" => {
            &["all_reduce", "every_type", "halves", "the_8_bit", "each_rank_may_scale", "shared_buffers"]
        }
        "reduce" => &["all_reduce_and_reduce"],
        "all_gather" | "reduce_scatter" | "gather" | "scatter" => &["gathers_and_scatters"],
        "broadcast" => &["broadcast"],
        "all_to_all" => &["all_to_all"],
        "scan" | "exclusive_scan" => &["scans"],
        "barrier" => &["a_barrier"],
        other => panic!("{other} has no tests"),
    }
}

fn run_under(algorithm: &str, transport: &str, collectives: &[&str]) {
    let mut tests = BTreeSet::from(["algorithms::every_collective_is_right_on_integers".to_owned()]);
    // An emulated machine has no time for the rest.
    if std::env::var_os("IGNIS_TEST_FEW_RANKS").is_none() {
        tests.extend(
            collectives.iter().flat_map(|it| tests_of(it)).map(|test| format!("collectives::{test}")),
        );
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(&tests).arg("--test-threads=1");
    command.envs([
        ("IGNIS_ALGORITHM", algorithm),
        ("IGNIS_TRANSPORT", transport),
        ("IGNIS_LOG", "ignis=trace"),
    ]);
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && tests.iter().all(|test| report.contains(test)), "{tests:?}: {report}");

    // The log names the algorithm of each call that is planned.
    let (log, name) = (String::from_utf8_lossy(&output.stderr), algorithm.replace('_', "-"));
    for &collective in collectives {
        let is_this_call = |call: &str| match collective {
            "barrier" => call.contains(" barrier"),
            _ => call.contains(&format!(" {collective}(")) && call.contains("i64"),
        };
        let plans = log.lines().filter_map(|line| line.split_once(" runs as Plan { algorithm: "));
        let ran = plans.filter(|(call, _)| is_this_call(call)).filter_map(|(_, plan)| plan.split(',').next());
        assert_eq!(
            BTreeSet::from_iter(ran),
            BTreeSet::from([&*name]),
            "the algorithms that ran {collective}"
        );
    }
}

#[test]
fn an_unknown_name_is_refused_with_the_names_that_are_tested_here() {
    let error = Communicator::builder().algorithm("pigeon").local(2).unwrap_err();
    assert_error(&error, ErrorKind::InvalidSetting, &["IGNIS_ALGORITHM", "pigeon"]);
    let listed = error.to_string().replace('-', "_");
    assert_eq!(listed.split_once("one of ").unwrap().1, NAMES.join(", "));
}

/// With up to 8 ranks the tree has only its tops.
#[test]
fn a_combining_tree_of_two_levels_adds_floats_in_rank_order() {
    const RANKS: usize = 13;
    let value = |rank: usize, index: usize| [1e8f32, 1.0, -1e8, 0.3][(rank + index) % 4] * (rank + 1) as f32;
    let builder = Communicator::builder().timeout(TIME_LIMIT).peer_timeout(TIME_LIMIT);
    let builder = builder.transport(Transport::SharedMemory).algorithm("combining-tree");
    run_each(&mut builder.local(RANKS).unwrap(), |comm| {
        let rank = comm.rank();
        for (count, root) in [(1, 0), (1, 0), (5, 6), (300, 12), (5, 6)] {
            let of = |rank| Vec::from_iter((0..count).map(|index| value(rank, index)));
            let sums = Vec::from_iter((0..count).map(|at| (0..RANKS).map(|it| value(it, at)).sum::<f32>()));
            let [mut all, mut reduced, mut copied] = [rank; 3].map(of);
            let mut gathered = vec![0.0; count * RANKS];
            comm.all_reduce(&mut all, Op::Sum).unwrap();
            comm.reduce(&mut reduced, Op::Sum, root).unwrap();
            comm.broadcast(&mut copied, root).unwrap();
            comm.all_gather((&of(rank)[..], &mut gathered[..])).unwrap();
            comm.barrier().unwrap();
            assert_eq!((&all, copied), (&sums, of(root)));
            assert!(rank != root || reduced == sums);
            assert_eq!(gathered, Vec::from_iter((0..RANKS).flat_map(of)));
        }
    });
}

/// On one host, floats are added in rank order, so only integers reach the algorithms that reorder a sum.
#[test]
fn every_collective_is_right_on_integers() {
    let value = |rank: usize, index: usize| ((index as i64 + 1) << (8 * rank)) - 7;
    on_ranks(&[3, 4, 5], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        // This is the largest count that the algorithms for small data take. A pipeline cuts it in fragments.
        let large = (size == 3).then_some((4 << 20) / 8 / size);
        for count in [0, 1, 7, 3_001].into_iter().chain(large) {
            let (root, own) = (count % size, rank * count..(rank + 1) * count);
            let input = Vec::from_iter((0..size * count).map(|index| value(rank, index)));
            let roots = Vec::from_iter((0..size * count).map(|index| value(root, index)));
            let gathered = Vec::from_iter((0..size * count).map(|index| value(index / count, index)));
            let exchanged = Vec::from_iter(
                (0..size * count).map(|index| value(index / count, own.start + index % count)),
            );
            let sums_of = |ranks: usize| {
                Vec::from_iter(
                    (0..size * count).map(|index| (0..ranks).map(|it| value(it, index)).sum::<i64>()),
                )
            };
            let [sums, inclusive, exclusive] = [size, rank + 1, rank].map(sums_of);
            // Makes a call out of place and in place. `$from` and `$into` are parts of the whole buffer.
            macro_rules! check {
                ($call:ident($from:expr, $into:expr $(, $argument:expr)*) gives $expected:ident if $receives:expr) => {
                    let (mut output, mut buffer) = (vec![0i64; size * count], input.clone());
                    comm.$call((&input[$from], &mut output[$into]) $(, $argument)*).unwrap();
                    comm.$call(&mut buffer $(, $argument)*).unwrap();
                    let is_right = output[$into] == $expected[$into] && buffer[$into] == $expected[$into];
                    assert!(is_right || !$receives, "{} of {count} on {size} ranks", stringify!($call));
                };
            }
            check!(all_reduce(.., .., Op::Sum) gives sums if true);
            check!(reduce(.., .., Op::Sum, root) gives sums if rank == root);
            check!(reduce_scatter(.., own.clone(), Op::Sum) gives sums if true);
            check!(scan(.., .., Op::Sum) gives inclusive if true);
            check!(exclusive_scan(.., .., Op::Sum) gives exclusive if true);
            check!(broadcast(.., .., root) gives roots if true);
            check!(scatter(.., own.clone(), root) gives roots if true);
            check!(all_gather(own.clone(), ..) gives gathered if true);
            check!(gather(own.clone(), .., root) gives gathered if rank == root);
            check!(all_to_all(.., ..) gives exchanged if true);
            comm.barrier().unwrap();
        }
    });
}
