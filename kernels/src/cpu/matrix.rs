//! A weight matrix of either kind, and the activations that it is multiplied with.

use std::ops::Range;

use tritpack_ternary::{Activations, Encoding, Progress, Result, Survey, Tensor};

use crate::ComputeLayout;
use crate::cpu::dense::DenseMatrix;
use crate::cpu::q8::Q8Matrix;
use crate::cpu::ternary::{FEW_TOKENS, Rounded, Segments, TernaryMatrix, tables};
use crate::cpu::{Arena, Kernel, PANEL};

/// Loads matrices into one arena, in one layout.
pub struct Loader {
    pub(crate) arena: Arena,
    pub(crate) layout: ComputeLayout,
    pub(crate) activations: Activations,
    pub(crate) progress: Progress,
}

impl Loader {
    /// `progress` is advanced by the weights that are read.
    pub fn new(layout: ComputeLayout, activations: Activations, progress: &Progress) -> Self {
        Self { arena: Arena::default(), layout, activations, progress: progress.clone() }
    }

    /// Loads `rows` of a tensor. A ternary one needs a survey that covers those rows.
    pub fn load(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: Option<&Survey>,
    ) -> Result<Matrix> {
        let count = rows.len();
        let kind = match (tensor.encoding(), survey) {
            (Some(Encoding::Q8_0), _) => Kind::Q8(Q8Matrix::load(self, tensor, rows)?),
            (Some(encoding), _) => Kind::Dense(DenseMatrix::load(self, tensor, rows, encoding)?),
            (_, Some(survey)) => Kind::Ternary(TernaryMatrix::load(self, tensor, rows, survey)?),
            (None, None) => unreachable!("{} was not surveyed", tensor.name),
        };
        Ok(Matrix { rows: count, kind })
    }
}

enum Kind {
    Ternary(TernaryMatrix),
    Q8(Q8Matrix),
    Dense(DenseMatrix),
}

/// Weights in a compute layout.
pub struct Matrix {
    rows: usize,
    kind: Kind,
}

impl Matrix {
    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The memory that a product reads.
    pub fn streams(&self) -> Vec<&[u8]> {
        match &self.kind {
            Kind::Ternary(matrix) => matrix.streams(),
            Kind::Q8(matrix) => vec![&matrix.blocks, &matrix.scales],
            Kind::Dense(matrix) => vec![matrix.bytes()],
        }
    }

    /// The size of [`Self::streams`].
    pub fn bytes(&self) -> u64 {
        self.streams().iter().map(|stream| stream.len() as u64).sum()
    }

    /// The trits of a ternary matrix, row by row.
    pub fn trits(&self) -> Vec<i8> {
        let Kind::Ternary(matrix) = &self.kind else { unreachable!("the matrix is dense") };
        matrix.trits(self.rows)
    }

    /// How many rows [`Self::multiply`] is best given, with so many `inputs` and `threads`.
    pub fn steps(&self, kernel: Kernel, inputs: usize, threads: usize) -> Steps {
        /// A task of these rows is long beside the cost of claiming it. Their products with a full
        /// batch of 256 tokens take 64 kB, and so stay in the L2 cache.
        const USUAL: usize = 4 * PANEL;
        let has_rows_for_tables = self.rows >= threads * tables::FEWEST_ROWS;
        match self.kind {
            // These read each weight once, and lose time wherever a stream has to start again.
            _ if inputs <= FEW_TOKENS => Steps { least: USUAL, most: self.rows },
            Kind::Ternary(_) if has_rows_for_tables && tables::looked_up(kernel, inputs) > 0 => {
                // Four tasks for each thread are enough for all to finish together.
                let task =
                    (self.rows / (4 * threads)).clamp(tables::FEWEST_ROWS, tables::MOST_ROWS);
                Steps { least: task / PANEL * PANEL, most: tables::MOST_ROWS }
            }
            Kind::Ternary(_) => Steps { least: USUAL, most: 2 * USUAL },
            _ => Steps { least: USUAL, most: USUAL },
        }
    }

