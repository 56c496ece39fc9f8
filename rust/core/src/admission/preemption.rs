//! Which running request gives way to a more urgent one, where the engine schedules by priority.

use hashbrown::HashMap;

use super::state::Admission;
use crate::ids::BlockId;

impl Admission<'_> {
    /// The request to preempt for `urgent`: the least urgent of `running`, and of those the latest.
    /// There is none unless preempting all that are less urgent would make enough room.
    pub fn victim_for(
        &mut self,
        urgent: &str,
        running: &[String],
        lacks_slot: bool,
        lacks_blocks: bool,
    ) -> Option<String> {
        let waiter = self.state.queue.get(urgent)?;
        // One slot is enough. If the request still waits, it is for something else, such as a LoRA.
        let lacks_slot = lacks_slot && self.state.slot_was_freed_for.as_deref() != Some(urgent);
        if !(lacks_slot || lacks_blocks) {
            return None;
        }
        let ranked = running.iter().filter_map(|name| {
            let arrival = self.running(name)?.arrival;
            Some(((arrival.priority, arrival.order), name))
        });
        let less_urgent: Vec<_> = ranked
            .filter(|((priority, _), _)| *priority > waiter.arrival.priority)
            .collect();
        let victim = less_urgent.iter().max()?.1;
        let num_freed = self.num_held_only_by(less_urgent.iter().map(|(_, name)| name.as_str()));
        if waiter.num_blocks(self.layout) > self.pool.blocks().usage().free() + num_freed {
            return None;
        }
        self.state.slot_was_freed_for = Some(urgent.to_owned());
        Some(victim.clone())
    }

    /// The number of blocks that would be free if these requests ended.
    fn num_held_only_by<'a>(&self, requests: impl Iterator<Item = &'a str>) -> usize {
        let mut refs = HashMap::<BlockId, u32>::new();
        for table in requests.filter_map(|name| self.tables.find(name).ok()) {
            (self.tables[table].blocks()).for_each(|block| *refs.entry(block).or_default() += 1);
        }
        let pool = self.pool.blocks();
        refs.into_iter()
            .filter(|&(block, count)| pool.refs(block) == count)
            .count()
    }
}
