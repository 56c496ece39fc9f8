//! The operator's calls, which list the members and bound them without joining the ledger.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::error::Error;
use super::folder::Folder;
use super::liveness::{LivenessLocks, Phase};
use super::member_id::MemberId;
use super::record::{Record, UNLIMITED};
use super::{bounds, sleep};

/// The most passes over the records in search of two that agree.
const READ_ATTEMPTS: usize = 8;

/// A live member, as an operator sees it.
pub struct Member {
    /// The member's id, which [`set_limit`] takes.
    pub id: String,
    /// The member's record, with the newest limit and budget.
    pub record: Record,
    /// The budget in force for the member's pool.
    pub pool_budget: u64,
    /// The KV memory that the member's device has for all pools together.
    pub device_room: u64,
}

/// Lists the live members on all devices, with an error for each record that cannot be read.
pub fn list_engines(path: &Path) -> Result<(Vec<Member>, Vec<Error>), Error> {
    let folder = match Folder::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Default::default()),
        folder => folder.map_err(Error::folder(path))?,
    };
    let mapped = |members: &[Member]| {
        members
            .iter()
            .map(|it| it.record.mapped)
            .collect::<Vec<_>>()
    };
    let mut listing = read_all(&folder).map_err(Error::folder(path))?;
    // The pass is repeated until two agree, since memory that moves between members during one
    // would be counted twice.
    for _ in 1..READ_ATTEMPTS {
        let previous = mapped(&listing.0);
        listing = read_all(&folder).map_err(Error::folder(path))?;
        if listing.1.is_empty() && mapped(&listing.0) == previous {
            break;
        }
    }
    Ok(listing)
}

/// Reads each live member's record once, and skips those that have no name yet.
fn read_all(folder: &Folder) -> io::Result<(Vec<Member>, Vec<Error>)> {
    let mut liveness = LivenessLocks::default();
    liveness.add_folder(folder)?;
    let (mut members, mut unreadable) = (Vec::new(), Vec::new());
    for device in folder
        .member_ids()?
        .iter()
        .map(|id| id.device)
        .collect::<BTreeSet<_>>()
    {
        let (mut ids, mut records) = (Vec::new(), Vec::new());
        for (id, _) in liveness
            .list_live(device)?
            .into_iter()
            .filter(|&(_, phase)| phase == Phase::Joined)
        {
            match folder.read_record(id) {
                Ok(record) if record.name.is_empty() => {}
                Ok(mut record) => {
                    record.limit = folder.read_limit(id).unwrap_or(record.limit);
                    record.budget = folder.read_budget(&record).unwrap_or(record.budget);
                    ids.push(id);
                    records.push(record);
                }
                Err(error) => unreadable.push(error),
            }
        }
        members.extend(ids.iter().zip(&records).map(|(id, record)| Member {
            id: id.to_string(),
            record: record.clone(),
            pool_budget: bounds::pool_budget(&records, &record.pool),
            device_room: bounds::device_room(&records),
        }));
    }
    Ok((members, unreadable))
}

/// Limits a member for as long as it lives, or lifts its limit. Its `min` still applies.
///
/// ```
/// use kvtide_memory::ledger::{Account, list_engines, set_limit};
///
/// # let parent = tempfile::tempdir()?;
/// # let folder = parent.path().join("ledger");
/// let account = Account::join(&folder, "cpu", "default", "chat", Some(16), None)?;
/// let (members, _unreadable) = list_engines(&folder)?;
/// set_limit(&folder, &members[0].id, Some(4))?;
/// assert_eq!(account.max_charge(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn set_limit(path: &Path, id: &str, limit: Option<u64>) -> Result<(), Error> {
    let id = MemberId::parse(id)
        .ok_or_else(|| Error::InvalidArgument(format!("no member has the id {id:?}")))?;
    let folder = Folder::open(path).map_err(Error::folder(path))?;
    (folder.write_limit(id, limit.unwrap_or(UNLIMITED))).map_err(Error::folder(path))?;
    folder.nudge(id);
    Ok(())
}

/// Checks that every engine of a pool on a device could have its `min` under a new budget.
pub fn check_budget(path: &Path, device: &str, pool: &str, budget: u64) -> Result<(), Error> {
    let members = members_on(path, device, pool)?;
    let mut records: Vec<_> = members.into_iter().map(|it| it.record).collect();
    for record in records.iter_mut().filter(|it| it.pool == pool) {
        record.budget = budget;
    }
    sleep::check_turns(&records).and_then(|()| bounds::check_minimums(&records))
}

/// Replaces the budgets of a pool's members on a device. This lasts, for later members too,
/// until the pool has no member there.
///
/// ```
/// use kvtide_memory::ledger::{Account, set_budget};
///
/// # let parent = tempfile::tempdir()?;
/// # let folder = parent.path().join("ledger");
/// let account = Account::join(&folder, "cpu", "default", "chat", Some(16), None)?;
/// set_budget(&folder, "cpu", "default", 24)?;
/// assert_eq!(account.max_charge(), 24);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn set_budget(path: &Path, device: &str, pool: &str, budget: u64) -> Result<(), Error> {
    let members = members_on(path, device, pool)?;
    let folder = Folder::open(path).map_err(Error::folder(path))?;
    (folder.write_budget(&members[0].record, budget)).map_err(Error::folder(path))?;
    for id in members.iter().filter_map(|it| MemberId::parse(&it.id)) {
        folder.nudge(id);
    }
    Ok(())
}

/// Lists a device's members, with one of `pool` first.
fn members_on(path: &Path, device: &str, pool: &str) -> Result<Vec<Member>, Error> {
    let (mut members, _) = list_engines(path)?;
    members.retain(|it| it.record.device == device);
    members.sort_by_key(|it| it.record.pool != pool);
    match members.first() {
        Some(first) if first.record.pool == pool => Ok(members),
        _ => Err(Error::InvalidArgument(format!(
            "no engine on {device} is in the pool '{pool}'"
        ))),
    }
}
