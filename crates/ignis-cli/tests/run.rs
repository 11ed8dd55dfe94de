//! `ignis run`. The ignored tests are the programs that the others launch.

mod support;

use std::fs::{File, TryLockError};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio, exit};
use std::time::{Duration, Instant};
use std::{env, thread};

use ignis::{Communicator, Op};
use support::{ends_with, ignis, launch, only};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// `None` unless a test launched this process.
fn rank() -> Option<usize> {
    env::var("RANK").ok()?.parse().ok()
}

#[test]
#[ignore = "a program that another test launches"]
fn introduces_itself() {
    let Some(rank) = rank() else { return };
    let (mut comm, mut total) = (Communicator::from_env().unwrap(), [rank as u32]);
    comm.all_reduce(&mut total, Op::Sum).unwrap();
    let [local, size, local_size, address, port, job, token] = [
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "IGNIS_JOB",
        "IGNIS_TOKEN",
    ]
    .map(|name| env::var(name).unwrap());
    let input = std::io::read_to_string(std::io::stdin()).unwrap();
    let last = env::args().next_back().unwrap();
    println!(
        "{local} of {size} and {local_size} at {address}, total {}, read {input:?}, given {last}",
        total[0]
    );
    eprint!("job {job} {token} {}", port.parse::<u16>().unwrap());
}

#[test]
fn ranks_get_their_places_and_their_output_is_prefixed() {
    let text = r#"a "b" $HOME %PATH% ;*\"#;
    let mut jobs = Vec::new();
    for _ in 0..2 {
        let mut command = launch("-n 3", "introduces_itself");
        command.arg(text).env("IGNIS_TOKEN", "inherited").stdin(Stdio::piped());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"typed").unwrap();
        let ran = support::Ran::from(child.wait_with_output().unwrap());
        assert_eq!(ran.code, Some(0), "{ran:?}");
        for (rank, input) in ["typed", "", ""].into_iter().enumerate() {
            let line =
                format!("[{rank}] {rank} of 3 and 3 at 127.0.0.1, total 3, read {input:?}, given {text}");
            assert!(ran.out.lines().any(|found| found == line), "{ran:?}");
        }
        let said: Vec<_> =
            ran.errors.lines().filter_map(|line| line.split_once("] job ")).map(|it| it.1).collect();
        assert_eq!(said, [said[0]; 3]);
        jobs.push(said[0].split(' ').map(String::from).collect::<Vec<_>>());
    }
    assert!(jobs[0][0] != jobs[1][0] && jobs[0][1] != jobs[1][1], "{jobs:?}");
}

#[test]
#[ignore = "a program that another test launches"]
fn loses_rank_1() {
    let Some(rank) = rank() else { return };
    let mut comm = Communicator::from_env().unwrap();
    // A slow survivor is still in this barrier when rank 1 dies.
    let first = comm.barrier();
    if rank == 1 {
        exit(7);
    }
    eprintln!("{}", first.and_then(|()| comm.barrier()).unwrap_err());
    thread::sleep(Duration::from_secs(env::var("LINGER").unwrap().parse().unwrap()));
    println!("outlived it");
}

#[test]
fn the_first_failure_is_passed_on_after_the_others_have_reported() {
    let ran = ends_with(7, launch("-n 3", "loses_rank_1").env("LINGER", TIME_LIMIT.as_secs().to_string()));
    for start in ["[0] ", "[2] ", "ignis: "] {
        assert!(ran.errors.lines().any(|line| line.starts_with(start) && line.contains("rank 1")), "{ran:?}");
    }
    assert!(!ran.out.contains("outlived it"));
}

#[test]
fn keep_going_lets_survivors_finish() {
    let ran = ends_with(0, launch("-n 3 --keep-going", "loses_rank_1").env("LINGER", "4"));
    assert_eq!(ran.out.matches("outlived it").count(), 2);
    assert!(ran.errors.contains("ignis: rank 1 failed"));
    ends_with(2, ignis("run -n 2 --keep-going").args([env!("CARGO_BIN_EXE_ignis"), "--nonsense"]));
}

#[test]
fn bad_command_lines_are_explained() {
    assert!(ends_with(127, &mut ignis("run -n 2 no-such-program")).errors.contains("no-such-program"));
    for ranks in ["0", "1000000", "two"] {
        assert!(ends_with(2, &mut ignis(&format!("run -n {ranks} x"))).errors.contains("from 1 to 1024"));
    }
    ends_with(2, &mut ignis("run -n 2"));
}

/// A rank, its child and its grandchild each lock a file, report to the test, and wait to be dismissed.
#[test]
#[ignore = "a program that another test launches"]
fn breeds() {
    let Ok(address) = env::var("WITNESS") else { return };
    let depth: u8 = env::var("DEPTH").map_or(0, |depth| depth.parse().unwrap());
    if depth < 2 {
        let mut child = Command::new(env::current_exe().unwrap());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut child, 0);
        std::mem::forget(child.args(only("breeds")).env("DEPTH", (depth + 1).to_string()).spawn().unwrap());
    }
    let (mut witness, rank) = (TcpStream::connect(address).unwrap(), rank().unwrap() as u8);
    let lock = File::create(lock_path(witness.peer_addr().unwrap(), rank, depth)).unwrap();
    lock.lock().unwrap();
    witness.write_all(&[rank, depth]).unwrap();
    witness.set_read_timeout(Some(2 * TIME_LIMIT)).unwrap();
    let _ = witness.read(&mut [0]);
}

fn lock_path(witness: SocketAddr, rank: u8, depth: u8) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("breeds-{}-{rank}-{depth}.lock", witness.port()))
}

