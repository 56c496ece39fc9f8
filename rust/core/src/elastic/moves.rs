//! Moving blocks out of draining extents.
//!
//! Blocks move as a step begins, when every step that has written them has been dispatched. The
//! worker copies them before it runs that step. A block in use moves only if all its references are
//! columns of requests' rows, and no connector is copying it. Each such request gets a [`RowPatch`]
//! with its next step. The source is neither unmapped nor reused until the step with the copy has
//! been acknowledged.

use std::collections::BTreeMap;
use std::iter::repeat;

use super::state::{Cell, Elastic, Movable};
use crate::blocks::ExtentState;
use crate::dedup::RowPatch;
use crate::ids::BlockId;
use crate::requests::TableId;

/// A step moves at most this part of the pool, or `MIN_MOVES` blocks, so that it stays short.
const MOVES_DIVISOR: usize = 16;
const MIN_MOVES: usize = 1024;

impl Elastic<'_> {
    /// Says which blocks the engine can move. At first it can move none.
    pub fn set_movable(&mut self, movable: Movable) {
        self.state.movable = movable;
    }

    /// Whether cached blocks wait to be moved or stored, so that even an idle engine should step.
    pub fn has_work(&self) -> bool {
        self.pool.blocks().num_cached_draining() > 0 || !self.are_moves_acked()
    }

    /// The patches for the requests whose rows the worker can patch before this step.
    pub fn take_patches(&mut self, can_patch: impl Fn(&str) -> bool) -> Vec<(String, RowPatch)> {
        let mut patches = Vec::new();
        self.state.unsent.retain(|&table, cells| {
            let name = self.tables[table].name();
            if can_patch(name) {
                let cells = (cells.iter()).map(|(&(group, column), &block)| (group, column, block));
                let own = RowPatch::covering(cells.collect()).into_iter();
                patches.extend(own.map(|patch| (name.to_owned(), patch)));
            }
            !can_patch(name)
        });
        patches
    }

    pub(super) fn are_moves_acked(&self) -> bool {
        self.state.last_move <= self.steps.acked()
    }

    /// Evicts the draining extents' cached blocks where they lie, if they cannot be moved.
    pub(super) fn evict_unmovable(&mut self) {
        if self.state.movable == Movable::Nothing {
            (self.cached_draining().into_iter()).for_each(|block| self.pool.give_away(block));
        }
    }

    /// Moves what it can out of the draining extents. Returns the number of blocks that it has
    /// left for lack of room, which stores should make.
    pub(crate) fn move_out(&mut self) -> usize {
        if self.state.movable == Movable::Nothing {
            self.evict_unmovable();
            // Those that are left wait for a store, and no block that is ready can stand in.
            let num_left = self.pool.blocks().num_cached_draining();
            return num_left + usize::from(num_left > 0) * self.pool.num_ready();
        }
        let mut in_use = self.movable_in_use();
        // Each running request keeps room for its next blocks, or the move would preempt it.
        let for_growth = self.tables.num_named() * self.layout.groups.len();
        let num_free = self.pool.blocks().usage().free();
        in_use.truncate(num_free.saturating_sub(for_growth));
        let num_due = |this: &Self| in_use.len() + this.pool.blocks().num_cached_draining();
        while self.pool.blocks().usage().empty < num_due(self) && self.pool.give_away_one() {}

        let most = MIN_MOVES.max(self.layout.num_blocks / MOVES_DIVISOR);
        let (num_due, num_moved) = (num_due(self), most.min(self.pool.blocks().usage().empty));
        let cached = self.cached_draining().into_iter().zip(repeat(Vec::new()));
        for (source, cells) in in_use.into_iter().chain(cached).take(num_moved) {
            let destination = self.pool.move_block(source);
            self.state.last_move = self.steps.current();
            for (table, (group, column)) in cells {
                self.tables[table].rows[group as usize].blocks[column] = destination;
                let unsent = self.state.unsent.entry(table).or_default();
                unsent.insert((group, column), destination);
            }
        }
        num_due.saturating_sub(num_moved)
    }

    fn cached_draining(&self) -> Vec<BlockId> {
        let (extents, blocks) = (&self.state.extents, self.pool.blocks());
        let draining = extents.select(&[ExtentState::Draining]);
        let ids = draining.flat_map(|extent| extents.blocks_of(extent));
        let cached = ids.filter(|&block| blocks.is_evictable(block));
        cached.take(blocks.num_cached_draining()).collect()
    }

    /// The draining blocks that only rows refer to, in order, each with those rows' columns.
    fn movable_in_use(&self) -> Vec<(BlockId, Vec<(TableId, Cell)>)> {
        let (blocks, mut users) = (self.pool.blocks(), BTreeMap::<_, Vec<_>>::new());
        if self.state.movable == Movable::All {
            for table in self.tables.named() {
                for (group, row) in (0..).zip(&self.tables[table].rows) {
                    let columns = row.blocks.iter().copied().enumerate();
                    for (column, block) in columns.filter(|&(_, block)| blocks.is_draining(block)) {
                        let cells = users.entry(block).or_default();
                        cells.push((table, (group, column)));
                    }
                }
            }
        }
        users.retain(|&block, cells| {
            cells.len() == blocks.refs(block) as usize && !self.pins.is_in_transfer(block)
        });
        users.into_iter().collect()
    }
}
