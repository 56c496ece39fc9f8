//! The adaptive policy's state, and its choice of a victim.

use std::ops::RangeInclusive;

use hashbrown::HashMap;

use super::dependants::Dependants;
use super::recency::{Recency, RecencyWindow};
use super::runs::Runs;
use super::soft_pins::SoftPins;
use super::victim::Ranking;
use crate::blocks::Blocks;
use crate::config::Layout;
use crate::error::{Result, ensure};
use crate::eviction::messages::{Context, Queue};
use crate::history::{Class, History, Outcome};
use crate::ids::{BlockId, Key, NodeId, ROOT};
use crate::index::PrefixTree;
use crate::saved::{Reader, Writer};

/// The number of ticks between updates of the hit densities, after the first few hundred.
const UPDATE_EVERY: u64 = 32;
/// The halvings of an extra checkpoint's score. With at least one, it goes before its attention.
const HALVINGS: RangeInclusive<f32> = 1.0..=12.0;

pub struct Adaptive {
    pub(super) layout: Layout,
    pub(super) runs: Runs,
    pub(super) ranking: Ranking,
    recency: Recency,
    /// Whether the recency window covers every block, and no waiting request's hit is protected.
    pub keeps_lru_order: bool,
    /// The queue for each block of an extra checkpoint that is still in use.
    extras_in_use: HashMap<BlockId, Queue>,
    dependants: Dependants,
    pub(super) soft_pins: SoftPins,
    /// Where each block belongs that a connector still pinned when its request ended.
    pub(super) late_blocks: HashMap<BlockId, LateBlock>,
    pub(super) next_free_order: u64,
}

/// The place that a pinned block would have had among its request's freed blocks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LateBlock {
    /// Its number in the order of freeing. Only blocks of one batch have consecutive numbers.
    pub free_order: u64,
    pub queue: Queue,
}

/// What the policy has learned beside the history, across a restart.
#[derive(Default)]
pub struct SavedPolicy {
    recency: Recency,
    num_reuses: u64,
}

impl SavedPolicy {
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            recency: Recency::read(reader)?,
            num_reuses: reader.get(0..=u64::MAX / 2)?,
        })
    }
}

impl Adaptive {
    pub fn new(layout: &Layout) -> Self {
        Self {
            layout: layout.clone(),
            runs: Runs::new(layout.total_blocks()),
            ranking: Ranking::default(),
            recency: Recency::default(),
            keeps_lru_order: false,
            extras_in_use: HashMap::new(),
            dependants: Dependants::new(layout),
            soft_pins: SoftPins::default(),
            late_blocks: HashMap::new(),
            next_free_order: 0,
        }
    }

    pub fn save(&self, writer: &mut Writer) {
        self.recency.save(writer);
        writer.put(self.ranking.num_reuses);
    }

    pub fn restore(&mut self, saved: SavedPolicy, history: &History) {
        (self.recency, self.ranking.num_reuses) = (saved.recency, saved.num_reuses);
        self.ranking.scores.hit_density = history.ghosts.unfaded_hit_density();
        self.runs.set_time(history.ghosts.now());
    }

    pub fn insert(&mut self, block: BlockId, queue: Queue) {
        match self.extras_in_use.remove(&block) {
            Some(extra) if queue != Queue::EvictFirst => self.runs.insert_aside(block, extra),
            _ => self.runs.insert(block, queue),
        }
    }

    pub fn on_extra_checkpoint(&mut self, blocks: &[BlockId], class: Class, worth: f32) {
        // A checkpoint that is worth as much as its attention gets the same score as that.
        if worth >= 1.0 {
            return;
        }
        let num_halvings = (-worth.log2())
            .round()
            .clamp(*HALVINGS.start(), *HALVINGS.end()) as u8;
        let queue = Queue::ExtraCheckpoint {
            class,
            num_halvings,
            is_on_disk: false,
        };
        self.extras_in_use
            .extend(blocks.iter().map(|&block| (block, queue)));
    }

    pub fn forget_extra(&mut self, block: BlockId) {
        self.extras_in_use.remove(&block);
    }

    pub fn end_batch(&mut self) {
        self.runs.end_run();
    }

    pub fn remove(&mut self, block: BlockId) {
        self.runs.remove(block);
    }

