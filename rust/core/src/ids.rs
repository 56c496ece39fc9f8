//! The names by which the cache's parts refer to blocks, groups and prefixes.

/// The index of a block in the engine's KV tensors.
pub type BlockId = u32;

/// The block with which engines pad their block tables. It is never allocated.
pub const NULL_BLOCK: BlockId = 0;

/// The index of a group of layers in the [`Layout`](crate::Layout).
pub type GroupId = u16;

/// The engine's number for an adapter. Requests with different adapters share no hash.
pub type AdapterId = u32;

/// The weights that a change concerns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weights {
    /// The model's own, which every adapter builds on.
    Model,
    /// One adapter's.
    Adapter(AdapterId),
}

impl Weights {
    /// Whether they take part in computing the blocks of a request with this adapter.
    pub(crate) fn affect(self, adapter: Option<AdapterId>) -> bool {
        self == Self::Model || Some(self) == adapter.map(Self::Adapter)
    }
}

/// A node of the prefix tree, which stands for one prefix.
pub type NodeId = u32;

/// The node of the empty prefix. No block holds that prefix, so it also stands for "none".
pub const ROOT: NodeId = 0;

/// What a lookup finds a block by: the prefix whose last tokens it holds, and its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub node: NodeId,
    pub group: GroupId,
}

/// The one or two keys of a published block. [`ROOT`] stands for a key that it lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keys {
    pub group: GroupId,
    /// The prefix that ends where the block ends.
    pub full: NodeId,
    /// A prefix that ends inside the block, for a partial hit.
    pub partial: NodeId,
}

impl Keys {
    pub fn one(Key { node, group }: Key, is_partial: bool) -> Self {
        let (full, partial) = match is_partial {
            true => (ROOT, node),
            false => (node, ROOT),
        };
        Self {
            group,
            full,
            partial,
        }
    }

    /// The key of the longer prefix.
    pub fn longest(self) -> Key {
        let node = match self.full {
            ROOT => self.partial,
            full => full,
        };
        let group = self.group;
        Key { node, group }
    }

    /// The union of both sets of keys. Where both have a key, `newer` wins.
    pub fn and(self, newer: Self) -> Self {
        let pick = |old, new| if new == ROOT { old } else { new };
        Self {
            full: pick(self.full, newer.full),
            partial: pick(self.partial, newer.partial),
            ..newer
        }
    }
}
