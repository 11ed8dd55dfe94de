//! Makes a rank's send buffer, and has one peer, its *verifier*, read a random pattern from it.
//!
//! Some machines let a card register GPU memory, and then give it other bytes, for instance through an IOMMU. The fault
//! lies between the GPU and the card, so one peer's word holds for all that read through the same cards.
//!
//! ```text
//! owner                            verifier
//! an empty message           ->                 opens the link, which tells the cards
//! the pattern's seed, tokens ->
//!                            <-    the verdict
//! ```

use std::time::Duration;

use ignis_memory::cuda::{Allocation, DeviceMemory};

use super::Offer;
use crate::Result;
use crate::base::clock::RunningClock;
use crate::base::log::log;
use crate::base::{Interrupted, is_interrupted, random};
use crate::gpu::host_message::HostMessage;
use crate::gpu::pinned::Scratch;
use crate::gpu::proxy::back_off;
use crate::gpu::setup::Setup;
use crate::model::message::Route;
use crate::runtime::HostCommunicator;
use crate::transport::{MOST_CARDS, ReadableGpuMemory};

const TAG: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Unread,
    Corrupt,
    Correct,
}

pub(super) struct Proof {
    pub send_buffer: Option<ReadableGpuMemory>,
    /// Whether the cards accepted the buffer, whatever was then read from it.
    pub is_accepted: bool,
}

impl Proof {
    /// Every rank calls this together. `is_reader` tells which ranks could be this one's verifier.
    pub fn run(setup: &mut Setup<'_>, bytes: usize, is_reader: &[bool]) -> Result<Self> {
        let Setup { host, device, interrupted, .. } = *setup;
        let (rank, seed) = (host.rank(), u64::from_le_bytes(random()));
        let note =
            |why: &dyn std::fmt::Display| log!(INFO, "rank {rank} stages GPU data for other hosts: {why}");
        let readers = Vec::from_iter((0..host.size()).filter(|&peer| is_reader[peer]));
        let allocate = |device| DeviceMemory::new(device, bytes, Allocation::RdmaCapable);
        let buffer = device.filter(|_| !readers.is_empty()).map(allocate);
        let buffer = buffer.and_then(|buffer| buffer.inspect_err(|error| note(error)).ok());
        // With hosts of one size, this is the rank at the same place on the next host. So each rank verifies one other,
        // and their cards are the likeliest to share a network.
        let verifier = buffer.as_ref().map(|_| readers[rank % readers.len()]);
        let verifiers = host.exchange("for_device", &verifier, interrupted)?;
        let owners = Vec::from_iter((0..host.size()).filter(|&owner| verifiers[owner] == Some(rank)));

        // A rank may be its verifier's verifier, so it begins all the messages of a step before it waits for one.
        let start = |route, words| HostMessage::of_words(host.executor(), (route, TAG), words, None);
        let step = |sent: Vec<u64>| -> Result<Vec<Vec<u64>>> {
            let receive = |&owner: &usize| start(Route::From(owner.into()), vec![0; sent.len()]);
            let receives = owners.iter().map(receive).collect::<Result<Vec<_>>>()?;
            if let Some(verifier) = verifier {
                start(Route::To(verifier), sent)?.wait(interrupted)?;
            }
            receives.iter().map(|receive| Ok(receive.wait(interrupted)?.to_vec())).collect()
        };
        step(Vec::new())?;
        let registered = verifier.zip(buffer).and_then(|(verifier, buffer)| {
            let peer =
                host.executor().state.rdma_peer(verifier).ok_or("its link has fallen back to TCP".into());
            let registered = peer.and_then(|peer| Ok((peer.register(buffer)?, peer)));
            registered.inspect_err(|why: &String| note(why)).ok()
        });
        if let Some((memory, _)) = &registered {
            fill(setup.scratch()?, memory, &pattern(seed, bytes))?;
        }
        let sources = registered.as_ref().and_then(|(memory, peer)| peer.sources(memory, 0..bytes));
        let requests = step(Offer(sources.unwrap_or_default()).to_words(seed, MOST_CARDS))?;

        let answer = verifier.map(|verifier| start(Route::From(verifier.into()), vec![0])).transpose()?;
        for (&owner, request) in owners.iter().zip(&requests) {
            let verdict = verify(host, owner, request, bytes, interrupted)?;
            start(Route::To(owner), vec![verdict as u64])?.wait(interrupted)?;
        }
        let verdict = answer.map(|answer| answer.wait(interrupted).map(|words| words[0])).transpose()?;
        let Some(((memory, _), verifier)) = registered.zip(verifier) else {
            return Ok(Self { send_buffer: None, is_accepted: false });
        };
        let is = |expected: Verdict| verdict == Some(expected as u64);
        if is(Verdict::Correct) {
            log!(INFO, "rank {rank} sends to other hosts straight from GPU memory");
        } else {
            let fault = if is(Verdict::Corrupt) { "got wrong bytes when it read" } else { "could not read" };
            let remedy = "check the host's IOMMU and PCIe ACS settings";
            log!(
                WARN,
                "rank {rank} stages GPU data for other hosts: rank {verifier} {fault} its GPU memory by RDMA; {remedy}"
            );
        }
        Ok(Self { send_buffer: is(Verdict::Correct).then_some(memory), is_accepted: true })
    }
}

fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut pattern = vec![0; bytes];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut pattern);
    pattern
}

/// A kernel writes the pattern, as one will write the chunks.
fn fill(scratch: &mut Scratch, memory: &ReadableGpuMemory, pattern: &[u8]) -> Result<()> {
    for (index, piece) in pattern.chunks(Scratch::BYTES).enumerate() {
        // SAFETY: the memory is on this GPU, and is as long as the pattern.
        unsafe { scratch.write(memory.address() + (index * Scratch::BYTES) as u64, piece)? };
    }
    Ok(())
}

/// Reads an owner's send buffer until every card has delivered a part of it.
fn verify(
    host: &HostCommunicator,
    owner: usize,
    request: &[u64],
    bytes: usize,
    interrupted: Interrupted<'_>,
) -> Result<Verdict> {
    /// A pause that lasts longer than this shows that the process was stopped.
    const LONGEST_PAUSE: Duration = Duration::from_millis(100);
    let (executor, Offer(sources)) = (host.executor(), Offer::from_words(request));
    let Some(peer) = executor.state.rdma_peer(owner).filter(|_| !sources.is_empty()) else {
        return Ok(Verdict::Unread);
    };
    let (expected, mut has_used) = (pattern(request[0], bytes), vec![false; sources.len()]);
    let mut clock = RunningClock::new();
    // The cards take turns, so one read is usually enough.
    for _ in 0..2 * sources.len() {
        let mut landed = vec![0; bytes];
        // SAFETY: `landed` has room for the bytes, is dropped after the read, and is not used until that has ended.
        let Some(mut read) = (unsafe { peer.read(sources.clone(), landed.as_mut_ptr(), bytes) }) else {
            break;
        };
        loop {
            match read.advance() {
                Some(true) => break,
                None if clock.now() < host.settings().peer_timeout => {}
                _ => return Ok(Verdict::Unread),
            }
            if is_interrupted(interrupted) {
                executor.abort();
            }
            executor.fault().map_or(Ok(()), Err)?;
            clock.advance(LONGEST_PAUSE);
            back_off(clock.now());
        }
        if landed != expected {
            return Ok(Verdict::Corrupt);
        }
        has_used.iter_mut().zip(&read.has_used).for_each(|(ever, now)| *ever |= now);
        if !has_used.contains(&false) {
            return Ok(Verdict::Correct);
        }
    }
    Ok(Verdict::Unread)
}
