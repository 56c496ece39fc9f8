//! An elastic pool: only some runs of block ids, the extents, have memory behind them.
//!
//! ```text
//! Unmapped ──▶ Mapping ──▶ Mapped ◀──▶ Draining ──▶ Retiring ──▶ Unmapping ──▶ Unmapped
//! ```
//!
//! Blocks come only from mapped extents. A draining one gives up its cached blocks at once, and its
//! held ones as their requests let go. It then retires until every step that could touch it has
//! been answered. The engine does the mapping, on the cache's commands.

use std::ops::Range;

use super::Cache;
use crate::error::ensure;
use crate::{BlockId, Error, Moment, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Unmapped,
    Mapping(u64),
    Mapped,
    Draining,
    /// Steps up to this moment may still touch it.
    Retiring(Moment),
    Unmapping(u64),
}

/// Something for every worker to do. Answer it with [`Cache::complete`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Command {
    /// No two commands have the same.
    pub number: u64,
    /// Which extent.
    pub extent: usize,
    /// To map it, or else to unmap it.
    pub is_map: bool,
}

#[derive(Default)]
pub(super) struct Extents {
    /// Blocks in each. The last may have fewer.
    size: usize,
    /// Empty for a fixed pool.
    states: Vec<State>,
    num_commands: u64,
    /// The most blocks that a refused request has asked for in this step.
    pub num_lacking: usize,
    pub is_any_retiring: bool,
}

impl Extents {
    #[cold]
    pub fn note_refusal(&mut self, error: &Error) {
        if let &Error::OutOfBlocks { needed, .. } = error {
            self.num_lacking = self.num_lacking.max(needed);
        }
    }

    fn having(&self, wanted: fn(State) -> bool) -> Vec<usize> {
        let extents = 0..self.states.len();
        extents.filter(|&it| wanted(self.states[it])).collect()
    }

    fn command(&mut self, extent: usize, is_map: bool) -> Command {
        self.num_commands += 1;
        let number = self.num_commands;
        self.states[extent] = match is_map {
            true => State::Mapping(number),
            false => State::Unmapping(number),
        };
        Command {
            number,
            extent,
            is_map,
        }
    }
}

impl Cache {
    /// Makes an unused pool elastic. Only the first extent is mapped, and it always is: it has the
    /// null block.
    pub fn make_elastic(&mut self, extent_size: usize) -> Result<()> {
        let num_blocks = self.layout.num_blocks;
        ensure!(
            extent_size > 0 && self.num_blank() == num_blocks - 1 && self.extents.size == 0,
            InvalidArgument,
            "only an unused fixed pool can become elastic, with at least a block in an extent"
        );
        self.extents.size = extent_size;
        self.extents.states = vec![State::Unmapped; num_blocks.div_ceil(extent_size)];
        self.extents.states[0] = State::Mapped;
        let unmapped = self.blocks_of(0).end..num_blocks as BlockId;
        self.pool.close(&[unmapped]);
        Ok(())
    }

    /// The extents that give blocks, or are being mapped to.
    pub fn num_open_extents(&self) -> usize {
        let is_open = |state: &&State| matches!(state, State::Mapped | State::Mapping(_));
        self.extents.states.iter().filter(is_open).count()
    }

    /// The extents that are on their way to being unmapped.
    pub fn num_leaving_extents(&self) -> usize {
        let is_leaving = |it| {
            matches!(
                it,
                State::Draining | State::Retiring(_) | State::Unmapping(_)
            )
        };
        self.extents.having(is_leaving).len()
    }

    /// Blocks that can be taken with no eviction.
    pub fn num_blank(&self) -> usize {
        self.num_available() - self.num_idle()
    }

    /// The most blocks that a request was refused in the latest step.
    pub fn num_lacking(&self) -> usize {
        self.extents.num_lacking
    }

    /// Opens up to `count` more extents, and returns the commands for those that need mapping.
    pub fn open_extents(&mut self, count: usize) -> Vec<Command> {
        let still_mapped = |state| matches!(state, State::Draining | State::Retiring(_));
        let reopened = self.extents.having(still_mapped).into_iter().take(count);
        let count = count - reopened.map(|extent| self.open_extent(extent)).count();
        let unmapped = self.extents.having(|state| state == State::Unmapped);
        let chosen = unmapped.into_iter().take(count);
        chosen.map(|it| self.extents.command(it, true)).collect()
    }

    /// Drains extents until at most `count` are open: those with the fewest held blocks, and of
    /// those the coldest. One that is draining already is opened again if another is better now.
    pub fn keep_extents(&mut self, count: usize) {
        let ranked = self.ranked_extents();
        let num_surplus = (ranked.len() + 1).saturating_sub(count);
        for (rank, &(_, _, extent)) in ranked.iter().enumerate() {
            if rank >= num_surplus && self.extents.states[extent] == State::Draining {
                self.open_extent(extent);
            }
        }
        self.drain(ranked.iter().take(num_surplus).map(|it| it.2).collect());
    }

