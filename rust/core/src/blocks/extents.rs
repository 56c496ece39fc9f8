//! The extents of an elastic pool. An extent is a range of block ids that is mapped as a whole.
//!
//! ```text
//! Unmapped ──▶ Mapping ──▶ Mapped ◀──▶ Draining ──▶ Retiring ──▶ Unmapping ──▶ Unmapped
//! ```

use std::ops::Range;

use crate::clock::StepId;
use crate::ids::BlockId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExtentState {
    Unmapped,
    /// The workers are mapping it, on the command with this number.
    Mapping(u64),
    /// Its blocks can be allocated. No other state allows that.
    Mapped,
    /// Its cached blocks have been evicted, and it waits for those in use to be freed.
    Draining,
    /// None of its blocks is in use, but steps up to this one may still touch them.
    Retiring(StepId),
    /// The workers are unmapping it, on the command with this number.
    Unmapping(u64),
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
    num_commands: u64,
}

impl Extents {
    /// Only the first extent starts out mapped. It stays so, since it has the null block.
    pub fn new(num_blocks: usize, extent_size: usize) -> Self {
        let mut states = vec![ExtentState::Unmapped; num_blocks.div_ceil(extent_size)];
        states[0] = ExtentState::Mapped;
        Self {
            extent_size,
            num_blocks,
            states,
            num_commands: 0,
        }
    }

    /// The number of blocks in an extent. The last may have fewer.
    pub fn extent_size(&self) -> usize {
        self.extent_size
    }

    pub fn states(&self) -> &[ExtentState] {
        &self.states
    }

    /// The extents whose state passes a test, in order.
    pub fn select(&self, is_wanted: impl Fn(ExtentState) -> bool) -> Vec<usize> {
        let extents = 0..self.states.len();
        extents.filter(|&it| is_wanted(self.states[it])).collect()
    }

    pub fn blocks_of(&self, extent: usize) -> Range<BlockId> {
        let start = extent * self.extent_size;
        start as BlockId..self.num_blocks.min(start + self.extent_size) as BlockId
    }

    pub fn set(&mut self, extent: usize, state: ExtentState) {
        self.states[extent] = state;
    }

    /// Starts to map or unmap an extent.
    pub fn issue(&mut self, extent: usize, is_map: bool) -> Command {
        self.num_commands += 1;
        let number = self.num_commands;
        self.states[extent] = match is_map {
            true => ExtentState::Mapping(number),
            false => ExtentState::Unmapping(number),
        };
        Command {
            number,
            extent,
            is_map,
        }
    }

    /// The command with this number, if it is under way.
    pub fn pending(&self, number: u64) -> Option<Command> {
        let (mapping, unmapping) = (ExtentState::Mapping(number), ExtentState::Unmapping(number));
        let extent = (self.states.iter()).position(|&it| it == mapping || it == unmapping)?;
        Some(Command {
            number,
            extent,
            is_map: self.states[extent] == mapping,
        })
    }
}