/// One of the processes that run [`breeds`].
struct Descendant {
    depth: u8,
    connection: TcpStream,
    lock: PathBuf,
}

impl Descendant {
    fn greet(mut connection: TcpStream) -> Self {
        let mut greeting = [0; 2];
        connection.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        connection.read_exact(&mut greeting).unwrap();
        let [rank, depth] = greeting;
        Self { depth, lock: lock_path(connection.local_addr().unwrap(), rank, depth), connection }
    }

    /// The connection cannot show this: Wine never closes a socket whose process is killed inside a send.
    fn is_alive(&self) -> bool {
        match File::open(&self.lock).unwrap().try_lock() {
            Ok(()) => false,
            Err(TryLockError::WouldBlock) => true,
            Err(TryLockError::Error(error)) => panic!("cannot lock {:?}: {error}", self.lock),
        }
    }
}

/// Starts two ranks with their descendants, and checks that none is left after `end`.
fn leaves_nothing(end: impl FnOnce(&mut Child, &mut [Descendant])) -> Option<i32> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = launch("-n 2", "breeds");
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command.env("WITNESS", listener.local_addr().unwrap().to_string()).stdout(Stdio::null());
    let mut launcher = command.spawn().unwrap();
    let (arrived, arrivals) = std::sync::mpsc::channel();
    // The listener stays open, so that no other test gets its port and with it the same lock files.
    let accepting = listener.try_clone().unwrap();
    thread::spawn(move || accepting.incoming().take(6).try_for_each(|stream| arrived.send(stream.unwrap())));
    let mut processes: Vec<_> =
        (0..6).map(|_| Descendant::greet(arrivals.recv_timeout(TIME_LIMIT).unwrap())).collect();
    assert!(processes.iter().all(Descendant::is_alive));
    end(&mut launcher, &mut processes);
    let deadline = Instant::now() + TIME_LIMIT;
    for process in &processes {
        while process.is_alive() {
            assert!(Instant::now() < deadline, "a process at depth {} is still alive", process.depth);
            thread::sleep(Duration::from_millis(10));
        }
        std::fs::remove_file(&process.lock).unwrap();
    }
    launcher.wait().unwrap().code()
}

#[test]
fn nothing_outlives_its_rank() {
    let dismiss_ranks = |_: &mut Child, processes: &mut [Descendant]| {
        for rank in processes.iter_mut().filter(|process| process.depth == 0) {
            rank.connection.write_all(&[0]).unwrap();
        }
    };
    assert_eq!(leaves_nothing(dismiss_ranks), Some(0));
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    assert_ne!(leaves_nothing(|launcher, _| launcher.kill().unwrap()), Some(0));
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::CommandExt;

    use rustix::process::{Pid, Signal, kill_process, kill_process_group};

    use super::*;

    #[test]
    fn nothing_outlives_a_request_to_stop() {
        let code =
            leaves_nothing(|launcher, _| kill_process(Pid::from_child(launcher), Signal::TERM).unwrap());
        assert_eq!(code, Some(143));
    }

    #[test]
    fn nothing_outlives_a_kill_of_the_process_group() {
        let code = leaves_nothing(|launcher, _| {
            kill_process_group(Pid::from_child(launcher), Signal::KILL).unwrap()
        });
        assert_eq!(code, None);
    }

    #[test]
    fn an_interrupt_reaches_the_ranks_before_they_are_killed() {
        let script =
            r#"trap "echo interrupted; exit" INT; echo ready; for _ in $(seq 1200); do sleep 0.1; done"#;
        let mut command = ignis("run -n 2 sh -c");
        // A job that a shell has put in the background starts with the signal ignored.
        // SAFETY: `signal` may be called between a fork and an exec, and this installs no handler.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
        let mut launcher = command.arg(script).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.by_ref().take(2).all(|line| line.ends_with("ready")));
        kill_process(Pid::from_child(&launcher), Signal::INT).unwrap();
        assert_eq!(lines.filter(|line| line.ends_with("interrupted")).count(), 2);
        assert_eq!(launcher.wait().unwrap().code(), Some(130));
    }

    /// A service or a CI job runs in an orphaned process group, where a rank's exit could raise SIGHUP.
    #[test]
    fn a_rank_that_ends_leaves_the_stopped_processes_of_a_service_alone() {
        let script = r#"sleep 120 >&- 2>&- & kill -STOP $!; "$0" run -n 2 sleep 0.3; ran=$?
            sleep 0.1; kill -KILL $!; wait $!; echo "$ran $?""#;
        let mut service = Command::new("sh");
        service.args(["-c", script]).arg(ignis("run").get_program());
        // SAFETY: `setsid` may be called between a fork and an exec.
        unsafe { service.pre_exec(|| Ok(_ = rustix::process::setsid()?)) };
        assert_eq!(ends_with(0, &mut service).out.trim(), "0 137");
    }

    #[test]
    fn a_rank_does_not_outlive_its_keeper() {
        let ran = ends_with(137, ignis("run -n 1 sh -c").arg("kill -KILL $PPID; sleep 1; echo survived"));
        assert_eq!(ran.out, "");
    }

    #[test]
    fn a_rank_that_a_signal_ends_is_reported_as_a_shell_would() {
        let ran = ends_with(137, ignis("run -n 1 sh -c").arg("kill -KILL $$"));
        assert!(ran.errors.contains("SIGKILL"), "{ran:?}");
    }

    #[test]
    fn a_rank_that_ignores_the_request_to_stop_is_killed() {
        let script = r#"trap "" TERM; [ "$RANK" = 0 ] && exit 3; sleep 120; echo survived"#;
        assert_eq!(ends_with(3, ignis("run -n 2 sh -c").arg(script)).out, "");
    }
}