    /// Drains the extents that hold nothing, while over `count` are open. Then orders the blank
    /// blocks so that the fullest extents fill first, which leaves others empty.
    pub fn tidy_extents(&mut self, count: usize) {
        let num_surplus = self.num_open_extents().saturating_sub(count);
        let ranked = self.ranked_extents().into_iter();
        let empty = ranked.filter(|&(held, warmth, _)| held == 0 && warmth == 0);
        self.drain(empty.take(num_surplus).map(|it| it.2).collect());
        self.pool.sort_blank_blocks(self.extents.size);
    }

    /// Commands for the extents that no request holds and no step can touch any more. An engine
    /// that `is_idle` has had every step answered.
    pub fn take_unmaps(&mut self, is_idle: bool) -> Vec<Command> {
        let now = self.merging.now;
        let finished = if is_idle { now } else { self.merging.finished };
        for extent in self.extents.having(|state| state == State::Draining) {
            if self.pool.num_held_in(self.blocks_of(extent)) == 0 {
                self.extents.states[extent] = State::Retiring(now);
            }
        }
        let retiring = self.extents.having(|it| matches!(it, State::Retiring(_)));
        let commands = retiring.iter().filter_map(|&extent| {
            let is_safe =
                matches!(self.extents.states[extent], State::Retiring(last) if last <= finished);
            is_safe.then(|| self.extents.command(extent, false))
        });
        let commands: Vec<_> = commands.collect();
        self.extents.is_any_retiring = commands.len() < retiring.len();
        commands
    }

    /// Every worker has carried out a command, or else none has.
    pub fn complete(&mut self, number: u64, has_succeeded: bool) -> Result<()> {
        let mut states = self.extents.states.iter();
        let extent =
            states.position(|&it| it == State::Mapping(number) || it == State::Unmapping(number));
        let Some(extent) = extent else {
            let message = format!("no command numbered {number} is under way");
            return Err(Error::InvalidArgument(message));
        };
        if (self.extents.states[extent] == State::Mapping(number)) == has_succeeded {
            self.open_extent(extent);
        } else {
            self.extents.states[extent] = State::Unmapped;
        }
        Ok(())
    }

    fn open_extent(&mut self, extent: usize) {
        self.extents.states[extent] = State::Mapped;
        self.pool.open(self.blocks_of(extent));
    }

    fn drain(&mut self, mut extents: Vec<usize>) {
        extents.retain(|&extent| self.extents.states[extent] == State::Mapped);
        let ranges: Vec<_> = extents.iter().map(|&it| self.blocks_of(it)).collect();
        self.pool.close(&ranges);
        for extent in extents {
            self.extents.states[extent] = State::Draining;
        }
    }

    /// Each mapped or draining extent but the first, cheapest to lose first: how many blocks are
    /// held, and the sum of its cached blocks' places in the order of eviction.
    fn ranked_extents(&self) -> Vec<(usize, u64, usize)> {
        let mut warmth = vec![0; self.extents.states.len()];
        for (block, place) in self.pool.eviction_order().into_iter().zip(1..) {
            warmth[block as usize / self.extents.size] += place;
        }
        let candidates = (self.extents).having(|it| matches!(it, State::Mapped | State::Draining));
        let rank = |it| (self.pool.num_held_in(self.blocks_of(it)), warmth[it], it);
        let mut ranked: Vec<_> = candidates.into_iter().skip(1).map(rank).collect();
        // Among equals the last goes first, so that what stays is contiguous and shares its pages.
        ranked.sort_unstable_by_key(|&(held, warmth, it)| (held, warmth, usize::MAX - it));
        ranked
    }

    fn blocks_of(&self, extent: usize) -> Range<BlockId> {
        let start = extent * self.extents.size;
        start as BlockId..self.layout.num_blocks.min(start + self.extents.size) as BlockId
    }

    /// Checks that blocks can be taken from the mapped extents only, and held in no unmapped one.
    pub(super) fn check_extents(&self) -> Result<()> {
        for (extent, &state) in self.extents.states.iter().enumerate() {
            let blocks = self.blocks_of(extent);
            let may_hold = matches!(state, State::Mapped | State::Draining);
            ensure!(
                self.pool.is_open(blocks.clone()) == Some(state == State::Mapped)
                    && (may_hold || self.pool.num_held_in(blocks) == 0),
                Corrupt,
                "extent {extent} is {state:?}, which its blocks do not bear out"
            );
        }
        Ok(())
    }
}
