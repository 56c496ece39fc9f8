//! The user's private folder, and the files in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::record::{Page, Record, decode_limit, encode_limit};
use super::roll::Seat;
use super::{Error, sys};

/// `KVTIDE_LEDGER_DIR`, or else the user's own folder in `/dev/shm`.
pub fn default_folder() -> PathBuf {
    let chosen = std::env::var_os("KVTIDE_LEDGER_DIR").filter(|path| !path.is_empty());
    chosen.map_or_else(
        || format!("/dev/shm/kvtide-{}", sys::user_id()).into(),
        PathBuf::from,
    )
}

pub fn failure(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Folder {
        path: path.to_owned(),
        source,
    }
}

/// Files are reached through the descriptor that was checked, never through the path again.
pub struct Folder {
    pub path: PathBuf,
    pub handle: File,
}

impl Folder {
    pub fn create(path: &Path) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Self::open(path),
        }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        // This drops a trailing slash, which would make the kernel follow a link.
        let path: PathBuf = std::path::absolute(path)?.components().collect();
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let handle = File::options()
            .read(true)
            .custom_flags(flags)
            .open(&path)
            .map_err(|error| {
                if path.is_symlink() {
                    io::Error::other("it is a symbolic link")
                } else {
                    error
                }
            })?;
        let metadata = handle.metadata()?;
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
        Ok(Self { path, handle })
    }

    /// Whether the path still leads here.
    pub fn is_in_place(&self) -> bool {
        let identity = |it: io::Result<fs::Metadata>| it.ok().map(|it| (it.dev(), it.ino()));
        identity(fs::symlink_metadata(&self.path)) == identity(self.handle.metadata())
    }

    /// The seats that have files, dead or alive.
    pub fn seats(&self) -> io::Result<Vec<Seat>> {
        let mut seats: Vec<_> = fs::read_dir(&self.path)?
            .filter_map(|entry| {
                let name = entry.ok()?.file_name().into_string().ok()?;
                Seat::parse(
                    name.strip_suffix(".engine")
                        .or(name.strip_suffix(".limit"))?,
                )
            })
            .collect();
        seats.sort_unstable();
        seats.dedup();
        Ok(seats)
    }

    pub fn read_record(&self, seat: Seat) -> Result<Record, Error> {
        let name = format!("{seat}.engine");
        let record = self.read(&name).and_then(|page| Record::decode(&page));
        record.map_err(|problem| Error::Unsure {
            path: self.path.join(name),
            problem,
        })
    }

    pub fn write_record(&self, seat: Seat, record: &Record) -> io::Result<()> {
        self.write(&format!("{seat}.engine"), &record.encode())
    }

    pub fn read_limit(&self, seat: Seat) -> Option<u64> {
        decode_limit(&self.read(&format!("{seat}.limit")).ok()?).ok()
    }

    pub fn write_limit(&self, seat: Seat, limit: u64) -> io::Result<()> {
        self.write(&format!("{seat}.limit"), &encode_limit(limit))
    }

    pub fn remove(&self, seat: Seat) {
        for kind in ["limit", "engine"] {
            // A file that stays behind has no seat on the roll, so nobody counts it.
            let _ = sys::remove_in(&self.handle, &format!("{seat}.{kind}"));
        }
    }

    fn read(&self, name: &str) -> Result<Page, String> {
        let mut page = [0; size_of::<Page>()];
        let file = sys::open_in(&self.handle, name, libc::O_RDONLY);
        match file.and_then(|file| file.read_exact_at(&mut page, 0)) {
            Ok(()) => Ok(page),
            Err(error) if error.kind() == ErrorKind::NotFound => Err("is missing".into()),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err("is cut short".into()),
            Err(error) => Err(format!("cannot be read: {error}")),
        }
    }

    fn write(&self, name: &str, page: &Page) -> io::Result<()> {
        let open = || sys::open_in(&self.handle, name, libc::O_RDWR | libc::O_CREAT);
        let file = open().or_else(|error| {
            // A link has taken its place, or its permissions were changed.
            if !matches!(error.raw_os_error(), Some(libc::ELOOP | libc::EACCES)) {
                return Err(error);
            }
            sys::remove_in(&self.handle, name).and_then(|()| open())
        })?;
        file.write_all_at(page, 0)
    }
}
