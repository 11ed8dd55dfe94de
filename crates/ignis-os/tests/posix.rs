//! What the POSIX back end must do by itself, where Linux has the kernel do it.
#![cfg(posix)]

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use ignis_os::job::{self, Tree};
use ignis_os::local::{self, Listener};
use ignis_os::process::{Fingerprint, Process};
use ignis_os::segment;
use ignis_os::socket::Socket;
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

const IS_CHILD: &str = "IGNIS_TEST_IS_CHILD";

fn name(word: &str) -> String {
    format!("ignis-test-{word}-{}", std::process::id())
}

fn file(name: &str) -> PathBuf {
    format!("/tmp/ignis-{}/{name}", geteuid().as_raw()).into()
}

/// This program again, to run one test alone.
fn child(test: &str, argument: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--include-ignored", "--nocapture"]).env(IS_CHILD, argument);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// Whether the caller should do its work. If not, a child has done it.
fn is_alone(test: &str) -> bool {
    let is_child = std::env::var_os(IS_CHILD).is_some();
    if !is_child {
        let output = child(test, "").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
    is_child
}

#[test]
#[ignore = "a program that other tests start"]
fn holds_a_name() {
    let Ok(name) = std::env::var(IS_CHILD) else { return };
    let _listener = Listener::bind(&name).unwrap();
    println!("holding");
    let _ = io::stdin().read_line(&mut String::new());
    std::process::exit(0);
}

fn await_holding(output: impl io::Read) {
    assert!(BufReader::new(output).lines().any(|line| line.unwrap().ends_with("holding")));
}

fn holder(name: &str) -> Child {
    let mut child = child("holds_a_name", name).spawn().unwrap();
    await_holding(child.stdout.as_mut().unwrap());
    child
}

#[test]
fn a_killed_holder_s_name_is_free_at_once() {
    let name = name("killed");
    let mut holder = holder(&name);
    assert_eq!(Listener::bind(&name).unwrap_err().kind(), ErrorKind::AddrInUse);
    holder.kill().and_then(|()| holder.wait()).unwrap();
    assert_eq!(local::connect(&name).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    drop(Listener::bind(&name).unwrap());
    assert!(!file(&name).exists());
}

#[test]
fn an_exit_removes_its_own_files_and_those_of_killed_processes() {
    let names = ["victim", "survivor"].map(name);
    let [mut victim, mut survivor] = names.each_ref().map(|name| holder(name));
    assert!(names.iter().all(|name| file(name).exists()));
    victim.kill().and_then(|()| victim.wait()).unwrap();
    // Waiting closes its input.
    assert!(survivor.wait().unwrap().success());
    assert!(!names.iter().any(|name| file(name).exists()));
}

#[test]
fn a_launcher_removes_the_files_of_a_command_that_it_has_killed() {
    let name = name("launched");
    let (tree, (mut output, _)) = Tree::spawn(child("holds_a_name", &name)).unwrap();
    await_holding(output.as_mut().unwrap());
    tree.kill();
    assert_eq!(job::exit_code(tree.finish().unwrap()), 137);
    assert!(!file(&name).exists());
}

#[test]
fn the_longest_name_fits_in_a_socket_address_of_macos() {
    let name = format!("{:x<64}", name("long"));
    let _listener = Listener::bind(&name).unwrap();
    local::connect(&name).unwrap();
    assert!(file(&name).exists() && file(&name).as_os_str().len() < 104);
}

#[test]
fn a_full_backlog_is_not_a_refusal() {
    let name = name("backlog");
    let _listener = Listener::bind(&name).unwrap();
    // A connection stays in the backlog after it has been closed.
    let error = (0..100_000).find_map(|_| local::connect(&name).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_segment_has_no_name_and_no_started_program_gets_it() {
    let name = name("handles");
    let listener = Listener::bind(&name).unwrap();
    let (near, far) = (local::connect(&name).unwrap().0, listener.socket().accept().unwrap().unwrap());
    let (handle, _mapping) = segment::create(1).unwrap();
    assert_eq!(rustix::fs::fstat(&handle).unwrap().st_nlink, 0);
    local::send_handles(&near, &local::peer(&near, 0).unwrap(), [0; 2], &[&handle]).unwrap();
    let received = local::receive_handles(&far).unwrap().unwrap().handles.remove(0);
    assert!([handle, received].iter().all(|it| fcntl_getfd(it).unwrap().contains(FdFlags::CLOEXEC)));
}

#[test]
fn any_number_of_rings_end_one_sleep() {
    let doorbell = Doorbell::new().unwrap();
    (0..20_000).for_each(|_| doorbell.ring());
    assert!(doorbell.sleep(&mut [], Duration::from_secs(60)));
    let (begun, limit) = (Instant::now(), Duration::from_micros(300));
    assert!(!doorbell.sleep(&mut [], limit));
    assert!(begun.elapsed() >= limit);
}

#[test]
fn ringing_for_a_sleeper_that_has_gone_raises_no_signal() {
    if is_alone("ringing_for_a_sleeper_that_has_gone_raises_no_signal") {
        // SAFETY: this installs no handler. A C program starts so.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let handle = Doorbell::new().unwrap().handle().try_clone().unwrap();
        Doorbell::from_handle(handle).ring();
    }
}

#[test]
fn a_soft_limit_of_256_descriptors_is_raised() {
    if is_alone("a_soft_limit_of_256_descriptors_is_raised") {
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) }).unwrap();
        (0..200).map(|_| Doorbell::new()).collect::<io::Result<Vec<_>>>().unwrap();
    }
}

#[test]
fn a_port_is_taken_if_a_listener_has_it_on_an_overlapping_address() {
    for (first, second) in [([0; 4], [127, 0, 0, 1]), ([127, 0, 0, 1], [0; 4])] {
        let holder = Socket::listen((first, 0).into()).unwrap();
        let refusal = Socket::listen((second, holder.local_address().unwrap().port()).into());
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::AddrInUse);
    }
}

#[test]
fn what_the_system_lacks_is_refused_with_a_reason() {
    let fingerprint = Fingerprint { address: 0, value: 0 };
    let read = Process::open(std::process::id()).unwrap().read(0, &mut [], fingerprint);
    for refusal in [read, job::bind_to_processor(0)].map(Result::unwrap_err) {
        assert!(refusal.kind() == ErrorKind::Unsupported && refusal.to_string().starts_with("this system"));
    }
    assert!(ignis_os::limits::describe(&segment::create(1 << 50).unwrap_err()).contains("use less"));
}
