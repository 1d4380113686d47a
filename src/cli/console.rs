//! Everything that reaches the terminal: results on stdout, the rest on stderr.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tritpack_ternary::Code;
use tritpack_ternary::text::{printable, printable_lines};

use crate::{Error, ErrorKind, Progress, Result, Warning};

const FAILED: u8 = 1;
const REFUSED: u8 = 2;
pub(super) const FAULT: u8 = 3;
pub(super) const INTERRUPTED: u8 = 130;

/// What a command has to show, for programs and for people.
#[derive(Default)]
pub(super) struct Outcome {
    json: Map<String, Value>,
    text: String,
    /// Shown on stderr, and in `warnings` unless the report has that key itself.
    pub warnings: Vec<Warning>,
    /// A verification or an audit limit failed.
    pub failed: bool,
    /// Part of the work was refused, though there is still a report.
    pub error: Option<Error>,
}

impl Outcome {
    /// `report` must serialize as an object. Control characters in `text` will be spelled out.
    pub fn new(report: &impl Serialize, text: impl Into<String>) -> Self {
        let Ok(Value::Object(json)) = serde_json::to_value(report) else {
            unreachable!("every report is an object with string keys")
        };
        Self { json, text: text.into(), ..Self::default() }
    }
}

pub(super) struct Console {
    json: bool,
    quiet: bool,
    bar: ProgressBar,
}

impl Console {
    pub fn new(json: bool, quiet: bool) -> Self {
        let target =
            if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%, {eta} left");
        let bar = ProgressBar::with_draw_target(Some(1000), target);
        Self { json, quiet, bar: bar.with_style(style.expect("the template is valid")) }
    }

    /// Does `work`, and keeps a bar up to date with its progress.
    pub fn watch<T>(&self, progress: &Progress, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut shown = String::new();
                while done.recv_timeout(Duration::from_millis(200))
                    == Err(RecvTimeoutError::Timeout)
                {
                    let stage = progress.stage();
                    if stage != shown && !stage.is_empty() && !self.bar.is_finished() {
                        self.bar.reset();
                        self.bar.set_message(printable(&stage));
                        shown = stage;
                    }
                    if !shown.is_empty() && !self.bar.is_finished() {
                        self.bar.set_position((progress.fraction() * 1000.0) as u64);
                    }
                }
            });
            let _working = working;
            work()
        })
    }

    /// Shows part of a result at once, and returns whether anyone still reads.
    pub fn stream(&self, text: &str) -> bool {
        self.json || self.print(&printable_lines(text)).is_ok()
    }

    /// Takes the bar away and shows `warnings` now, for a command that goes on until it is stopped.
    pub fn settle(&self, warnings: &[Warning]) {
        self.bar.finish_and_clear();
        // Nothing else tells the user of an older engine why it emits nonsense.
        let is_shown =
            |warning: &&Warning| !self.quiet || warning.id() == Code::EnginesIgnoreRotation;
        warnings.iter().filter(is_shown).for_each(|warning| note("warning", &warning.message));
    }

    fn print(&self, text: &str) -> io::Result<()> {
        self.bar.finish_and_clear();
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_bytes())?;
        stdout.flush()
    }

    /// Shows how a command ended, and returns its exit code.
    pub fn finish(&self, outcome: Result<Outcome>) -> u8 {
        let Outcome { json, mut text, warnings, failed, mut error } =
            outcome.unwrap_or_else(|error| Outcome { error: Some(error), ..Outcome::default() });
        self.settle(&warnings);
        text = match self.json {
            true => render_json(json, &warnings, error.as_ref()),
            false => printable_lines(&text),
        };
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        // A reader that has seen enough and closed the pipe is no fault.
        if let Some(cause) =
            self.print(&text).err().filter(|e| e.kind() != io::ErrorKind::BrokenPipe)
        {
            error.get_or_insert(Error::io("write", Path::new("standard output"), &cause));
        }
        error.map_or(if failed { FAILED } else { 0 }, |error| complain(&error))
    }
}

fn render_json(
    mut json: Map<String, Value>,
    warnings: &[Warning],
    error: Option<&Error>,
) -> String {
    json.insert("schema".into(), 1.into());
    json.entry("warnings").or_insert(json!(warnings));
    json.extend(error.map(|error| ("error".to_owned(), json!(error))));
    escape_json_controls(&format!("{:#}\n", Value::Object(json)))
}

/// What stdout and stderr get of a command that ends with `error`.
pub(super) fn render_failure(error: &Error, json: bool) -> [String; 2] {
    let stdout = if json { render_json(Map::new(), &[], Some(error)) } else { String::new() };
    [stdout, line("error", &error.to_string()) + &line("hint", error.hint())]
}

/// Shows `error`, and returns its exit code.
pub(super) fn complain(error: &Error) -> u8 {
    note("error", &error.to_string());
    note("hint", error.hint());
    match error.kind() {
        ErrorKind::Refused => REFUSED,
        ErrorKind::Interrupted => INTERRUPTED,
        _ => FAULT,
    }
}

/// JSON may hold DEL and the C1 controls as they are, and some terminals obey those.
fn escape_json_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Writes a line on stderr, whatever the options.
pub(super) fn note(label: &str, message: &str) {
    // With stderr closed there is no one left to tell.
    let _ = io::stderr().write_all(line(label, message).as_bytes());
}

fn line(label: &str, message: &str) -> String {
    format!("{label}: {}\n", printable(message))
}
