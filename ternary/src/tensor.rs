//! A named tensor whose rows are read on demand.

use std::fmt;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use crate::{
    Band, Code, Encoding, Error, Extent, Float, ReadAt, Result, Role, Survey, Tally, Warning,
    limits, simd,
};

/// Dimensions, outermost first. The last is the length of a row; the others count rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape(Vec<usize>);

impl Shape {
    /// Checks dimensions that a file declares. No dimensions at all stand for one value.
    pub fn new(dimensions: impl IntoIterator<Item = u64>) -> Result<Self> {
        let mut dimensions: Vec<u64> = dimensions.into_iter().collect();
        let columns = dimensions.pop().unwrap_or(1);
        let rows = dimensions.iter().fold(1_u64, |rows, &n| rows.saturating_mul(n));
        if rows == 0 || columns == 0 {
            return Err(Error::damaged(Code::InvalidShape, "a dimension is zero"));
        }
        limits::ROWS.check(rows)?;
        let columns = limits::COLUMNS.check(columns)?;
        Ok(Self(dimensions.iter().map(|&n| n as usize).chain([columns]).collect()))
    }

    /// As [`Self::new`], for dimensions that were computed.
    pub fn of(dimensions: &[usize]) -> Result<Self> {
        Self::new(dimensions.iter().map(|&n| n as u64))
    }

    /// The dimensions, outermost first.
    pub fn dimensions(&self) -> &[usize] {
        &self.0
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// The number of rows, over all experts.
    pub fn rows(&self) -> usize {
        self.0[..self.0.len() - 1].iter().product()
    }

    /// The number of rows in one expert, or in the tensor if it has none.
    pub fn matrix_rows(&self) -> usize {
        self.0.iter().rev().nth(1).copied().unwrap_or(1)
    }

    /// The number of weights.
    pub fn weights(&self) -> u64 {
        self.rows() as u64 * self.columns() as u64
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(" x "))
    }
}

/// Cuts `rows` into bands that stay in the L2 cache. Whole bands are multiples of 16 rows.
pub fn bands(rows: Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    let step = ((1 << 17) / columns + 1).next_multiple_of(16);
    rows.clone().step_by(step).map(move |first| first..rows.end.min(first + step))
}

/// Rows of trits and scales.
pub trait TritRows: Send + Sync {
    /// Adds `rows` to the end of `band`.
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()>;

    /// Adds `rows` to a survey. Some sources can do that without unpacking them.
    fn tally(&self, rows: Range<usize>, tally: &mut Tally) -> Result<()> {
        tally.add_unpacked(self, rows)
    }

    /// The survey of all rows, if it has been made already.
    fn survey(&self) -> Option<&Survey> {
        None
    }

    /// As [`Self::read`], for a sample that only counts trits. Scales that lie elsewhere in the
    /// file would take reads of their own, so they may be taken to be one.
    fn read_unscaled(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        self.read(rows, band)
    }

    /// The name of an encoding and some bytes, if those and the shape are all that decides the rows.
    fn stored(&self) -> Option<(String, Vec<&Extent>)> {
        None
    }
}

impl TritRows for Band {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        rows.for_each(|row| band.push_row(self, row));
        Ok(())
    }
}

/// Rows in some ggml type.
pub trait DenseRows: Send + Sync {
    /// Fills `out`, which has just the right length, with the bytes of `rows`.
    fn read(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()>;

    /// The first row read so far in which rounding to the type wiped out a whole block.
    fn first_wiped_row(&self) -> Option<usize> {
        None
    }

    /// The rows in `encoding`, if their source has codes that fit it without being rounded again.
    fn with_same_codes(&self, _encoding: Encoding) -> Option<Arc<dyn DenseRows>> {
        None
    }
}

impl DenseRows for Extent {
    fn read(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        self.read_at((rows.start * (out.len() / rows.len())) as u64, out)
    }
}

/// A ternary tensor's content.
pub type Ternary = Arc<dyn TritRows>;

/// The content of any other tensor.
#[derive(Clone)]
pub struct Dense {
    /// The type of the bytes.
    pub encoding: Encoding,
    /// The bytes.
    pub rows: Arc<dyn DenseRows>,
}

/// A tensor's content.
#[derive(Clone)]
pub enum Data {
    /// Trits and scales.
    Ternary(Ternary),
    /// Anything else.
    Dense(Dense),
}

/// The bits that a tensor takes up in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The weights' own codes.
    pub symbol_bits: u64,
    /// The scales.
    pub scale_bits: u64,
    /// Bits that hold nothing.
    pub padding_bits: u64,
}

