//! Changes of weights. A block is right only for the weights that computed it, and its hash does
//! not name them.
//!
//! So a change unpublishes what the old weights computed, in the tiers too. That also voids its
//! stores and loads. A request that runs across the change is *stale*: it goes on with the blocks
//! that it has, and publishes no more, since all that it computes depends on them.
//!
//! A caller can have the device's blocks *kept* instead. They are hit as before, but neither they
//! nor the blocks that continue them are ever stored to a tier.

use super::state::Cache;
use crate::history::{History, LruEstimates};
use crate::ids::{ROOT, Weights};
use crate::requests::Table;

impl Cache {
    /// Makes sure that no later request hits what these weights have computed so far. Requests may
    /// be running, but no step may be half built.
    ///
    /// ```
    /// # use kvtide_core::{AllocRequest, Cache, Layout, Weights};
    /// let mut cache = Cache::new(Layout::dense(100, 16)?);
    /// let (base, tuned) = ([[1; 32]], [[2; 32], [3; 32]]);
    /// cache.allocate("base", &AllocRequest::tokens(0, 16), &base)?;
    /// cache.publish("base", 16, &base)?;
    /// let with_adapter = AllocRequest { adapter: Some(7), ..AllocRequest::tokens(0, 32) };
    /// cache.allocate("tuned", &with_adapter, &tuned)?;
    /// cache.publish("tuned", 16, &tuned)?;
    ///
    /// cache.invalidate(Weights::Adapter(7));
    /// cache.publish("tuned", 32, &tuned)?;
    /// assert!(!cache.may_publish("tuned"));
    /// assert_eq!(cache.lookup(&tuned, 32, 33)?.num_tokens, 0);
    /// assert_eq!(cache.lookup(&base, 16, 17)?.num_tokens, 16);
    /// # Ok::<(), kvtide_core::Error>(())
    /// ```
    pub fn invalidate(&mut self, weights: Weights) {
        self.tiers.loads.release_all(&mut self.pool);
        self.disk.iter_mut().for_each(|disk| disk.on_new_weights());
        self.pool.unpublish_computed_by(weights);
        self.mark_stale(|table| weights.affect(table.adapter));
        if weights == Weights::Model {
            self.history.iter_mut().for_each(History::on_reset);
            (self.lru_estimates.iter_mut()).for_each(LruEstimates::on_reset);
        }
    }

    /// Lets later requests hit what these weights have computed so far, but only on the device.
    pub fn keep(&mut self, weights: Weights) {
        self.tiers.loads.release_all(&mut self.pool);
        self.disk.iter_mut().for_each(|disk| disk.on_new_weights());
        self.pool.keep_on_device(weights);
        // These have no node from which their later blocks would inherit that they are kept.
        self.mark_stale(|table| weights.affect(table.adapter) && table.last_node == ROOT);
    }

    /// Whether a request has blocks, and is not stale.
    pub fn may_publish(&self, request: &str) -> bool {
        (self.tables.find(request)).is_ok_and(|id| !self.tables[id].is_stale)
    }

    /// Whether any prefix is kept, or any request is stale.
    pub fn has_old_blocks(&self) -> bool {
        let is_stale = |id| self.tables[id].is_stale;
        self.pool.tree().origins().any_kept() || self.tables.named().any(is_stale)
    }

    fn mark_stale(&mut self, is_affected: impl Fn(&Table) -> bool) {
        for id in self.tables.named().collect::<Vec<_>>() {
            let table = &mut self.tables[id];
            table.is_stale |= is_affected(table) && table.blocks().next().is_some();
        }
    }
}
