//! A read finds its blob under the folder's lock, and fetches and checks it under none.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Worker, length_of};
use crate::data::Data;
use crate::error::{Error, Result};
use crate::format::{MAX_RECORD_BYTES, Name, padded};
use crate::index::{Blob, Tables};
use crate::jobs::{Outcome, Task};
use crate::staging::can_go_straight;

impl Worker {
    pub(super) fn read_blocks(&mut self, task: &Task, names: &[Name]) -> Result<Vec<Outcome>> {
        let shared = self.shared.clone();
        let (blobs, data) = shared.visit(|tables, data| {
            let blobs = names.iter().map(|name| tables.find(name.short()));
            Ok((blobs.collect::<Result<Vec<_>>>()?, data.clone()))
        })?;
        let read = |(key, (name, blob)): (usize, (&Name, Option<Blob>))| {
            let Some(blob) = blob else {
                return Outcome::Missing;
            };
            let Some(mut lease) = shared.jobs.lease(task, key) else {
                return Outcome::Failed;
            };
            let read = self.read(
                &data,
                name,
                &blob,
                &mut shared.blocks.destination(&mut lease),
            );
            drop(lease);
            read.map_or_else(
                |fault| self.discard(name, &blob, &fault),
                |()| Outcome::Done,
            )
        };
        Ok(task
            .keys
            .clone()
            .zip(names.iter().zip(blobs))
            .map(read)
            .collect())
    }

    pub fn read_record(&mut self, name: &Name) -> Result<Option<Vec<u8>>> {
        let find =
            |tables: &mut Tables, data: &Arc<Data>| Ok((tables.find(name.short())?, data.clone()));
        let (blob, data) = self.shared.visit(find)?;
        let Some(blob) = blob.filter(|blob| blob.length <= MAX_RECORD_BYTES) else {
            return Ok(None);
        };
        let mut contents = vec![0; blob.length as usize];
        let read = self.read(&data, name, &blob, &mut [&mut contents]);
        Ok(read
            .map_err(|fault| self.discard(name, &blob, &fault))
            .ok()
            .map(|()| contents))
    }

    /// Fills the segments with a blob, and checks them.
    fn read(
        &mut self,
        data: &Data,
        name: &Name,
        blob: &Blob,
        segments: &mut [&mut [u8]],
    ) -> Result<()> {
        if length_of(segments) != blob.length {
            return Err(Error::DamagedData(
                "one has another length than this engine's",
            ));
        }
        let checksum = if can_go_straight(segments) {
            data.read(&blob.place, segments)?;
            name.checksum(segments)
        } else {
            let pages = self.staging.get(padded(blob.length))?;
            data.read(&blob.place, &mut [&mut *pages])?;
            let bytes = &pages[..blob.length as usize];
            let mut rest = bytes;
            for segment in segments {
                segment.copy_from_slice(rest.split_off(..segment.len()).expect("it is as long"));
            }
            name.checksum(&[bytes])
        };
        if checksum != blob.checksum {
            return Err(Error::DamagedData("one did not match its checksum"));
        }
        self.shared.read_bytes.fetch_add(blob.length, Relaxed);
        Ok(())
    }

    /// Drops a blob that could not be read. It is no fault if it was evicted during the read.
    fn discard(&self, name: &Name, blob: &Blob, fault: &Error) -> Outcome {
        let was_there = self.shared.visit(|tables, _| {
            Ok(tables.find(name.short())?.as_ref() == Some(blob) && tables.remove(name.short())?)
        });
        if matches!(was_there, Ok(false)) {
            return Outcome::Missing;
        }
        self.shared.faults.report(fault);
        Outcome::Failed
    }
}
