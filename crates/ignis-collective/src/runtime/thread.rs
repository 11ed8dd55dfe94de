//! The process's one endpoint thread. It runs while there are communicators, and sleeps between events.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use ignis_os::fork::Generation;

use super::desk::Desk;
use super::post::{LINGER, Post};
use super::{Lane, State};
use crate::bootstrap::Roster;
use crate::membership::detector::Event;
use crate::net::Listeners;
use crate::{Error, ErrorKind, Result, lock};

/// The most that the thread's clock moves in one turn, beyond the sleep that it asked for. If the thread
/// itself is stopped or starved, its peers have not been silent.
const LONGEST_TURN: Duration = Duration::from_millis(20);

pub enum Command {
    Open(Arc<State>, Arc<Roster>, Listeners),
    Connect(usize, Lane),
    Event(Event),
    /// For every post. The sender is dropped once they have all closed.
    Exit(mpsc::Sender<()>),
}

struct Shared {
    doorbell: Doorbell,
    generation: Generation,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    commands: Vec<(u64, Command)>,
    /// Mailboxes that exist. The thread ends with the last.
    holders: usize,
    ended: bool,
}

static CURRENT: Mutex<Weak<Shared>> = Mutex::new(Weak::new());

/// The way to one post.
pub struct Mailbox {
    shared: Arc<Shared>,
    post: u64,
}

impl Mailbox {
    /// Starts the thread if this process has none.
    pub fn open() -> Result<Self> {
        static POSTS: AtomicU64 = AtomicU64::new(0);
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| ignis_os::process::at_exit(say_goodbye));
        let post = POSTS.fetch_add(1, Ordering::Relaxed);
        let mut current = lock(&CURRENT);
        if let Some(shared) = current.upgrade().filter(|shared| !shared.generation.is_inherited()) {
            let mut queue = lock(&shared.queue);
            if !queue.ended {
                queue.holders += 1;
                drop(queue);
                return Ok(Self { shared, post });
            }
        }
        let start = || {
            let queue = Mutex::new(Queue { holders: 1, ..Queue::default() });
            let shared =
                Arc::new(Shared { doorbell: Doorbell::new()?, generation: Generation::current(), queue });
            let theirs = Arc::clone(&shared);
            std::thread::Builder::new()
                .name("ignis-health".into())
                .spawn(move || run(&theirs))
                .map(|_| shared)
        };
        let shared = start().map_err(|error| Error::system("start the endpoint thread", error))?;
        *current = Arc::downgrade(&shared);
        Ok(Self { shared, post })
    }

    pub fn send(&self, command: Command) {
        lock(&self.shared.queue).commands.push((self.post, command));
        self.shared.doorbell.ring();
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if !self.shared.generation.is_inherited() {
            lock(&self.shared.queue).holders -= 1;
            self.shared.doorbell.ring();
        }
    }
}

/// A process that exits with communicators open has not died: its peers may still finish its last call.
pub extern "C" fn say_goodbye() {
    // Other threads may have been ended while they held these locks.
    let shared = CURRENT.try_lock().ok().and_then(|current| current.upgrade());
    let Some(shared) = shared.filter(|shared| !shared.generation.is_inherited()) else { return };
    let (sender, closed) = mpsc::channel();
    let pause = |_: &_| std::thread::sleep(Duration::from_millis(1));
    if let Some(mut queue) = (0..50)
        .find_map(|_| shared.queue.try_lock().inspect_err(pause).ok())
        .filter(|queue| queue.holders > 0)
    {
        queue.commands.push((0, Command::Exit(sender)));
        drop(queue);
        shared.doorbell.ring();
        let _ = closed.recv_timeout(LINGER * 2);
    }
}

fn run(shared: &Shared) {
    /// Stands where a post's number would.
    const DESK: u64 = u64::MAX;
    let mut desk = Desk::default();
    let mut posts: BTreeMap<u64, Post> = BTreeMap::new();
    let (mut now, mut turned, mut exit) = (Duration::ZERO, Instant::now(), None);
    loop {
        let mut queue = lock(&shared.queue);
        queue.ended = queue.holders == 0;
        let (commands, ended) = (std::mem::take(&mut queue.commands), queue.ended);
        drop(queue);
        if ended {
            return;
        }
        for (id, command) in commands {
            match (command, posts.get_mut(&id)) {
                (Command::Open(state, roster, listeners), _) => {
                    drop(posts.insert(id, Post::new(state, roster, listeners, now)))
                }
                (Command::Connect(peer, lane), Some(post)) => post.connect(peer, lane, now),
                (Command::Event(event), Some(post)) => post.handle(event, now),
                (Command::Exit(waiter), _) => {
                    posts.values_mut().for_each(|post| post.handle(Event::Close, now));
                    exit = Some(waiter);
                }
                (_, None) => {}
            }
        }
        desk.keep_open_for(&posts);
        let closed: Vec<u64> = posts
            .iter_mut()
            .filter(|(_, post)| post.wake <= now)
            .filter_map(|(&id, post)| (!serve(post, now)).then_some(id))
            .collect();
        let closed: Vec<_> = closed.iter().filter_map(|id| posts.remove(id)).map(|post| post.state).collect();
        if !closed.is_empty() {
            desk.keep_open_for(&posts);
        }
        for state in closed {
            state.take_fault(Error::new(ErrorKind::InvalidUsage, "the communicator is closed"), 0);
            state.answer(|answers| answers.closed = true);
        }
        exit.take_if(|_| posts.is_empty());

        let limit =
            posts.values().map(|post| post.wake).fold(desk.next_wake(), Duration::min).saturating_sub(now);
        let (owners, mut watches): (Vec<u64>, Vec<_>) = posts
            .iter()
            .flat_map(|(&id, post)| post.watches().into_iter().map(move |watch| (id, watch)))
            .chain(desk.watches().into_iter().map(|watch| (DESK, watch)))
            .unzip();
        shared.doorbell.sleep(&mut watches, limit);
        let ready: Vec<u64> =
            owners.into_iter().zip(watches).filter_map(|(id, watch)| watch.ready.then_some(id)).collect();
        let before = std::mem::replace(&mut turned, Instant::now());
        let elapsed = turned - before;
        now += elapsed.min(limit.saturating_add(LONGEST_TURN));
        if elapsed > limit.saturating_add(LONGEST_TURN) {
            posts.values_mut().for_each(|post| post.handle(Event::Paused(elapsed), now));
        }
        ready.iter().for_each(|id| posts.get_mut(id).into_iter().for_each(|post| post.wake = now));
        if (ready.contains(&DESK) || desk.next_wake() <= now)
            && catch_unwind(AssertUnwindSafe(|| desk.serve(&posts, now))).is_err()
        {
            desk = Desk::default();
        }
    }
}

/// A bug that struck one communicator must not leave the others unwatched.
fn serve(post: &mut Post, now: Duration) -> bool {
    catch_unwind(AssertUnwindSafe(|| post.serve(now))).unwrap_or_else(|_| {
        let error = post
            .state
            .take_fault(Error::new(ErrorKind::System, "the endpoint thread panicked; please report this"), 0);
        post.state.answer(|answers| answers.shrunk = Some(Err(error)));
        false
    })
}