    /// Multiplies `rows`, which start on a panel, with each input.
    pub fn multiply(
        &self,
        kernel: Kernel,
        rows: Range<usize>,
        inputs: &[&Input],
        out: &mut Products,
    ) {
        assert!(rows.start.is_multiple_of(PANEL) && rows.end <= self.rows && !rows.is_empty());
        let panels = rows.start / PANEL..rows.end.div_ceil(PANEL);
        out.rows = rows.len();
        let size = inputs.len() * panels.len();
        out.values.resize(size.max(out.values.len()), [0.0; PANEL]);
        let out = &mut out.values[..size];
        let rounded =
            |segments| inputs.iter().map(|input| input.rounded_for(segments)).collect::<Vec<_>>();
        match &self.kind {
            Kind::Ternary(matrix) => {
                matrix.multiply(kernel, panels, &rounded(matrix.segments()), out)
            }
            Kind::Q8(matrix) => matrix.multiply(kernel, panels, &rounded(&matrix.segments), out),
            Kind::Dense(matrix) => {
                let tokens: Vec<_> = inputs.iter().map(|input| &input.values[..]).collect();
                matrix.multiply(kernel, panels, &tokens, out);
            }
        }
    }
}

/// The rows that a product is best given at a time.
#[derive(Clone, Copy)]
pub struct Steps {
    /// Threads should share the rows in multiples of this.
    pub least: usize,
    most: usize,
}

impl Steps {
    /// Cuts a thread's `rows` into even parts, which start on panels if the rows do.
    pub fn cut(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let step = rows.len().div_ceil(rows.len().div_ceil(self.most)).next_multiple_of(PANEL);
        rows.clone().step_by(step).map(move |first| first..rows.end.min(first + step))
    }
}

/// The results of [`Matrix::multiply`], in memory that is used again.
#[derive(Default)]
pub struct Products {
    rows: usize,
    values: Vec<[f32; PANEL]>,
}

impl Products {
    /// The products with one of the inputs.
    #[inline]
    pub fn of(&self, input: usize) -> &[f32] {
        &self.values[input * self.rows.div_ceil(PANEL)..].as_flattened()[..self.rows]
    }
}

/// One token's activations, as floats and as int8 for each matrix that takes them so.
#[derive(Default)]
pub struct Input {
    values: Vec<f32>,
    /// Matrices that cut their columns alike share one. Those past `count` are spare.
    rounded: Vec<Rounded>,
    count: usize,
}

impl Input {
    /// Makes room for `columns` new activations, to be filled in.
    pub fn reset(&mut self, columns: usize) -> &mut [f32] {
        self.count = 0;
        self.values.resize(columns, 0.0);
        &mut self.values
    }

    /// Rounds the activations as `matrix` needs, unless that is done already.
    pub fn prepare_for(&mut self, matrix: &Matrix) {
        let segments = match &matrix.kind {
            Kind::Ternary(matrix) => matrix.segments(),
            Kind::Q8(matrix) => &matrix.segments,
            Kind::Dense(_) => return,
        };
        if !self.rounded[..self.count].iter().any(|done| done.matches(segments)) {
            self.count += 1;
            self.rounded.resize_with(self.count.max(self.rounded.len()), Rounded::default);
            self.rounded[self.count - 1].round(segments, &self.values);
        }
    }

    /// Activations that are int8 already, for a ternary `matrix`.
    pub fn from_int8(matrix: &Matrix, values: &[i8]) -> Self {
        let Kind::Ternary(matrix) = &matrix.kind else { unreachable!("the matrix is dense") };
        let mut rounded = Rounded::default();
        rounded.copy(matrix.segments(), values);
        Self { values: Vec::new(), rounded: vec![rounded], count: 1 }
    }

    fn rounded_for(&self, segments: &Segments) -> &Rounded {
        let mut prepared = self.rounded[..self.count].iter();
        prepared.find(|done| done.matches(segments)).expect("the input was prepared")
    }
}
