//! Which weights computed each prefix, as far as its hash does not say.

use hashbrown::{HashMap, HashSet};

use crate::ids::{AdapterId, NodeId};

/// A node inherits its parent's origin, since its blocks are computed from the parent's. The base
/// model's current weights need no entry, so a cache with no other origin pays nothing.
#[derive(Default)]
pub struct Origins {
    adapters: HashMap<NodeId, AdapterId>,
    /// The prefixes that were [kept](crate::Cache::keep) across a change of weights.
    kept: HashSet<NodeId>,
}

impl Origins {
    pub fn adapter(&self, node: NodeId) -> Option<AdapterId> {
        self.adapters.get(&node).copied()
    }

    pub fn set_adapter(&mut self, node: NodeId, adapter: AdapterId) {
        self.adapters.insert(node, adapter);
    }

    #[inline]
    pub fn is_kept(&self, node: NodeId) -> bool {
        self.any_kept() && self.kept.contains(&node)
    }

    pub fn any_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn set_kept(&mut self, node: NodeId, is_kept: bool) {
        match is_kept {
            true => self.kept.insert(node),
            false => self.kept.remove(&node),
        };
    }

    #[inline]
    pub(super) fn add(&mut self, node: NodeId, parent: NodeId) {
        if let Some(adapter) = self.adapter(parent) {
            self.set_adapter(node, adapter);
        }
        if self.is_kept(parent) {
            self.kept.insert(node);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, node: NodeId) {
        if self.any_kept() || !self.adapters.is_empty() {
            self.adapters.remove(&node);
            self.kept.remove(&node);
        }
    }
}
