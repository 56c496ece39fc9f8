//! The folder: who may own it, its lock, and which files in it are kvtide's.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, Flock, FlockArg, OFlag, openat};
use nix::libc::{S_IFMT, S_IFREG};
use nix::sys::stat::{Mode, fstatat};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

use crate::error::{Error, Result};
use crate::format::{VERSION, version_of};

/// Which file a name leads to, and its length.
#[derive(Clone, Copy)]
pub struct Entry {
    pub inode: (u64, u64),
    pub length: u64,
}

/// The folder, while this thread has its lock.
///
/// The lock is on the folder itself, where deleting files cannot erase it, and the kernel drops it
/// when its process dies. The folder is opened anew each time, so a replaced one is noticed, and a
/// forked child keeps no descriptor through which a later lock would outlive its parent.
pub struct Folder {
    pub path: PathBuf,
    file: Flock<File>,
}

impl Folder {
    /// Locks the folder, and first creates it if it is missing.
    ///
    /// It creates no parent, since a missing one is often a disk that is not mounted.
    pub fn create_and_lock(path: &Path) -> Result<Self> {
        if fs::symlink_metadata(path).is_err() {
            match DirBuilder::new().mode(0o700).create(path) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(refusal("it cannot be created", error));
                }
                _ => {}
            }
        }
        let folder = Self::lock(path)?;
        folder.make_private()?;
        Ok(folder)
    }

    /// Locks the folder, unless it is a link, is another user's or is writable by all.
    pub fn lock(path: &Path) -> Result<Self> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
        let opened = File::options()
            .read(true)
            .custom_flags(flags.bits())
            .open(path);
        let mut file = opened.map_err(|error| match path.is_symlink() {
            true => Error::Refused("it is a symbolic link. Name the folder itself".into()),
            false => refusal("it cannot be opened", error),
        })?;
        let metadata = file.metadata()?;
        if metadata.uid() != geteuid().as_raw() {
            return Err(Error::Refused(format!(
                "it belongs to user {}. Run as that user, or name a new folder inside it",
                metadata.uid()
            )));
        }
        if metadata.mode() & 0o002 != 0 {
            let problem = "every user can write to it. Name a new folder inside it";
            return Err(Error::Refused(problem.into()));
        }
        let path = path.to_owned();
        loop {
            match Flock::lock(file, FlockArg::LockExclusive) {
                Ok(file) => return Ok(Self { path, file }),
                Err((unlocked, Errno::EINTR)) => file = unlocked,
                Err((_, errno)) => return Err(errno.into()),
            }
        }
    }

    /// Closes the folder to other users, unless that would hide files that are not kvtide's.
    ///
    /// A umask can have opened it to its group, and Kubernetes' `fsGroup` does so at every start.
    fn make_private(&self) -> Result<()> {
        if self.file.metadata()?.mode() & 0o077 == 0 {
            return Ok(());
        }
        self.check_version()?;
        if self.versions()?.contains(&None) {
            let problem = "it is open to other users and has other files. Name a new folder \
                           inside it, or give it mode 700";
            return Err(Error::Refused(problem.into()));
        }
        Ok(self.file.set_permissions(Permissions::from_mode(0o700))?)
    }

    pub fn check_version(&self) -> Result<()> {
        let mut versions = self.versions()?.into_iter().flatten();
        match versions.find(|&version| version != VERSION) {
            Some(version) => Err(Error::UnknownVersion(version)),
            None => Ok(()),
        }
    }

    /// Lists the version of each file, with `None` for one that is not kvtide's.
    fn versions(&self) -> io::Result<Vec<Option<u32>>> {
        let entries = fs::read_dir(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        let version = |entry: fs::DirEntry| entry.file_name().to_str().and_then(version_of);
        entries.map(|entry| entry.map(version)).collect()
    }

    /// Looks for one of kvtide's files. A link or another user's file under its name is removed, so
    /// that nothing is ever written to one.
    pub fn find(&self, name: &str) -> Result<Option<Entry>> {
        let stat = match fstatat(&*self.file, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) => return Ok(None),
            stat => stat?,
        };
        if stat.st_mode & S_IFMT != S_IFREG
            || stat.st_nlink > 1
            || stat.st_uid != geteuid().as_raw()
        {
            return self.remove(name).map(|()| None);
        }
        Ok(Some(Entry {
            inode: (stat.st_dev, stat.st_ino),
            length: stat.st_size as u64,
        }))
    }

    /// Opens a file that [`Self::find`] has checked, or creates it.
    pub fn open(&self, name: &str) -> Result<File> {
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(openat(&*self.file, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match unlinkat(&*self.file, name, UnlinkatFlags::NoRemoveDir) {
            Ok(()) | Err(Errno::ENOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Makes a path absolute, and drops a trailing slash, which would make the kernel follow a link.
pub fn normalize(path: &Path) -> Result<PathBuf> {
    // SQLite opens no path of more than 512 bytes.
    const MAX_BYTES: usize = 480;
    let absolute = std::path::absolute(path).map_err(|error| Error::Refused(error.to_string()))?;
    if absolute.as_os_str().len() > MAX_BYTES {
        return Err(Error::Refused(format!(
            "its path has more than {MAX_BYTES} bytes"
        )));
    }
    Ok(absolute.components().collect())
}

/// Tells a wrong path, which the operator must correct, from a failing disk, which costs only hits.
fn refusal(problem: &str, error: io::Error) -> Error {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    match error.kind() {
        InvalidFilename | InvalidInput | NotADirectory | NotFound | PermissionDenied => {
            Error::Refused(format!("{problem}: {error}"))
        }
        _ => error.into(),
    }
}