impl Cost {
    /// Bytes that are all symbols.
    pub fn symbols(bytes: u64) -> Self {
        Self { symbol_bits: 8 * bytes, ..Self::default() }
    }

    /// The same with `bytes` more of scales.
    pub fn with_scales(self, bytes: u64) -> Self {
        Self { scale_bits: self.scale_bits + 8 * bytes, ..self }
    }

    /// The total.
    pub fn bytes(self) -> u64 {
        (self.symbol_bits + self.scale_bits + self.padding_bits) / 8
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.symbol_bits += other.symbol_bits;
        self.scale_bits += other.scale_bits;
        self.padding_bits += other.padding_bits;
    }
}

/// A tensor of a model. Cloning it copies no weights.
#[derive(Clone)]
pub struct Tensor {
    /// Its GGUF name where the architecture is understood, and otherwise its source's.
    pub name: String,
    /// Its dimensions.
    pub shape: Shape,
    /// Its content.
    pub data: Data,
    /// The type that its source stores it in.
    pub stored_as: &'static str,
    /// What it takes up in its source.
    pub cost: Cost,
}

impl Tensor {
    /// A tensor of bytes as they are stored.
    pub fn dense(name: impl Into<String>, shape: Shape, encoding: Encoding, bytes: Extent) -> Self {
        let cost = Cost::symbols(bytes.size());
        let data = Data::Dense(Dense { encoding, rows: Arc::new(bytes) });
        Self { name: name.into(), shape, data, stored_as: encoding.name, cost }
    }

    /// An F32 tensor in memory.
    pub fn from_values(name: impl Into<String>, shape: Shape, values: &[f32]) -> Self {
        let mut bytes = Vec::new();
        Float::F32.encode(values, &mut bytes);
        Self::dense(name, shape, Encoding::F32, Extent::whole(bytes))
    }

    /// A ternary tensor that no file stores.
    pub fn from_trits(
        name: impl Into<String>,
        shape: Shape,
        rows: impl TritRows + 'static,
    ) -> Self {
        let data = Data::Ternary(Arc::new(rows));
        let cost = Cost::symbols(shape.weights());
        Self { name: name.into(), shape, data, stored_as: "I8", cost }
    }

    /// The same tensor with other content.
    pub fn with_data(&self, data: Data) -> Self {
        Self { data, ..self.clone() }
    }

    /// What the tensor does in its model.
    pub fn role(&self) -> Role {
        if self.shape.dimensions().len() < 2 { Role::Other } else { Role::of(&self.name) }
    }

    /// What it has in common with the same tensor of other layers and experts.
    pub fn kind(&self) -> String {
        let name = self.name.replace(|c: char| c.is_ascii_digit(), "");
        format!("{name} {} {}", self.stored_as, self.shape.columns())
    }

    /// Whether its name is that of a table which a module computes or adds, and does not multiply by.
    pub fn is_named_as_buffer(&self) -> bool {
        const WORDS: [&str; 9] =
            ["bias", "mask", "tril", "cos", "sin", "freq", "freqs", "pe", "pos"];
        let last = self.name.rsplit('.').next().unwrap_or_default();
        last.split('_').any(|word| WORDS.contains(&word))
    }

