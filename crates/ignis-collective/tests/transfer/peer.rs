//! Agents in a process of their own, which a test commands, freezes and kills.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ignis::Result;
use ignis::transfer::{Access, Agent, Path, Piece};

use crate::buffer::{Buffer, pattern};
use crate::job::{Job, Rank, TIME_LIMIT, listen, say};
use crate::setup::{Direction, MINE, Setup, THEIRS};

/// How errors name it.
pub const NAME: &str = "agent \"far\"";

pub fn to_text(ticket: &[u8]) -> String {
    serde_json::to_string(ticket).unwrap()
}

pub fn from_text(text: &str) -> Vec<u8> {
    serde_json::from_str(text).expect(text)
}

fn describe(outcome: Result<Path>) -> String {
    outcome.map_or_else(|error| format!("{:?}: {error}", error.kind()), |path| path.to_string())
}

/// The peer's side. It answers each command with one line.
pub fn obey(setup: Setup) -> Result<()> {
    let (agent, mut served, mut started, mut crowd) =
        (setup.agent("far")?, Vec::new(), VecDeque::new(), Vec::new());
    loop {
        match listen().split(' ').collect::<Vec<_>>()[..] {
            ["serve", size] => {
                let bytes = pattern(THEIRS, size.parse().unwrap());
                served.push(Buffer::new(&agent, setup.owner, &bytes, Access::ReadWrite)?);
                say(to_text(&served[served.len() - 1].ticket()));
            }
            ["exit-after", notes] => {
                return (0..notes.parse().unwrap())
                    .try_for_each(|_: u32| agent.next_notification(TIME_LIMIT).map(drop))
                    .map(|()| {
                        // The process exits with its agent open.
                        std::mem::forget((agent, served));
                    });
            }
            [verb @ ("read" | "write"), ticket] => {
                // One agent's transfers would wait for each other.
                let agent = setup.agent("far")?;
                let remote = agent.open(&from_text(ticket))?;
                let mine = Buffer::new(&agent, setup.user, &pattern(MINE + 1, remote.size()), Access::Local)?;
                let start =
                    |direction| mine.start(direction, &remote, Some(&setup.endless(remote.size())), None);
                let transfer = match verb {
                    "read" => mine.until_changed(|| start(Direction::Read)),
                    _ => start(Direction::Write),
                }?;
                started.push_back((transfer, mine, remote));
                say("started");
            }
            ["outcome"] => {
                started.rotate_left(1);
                say(describe(started[started.len() - 1].0.wait()));
            }
            ["ended"] => {
                let ended = started.iter().filter(|it| it.0.is_done()).map(|it| describe(it.0.wait()));
                say(format!("{:?}", Vec::from_iter(ended)));
            }
            ["again"] => {
                started.iter().try_for_each(|(_, mine, remote)| setup.round_trip(mine, remote))?;
                say("done");
            }
            ["crowd", count, ticket] => {
                let ticket = from_text(ticket);
                for _ in 0..count.parse().unwrap() {
                    let agent = setup.agent("far")?;
                    let mine = Buffer::new(&agent, setup.user, &[0; 64], Access::Read)?;
                    crowd.push((agent.open(&ticket)?, mine));
                }
                say(crowd.iter().map(|(_, mine)| to_text(&mine.ticket())).collect::<Vec<_>>().join(" "));
            }
            ["visit", first] => {
                let first: usize = first.parse().unwrap();
                let write = |((remote, mine), index): (&(_, Buffer), usize)| {
                    mine.set(&index.to_le_bytes());
                    mine.start(
                        Direction::Write,
                        remote,
                        Some(&[Piece::new(0, index * 8, 8)]),
                        Some(&index.to_le_bytes()),
                    )
                };
                let writes: Vec<_> = crowd.iter().zip(first..).map(write).collect::<Result<_>>()?;
                writes.iter().for_each(|transfer| setup.finish(Direction::Write, transfer));
                say("done");
            }
            ["keep-busy", ticket] => keep_busy(setup, &agent, &from_text(ticket))?,
            ["forget"] => {
                started.clear();
                say("done");
            }
            ref other => panic!("unknown command {other:?}"),
        }
    }
}

