//! A thread that serves descriptors until its owner drops it.

use std::{
    io::{self, PipeReader, PipeWriter, Write},
    os::fd::{AsFd, BorrowedFd},
    thread::{self, JoinHandle},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

pub struct Worker {
    stop: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// `work` passes its pipe to [`readable`], and returns when that says to stop.
    pub fn start(
        work: impl FnOnce(&PipeReader) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let thread = thread::spawn(move || work(&stopped).expect("a lab thread failed"));
        Ok(Self {
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.stop.write_all(&[0]);
        self.thread.take().map(JoinHandle::join);
    }
}

/// Waits for input. Returns the positions of the sources that have some, or `None` to stop.
pub fn readable(sources: &[BorrowedFd], stop: &PipeReader) -> io::Result<Option<Vec<usize>>> {
    let all = sources.iter().copied().chain([stop.as_fd()]);
    let mut polled: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match poll(&mut polled, PollTimeout::NONE) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    let ready: Vec<_> = (0..polled.len())
        .filter(|&position| polled[position].any() == Some(true))
        .collect();
    Ok((!ready.contains(&sources.len())).then_some(ready))
}
