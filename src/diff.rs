//! Comparing two models.

use crate::{Context, Difference, Result, Source};

/// What [`diff`] compares besides the weights, the settings and the tokenizers.
#[derive(Clone, Debug, Default)]
pub struct DiffOptions {
    text: Option<String>,
}

impl DiffOptions {
    /// Also measures how far apart the two models' predictions for this text are.
    #[must_use]
    pub fn text(mut self, text: impl Into<Option<String>>) -> Self {
        self.text = text.into();
        self
    }
}

/// Says what differs between two models. Their row order and their format never count.
///
/// ```
/// use tritpack::{Context, DiffOptions, Source, diff};
///
/// let checkpoint = Source::new("testdata/bitnet");
/// let other = Source::new("testdata/llama3");
/// let (options, context) = (DiffOptions::default(), Context::default());
/// assert!(diff(&checkpoint, &checkpoint, &options, &context)?.same);
/// assert!(!diff(&checkpoint, &other, &options, &context)?.same);
/// # Ok::<(), tritpack::Error>(())
/// ```
pub fn diff(
    a: &Source,
    b: &Source,
    options: &DiffOptions,
    context: &Context,
) -> Result<Difference> {
    let progress = &context.progress;
    context.install(|| {
        let a = a.open(progress)?;
        let b = b.open(progress)?;
        tritpack_verify::diff(&a, &b, options.text.as_deref(), progress)
    })
}
