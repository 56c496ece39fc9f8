//! What becomes of the blocks when weights change.

use super::Pool;
use super::copies::TierCopy;
use crate::error::{Result, ensure};
use crate::ids::{AdapterId, BlockId, Keys, NodeId, Weights};

impl Pool {
    /// Records that a node starts an adapter's prefix. The nodes below it inherit that.
    pub fn set_adapter(&mut self, node: NodeId, adapter: AdapterId) {
        self.tree.origins_mut().set_adapter(node, adapter);
    }

    /// Hides the blocks that these weights computed from lookups, wherever they lie.
    pub fn unpublish_computed_by(&mut self, weights: Weights) {
        match weights {
            Weights::Model => self.unpublish_all(),
            Weights::Adapter(_) => {
                for (block, _) in self.blocks_computed_by(weights) {
                    self.unpublish(block);
                }
            }
        }
        self.set_kept(weights, false);
    }

    /// Takes the blocks that these weights computed from the tiers, and keeps the device's there.
    pub fn keep_on_device(&mut self, weights: Weights) {
        for (block, keys) in self.blocks_computed_by(weights) {
            if !self.blocks.is_on_device(block) {
                self.unpublish(block);
            } else {
                self.drop_copy(block, keys);
                self.bar_from_tiers(block);
            }
        }
        self.set_kept(weights, true);
    }

    pub(super) fn bar_from_tiers(&mut self, block: BlockId) {
        if let Some(copies) = &mut self.copies {
            copies.set_copy(block, TierCopy::Barred);
        }
    }

    /// Checks that no kept block is in a tier, or could get there.
    pub(super) fn check_kept_blocks(&self) -> Result<()> {
        let Some(copies) = &self.copies else {
            return Ok(());
        };
        for (block, keys) in self.blocks_computed_by(Weights::Model) {
            ensure!(
                !self.tree.origins().is_kept(keys.longest().node)
                    || (self.blocks.is_on_device(block)
                        && copies.copy_of(block) == TierCopy::Barred),
                Corrupt,
                "block {block} was kept across a change of weights, but is not barred from tiers"
            );
        }
        Ok(())
    }

    fn blocks_computed_by(&self, weights: Weights) -> Vec<(BlockId, Keys)> {
        let origins = self.tree.origins();
        let published = (self.blocks.ids()).filter_map(|id| Some((id, self.blocks.keys(id)?)));
        let computed =
            published.filter(|(_, keys)| weights.affect(origins.adapter(keys.longest().node)));
        computed.collect()
    }

    fn set_kept(&mut self, weights: Weights, is_kept: bool) {
        let mut nodes: Vec<_> = self.tree.nodes().collect();
        let origins = self.tree.origins_mut();
        nodes.retain(|&node| weights.affect(origins.adapter(node)));
        (nodes.into_iter()).for_each(|node| origins.set_kept(node, is_kept));
    }
}