    pub fn replace(&mut self, old: BlockId, new: BlockId, is_evictable: bool) {
        if is_evictable {
            self.runs.replace(old, new);
        } else if let Some(queue) = self.extras_in_use.remove(&old) {
            self.extras_in_use.insert(new, queue);
        }
    }

    pub fn demote(&mut self, block: BlockId) {
        self.runs.demote(block);
    }

    pub fn set_on_disk(&mut self, block: BlockId) {
        self.runs.set_on_disk(block);
    }

    pub fn order(&self) -> Vec<BlockId> {
        self.ranking.order(&self.runs)
    }

    /// Ages every block by one tick, and now and then fetches new hit densities from the history.
    pub fn on_start(
        &mut self,
        history: &mut History,
        outcome: Option<Outcome>,
        context: &Context<'_>,
    ) {
        let (now, ranking) = (history.ghosts.now(), &mut self.ranking);
        if now.is_multiple_of((now / 8 + 1).next_power_of_two().min(UPDATE_EVERY)) {
            ranking.scores.hit_density = history.ghosts.hit_density();
        }
        ranking.scores.horizon = history.ghosts.horizon();
        ranking.pool_blocks = self.layout.total_blocks() - context.blocks.usage().unmapped;
        if let Some(outcome) = outcome {
            ranking.num_reuses += u64::from(outcome.reused > 0);
            ranking.scores.lru_lifetime = outcome.lru_lifetime;
            let pool_tokens = self.layout.tokens_in(ranking.pool_blocks);
            ranking.window = self.recency.observe(&outcome, pool_tokens);
        }
        if self.keeps_lru_order {
            ranking.window = RecencyWindow::EVERYTHING;
        }
        self.runs.set_time(now);
    }

    pub fn choose_victim(&mut self, context: &mut Context<'_>) -> Option<BlockId> {
        loop {
            if let Some(block) = self.runs.chosen_tail(|runs| self.ranking.choose(runs)) {
                if !self.dependants.exist(block, context.blocks, context.tree) {
                    return Some(block);
                }
                self.runs.set_blocked(block, true);
            } else if let Some(node) = self.soft_pins.drop_weakest() {
                self.move_node_ref(node, ROOT, context);
            } else {
                return self.runs.blocked_tails().next();
            }
        }
    }

    /// Unblocks the runs whose tails have lost their last dependant with this node.
    pub fn on_node_released(&mut self, node: NodeId, context: &Context<'_>) {
        let (blocks, tree) = (context.blocks, &*context.tree);
        let node = tree.nearest_live(node);
        for (group, _) in self.layout.numbered_groups() {
            // Only the oldest copy needs a look: nothing depends on a block that has a copy.
            if let Some(block) = tree.block(Key { node, group })
                && blocks.is_evictable(block)
                && !self.dependants.exist(block, blocks, tree)
            {
                if self.dependants.is_unreachable(block, blocks, tree) {
                    self.runs.demote(block);
                }
                self.runs.set_blocked(block, false);
            }
        }
    }

    pub fn on_reset(&mut self, context: &mut Context<'_>) {
        while let Some(node) = self.soft_pins.drop_weakest() {
            self.move_node_ref(node, ROOT, context);
        }
    }

    /// Moves a soft pin's reference from one node to another.
    pub(super) fn move_node_ref(&mut self, from: NodeId, to: NodeId, context: &mut Context<'_>) {
        context.tree.move_ref(from, to);
        if from != ROOT {
            self.on_node_released(from, context);
        }
    }

    pub fn node_refs(&self) -> Vec<NodeId> {
        self.soft_pins.nodes().collect()
    }

    /// Checks that each blocked run has a dependant. Without one it would never be evicted.
    pub fn check_integrity(&self, blocks: &Blocks, tree: &PrefixTree) -> Result<()> {
        for block in self.runs.blocked_tails() {
            let has_copies = (blocks.keys(block)).is_some_and(|it| tree.has_copies(it.longest()));
            ensure!(
                self.dependants.exist(block, blocks, tree) || has_copies,
                Corrupt,
                "block {block} is kept from eviction, but nothing depends on it"
            );
        }
        let mut extras = self.extras_in_use.keys();
        ensure!(
            extras.all(|&it| blocks.is_published(it) && !blocks.is_evictable(it)),
            Corrupt,
            "a block is marked as an extra checkpoint in use, but is none"
        );
        Ok(())
    }
}
