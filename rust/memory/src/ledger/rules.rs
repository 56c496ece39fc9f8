//! What must always hold among the engines of one device.

use super::Error;
use super::record::{Record, UNLIMITED};

/// A hold lapses unless it is renewed, so that a stopped holder blocks nobody for long.
pub const HOLD_LAPSES_MS: u64 = 3000;

pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

pub fn pool_budget(engines: &[Record], pool: &str) -> u64 {
    engines
        .iter()
        .filter(|it| it.pool == pool)
        .map(|it| it.budget)
        .min()
        .unwrap_or(UNLIMITED)
}

pub fn capacity(engines: &[Record]) -> u64 {
    engines
        .iter()
        .map(|it| it.terms.capacity)
        .min()
        .unwrap_or(UNLIMITED)
}

fn overheads(engines: &[Record]) -> u64 {
    total(engines.iter().map(|it| it.terms.overhead))
}

/// What the device has for KV memory, over all pools.
pub fn device_room(engines: &[Record]) -> u64 {
    match capacity(engines) {
        UNLIMITED => UNLIMITED,
        capacity => capacity.saturating_sub(overheads(engines)),
    }
}

/// The most that the first engine may have mapped beside the rest, if they leave it anything.
pub fn most_beside_the_rest(engines: &[Record]) -> Option<u64> {
    let (own, neighbours) = (&engines[0], &engines[1..]);
    let reserved = |it: &Record| it.mapped.saturating_add(it.pending).max(it.terms.floor);
    let in_pool = total(
        neighbours
            .iter()
            .filter(|it| it.pool == own.pool)
            .map(reserved),
    );
    let on_device = total(neighbours.iter().map(reserved));
    let left = |bound: u64, taken| match bound {
        UNLIMITED => Some(UNLIMITED),
        _ => bound.checked_sub(taken),
    };
    let in_pool = left(pool_budget(engines, &own.pool), in_pool)?;
    let on_device = left(device_room(engines), on_device)?;
    Some(own.most().min(in_pool).min(on_device))
}

/// Whose turn it is to hold the device. Later holders wait, or they would block each other.
pub fn holder(engines: &[Record], now: u64) -> Option<usize> {
    let holds = engines
        .iter()
        .enumerate()
        .filter_map(|(index, it)| Some((index, it, it.hold?)));
    holds
        .filter(|(_, _, hold)| now.abs_diff(hold.renewed_at) < HOLD_LAPSES_MS)
        .min_by_key(|(_, engine, hold)| (hold.ticket, &engine.name))
        .map(|(index, ..)| index)
}

/// Checks the floors of the first engine's pool, and those of the device.
pub fn check_floors(engines: &[Record]) -> Result<(), Error> {
    let check = |members: Vec<&Record>, room: u64, place: String| {
        let sum = total(members.iter().map(|it| it.terms.floor));
        if sum <= room {
            return Ok(());
        }
        let floors = members
            .iter()
            .map(|it| format!("{}: {}", it.name, size(it.terms.floor)));
        let (sum, floors) = (size(sum), floors.collect::<Vec<_>>().join(", "));
        Err(Error::FloorsDoNotFit(format!(
            "the floors add up to {sum} [{floors}], but {place}"
        )))
    };
    let Record { pool, device, .. } = &engines[0];
    let (budget, room) = (pool_budget(engines, pool), device_room(engines));
    let members = engines.iter().filter(|it| it.pool == *pool).collect();
    check(
        members,
        budget,
        format!("the budget of pool '{pool}' is {}", size(budget)),
    )?;
    let [left, capacity, overheads] = [room, capacity(engines), overheads(engines)].map(size);
    let place = format!(
        "{device} has {left} for KV memory: {capacity} less {overheads} of weights and headroom"
    );
    check(engines.iter().collect(), room, place)
}

fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.2} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}
