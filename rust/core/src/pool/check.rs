//! What must always hold of a pool.

use super::{Pool, Slot};
use crate::error::ensure;
use crate::tree::{Keys, NodeId};
use crate::{BlockId, Result};

impl Pool {
    /// Checks the pool against the requests' tables: every block that they hold, and their pins.
    pub fn check_integrity(
        &self,
        held: impl Iterator<Item = BlockId>,
        pins: &[NodeId],
    ) -> Result<()> {
        let mut refs = vec![0; self.slots.len()];
        held.for_each(|block| refs[block as usize] += 1);
        let mut keys = vec![None; self.slots.len()];
        for (block, found) in self.tree.check_integrity(pins)? {
            let known: &mut Option<Keys> = &mut keys[block as usize];
            let both = known.map_or(found, |known| known.and(found));
            ensure!(
                known.is_none_or(|known| found.and(known) == both),
                Corrupt,
                "block {block} is in the tree twice"
            );
            *known = Some(both);
        }
        for (block, slot) in self.slots.iter().enumerate() {
            let (refs, key) = (refs[block], keys[block]);
            ensure!(
                (slot.refs(), slot.keys()) == (refs, key),
                Corrupt,
                "block {block} is {slot:?}, but {refs} tables hold it and the tree has {key:?}"
            );
        }

        let mut slots = (0..).zip(&self.slots);
        let num_withheld = self
            .slots
            .iter()
            .filter(|&&it| it == Slot::Withheld)
            .count();
        ensure!(
            num_withheld == self.num_withheld
                && slots.all(|(block, &slot)| {
                    slot.refs() > 0 || self.is_closed(block) == (slot == Slot::Withheld)
                }),
            Corrupt,
            "the withheld blocks are not the closed ones that no request holds"
        );

        let lists_exactly = |mut listed: Vec<BlockId>, wanted: fn(&Slot) -> bool| {
            listed.sort_unstable();
            let blocks = (0..).zip(&self.slots).filter(|(_, slot)| wanted(slot));
            blocks.map(|(block, _)| block).eq(listed)
        };
        let idle = self.policy.blocks();
        ensure!(
            idle.len() == self.num_idle
                && lists_exactly(idle, |slot| matches!(slot, Slot::Idle { .. })),
            Corrupt,
            "the eviction policy's blocks are not the idle blocks"
        );
        ensure!(
            lists_exactly(self.free.clone(), |slot| *slot == Slot::Free),
            Corrupt,
            "the free list's blocks are not the free blocks"
        );
        self.check_parked()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::{Key, ROOT};
    use crate::{Eviction, Layout};

    /// What the check says of a pool with block 1 idle and block 2 held, after `damage`.
    fn verdict(damage: impl FnOnce(&mut Pool)) -> String {
        let mut pool = Pool::new(&Layout::dense(4, 1).unwrap(), Eviction::Lru);
        let (idle, held) = (pool.take(), pool.take());
        let node = pool.tree.descend(ROOT, &[1; 32]);
        pool.publish(idle, Keys::one(Key { node, group: 0 }, false));
        pool.put(idle);
        assert_eq!(pool.check_integrity([held].into_iter(), &[]), Ok(()));
        damage(&mut pool);
        let result = pool.check_integrity([held].into_iter(), &[]);
        result.unwrap_err().to_string()
    }

    #[test]
    fn the_check_names_each_kind_of_damage() {
        let stale_hash = verdict(|pool| pool.slots[1] = Slot::Free);
        assert!(stale_hash.contains("block 1 is Free, but 0 tables hold it and the tree has Some"));
        assert!(verdict(|pool| pool.put(2)).contains("block 2 is Free, but 1 tables hold it"));
        assert!(verdict(|pool| pool.retain(1)).contains("but 0 tables hold it"));
        assert!(verdict(|pool| pool.policy.remove(1)).contains("policy"));
        assert!(verdict(|pool| pool.free.push(3)).contains("free list"));
        assert!(verdict(|pool| pool.free.clear()).contains("free list"));
        assert!(verdict(|pool| pool.tree.move_pin(ROOT, 1)).contains("pins"));
        assert!(verdict(|pool| _ = pool.tree.descend(ROOT, &[2; 32])).contains("leaked"));
    }
}
