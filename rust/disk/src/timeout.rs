use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};

/// Makes a call on a thread of its own, which is left to go on if it takes too long.
pub fn within<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("kvtide-disk".into());
    thread.spawn(move || sender.send(call()).is_ok())?;
    let answer = receiver.recv_timeout(timeout);
    answer.unwrap_or(Err(Error::TimedOut(timeout)))
}
