//! The bounds that the members of one device must never exceed.
//!
//! ```text
//! pool_budget = the smallest budget in the pool
//! device_room = the smallest capacity - the sum of all overheads
//! committed   = max(mapped + pending, min)
//! max_mapped  = min(effective_max,
//!                   pool_budget - the sum of committed over the pool's other members,
//!                   device_room - the sum of committed over all other members)
//! ```
//!
//! For example, take a budget of 16 and no other bound. Beside a neighbour that has mapped 3 and
//! has a `min` of 5, a member may map 16 - max(3, 5) = 11.
//!
//! Each function takes the records of one device. Where it matters, the caller's own comes first.

use super::error::Error;
use super::record::{Record, UNLIMITED, are_one_engine};

/// Adds sizes. The sum saturates, so that it stays [`UNLIMITED`] if any size is.
pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// Returns the smallest budget that a member of `pool` gave.
pub fn pool_budget(records: &[Record], pool: &str) -> u64 {
    records
        .iter()
        .filter(|it| it.pool == pool)
        .map(|it| it.budget)
        .min()
        .unwrap_or(UNLIMITED)
}

/// Returns the smallest capacity that a member gave.
pub fn capacity(records: &[Record]) -> u64 {
    records
        .iter()
        .map(|it| it.quota.capacity)
        .min()
        .unwrap_or(UNLIMITED)
}

fn overheads(records: &[Record]) -> u64 {
    total(records.iter().map(|it| it.quota.overhead))
}

/// Returns the KV memory that the device has for all pools together.
pub fn device_room(records: &[Record]) -> u64 {
    match capacity(records) {
        UNLIMITED => UNLIMITED,
        capacity => capacity.saturating_sub(overheads(records)),
    }
}

/// Returns the memory that a member has, is charging, or is guaranteed.
pub fn committed(record: &Record) -> u64 {
    (record.mapped.saturating_add(record.pending)).max(record.quota.min)
}

/// Returns the most that the first member may have mapped, or `None` if its neighbours alone exceed
/// a bound.
pub fn max_mapped(records: &[Record]) -> Option<u64> {
    let (own, neighbours) = (&records[0], &records[1..]);
    let in_pool = total(
        neighbours
            .iter()
            .filter(|it| it.pool == own.pool)
            .map(committed),
    );
    let on_device = total(neighbours.iter().map(committed));
    let left = |bound: u64, taken| match bound {
        UNLIMITED => Some(UNLIMITED),
        _ => bound.checked_sub(taken),
    };
    let in_pool = left(pool_budget(records, &own.pool), in_pool)?;
    let on_device = left(device_room(records), on_device)?;
    Some(own.effective_max().min(in_pool).min(on_device))
}

/// Returns the bytes by which the minimums exceed `pool`'s budget, plus those by which they exceed
/// the device's room.
pub fn shortage(records: &[Record], pool: &str) -> u64 {
    let in_pool = records.iter().filter(|it| it.pool == pool);
    let in_pool = total(in_pool.map(|it| it.quota.min));
    let on_device = total(records.iter().map(|it| it.quota.min));
    total([
        in_pool.saturating_sub(pool_budget(records, pool)),
        total([on_device, overheads(records)]).saturating_sub(capacity(records)),
    ])
}

/// Checks that the minimums fit, both in the first member's pool and on the device.
pub fn check_minimums(records: &[Record]) -> Result<(), Error> {
    let check = |members: Vec<&Record>, room: u64, bound: String| {
        let sum = total(members.iter().map(|it| it.quota.min));
        if sum <= room {
            return Ok(());
        }
        let minimums = members
            .iter()
            .filter(|it| !it.sleep.is_lending)
            .map(|it| format!("{}: {}", it.name, size(it.quota.min)));
        let (sum, minimums) = (size(sum), minimums.collect::<Vec<_>>().join(", "));
        Err(Error::MinimumsDoNotFit(format!(
            "the minimums add up to {sum} [{minimums}], but {bound}"
        )))
    };
    let Record { pool, device, .. } = &records[0];
    let (budget, room) = (pool_budget(records, pool), device_room(records));
    let members = records.iter().filter(|it| it.pool == *pool).collect();
    check(
        members,
        budget,
        format!("the budget of pool '{pool}' is {}", size(budget)),
    )?;
    let [left, capacity, overheads] = [room, capacity(records), overheads(records)].map(size);
    let bound = format!(
        "{device} has {left} for KV memory: {capacity} less {overheads} of weights and headroom"
    );
    check(records.iter().collect(), room, bound)
}

/// Checks that the first member's longest request fits beside the other engines' minimums.
pub fn check_longest(records: &[Record]) -> Result<(), Error> {
    let mut raised = records.to_vec();
    for (index, Record { quota, .. }) in raised.iter_mut().enumerate() {
        if are_one_engine(records, 0, index) {
            quota.min = quota.min.max(quota.longest);
        }
    }
    check_minimums(&raised).map_err(|error| {
        let name = &records[0].name;
        Error::MinimumsDoNotFit(format!(
            "a longest request of '{name}' could never run, since with it {error}. \
             A lower --max-model-len needs less"
        ))
    })
}

/// Formats a size for a message.
fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}
