//! A model's trits and scales, tensor by tensor.

use tritpack_ternary::{Model, Survey};

use crate::{Context, Error, Result, Source};

/// The weights of a ternary tensor. Weight `(r, k)` is `trits[r * columns + k]` times the scale of
/// its group, `scales[r / group_rows * ceil(columns / group_columns) + k / group_columns]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trits {
    /// The dimensions, outermost first. The last is `columns`, and the others count rows.
    pub shape: Vec<usize>,
    /// Each -1, 0 or 1.
    pub trits: Vec<i8>,
    /// Zero for a group whose weights are all zero.
    pub scales: Vec<f32>,
    /// The height of a group.
    pub group_rows: usize,
    /// The width of a group.
    pub group_columns: usize,
}

/// A model whose weights are read on demand, under the names and in the row order of a GGUF.
///
/// ```
/// use tritpack::{Context, Source, Weights};
///
/// let context = Context::default();
/// let weights = Weights::open(&Source::new("testdata/bitnet"), &context)?;
/// let keys = weights.trits("blk.0.attn_k.weight", &context)?;
/// assert_eq!((keys.shape, keys.scales.len()), (vec![128, 512], 1));
/// # Ok::<(), tritpack::Error>(())
/// ```
pub struct Weights(Model);

impl Weights {
    /// Opens any source. It needs no known architecture and no tokenizer.
    pub fn open(source: &Source, context: &Context) -> Result<Self> {
        context.install(|| Ok(Self(source.open(&context.progress)?.in_gguf_order())))
    }

    /// The names of the ternary tensors.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0
            .tensors
            .iter()
            .filter(|tensor| tensor.is_ternary())
            .map(|tensor| tensor.name.as_str())
    }

    /// Reads a ternary tensor, with its scales on the coarsest grid that holds them.
    pub fn trits(&self, name: &str, context: &Context) -> Result<Trits> {
        let Some(tensor) = self.0.tensor(name).filter(|tensor| tensor.is_ternary()) else {
            let message = format!("the model has no ternary tensor called `{name}`");
            return Err(Error::usage(message, "`tritpack inspect --tensors` lists the names"));
        };
        let shape = &tensor.shape;
        let progress = &context.progress;
        progress.begin("reading weights", 2 * shape.weights());
        let grid = Survey::of(tensor, progress)?.grid;
        let groups = shape.columns().div_ceil(grid.columns);
        let mut trits = Vec::with_capacity(shape.weights() as usize);
        let (mut scales, mut row_scales) =
            (vec![0.0_f32; shape.rows().div_ceil(grid.rows) * groups], Vec::new());
        tensor.for_bands(0..shape.rows(), |rows, band| {
            trits.extend(band.trits());
            for (index, row) in rows.enumerate() {
                band.group_scales(index, grid.columns, &mut row_scales)?;
                let shared = scales[row / grid.rows * groups..].iter_mut();
                shared.zip(&row_scales).for_each(|(shared, &scale)| *shared = shared.max(scale));
            }
            progress.advance(band.trits().len() as u64)
        })?;
        let shape = shape.dimensions().to_vec();
        Ok(Trits { shape, trits, scales, group_rows: grid.rows, group_columns: grid.columns })
    }
}