    /// Whether the content is trits and scales.
    pub fn is_ternary(&self) -> bool {
        matches!(self.data, Data::Ternary(_))
    }

    /// The type of the content, unless it is ternary.
    pub fn encoding(&self) -> Option<Encoding> {
        match &self.data {
            Data::Dense(dense) => Some(dense.encoding),
            Data::Ternary(_) => None,
        }
    }

    /// Tells of values that were too small for the tensor's new type, once it has been read.
    pub fn underflow(&self) -> Option<Warning> {
        let Data::Dense(Dense { encoding, rows }) = &self.data else { return None };
        let message = format!(
            "has blocks of values that are too small for {} and became zeros, first in row {}; \
             --embeddings keep preserves them",
            encoding.name,
            rows.first_wiped_row()?
        );
        Some(Warning::about(&self.name, Code::ValuesUnderflow, message))
    }

    /// Replaces the content of `band` with `rows` of a ternary tensor.
    pub fn read_band(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        let Data::Ternary(source) = &self.data else { unreachable!("{} is dense", self.name) };
        band.clear();
        source.read(rows, band).map_err(|e| e.in_tensor(&self.name))
    }

    /// Calls `work` with `rows` of a ternary tensor, a band at a time.
    pub fn for_bands(
        &self,
        rows: Range<usize>,
        mut work: impl FnMut(Range<usize>, &Band) -> Result<()>,
    ) -> Result<()> {
        let mut band = Band::new(self.shape.columns());
        bands(rows, self.shape.columns()).try_for_each(|rows| {
            self.read_band(rows.clone(), &mut band)?;
            work(rows, &band).map_err(|e| e.in_tensor(&self.name))
        })
    }

    /// Replaces `bytes` with those of `rows` of a dense tensor, unchecked, and gives their type.
    pub fn read_bytes(&self, rows: Range<usize>, bytes: &mut Vec<u8>) -> Result<Encoding> {
        let Data::Dense(dense) = &self.data else { unreachable!("{} is ternary", self.name) };
        bytes.resize(rows.len() * dense.encoding.bytes(self.shape.columns()), 0);
        dense.rows.read(rows, bytes).map_err(|e| e.in_tensor(&self.name))?;
        Ok(dense.encoding)
    }

    /// Calls `work` with the bytes of `rows` of a dense tensor, a band at a time. Floats and
    /// block scales are checked to be finite.
    pub fn for_bytes(
        &self,
        rows: Range<usize>,
        mut work: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut bytes, columns) = (Vec::new(), self.shape.columns());
        let outcome = bands(rows, columns).try_for_each(|rows| {
            self.read_bytes(rows.clone(), &mut bytes)?.check_finite(&bytes, columns)?;
            work(rows, &bytes)
        });
        outcome.map_err(|e| e.in_tensor(&self.name))
    }

    /// Writes the values of `rows`, whatever the content.
    pub fn read_values(&self, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let columns = self.shape.columns();
        let place = |band: Range<usize>| {
            (band.start - rows.start) * columns..(band.end - rows.start) * columns
        };
        match self.encoding() {
            Some(encoding) => self.for_bytes(rows.clone(), |band, bytes| {
                let stored = bytes.chunks_exact(encoding.bytes(columns));
                let mut rows = stored.zip(out[place(band)].chunks_exact_mut(columns));
                rows.try_for_each(|(row, out)| encoding.decode(row, out))
            }),
            None => self.for_bands(rows.clone(), |rows, band| {
                simd::dispatch(
                    #[inline(always)]
                    || {
                        for (row, out) in out[place(rows)].chunks_exact_mut(columns).enumerate() {
                            band.values(row, out);
                        }
                    },
                );
                Ok(())
            }),
        }
    }

    /// All the values of a tensor that is known to be small.
    pub fn values(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.weights() as usize];
        self.read_values(0..self.shape.rows(), &mut values)?;
        Ok(values)
    }
}
