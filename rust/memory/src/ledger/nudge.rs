//! Nudges, which let an idle engine poll seldom and still answer at once.
//!
//! Whoever needs a member to act touches that member's record, which wakes its engine through
//! inotify. A nudge is only a hint: none reaches an engine that is on another host than its worker.
//! So every engine also polls by the clock.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent};

/// The receiving end of the nudges for some members.
///
/// ```
/// use std::time::Duration;
///
/// use kvtide_memory::ledger::{Account, NudgeListener, set_limit};
///
/// # let parent = tempfile::tempdir()?;
/// # let folder = parent.path().join("ledger");
/// let account = Account::join(&folder, "cpu", "default", "chat", None, None)?;
/// let listener = NudgeListener::new(&folder, &[account.id()])?;
/// assert!(account.charge(8) && !listener.wait(Duration::ZERO)?);
///
/// set_limit(&folder, &account.id(), Some(4))?;
/// assert!(listener.wait(Duration::ZERO)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct NudgeListener {
    inotify: Inotify,
    folder: PathBuf,
    file_names: Vec<String>,
}

impl NudgeListener {
    /// Listens in the ledger at `folder`, for the members with these ids.
    pub fn new(folder: &Path, ids: &[String]) -> io::Result<Self> {
        let listener = Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            folder: folder.to_owned(),
            file_names: ids.iter().map(|id| format!("{id}.engine")).collect(),
        };
        listener.watch()?;
        Ok(listener)
    }

    /// Waits for a nudge, and returns whether one came in time.
    pub fn wait(&self, timeout: Duration) -> io::Result<bool> {
        // The folder may have been replaced. If it is missing, the next call tries again.
        let _ = self.watch();
        let deadline = Instant::now() + timeout;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let mut readable = [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)];
            let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            match poll(&mut readable, timeout).and_then(|_| self.inotify.read_events()) {
                Ok(events) if events.iter().any(|it| self.is_nudge(it)) => return Ok(true),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn watch(&self) -> nix::Result<()> {
        let flags = AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_ONLYDIR;
        self.inotify.add_watch(&self.folder, flags).map(drop)
    }

    fn is_nudge(&self, event: &InotifyEvent) -> bool {
        (event.name.as_ref())
            .is_some_and(|name| self.file_names.iter().any(|it| name == it.as_str()))
    }
}