/// Writes a region and reads it back, over and over. Each line that it is told gets the paths of a whole later round.
fn keep_busy(setup: Setup, agent: &Agent, ticket: &[u8]) -> Result<()> {
    let (remote, (sender, questions)) = (agent.open(ticket)?, std::sync::mpsc::channel());
    let mine = Buffer::new(agent, setup.user, &vec![0; remote.size()], Access::Local)?;
    std::thread::spawn(move || while sender.send(listen()).is_ok() {});
    say("started");
    for round in 0.. {
        let (is_asked, bytes) = (questions.try_recv().is_ok(), pattern(round, remote.size()));
        mine.set(&bytes);
        let written = mine.start(Direction::Write, &remote, None, Some(b"round"))?.wait()?;
        mine.set(&vec![0; bytes.len()]);
        let read = mine.start(Direction::Read, &remote, None, None)?.wait()?;
        assert!(mine.bytes() == bytes, "other bytes came back in round {round}");
        if is_asked {
            say(format!("{written} {read}"));
        }
    }
    Ok(())
}

pub struct Peer(pub Rank);

impl Peer {
    pub fn start() -> Self {
        Self(Job::new(1).start(0))
    }

    pub fn ask(&mut self, command: impl std::fmt::Display) -> String {
        self.0.tell(command);
        self.0.line_or_fate()
    }

    /// Has it register a region that may be read and written, and returns the ticket.
    pub fn serve(&mut self, size: usize) -> Vec<u8> {
        from_text(&self.ask(format!("serve {size}")))
    }

    /// Has it start an endless read and an endless write of `region`, and returns once both are under way.
    pub fn read_and_write(&mut self, region: &Buffer) -> Result<()> {
        let mut start =
            |verb| assert_eq!(self.ask(format!("{verb} {}", to_text(&region.ticket()))), "started");
        start("read");
        region.until_changed(|| {
            start("write");
            Ok(())
        })
    }

    /// Polls until `condition`, which needs the peer's work, holds. A failure says what has become of the peer.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        let begun = Instant::now();
        while !condition() {
            // Asking moves its transfers, which would hide a stall if it were done sooner.
            if begun.elapsed() >= TIME_LIMIT || self.0.child.try_wait().unwrap().is_some() {
                panic!(
                    "gave up waiting for {what}; the peer's transfers that have ended: {}",
                    self.ask("ended")
                );
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Asserts that its read and its write have failed with this kind.
    #[track_caller]
    pub fn both_fail(&mut self, kind: &str) {
        for outcome in [self.ask("outcome"), self.ask("outcome")] {
            assert!(outcome.starts_with(kind) && outcome.contains("agent \"owner\""), "{outcome}");
        }
    }

    pub fn kill(self) {
        // Wine 8 never closes the sockets of a process that is killed inside a send or a receive.
        if cfg!(windows) {
            self.freeze();
        }
    }
}

#[cfg(target_os = "linux")]
impl Peer {
    /// Returns once all its threads have stopped.
    pub fn freeze(&self) {
        let (id, mut status) = (self.0.child.id() as i32, 0);
        // SAFETY: the process is our own child, and has not been reaped. `status` is a live local.
        unsafe {
            assert!(
                libc::kill(id, libc::SIGSTOP) == 0 && libc::waitpid(id, &mut status, libc::WUNTRACED) == id
            )
        };
        assert!(libc::WIFSTOPPED(status));
    }

    pub fn thaw(&self) {
        // SAFETY: the process is our own child, and has not been reaped.
        assert_eq!(unsafe { libc::kill(self.0.child.id() as i32, libc::SIGCONT) }, 0);
    }
}

#[cfg(target_os = "macos")]
impl Peer {
    fn output_of(&self, command: &[&str]) -> Vec<u8> {
        let id = self.0.child.id().to_string();
        let output = std::process::Command::new(command[0]).args(&command[1..]).arg(id).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    /// Returns once it has stopped.
    pub fn freeze(&self) {
        self.output_of(&["kill", "-STOP"]);
        while !self.output_of(&["ps", "-o", "state=", "-p"]).starts_with(b"T") {}
    }

    pub fn thaw(&self) {
        self.output_of(&["kill", "-CONT"]);
    }
}

#[cfg(windows)]
#[link(name = "ntdll")]
unsafe extern "system" {
    safe fn NtSuspendProcess(process: std::os::windows::io::BorrowedHandle<'_>) -> i32;
    safe fn NtResumeProcess(process: std::os::windows::io::BorrowedHandle<'_>) -> i32;
}

#[cfg(windows)]
impl Peer {
    pub fn freeze(&self) {
        assert_eq!(NtSuspendProcess(std::os::windows::io::AsHandle::as_handle(&self.0.child)), 0);
    }

    pub fn thaw(&self) {
        assert_eq!(NtResumeProcess(std::os::windows::io::AsHandle::as_handle(&self.0.child)), 0);
    }
}
