//! Retries: time-outs, cancellation, and the pauses between attempts.

use std::pin::pin;
use std::time::{Duration, Instant};

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use tritpack_ternary::{Error, ErrorKind, Progress, Result};

/// Failures in a row, with no byte gained, that end a request.
const ATTEMPTS: u32 = 3;
/// The same where the server said when to come back. huggingface_hub also waits five times.
const INVITED_ATTEMPTS: u32 = 6;
/// The Hub counts requests in windows of five minutes. A wait of more than two is not sat out.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// The pause after a first failure, which doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// How often cancellation is checked.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// Why an attempt failed, and what that means for the next.
pub(super) struct FailedAttempt {
    pub(super) error: Error,
    /// How long the server asked us to stay away.
    pub(super) wait: Option<Duration>,
    /// Whether the download got further than ever before.
    pub(super) gained: bool,
}

impl From<Error> for FailedAttempt {
    fn from(error: Error) -> Self {
        Self { error, wait: None, gained: false }
    }
}

/// The wait in `RateLimit: "api";r=0;t=55`, which the Hub sends, or else in `Retry-After`.
pub(super) fn requested_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let limit = |key: &str| {
        let fields = headers.get("ratelimit")?.to_str().ok()?.split([';', ',']);
        let (_, value) = fields.filter_map(|f| f.split_once('=')).find(|f| f.0.trim() == key)?;
        value.trim().parse().ok()
    };
    if status == StatusCode::TOO_MANY_REQUESTS && limit("r") == Some(0) && limit("t").is_some() {
        return limit("t").map(Duration::from_secs);
    }
    headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok().map(Duration::from_secs)
}

/// Repeats `attempt` while its failures are faults, and few.
pub(super) fn with_retries<T>(
    progress: &Progress,
    mut attempt: impl FnMut() -> Result<T, FailedAttempt>,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let FailedAttempt { error, wait, gained } = match attempt() {
            Ok(value) => return Ok(value),
            Err(attempt) => attempt,
        };
        failures = if gained { 1 } else { failures + 1 };
        let allowed = if wait.is_some() { INVITED_ATTEMPTS } else { ATTEMPTS };
        if error.kind() != ErrorKind::Fault || failures >= allowed || wait > Some(LONGEST_WAIT) {
            return Err(error);
        }
        if let Some(wait) = wait {
            progress.begin(format!("waiting {} s, as the Hub asks", wait.as_secs()), 0);
        }
        let pause = (FIRST_PAUSE * (1 << (failures - 1))).max(wait.unwrap_or_default());
        let start = Instant::now();
        while start.elapsed() < pause {
            std::thread::sleep(TICK);
            progress.advance(0)?;
        }
    }
}

/// Awaits `future` for `limit` at most. `failed` words its failure, or its silence, as an error.
pub(super) async fn within<T, E: std::error::Error>(
    limit: Duration,
    progress: &Progress,
    failed: impl Fn(&str) -> Error,
    future: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let start = Instant::now();
    let mut future = pin!(future);
    loop {
        if let Ok(outcome) = tokio::time::timeout(TICK, &mut future).await {
            return outcome.map_err(|cause| failed(&root_cause(&cause)));
        }
        progress.advance(0)?;
        if start.elapsed() > limit {
            return Err(failed(&format!("timed out after {limit:?} of silence")));
        }
    }
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
