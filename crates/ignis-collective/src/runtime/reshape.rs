//! New communicators from old: split, shrink and grow.

use std::sync::Arc;

use ignis_reduce::DataType;

use super::HostCommunicator;
use super::station::Station;
use crate::base::Interrupted;
use crate::bootstrap::{self, Card, Doors};
use crate::membership::Terms;
use crate::model::call::{Call, Region, Regions, check_rank, invalid};
use crate::model::signature::Collective;
use crate::{Error, ErrorKind, Result, UniqueId};

/// Options for [`Communicator::shrink_with`](crate::Communicator::shrink_with). All ranks that call it give the same.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShrinkOptions {
    exclude: Vec<usize>,
    allow_minority: bool,
}

impl ShrinkOptions {
    /// Leaves these ranks out, alive or not. They do not call shrink, and do not count towards the
    /// majority. A communicator that has not failed then stays usable.
    pub fn exclude(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.exclude.extend(ranks);
        self.exclude.sort_unstable();
        self.exclude.dedup();
        self
    }

    /// Goes on without a majority. After a partition, both sides may then go on.
    pub fn allow_minority(mut self, allow: bool) -> Self {
        self.allow_minority = allow;
        self
    }
}

/// The outcome of a shrink.
pub struct Survivors {
    /// The survivors, in their old order.
    pub communicator: HostCommunicator,
    /// For each old rank, its new rank, or `None` if it is gone.
    pub new_ranks: Vec<Option<usize>>,
    /// How many of the old communicator's collectives every survivor completed.
    pub completed_calls: u64,
}

impl HostCommunicator {
    #[doc(hidden)]
    /// Makes a communicator of the ranks that give the same `color`.
    pub fn split(&self, color: Option<u64>, key: i64, interrupted: Interrupted<'_>) -> Result<Option<Self>> {
        let (state, roster) = (&self.executor.state, &self.station.roster);
        state.check_process()?;
        let doors = color.map(|_| self.open_doors()).transpose()?;
        let wish = color.zip(doors.as_ref()).map(|(color, doors)| (color, key, doors.card.clone()));
        let wishes: Vec<Option<(u64, i64, Card)>> = self.exchange(&wish, interrupted)?;
        let Some((color, doors)) = color.zip(doors) else { return Ok(None) };
        let same_color = |(rank, wish): (usize, Option<(u64, i64, Card)>)| {
            wish.filter(|it| it.0 == color).map(|it| (it.1, rank, it.2))
        };
        let mut members: Vec<_> = wishes.into_iter().enumerate().filter_map(same_color).collect();
        members.sort_by_key(|&(key, rank, _)| (key, rank));
        let members: Vec<_> = members.into_iter().map(|(_, rank, card)| (rank, card)).collect();
        let station = Station::open(roster.derive(self.rank(), &members), doors)?;
        station.wait_until_ready()?;
        Ok(Some(Self::new(station, self.executor.timeout())))
    }

    /// Makes a communicator of the ranks that are left.
    pub fn shrink(&self, options: &ShrinkOptions, interrupted: Interrupted<'_>) -> Result<Survivors> {
        options
            .exclude
            .iter()
            .try_for_each(|&rank| check_rank("excluded rank", rank, self.size()).map(drop))?;
        if options.exclude.contains(&self.rank()) {
            return Err(invalid(format!("rank {} is excluded, so it must not call shrink", self.rank())));
        }
        let mut shrunk = self.shrink_once(options, interrupted)?;
        // A rank may die just after it was agreed on. The others then meet again without it.
        while let Err(error) = shrunk.communicator.station.wait_until_ready() {
            if !matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Connection | ErrorKind::Aborted) {
                return Err(error);
            }
            let again = ShrinkOptions { exclude: Vec::new(), allow_minority: options.allow_minority };
            let next = shrunk.communicator.shrink_once(&again, interrupted)?;
            shrunk.new_ranks.iter_mut().for_each(|rank| *rank = rank.and_then(|rank| next.new_ranks[rank]));
            shrunk.communicator = next.communicator;
        }
        Ok(shrunk)
    }

    fn shrink_once(&self, options: &ShrinkOptions, interrupted: Interrupted<'_>) -> Result<Survivors> {
        let rank = self.rank();
        self.executor.state.check_process()?;
        if options.exclude.is_empty() {
            self.executor.state.fail(Error::about(
                ErrorKind::Aborted,
                [rank],
                format!("rank {rank} began to shrink the communicator"),
            ));
        }
        self.executor.drain();
        let doors = self.open_doors()?;
        let terms = Terms { exclude: options.exclude.clone(), allow_minority: options.allow_minority };
        let view = self.station.agree(terms, doors.card.clone(), self.executor.timeout(), interrupted)?;
        let mut new_ranks = vec![None; self.size()];
        view.members.iter().enumerate().for_each(|(new, &(old, _))| new_ranks[old] = Some(new));
        let mut communicator = Self::new(
            Station::open(self.station.roster.derive(rank, &view.members), doors)?,
            self.executor.timeout(),
        );
        communicator.predecessor = Some(Arc::clone(&self.station));
        Ok(Survivors { communicator, new_ranks, completed_calls: view.completed })
    }

    /// Makes a communicator of these ranks and of newcomers.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize, interrupted: Interrupted<'_>) -> Result<Self> {
        if size < self.size() || size > crate::base::MOST_RANKS {
            self.executor.refuse();
            return Err(invalid(format!("{} ranks cannot grow to {size}; give the new total", self.size())));
        }
        let given: Vec<Option<String>> = self.exchange(&id.map(UniqueId::to_string), interrupted)?;
        let mut given = given.into_iter().flatten();
        let text =
            given.next().ok_or_else(|| invalid("no rank gave grow an id; make one with UniqueId::new"))?;
        if given.any(|other| other != text) {
            return Err(invalid("ranks gave grow different ids; let just one rank give it"));
        }
        let mut settings = self.station.roster.settings.clone();
        settings.timeout = self.executor.timeout();
        let stop = || {
            if interrupted.is_some_and(|interrupted| interrupted()) {
                self.executor.abort();
            }
            self.executor.fault()
        };
        Self::open(bootstrap::join(
            &text.parse::<UniqueId>()?.rendezvous_address(),
            self.rank(),
            size,
            settings,
            Ok(()),
            &stop,
        )?)
    }

    /// The other ranks count on this one, so a failure here is everyone's.
    fn open_doors(&self) -> Result<Doors> {
        self.station.roster.open_doors().map_err(|error| self.executor.state.fail(error.on_rank(self.rank())))
    }

    /// All-gathers one small value from each rank.
    pub(crate) fn exchange<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        value: &T,
        interrupted: Interrupted<'_>,
    ) -> Result<Vec<T>> {
        const BLOCK: usize = 384;
        let unreadable =
            |error| Error::new(ErrorKind::Mismatch, format!("the ranks made different calls: {error}"));
        let mut blocks = vec![0u8; BLOCK * self.size()];
        postcard::to_slice(value, &mut blocks[BLOCK * self.rank()..][..BLOCK]).map_err(unreadable)?;
        let regions = Regions::InPlace(Region::new(blocks.as_mut_ptr(), blocks.len()));
        // SAFETY: `blocks` outlives the call.
        unsafe { self.executor.run(&Call::new(Collective::AllGather, DataType::U8, regions), interrupted)? };
        blocks.chunks(BLOCK).map(|block| postcard::from_bytes(block).map_err(unreadable)).collect()
    }
}
