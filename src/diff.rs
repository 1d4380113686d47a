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
        let open = |source: &Source, weights_only| {
            let mut source = source.among_several(progress)?;
            source.weights_only = weights_only;
            source.reads_mmproj = true;
            source.open(progress)
        };
        let (first, second) = rayon::join(|| open(a, false), || open(b, false));
        let (mut first, mut second) = (first?, second?);
        // A file of weights only has its checkpoint's names.
        match (first.is_weights_only(), second.is_weights_only()) {
            (true, false) => second = open(b, true)?,
            (false, true) => first = open(a, true)?,
            _ => {}
        }
        // An mmproj file is compared with the other side's tower.
        if first.is_mmproj() || second.is_mmproj() {
            [first, second] = [first, second].map(|mut own| own.vision.take().map_or(own, |t| *t));
        }
        tritpack_verify::diff(&first, &second, options.text.as_deref(), progress)
    })
}
