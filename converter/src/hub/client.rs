//! Requests that time out, can be cancelled and are tried again.
//!
//! hf-hub's own time-outs do not cover every request, and it does not retry a body that breaks off.
//! So each call runs as a future, which is dropped once it has shown no sign of life for too long.

use std::collections::BTreeSet;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, iter};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoTypeModel};
use tokio::runtime::{Builder, Runtime};
use tritpack_ternary::{Error, ErrorKind, Progress, Result};

use crate::address::{Address, is_relative};

pub(super) const UNREACHABLE: &str = "hub_unreachable";
const BROKEN: &str = "download_failed";

const ATTEMPTS: u32 = 3;
/// The silence that ends an attempt, unless `HF_HUB_DOWNLOAD_TIMEOUT` gives other seconds.
const TIMEOUT: Duration = Duration::from_secs(15);
/// How often cancellation and the time-out are checked.
const TICK: Duration = Duration::from_millis(50);

pub(super) struct Client<'a> {
    repository: HFRepository<RepoTypeModel>,
    revision: &'a str,
    endpoint: String,
    timeout: Duration,
    progress: &'a Progress,
    /// Always there, until it is dropped.
    runtime: Option<Runtime>,
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // A plain drop would wait for a name lookup or a file lock that we have given up on.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl<'a> Client<'a> {
    pub(super) fn new(address: &'a Address, progress: &'a Progress) -> Result<Self> {
        let client = HFClient::builder().retry_max_attempts(2).build().map_err(|cause| {
            Error::usage(format!("cannot set up a connection: {cause}"), "check HF_ENDPOINT")
        })?;
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|cause| Error::fault("io", cause.to_string(), "try again"))?;
        let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|s| s.parse().ok());
        Ok(Self {
            repository: client.model(&address.owner, &address.name),
            revision: &address.revision,
            endpoint: client.endpoint().to_owned(),
            timeout: seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()).unwrap_or(TIMEOUT),
            progress,
            runtime: Some(runtime),
        })
    }

    /// The revision's commit, and the files in it.
    pub(super) fn list(&self) -> Result<(String, BTreeSet<String>)> {
        self.progress.begin("asking the Hub", 1);
        let info = self.with_retries(|| {
            let request = self.repository.info().revision(self.revision).send();
            self.run(None, &Transfer::new(self.progress), request)
        })?;
        let commit = info.sha.filter(|commit| super::is_commit(commit));
        let commit = commit.ok_or_else(|| self.failed(None, "its answer names no commit"))?;
        let files = info.siblings.into_iter().flatten().map(|file| file.rfilename);
        Ok((commit, files.filter(|file| is_relative(file)).collect()))
    }

    /// Brings `file` into the cache, unless it is there.
    pub(super) fn fetch(&self, commit: &str, file: &str) -> Result<()> {
        self.with_retries(|| {
            self.progress.begin(format!("downloading {file}"), 1);
            let transfer = Arc::new(Transfer::new(self.progress));
            let request = self.repository.download_file().filename(file).revision(commit);
            let path =
                self.run(Some(file), &transfer, request.progress(transfer.clone()).send())?;
            self.check_size(file, &path, transfer.state().size)
        })
    }

    /// hf-hub stores whatever body it gets, an error page too, and would then trust it for good.
    fn check_size(&self, file: &str, path: &Path, announced: u64) -> Result<()> {
        let unusable = |cause| Error::io("check", path, &cause);
        let size = path.metadata().map_err(unusable)?.len();
        if announced == 0 || announced == size {
            return Ok(());
        }
        let blob = path.canonicalize().map_err(unusable)?;
        fs::remove_file(path).map_err(unusable)?;
        // Where there are no links, the file was the only copy that we can find.
        fs::remove_file(blob).ok();
        Err(self.failed(Some(file), &format!("{size} bytes came instead of {announced}")))
    }

    fn with_retries<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                // Another process is downloading the same file, which is worth waiting for.
                Err(error) if error.code() == "cache_locked" => {}
                Err(error) if error.kind() == ErrorKind::Fault && failures + 1 < ATTEMPTS => {
                    failures += 1;
                    for _ in 0..5 << failures {
                        std::thread::sleep(TICK);
                        self.progress.advance(0)?;
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs a request for `file`, or for the listing.
    fn run<T>(
        &self,
        file: Option<&str>,
        transfer: &Transfer,
        request: impl Future<Output = HFResult<T>>,
    ) -> Result<T> {
        self.runtime.as_ref().expect("only `drop` takes it").block_on(async {
            let mut request = pin!(request);
            loop {
                if let Ok(outcome) = tokio::time::timeout(TICK, &mut request).await {
                    return outcome.map_err(|cause| self.explain(file, cause));
                }
                self.progress.advance(0)?;
                if transfer.state().heard.elapsed() > self.timeout {
                    let cause = format!("timed out after {:?} of silence", self.timeout);
                    return Err(self.failed(file, &cause));
                }
            }
        })
    }

    fn failed(&self, file: Option<&str>, cause: &str) -> Error {
        let hint = "check the network and HF_ENDPOINT, then run the command again";
        match file {
            Some(file) => Error::fault(BROKEN, format!("cannot download `{file}`: {cause}"), hint),
            None => {
                Error::fault(UNREACHABLE, format!("cannot reach {}: {cause}", self.endpoint), hint)
            }
        }
    }

    fn explain(&self, file: Option<&str>, cause: HFError) -> Error {
        let gated = || {
            let hint = "accept its terms on its page, and set HF_TOKEN to a token of that account";
            Error::refused("hub_gated", "the repository is gated", hint)
        };
        let missing = |what: String| {
            let hint = "check the spelling; a private repository needs a valid HF_TOKEN";
            Error::refused("hub_not_found", format!("{what} was not found on the Hub"), hint)
        };
        match cause {
            HFError::Forbidden { .. } => gated(),
            // To someone who is not logged in, the Hub says this of a missing repository too.
            HFError::AuthRequired { context } => {
                let is_gated = file.is_some() || context.error_code.as_deref() == Some("GatedRepo");
                if is_gated { gated() } else { missing("the repository".into()) }
            }
            HFError::RevisionNotFound { revision, context, .. } => {
                match context.and_then(|context| context.error_code).as_deref() {
                    Some("RevisionNotFound") => missing(format!("the revision `{revision}`")),
                    _ => missing("the repository".into()),
                }
            }
            HFError::EntryNotFound { path, .. } => missing(format!("the file `{path}`")),
            HFError::CacheLockTimeout { .. } => {
                Error::fault("cache_locked", cause.to_string(), "wait")
            }
            HFError::Io(cause) => Error::io("write to", &hf_hub::resolve_cache_dir(), &cause)
                .with_hint("point HF_HOME at a folder that can be written and has room"),
            _ => {
                let chain =
                    iter::successors(Some(&cause as &dyn std::error::Error), |e| e.source());
                self.failed(file, &chain.last().unwrap_or(&cause).to_string())
            }
        }
    }
}

/// Passes a download's progress on, and notes when there last was any.
struct Transfer {
    progress: Progress,
    state: Mutex<State>,
}

struct State {
    heard: Instant,
    /// The size that the server announced, or zero.
    size: u64,
    done: u64,
}

impl Transfer {
    fn new(progress: &Progress) -> Self {
        let state = State { heard: Instant::now(), size: 0, done: 0 };
        Self { progress: progress.clone(), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ProgressHandler for Transfer {
    fn on_progress(&self, event: &ProgressEvent) {
        let mut state = self.state();
        state.heard = Instant::now();
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                state.size = *total_bytes;
                return self.progress.begin(self.progress.stage(), *total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        // Cancellation is noticed by the loop that polls the request.
        self.progress.advance(done.saturating_sub(state.done)).ok();
        state.done = state.done.max(done);
    }
}
