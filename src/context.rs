//! What every task needs besides its input: threads, and someone to report to.

use std::num::NonZeroUsize;

use tritpack_runtime::Ranks;

use crate::{Error, Progress, Result};

/// The threads that a task may use, and the handle that watches or cancels it.
#[derive(Clone, Debug, Default)]
pub struct Context {
    threads: Option<NonZeroUsize>,
    pub(crate) progress: Progress,
    pub(crate) ranks: Ranks,
}

impl Context {
    /// Uses this many threads. The default is one for each core. Results do not depend on it.
    #[must_use]
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Reports to `progress`, and stops when it is cancelled.
    #[must_use]
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    pub(crate) fn thread_count(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.threads.map_or_else(|| self.ranks.own_cores(cores()), NonZeroUsize::get)
    }

    /// Does `work` with this context's threads as rayon's current pool.
    pub(crate) fn install<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        const MAX_THREADS: usize = 1024;
        let count = self.thread_count();
        let hint = "pass a smaller --threads";
        if count > MAX_THREADS {
            return Err(Error::usage(format!("{count} threads are more than {MAX_THREADS}"), hint));
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(count).build();
        pool.map_err(Error::no_thread)?.install(work)
    }
}
