//! The transfers under way, and the time by which each should have ended.
//!
//! ```text
//! due = max(now + STALL_SECONDS, when those before it are due) + bytes / least bandwidth
//! ```
//!
//! A transfer is *overdue* once that time and `STALL_STEPS` steps have passed. Time alone would not
//! do, since the workers report only with a step, and a step can take long.

use std::collections::BTreeMap;

use crate::admission::Seconds;
use crate::config::Layout;
use crate::ids::BlockId;
use crate::worker_ops::BlockCopy;

const STALL_SECONDS: Seconds = 1.0;
const STALL_STEPS: u64 = 16;

/// Blocks for the workers to copy to a tier, or from it. [`Tiers::end`](crate::Tiers::end) answers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Transfer {
    /// The transfer's number. Later transfers have higher numbers.
    pub number: u64,
    /// The request that a load is for. A store has none.
    pub request: Option<String>,
    /// The blocks on the device.
    pub device_blocks: Vec<BlockId>,
    /// The tier's block for each of those, counted from the tier's first.
    pub tier_blocks: Vec<BlockId>,
}

/// A transfer that has not ended. It holds a reference to its blocks, except a store's sources.
pub struct UnderWay {
    pub is_load: bool,
    pub copies: Vec<BlockCopy>,
    pub due_time: Seconds,
    due_step: u64,
}

#[derive(Default)]
pub struct Transfers {
    pub under_way: BTreeMap<u64, UnderWay>,
    /// The time at which the latest step was built.
    pub now: Seconds,
    pub num_steps: u64,
    pub block_bytes: f64,
    pub num_stored: u64,
    pub num_loaded: u64,
    last_number: u64,
}

impl Transfers {
    /// Starts a store, or a load for `request`, and puts it in the workers' terms.
    pub fn start(
        &mut self,
        layout: &Layout,
        request: Option<String>,
        copies: Vec<BlockCopy>,
    ) -> Transfer {
        let is_load = request.is_some();
        let ends = copies.iter().map(|copy| (copy.source, copy.destination));
        let (sources, destinations) = ends.unzip();
        let (count, device_blocks, mut tier_blocks): (_, _, Vec<_>) = match is_load {
            false => (&mut self.num_stored, sources, destinations),
            true => (&mut self.num_loaded, destinations, sources),
        };
        *count += copies.len() as u64;
        let tier = (layout.tiers.tier_of(tier_blocks[0])).expect("one end is in a tier");
        (tier_blocks.iter_mut()).for_each(|block| *block -= layout.tiers.of(tier).start);

        // In each direction, the workers copy one step's transfers together, after earlier ones.
        let mut ahead: Vec<_> = self.under_way.values_mut().collect();
        ahead.retain(|other| other.is_load == is_load);
        let due_times = ahead.iter().map(|other| other.due_time);
        let start = due_times.fold(self.now + STALL_SECONDS, f64::max);
        let due_time = start + copies.len() as f64 * self.block_bytes / tier.bandwidth().start;
        let due_step = self.num_steps + STALL_STEPS;
        for other in ahead.into_iter().filter(|other| other.due_step == due_step) {
            other.due_time = due_time;
        }
        let under_way = UnderWay {
            is_load,
            copies,
            due_time,
            due_step,
        };
        self.last_number += 1;
        self.under_way.insert(self.last_number, under_way);
        Transfer {
            number: self.last_number,
            request,
            device_blocks,
            tier_blocks,
        }
    }

    pub fn is_any_overdue(&self) -> bool {
        let mut transfers = self.under_way.values();
        transfers.any(|transfer| transfer.due_time < self.now && transfer.due_step < self.num_steps)
    }

    pub fn loads(&self) -> impl Iterator<Item = &BlockCopy> {
        let loads = self.under_way.values().filter(|transfer| transfer.is_load);
        loads.flat_map(|load| &load.copies)
    }

    pub fn stores(&self) -> impl Iterator<Item = &BlockCopy> {
        let stores = self.under_way.values().filter(|transfer| !transfer.is_load);
        stores.flat_map(|transfer| &transfer.copies)
    }
}
