use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use ignis::{Communicator, Op, Result};

/// Long enough for a loaded or emulated machine, and short enough that a broken test ends.
pub const TIME_LIMIT: Duration = Duration::from_secs(120);
const SPEAKS: &str = "rank says: ";

/// In a rank's process, runs `work`, says "ok" or the error, and exits. In the test's own, does nothing.
pub fn as_rank(work: impl FnOnce(usize) -> Result<()>) {
    let Ok(rank) = std::env::var("TEST_RANK") else { return };
    std::thread::spawn(|| {
        std::thread::sleep(TIME_LIMIT * 5);
        std::process::abort();
    });
    match work(rank.parse().unwrap()) {
        Ok(()) => say("ok"),
        Err(error) => say(format!("{error:?} {:?}", error.ranks())),
    }
    // Rust's own `exit` runs no exit handlers on Windows.
    unsafe extern "C" {
        safe fn exit(status: std::ffi::c_int) -> !;
    }
    exit(0);
}

pub fn say(line: impl std::fmt::Display) {
    println!("{SPEAKS}{line}");
}

/// Waits for [`Rank::tell`].
pub fn listen() -> String {
    std::io::stdin().lines().next().map_or_else(|| std::process::exit(1), Result::unwrap)
}

/// All-reduces `count` elements, and checks them.
pub fn check_sum(comm: &mut Communicator, count: usize) -> Result<()> {
    let mut buffer = vec![comm.rank() as u32 + 1; count];
    comm.all_reduce(&mut buffer, Op::Sum)?;
    assert!(buffer == vec![(comm.size() * (comm.size() + 1) / 2) as u32; count], "wrong sum");
    Ok(())
}

/// The first letter of each link's kind, with a dot for this rank.
pub fn links(comm: &Communicator) -> String {
    (0..comm.size())
        .map(|peer| comm.link_kind(peer).map_or('.', |kind| kind.to_string().chars().next().unwrap()))
        .collect()
}

pub fn transports() -> Vec<String> {
    std::env::var("IGNIS_TRANSPORT")
        .map_or(vec!["shm".into(), "tcp".into(), "rdma".into()], |transport| vec![transport])
}

#[derive(Clone)]
pub struct Job {
    size: usize,
    variables: Vec<(String, String)>,
    wrapper: Vec<String>,
}

impl Job {
    pub fn new(size: usize) -> Self {
        let job = Self { size, variables: Vec::new(), wrapper: Vec::new() };
        let patience = TIME_LIMIT.as_secs();
        job.with("IGNIS_JOB", fastrand::u64(..))
            .with("WORLD_SIZE", size)
            .with("IGNIS_TIMEOUT", patience)
            .with("IGNIS_PEER_TIMEOUT", patience)
    }

    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut job = self.clone();
        job.variables.push((name.into(), value.to_string()));
        job
    }

    #[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), allow(dead_code))]
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|variable| variable.0 == name).map(|variable| &*variable.1)
    }

    /// Runs ranks as arguments of another command, which must replace itself with them.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn under(&self, wrapper: &[&str]) -> Self {
        Self { wrapper: wrapper.iter().map(|word| word.to_string()).collect(), ..self.clone() }
    }

    pub fn start(&self, rank: usize) -> Rank {
        let program = std::env::current_exe().unwrap().into_os_string();
        let mut words = self.wrapper.iter().map(Into::into).chain([program]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
        ]);
        for name in ["MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE", "IGNIS_INTERFACE", "IGNIS_TOKEN"] {
            command.env_remove(name);
        }
        command
            .env("TEST_RANK", rank.to_string())
            .env("RANK", rank.to_string())
            .envs(self.variables.iter().cloned());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let ((said, lines), (logged, log)) = (channel(), channel());
        let (output, errors) =
            (BufReader::new(child.stdout.take().unwrap()), BufReader::new(child.stderr.take().unwrap()));
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .filter_map(|line| Some(line.split_once(SPEAKS)?.1.to_owned()))
                .try_for_each(|line| said.send(line))
        });
        std::thread::spawn(move || {
            errors.lines().map_while(Result::ok).try_for_each(|line| logged.send(line))
        });
        Rank { child, lines, log }
    }

    pub fn start_all(&self) -> Vec<Rank> {
        (0..self.size).map(|rank| self.start(rank)).collect()
    }
}

/// A rank's process, which is killed when this is dropped.
pub struct Rank {
    pub child: Child,
    lines: Receiver<String>,
    log: Receiver<String>,
}

impl Rank {
    #[track_caller]
    pub fn line(&self) -> String {
        let Ok(line) = self.lines.recv_timeout(TIME_LIMIT) else {
            panic!("the rank said nothing; it logged {:#?}", self.log.try_iter().collect::<Vec<_>>())
        };
        line
    }

    /// Its next line, or else how it ended and all that it logged.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn line_or_fate(&mut self) -> String {
        self.lines.recv_timeout(TIME_LIMIT).unwrap_or_else(|why| {
            let _ = self.child.kill();
            format!("the rank said nothing ({why}); {:?}; it logged {}", self.child.wait(), self.log())
        })
    }

    /// Asserts that its next line has all these words.
    #[track_caller]
    pub fn says(&self, words: &[&str]) {
        let line = self.line();
        assert!(
            words.iter().all(|word| if *word == "ok" { line == "ok" } else { line.contains(word) }),
            "expected {words:?}, got: {line}"
        );
    }

    #[track_caller]
    pub fn tell(&mut self, line: impl std::fmt::Display) {
        if writeln!(self.child.stdin.as_mut().unwrap(), "{line}").is_err() {
            let fate = self.child.wait();
            let [said, logged] = [&self.lines, &self.log].map(|lines| Vec::from_iter(lines.try_iter()));
            panic!("the rank has ended ({fate:?}); it said {said:#?}, and logged {logged:#?}");
        }
    }

    /// All that it wrote to standard error, once it has exited.
    pub fn log(&self) -> String {
        self.log.iter().collect::<Vec<_>>().join("\n")
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn all_say(ranks: &[Rank], words: &[&str]) {
    for rank in ranks {
        rank.says(words);
    }
}
