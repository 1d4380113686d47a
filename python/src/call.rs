//! Calls into the facade: its errors as exceptions, and Ctrl-C as cancellation.

use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tritpack::{Context, Error, ErrorKind, Layout, Progress, Result, Source};

pyo3::import_exception!(tritpack._errors, RefusedError);
pyo3::import_exception!(tritpack._errors, FaultError);

pub fn exception(error: Error) -> PyErr {
    let hint = error.hint().to_owned();
    let tensor = error.tensor().map(str::to_owned);
    let details = (error.code(), error.to_string(), hint, tensor);
    match error.kind() {
        ErrorKind::Refused => RefusedError::new_err(details),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(()),
        _ => FaultError::new_err(details),
    }
}

/// Does `work` without the GIL, and cancels it when a signal handler raises.
///
/// Python runs its handlers on the calling thread alone, so that thread watches while another
/// works. The exception waits for the work to clean up after itself.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(Progress) -> Result<T> + Send,
) -> PyResult<T> {
    const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
    let (progress, (working, done)) = (Progress::default(), mpsc::channel::<()>());
    py.detach(move || {
        std::thread::scope(|scope| {
            let worker = std::thread::Builder::new().spawn_scoped(scope, || {
                let _working = working;
                work(progress.clone())
            });
            let worker = worker.map_err(|cause| exception(Error::no_thread(cause)))?;
            let mut signals = Ok(());
            while signals.is_ok()
                && done.recv_timeout(SIGNAL_INTERVAL) == Err(RecvTimeoutError::Timeout)
            {
                // An interpreter that is shutting down has no more signals for us.
                signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            }
            if signals.is_err() {
                progress.cancel();
            }
            let outcome = worker.join().unwrap_or_else(|panic| resume_unwind(panic));
            signals.and(outcome.map_err(exception))
        })
    })
}

pub fn context(threads: Option<NonZeroUsize>, progress: Progress) -> Context {
    threads.into_iter().fold(Context::default().progress(progress), Context::threads)
}

pub fn parse<T: FromStr<Err = Error>>(text: Option<&str>) -> Result<Option<T>> {
    text.map(str::parse).transpose()
}

/// A source, with the options that say how to read it.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SourceArguments {
    path: PathBuf,
    absmean: Option<String>,
    absmax: Option<String>,
    ignored: Vec<String>,
    tokenizer: Option<PathBuf>,
}

impl SourceArguments {
    pub fn source(self) -> Result<Source> {
        let mut source = Source::new(self.path).absmax(parse(self.absmax.as_deref())?);
        source = match self.absmean.as_deref() {
            Some("auto") => source.find_rule(true),
            rule => source.absmean(parse(rule)?),
        };
        source = self.ignored.into_iter().fold(source, Source::ignore_setting);
        Ok(self.tokenizer.into_iter().fold(source, Source::tokenizer))
    }
}

pub fn layout(name: &str) -> Result<Layout> {
    let unknown = || Error::usage(format!("`{name}` is no layout"), "use two-bit or bitcos");
    [Layout::TwoBit, Layout::Bitcos].into_iter().find(|l| l.name() == name).ok_or_else(unknown)
}

pub fn json(report: &impl serde::Serialize) -> String {
    serde_json::to_string(report).expect("every report is JSON")
}
