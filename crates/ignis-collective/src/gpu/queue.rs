//! The caller's side of a communicator's device calls: it numbers their stages and puts them on streams.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ignis_memory::cuda::{Event, Stream};

use super::fabric::Fabric;
use super::lane::Lane;
use super::plan::{Action, Plan, Planner};
use super::proxy::{Job, Proxy};
use crate::{Error, Result, lock};

type Retired = (Arc<Event>, Arc<Lane>, Arc<Fabric>);

static RETIRED: Mutex<Vec<Retired>> = Mutex::new(Vec::new());

pub(super) struct Queue {
    pub lane: Arc<Lane>,
    /// The end of the latest call. The next waits for it, whatever its stream.
    pub last_call: Arc<Event>,
    /// Joins a group's other streams to its first.
    junction: Event,
    last_stage: u64,
    turn: usize,
    jobs: Sender<Job>,
    proxy: JoinHandle<()>,
}

/// The stages of one call that have yet to be put on its streams.
pub(super) struct Stages<'a> {
    streams: Vec<&'a Stream>,
    begin: u64,
    next: u64,
    end: u64,
    widest: usize,
}

impl Queue {
    pub fn start(proxy: Proxy) -> Result<Self> {
        let (lane, (jobs, inbox)) = (Arc::clone(&proxy.lane), channel());
        let (last_call, junction) = (Arc::new(Event::new(lane.device())?), Event::new(lane.device())?);
        let proxy = thread::Builder::new().name("ignis-gpu-proxy".into()).spawn(move || proxy.serve(inbox));
        let proxy = proxy.map_err(|error| Error::system("start the GPU proxy thread", error))?;
        Ok(Self { lane, last_call, junction, last_stage: 0, turn: 0, jobs, proxy })
    }

    pub fn planner<'a>(&'a mut self, fabric: &'a Fabric) -> Planner<'a> {
        Planner { fabric, staging: self.lane.staging(), turn: &mut self.turn, plan: Plan::default() }
    }

    /// Gives a plan to the proxy. It must have it first, since a full stream blocks until it moves.
    pub fn submit<'a>(
        &mut self,
        plan: Plan,
        timeout: Option<Duration>,
        streams: Vec<&'a Stream>,
    ) -> Stages<'a> {
        let begin = self.last_stage + 1;
        self.last_stage = begin + plan.steps as u64 + 1;
        self.send(Job { actions: plan.actions, begin, end: self.last_stage, timeout });
        Stages { streams, begin, next: begin, end: self.last_stage, widest: plan.widest }
    }

    /// Has the proxy use up a collective's number, in its turn.
    pub fn refuse(&self) {
        self.send(Job {
            actions: vec![Action::Refuse],
            begin: self.last_stage,
            end: self.last_stage,
            timeout: None,
        });
    }

    fn send(&self, job: Job) {
        self.jobs.send(job).expect("the proxy outlives its queue");
    }

    /// Puts one more stage on the call's stream.
    pub fn advance(&self, stages: &mut Stages<'_>) -> Result<()> {
        let (stream, others) = stages.streams.split_first().expect("a call has a stream");
        let number = stages.next;
        stages.next += 1;
        if number == stages.begin {
            for other in others {
                self.junction.record(other)?;
                stream.wait_for(&self.junction)?;
            }
            stream.wait_for(&self.last_call)?;
            self.lane.queue_mark(stream, number)
        } else if number < stages.end {
            self.lane.queue_step(stream, number, stages.widest)
        } else {
            self.lane.queue_wait(stream, number)?;
            self.last_call.record(stream)?;
            if cfg!(windows) {
                // WDDM holds queued work back until someone asks after it, and the peers are waiting.
                stream.is_idle()?;
            }
            Ok(others.iter().try_for_each(|other| other.wait_for(&self.last_call))?)
        }
    }

    /// Ends the proxy, whose jobs must have ended or failed. The memory goes once the streams have passed
    /// the last call, which may be later: other work can be holding them up.
    pub fn stop(self, fabric: Arc<Fabric>) {
        drop(self.jobs);
        let _ = self.proxy.join();
        lock(&RETIRED).push((self.last_call, self.lane, fabric));
        sweep_retired();
    }
}

/// Lets go of what stopped queues left, where their streams have finished with it.
pub(super) fn sweep_retired() {
    let unused: Vec<_> = lock(&RETIRED)
        .extract_if(.., |(last_call, ..)| matches!(last_call.is_complete(), Ok(true)))
        .collect();
    drop(unused);
}

impl Stages<'_> {
    pub fn are_queued(&self) -> bool {
        self.next > self.end
    }

    /// How far it has got, in 2^-32ths.
    pub fn progress(&self) -> u64 {
        ((self.next - self.begin) << 32) / (self.end - self.begin + 1)
    }

    pub fn share_a_stream_with(&self, other: &Self) -> bool {
        let same =
            |one: &Stream, other: &Stream| (one.device(), one.as_raw()) == (other.device(), other.as_raw());
        self.streams.iter().any(|one| other.streams.iter().any(|other| same(one, other)))
    }

    /// After the driver has refused a stage: queues no more, and notes how far the stream may get.
    pub fn give_up(&mut self, queue: &Queue) {
        self.next = self.end + 1;
        let _ = queue.last_call.record(self.streams[0]);
    }
}
