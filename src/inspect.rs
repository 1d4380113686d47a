//! The task that audits models.

use tritpack_inspect::{Inspected, Inspection, audit};

use crate::{Context, ErrorKind, Result, Source};

/// How [`inspect`] audits.
#[derive(Clone, Debug, Default)]
pub struct InspectOptions {
    measure_zstd: bool,
}

impl InspectOptions {
    /// Also finds each format's size under zstd, which takes as long as converting to it.
    #[must_use]
    pub fn measure_zstd(mut self, measure: bool) -> Self {
        self.measure_zstd = measure;
        self
    }
}

/// Counts the trits of each source, and says what they cost as stored and in every format.
///
/// A source that is unreadable or damaged does not stop the others. It is reported in its place,
/// and by [`Inspection::error`].
///
/// ```
/// use tritpack::{Context, Format, InspectOptions, Source};
///
/// let sources = [Source::new("testdata/bitnet")];
/// let inspection = tritpack::inspect(&sources, &InspectOptions::default(), &Context::default())?;
/// assert!(inspection.error().is_none());
/// for audit in inspection.audits() {
///     let tq1_0 = audit.formats.iter().find(|audit| audit.format == Format::Tq1_0).unwrap();
///     assert_eq!(tq1_0.bits_per_weight, Some(1.6875));
/// }
/// # Ok::<(), tritpack::Error>(())
/// ```
pub fn inspect(
    sources: &[Source],
    options: &InspectOptions,
    context: &Context,
) -> Result<Inspection> {
    let mut inspection = Inspection::default();
    let progress = &context.progress;
    context.install(|| {
        for source in sources {
            let name = source.path().display().to_string();
            let audited = source
                .carrying_unknown_settings()
                .among_several(progress)
                .and_then(|own| own.open(progress))
                .and_then(|model| {
                    inspection.warnings.extend(model.warnings.iter().cloned());
                    inspection.warnings.extend(tritpack_packer::rotation_warning(&model));
                    audit(&name, &model, options.measure_zstd, progress)
                });
            inspection.models.push(match audited {
                Ok(audit) => {
                    inspection.warnings.extend(audit.findings.iter().cloned());
                    Inspected::Audited(Box::new(audit))
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) => Inspected::Unreadable { source: name, error },
            });
        }
        Ok(inspection)
    })
}
