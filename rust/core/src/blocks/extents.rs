//! The extents of an elastic pool. An extent is a range of block ids that is mapped as a whole.
//!
//! ```text
//! Unmapped ──▶ Mapping ──▶ Mapped ◀──▶ Draining ──▶ Retiring ──▶ Unmapping ──▶ Unmapped
//! ```

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

use hashbrown::HashMap;

use crate::ids::BlockId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExtentState {
    Unmapped,
    /// The workers are mapping it.
    Mapping,
    /// Its blocks can be allocated. No other state allows that.
    Mapped,
    /// It waits for its blocks to be moved, evicted or freed.
    Draining,
    /// None of its blocks is in use or cached, but steps or copies may still touch them.
    Retiring,
    /// The workers are unmapping it.
    Unmapping,
}

/// A map or an unmap for every worker to make. [`Elastic::complete`](crate::Elastic) answers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Command {
    /// The command's number, which no other command has.
    pub number: u64,
    /// The extent's index.
    pub extent: usize,
    /// Whether to map the extent. Otherwise it is to be unmapped.
    pub is_map: bool,
}

/// The state of each extent. A fixed pool has none.
#[derive(Default)]
pub struct Extents {
    extent_size: usize,
    num_blocks: usize,
    states: Vec<ExtentState>,
    /// The extents in each state.
    by_state: [BTreeSet<usize>; 6],
    num_commands: u64,
    /// The commands that are under way, by number.
    pending: HashMap<u64, Command>,
}

impl Extents {
    /// Only the first extent starts out mapped. It stays so, since it has the null block.
    pub fn new(num_blocks: usize, extent_size: usize) -> Self {
        let num_extents = num_blocks.div_ceil(extent_size);
        let mut extents = Self {
            extent_size,
            num_blocks,
            states: vec![ExtentState::Unmapped; num_extents],
            ..Self::default()
        };
        extents.by_state[ExtentState::Unmapped as usize].extend(0..num_extents);
        extents.set(0, ExtentState::Mapped);
        extents
    }

    /// The number of blocks in an extent. The last may have fewer.
    pub fn extent_size(&self) -> usize {
        self.extent_size
    }

    pub fn states(&self) -> &[ExtentState] {
        &self.states
    }

    /// The extents in any of these states, state by state and in order.
    pub fn select(&self, states: &[ExtentState]) -> impl Iterator<Item = usize> {
        (states.iter()).flat_map(|&it| self.by_state[it as usize].iter().copied())
    }

    #[inline]
    pub fn count(&self, states: &[ExtentState]) -> usize {
        (states.iter().map(|&it| self.by_state[it as usize].len())).sum()
    }

    pub fn blocks_of(&self, extent: usize) -> Range<BlockId> {
        let start = extent * self.extent_size;
        start as BlockId..self.num_blocks.min(start + self.extent_size) as BlockId
    }

    pub fn set(&mut self, extent: usize, state: ExtentState) {
        let old = mem::replace(&mut self.states[extent], state);
        self.by_state[old as usize].remove(&extent);
        self.by_state[state as usize].insert(extent);
    }

    /// Starts to map or unmap an extent.
    pub fn issue(&mut self, extent: usize, is_map: bool) -> Command {
        self.num_commands += 1;
        let number = self.num_commands;
        let state = match is_map {
            true => ExtentState::Mapping,
            false => ExtentState::Unmapping,
        };
        self.set(extent, state);
        let command = Command {
            number,
            extent,
            is_map,
        };
        self.pending.insert(number, command);
        command
    }

    /// Ends the command with this number, if it is under way.
    pub fn end(&mut self, number: u64) -> Option<Command> {
        self.pending.remove(&number)
    }
}
