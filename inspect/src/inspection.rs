//! The audits of several sources, as one report.

use serde::Serialize;
use tritpack_ternary::{Error, ErrorKind, Warning};

use crate::{Audit, render};

/// The audits of some sources, in the order they were given.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// One entry for each source.
    pub models: Vec<Inspected>,
    /// What opening the sources turned up, and every model's findings.
    pub warnings: Vec<Warning>,
}

/// What became of one source.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Inspected {
    /// It was audited.
    Audited(Box<Audit>),
    /// It could not be read.
    Unreadable {
        /// The source, as it was given.
        source: String,
        /// Why not.
        error: Error,
    },
}

impl Inspected {
    /// The source, as it was given.
    pub fn source(&self) -> &str {
        match self {
            Self::Audited(audit) => &audit.source,
            Self::Unreadable { source, .. } => source,
        }
    }

    /// The audit, if there is one.
    pub fn audit(&self) -> Option<&Audit> {
        if let Self::Audited(audit) = self { Some(audit) } else { None }
    }

    /// Why the source, or a tensor in it, could not be read.
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Audited(audit) => audit.error.as_ref(),
            Self::Unreadable { error, .. } => Some(error),
        }
    }
}

/// How much a rendering shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Each model as a whole.
    Summary,
    /// Also its layers, roles and tensors.
    Tensors,
}

impl Inspection {
    /// The audits of the sources that could be read.
    pub fn audits(&self) -> impl Iterator<Item = &Audit> {
        self.models.iter().filter_map(Inspected::audit)
    }

    /// The first source that was unreadable or damaged. A refusal comes before any fault, since
    /// trying again would not help.
    pub fn error(&self) -> Option<&Error> {
        let errors = self.models.iter().filter_map(Inspected::error);
        errors.min_by_key(|error| error.kind() != ErrorKind::Refused)
    }

    /// The report for a terminal of 100 columns.
    pub fn to_text(&self, detail: Detail) -> String {
        render::text(self, detail)
    }

    /// The report as GitHub-flavoured Markdown.
    pub fn to_markdown(&self, detail: Detail) -> String {
        render::markdown(self, detail)
    }

    /// One CSV table, with a row for each model or for each tensor.
    pub fn to_csv(&self, detail: Detail) -> String {
        render::csv(self, detail)
    }

    /// One self-contained page with charts.
    pub fn to_html(&self) -> String {
        render::html(self)
    }
}
