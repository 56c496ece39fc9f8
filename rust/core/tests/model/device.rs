//! A model of the device's memory, which knows what every slot and every state holds.
//!
//! A step runs as soon as it is allocated. It checks all that its layers would read.

use std::collections::BTreeMap;
use std::ops::Range;

use kvtide_core::{BlockCopy, BlockId, Group, LayerKind, NULL_BLOCK, Step, Transfer};

/// The tokens of a request. All requests agree, until one of them forks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Text {
    pub fork_position: usize,
    pub branch: u8,
}

/// What names a prefix: its length, and its fork if it has reached that.
type Prefix = (usize, Option<Text>);

impl Text {
    pub fn prefix(self, length: usize) -> Prefix {
        let has_forked = self.branch > 0 && length > self.fork_position;
        (length, has_forked.then_some(self))
    }
}

const LARGEST_BLOCK: usize = 8;

/// A block has a group and a prefix in each token's slot. A state takes only the first slot.
type Contents = [Option<(usize, Prefix)>; LARGEST_BLOCK];

pub struct Device {
    /// The contents of each block, or `None` for a block that is unmapped.
    blocks: Vec<Option<Contents>>,
    host: BTreeMap<BlockId, Contents>,
}

/// One request's view of one group.
pub struct View<'a> {
    pub id: usize,
    pub group: &'a Group,
    pub row: &'a [BlockId],
    pub text: Text,
}

impl Device {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            blocks: vec![Some(Contents::default()); num_blocks],
            host: BTreeMap::new(),
        }
    }

    pub fn set_mapped(&mut self, blocks: Range<usize>, is_mapped: bool) {
        let end = blocks.end.min(self.blocks.len());
        self.blocks[blocks.start..end].fill(is_mapped.then(Contents::default));
    }

    pub fn assert_mapped(&self, block: BlockId) {
        assert!(
            self.blocks[block as usize].is_some(),
            "block {block} is unmapped"
        );
    }

    pub fn copy(&mut self, copy: BlockCopy) {
        *self.block(copy.destination) = *self.block(copy.source);
    }

    pub fn transfer(&mut self, transfer: &Transfer) {
        for (&on_device, &on_host) in transfer.device_blocks.iter().zip(&transfer.tier_blocks) {
            if transfer.request.is_some() {
                *self.block(on_device) = self.host.get(&on_host).copied().unwrap_or_default();
            } else {
                let contents = *self.block(on_device);
                self.host.insert(on_host, contents);
            }
        }
    }

    /// What the host holds is out of date, as after a change of weights.
    pub fn spoil_host(&mut self) {
        self.host.clear();
    }

    /// Writes the keys of these positions, where the row has a block for them.
    pub fn write_keys(&mut self, view: &View<'_>, positions: Range<usize>) {
        for position in positions {
            let (block, offset) = view.slot(position);
            self.block(block)[offset] = Some((view.id, view.text.prefix(position + 1)));
        }
    }

    /// Writes the keys of drafts, which are all rejected.
    pub fn spoil_keys(&mut self, view: &View<'_>, positions: Range<usize>) {
        for (block, offset) in positions.map(|it| view.slot(it)) {
            self.block(block)[offset] = None;
        }
    }

    pub fn check_keys(&mut self, view: &View<'_>, step: &Step, num_prompt_tokens: usize) {
        let (start, behind) = (step.start, |span| step.start.saturating_sub(span));
        let (head, tail) = match view.group.kind {
            LayerKind::FullAttention => (0, 0),
            LayerKind::Rswa { window } => (num_prompt_tokens.min(start), behind(window)),
            LayerKind::SlidingWindow(window) => (0, behind(window.lookback)),
            LayerKind::ChunkedLocal { chunk } => (0, behind(start % chunk)),
            kind => unreachable!("{kind:?} has no keys"),
        };
        for position in (0..head).chain(tail..start) {
            let (block, offset) = view.slot(position);
            assert_ne!(block, NULL_BLOCK, "token {position} has no block");
            let expected = Some((view.id, view.text.prefix(position + 1)));
            assert_eq!(self.block(block)[offset], expected, "in block {block}");
        }
    }

    pub fn write_state(&mut self, view: &View<'_>, block: BlockId, position: usize) {
        self.block(block)[0] = Some((view.id, view.text.prefix(position)));
    }

    pub fn check_state(&mut self, view: &View<'_>, block: BlockId, position: usize) {
        assert_ne!(block, NULL_BLOCK, "the state at {position} has no block");
        let expected = Some((view.id, view.text.prefix(position)));
        assert_eq!(self.block(block)[0], expected, "in block {block}");
    }

    fn block(&mut self, block: BlockId) -> &mut Contents {
        self.assert_mapped(block);
        self.blocks[block as usize].as_mut().unwrap()
    }
}

impl View<'_> {
    /// The column of the last of `num_tokens` tokens.
    pub fn last_column(&self, num_tokens: usize) -> usize {
        (num_tokens - 1) / self.group.block_size
    }

    fn slot(&self, position: usize) -> (BlockId, usize) {
        let size = self.group.block_size;
        (self.row[position / size], position % size)
    }
}
