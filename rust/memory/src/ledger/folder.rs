//! The ledger's folder, and the files in it.
//!
//! A member has up to two files. It writes its record to `ID.engine`, and an operator may write a
//! limit to `ID.limit`. An operator may also write a pool's budget on a device, to a file
//! `DEVICE-POOL.budget` that is named after the hashes of both names.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::libc::{EACCES, ELOOP};

use super::error::Error;
use super::format::{Frame, decode_size, encode_size, fnv1a};
use super::member_id::MemberId;
use super::record::Record;
use super::sys;

/// Returns the ledger's path: `KVTIDE_LEDGER_DIR`, or else the user's own folder in `/dev/shm`.
pub fn default_folder() -> PathBuf {
    let chosen = std::env::var_os("KVTIDE_LEDGER_DIR").filter(|path| !path.is_empty());
    chosen.map_or_else(
        || format!("/dev/shm/kvtide-{}", sys::user_id()).into(),
        PathBuf::from,
    )
}

/// An open folder that only this user can write to.
///
/// Files are opened through the descriptor that was checked, since the path may come to lead
/// elsewhere.
pub struct Folder {
    pub path: PathBuf,
    pub file: File,
}

impl Folder {
    /// Opens the folder, and first creates it if it is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Self::open(path),
        }
    }

    /// Opens the folder, unless it is a link, is another user's or is writable by others.
    pub fn open(path: &Path) -> io::Result<Self> {
        // This drops a trailing slash, which would make the kernel follow a link.
        let path: PathBuf = std::path::absolute(path)?.components().collect();
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
        let file = File::options()
            .read(true)
            .custom_flags(flags.bits())
            .open(&path)
            .map_err(|error| {
                if path.is_symlink() {
                    io::Error::other("it is a symbolic link")
                } else {
                    error
                }
            })?;
        let metadata = file.metadata()?;
        if metadata.uid() != sys::user_id() {
            return Err(io::Error::other(format!(
                "it belongs to user {}",
                metadata.uid()
            )));
        }
        if metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(
                "other users can write to it (it should have mode 700)",
            ));
        }
        Ok(Self { path, file })
    }

    /// Returns whether the path still leads to the folder that was opened.
    pub fn is_in_place(&self) -> bool {
        let identity = |it: io::Result<fs::Metadata>| it.ok().map(|it| (it.dev(), it.ino()));
        identity(fs::symlink_metadata(&self.path)) == identity(self.file.metadata())
    }

    /// Lists the members that have files, whether they are alive or dead.
    pub fn member_ids(&self) -> io::Result<Vec<MemberId>> {
        let mut ids: Vec<_> = fs::read_dir(&self.path)?
            .filter_map(|entry| {
                let name = entry.ok()?.file_name().into_string().ok()?;
                MemberId::parse(
                    name.strip_suffix(".engine")
                        .or(name.strip_suffix(".limit"))?,
                )
            })
            .collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    pub fn read_record(&self, id: MemberId) -> Result<Record, Error> {
        let name = format!("{id}.engine");
        let frames = self.read(&name);
        let record = frames.and_then(|(first, second)| Record::decode(&first, second.as_ref()));
        record.map_err(|problem| Error::UnreadableRecord {
            path: self.path.join(name),
            problem,
        })
    }

    pub fn write_record(&self, id: MemberId, record: &Record) -> io::Result<()> {
        self.write(&format!("{id}.engine"), &record.encode())
    }

    /// Reads the operator's limit on a member, if its file exists and is intact.
    pub fn read_limit(&self, id: MemberId) -> Option<u64> {
        decode_size(&self.read(&format!("{id}.limit")).ok()?.0).ok()
    }

    pub fn write_limit(&self, id: MemberId, limit: u64) -> io::Result<()> {
        self.write(&format!("{id}.limit"), &[encode_size(limit)])
    }

    /// Reads the operator's budget for a member's pool, if its file exists and is intact.
    pub fn read_budget(&self, member: &Record) -> Option<u64> {
        decode_size(&self.read(&budget_name(member)).ok()?.0).ok()
    }

    pub fn write_budget(&self, member: &Record, budget: u64) -> io::Result<()> {
        self.write(&budget_name(member), &[encode_size(budget)])
    }

    pub fn remove_budget(&self, member: &Record) {
        // There is usually no such file.
        let _ = sys::remove_in(&self.file, &budget_name(member));
    }

    /// Asks a member's engine to poll now. See `nudge.rs`.
    pub fn nudge(&self, id: MemberId) {
        // An engine that misses a nudge polls a little later.
        let _ = sys::touch_in(&self.file, &format!("{id}.engine"));
    }

    /// Removes a member's files, as far as it can.
    pub fn remove(&self, id: MemberId) {
        for kind in ["limit", "engine"] {
            // A file that stays behind has no liveness lock, so nobody counts it.
            let _ = sys::remove_in(&self.file, &format!("{id}.{kind}"));
        }
    }

    /// Reads a file's first frame, and its second if it has one. The error completes a sentence
    /// about the file.
    fn read(&self, name: &str) -> Result<(Frame, Option<Frame>), String> {
        const FRAME_BYTES: usize = size_of::<Frame>();
        let mut frames = [[0; FRAME_BYTES]; 2];
        let file = sys::open_in(&self.file, name, OFlag::O_RDONLY);
        match file.and_then(|file| file.read_at(frames.as_flattened_mut(), 0)) {
            Ok(FRAME_BYTES) => Ok((frames[0], None)),
            Ok(length) if length == 2 * FRAME_BYTES => Ok((frames[0], Some(frames[1]))),
            Ok(_) => Err("is cut short".into()),
            Err(error) if error.kind() == ErrorKind::NotFound => Err("is missing".into()),
            Err(error) => Err(format!("cannot be read: {error}")),
        }
    }

    /// Overwrites a file in place, or creates it.
    fn write(&self, name: &str, frames: &[Frame]) -> io::Result<()> {
        let open = || sys::open_in(&self.file, name, OFlag::O_RDWR | OFlag::O_CREAT);
        let file = open().or_else(|error| {
            // The file is replaced if a link has taken its place, or its permissions were changed.
            if !matches!(error.raw_os_error(), Some(ELOOP | EACCES)) {
                return Err(error);
            }
            sys::remove_in(&self.file, name).and_then(|()| open())
        })?;
        file.write_all_at(frames.as_flattened(), 0)
    }
}

fn budget_name(member: &Record) -> String {
    let [device, pool] = [&member.device, &member.pool].map(|name| fnv1a(name.as_bytes()));
    format!("{device:016x}-{pool:016x}.budget")
}
