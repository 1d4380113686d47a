//! A matrix that is not ternary on the device, in the layout of `kernels/cuda/dense.cuh`.

use tritpack_ternary::{Encoding, Float, Progress, Result, bands};

use super::abi::{self, FEW, Launch, MANY_JOBS, MANY_TILES, SWEEP, TILE, WORKERS};
use super::pack::GATE_RUN;
use super::pass::FEW_TOKENS;
use super::product::{Product, Projector};
use super::step::{Kind, Step};
use super::{Buffer, Card, Handle};
use crate::gpu::stack::{Stack, TensorRows};

/// The types that the device decodes, with the kernels for one job, for four and for many.
const KERNELS: [(Encoding, [&str; 3]); 6] = [
    (Encoding::F32, ["dense_one_F32", "dense_four_F32", "dense_many_F32"]),
    (Encoding::F16, ["dense_one_F16", "dense_four_F16", "dense_many_F16"]),
    (Encoding::BF16, ["dense_one_BF16", "dense_four_BF16", "dense_many_BF16"]),
    (Encoding::Q8_0, ["dense_one_Q8_0", "dense_four_Q8_0", "dense_many_Q8_0"]),
    (Encoding::Q4_K, ["dense_one_Q4_K", "dense_four_Q4_K", "dense_many_Q4_K"]),
    (Encoding::Q6_K, ["dense_one_Q6_K", "dense_four_Q6_K", "dense_many_Q6_K"]),
];

pub(super) struct DenseMatrix {
    pub abi: abi::Dense,
    pub rows: Buffer<u8>,
    kernels: [&'static str; 3],
}

fn row_bytes(encoding: Encoding, columns: usize) -> usize {
    let block_bytes = match encoding {
        Encoding::Q6_K => encoding.block_bytes.next_multiple_of(16),
        _ => encoding.block_bytes,
    };
    (columns.next_multiple_of(16) / encoding.block * block_bytes).next_multiple_of(16)
}

fn arrange(encoding: Encoding, row: &[u8], out: &mut [u8]) {
    let blocks = row.chunks_exact(encoding.block_bytes);
    match encoding {
        Encoding::Q8_0 => {
            let (codes, scales) = out.split_at_mut(blocks.len() * encoding.block);
            let places = codes.chunks_exact_mut(encoding.block).zip(scales.chunks_exact_mut(2));
            for (block, (codes, scale)) in blocks.zip(places) {
                scale.copy_from_slice(&block[..2]);
                codes.copy_from_slice(&block[2..]);
            }
        }
        Encoding::Q6_K => {
            let places = out.chunks_exact_mut(encoding.block_bytes.next_multiple_of(16));
            blocks.zip(places).for_each(|(block, out)| out[..block.len()].copy_from_slice(block));
        }
        _ => out[..row.len()].copy_from_slice(row),
    }
}

/// Whether the type is codes times one F16 scale for each 32, and so is Q8_0 with fewer bits.
fn widens_to_q8_0(encoding: Encoding) -> bool {
    matches!(encoding.name, "Q4_0" | "Q5_0" | "Q6_0" | "IQ4_NL")
}

/// The same values as Q8_0, for whole blocks of a type that [`widens_to_q8_0`].
fn widen(encoding: Encoding, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut wide = Vec::new();
    encoding.for_groups(bytes, |group| {
        if wide.len().is_multiple_of(Encoding::Q8_0.block_bytes) {
            Float::F16.encode(&[group.scale], &mut wide);
        }
        wide.extend(group.codes.map(i8::cast_unsigned));
    })?;
    Ok(wide)
}

/// Calls `put` with each row, in `encoding`: the tensor's own, Q8_0 if it widens to that, or F32.
fn for_rows(own: &TensorRows, encoding: Encoding, mut put: impl FnMut(usize, &[u8])) -> Result<()> {
    let tensor = own.source.0;
    let columns = tensor.shape.columns();
    let mut put_band = |rows: std::ops::Range<usize>, bytes: &[u8]| {
        rows.zip(bytes.chunks_exact(encoding.bytes(columns)))
            .for_each(|(row, bytes)| put(row, bytes));
        Ok(())
    };
    if tensor.encoding() == Some(encoding) {
        return tensor.for_bytes(own.rows.clone(), put_band);
    }
    if let (Some(narrow), Encoding::Q8_0) = (tensor.encoding(), encoding) {
        let rows = own.rows.clone();
        return tensor.for_bytes(rows, |rows, bytes| put_band(rows, &widen(narrow, bytes)?));
    }
    bands(own.rows.clone(), columns).try_for_each(|rows| {
        let (mut values, mut bytes) = (vec![0.0; rows.len() * columns], Vec::new());
        tensor.read_values(rows.clone(), &mut values)?;
        Float::F32.encode(&values, &mut bytes);
        put_band(rows, &bytes)
    })
}

impl DenseMatrix {
    /// Tensors of different types meet in F32, as does a type that has no kernel.
    pub fn load(handle: &Handle, stack: Stack, progress: &Progress) -> Result<Self> {
        let on_device = |stored| if widens_to_q8_0(stored) { Encoding::Q8_0 } else { stored };
        let is_common = |encoding| {
            stack
                .tensors
                .iter()
                .all(|(tensor, _)| tensor.encoding().map(on_device) == Some(encoding))
        };
        let (encoding, kernels) =
            KERNELS.into_iter().find(|&(encoding, _)| is_common(encoding)).unwrap_or(KERNELS[0]);
        let columns = stack.columns();
        let row_bytes = row_bytes(encoding, stack.columns());
        let pack = |tiles: usize, sources: &[TensorRows]| {
            let mut bytes = vec![0; tiles * TILE * row_bytes];
            for own in sources {
                for_rows(own, encoding, |row, from| {
                    arrange(encoding, from, &mut bytes[own.place(row) * row_bytes..][..row_bytes]);
                })?;
                progress.advance((own.rows.len() * columns) as u64)?;
            }
            Ok(bytes)
        };
        let mut rows = handle.appender(stack.tiles().end * TILE * row_bytes)?;
        for tiles in stack.batches() {
            rows.append(stack.pack_tiles(tiles, GATE_RUN, pack)?.iter().map(Vec::as_slice))?;
        }
        let rows = rows.buffer;
        let abi = abi::Dense {
            rows: rows.address(),
            row_bytes: row_bytes as u64,
            tiles: stack.expert_tiles() as u32,
            columns: columns as u32,
            encoding: encoding.id,
            padding: 0,
        };
        Ok(Self { abi, rows, kernels })
    }

    /// Whether the kernels for few rows, which norm the input themselves, can take a product.
    fn is_plain(&self, product: &Product) -> bool {
        Encoding::from_id(self.abi.encoding).is_some_and(|own| own.float().is_some())
            && product.routes.experts == 0
            && self.abi.columns.is_multiple_of(4)
    }

    /// Whether a product is so small that a pass had better not be broken off for it.
    fn is_small(&self, card: &Card, product: &Product) -> bool {
        let items = self.abi.tiles as usize * TILE / 2 * product.jobs;
        self.is_plain(product)
            && self.abi.columns as usize <= 16 * WORKERS
            && items <= 4 * card.processors
    }

    /// A product that `follows_gemm` of the same input may run beside it.
    pub fn multiply(
        &self,
        projector: &mut Projector,
        product: &Product,
        follows_gemm: bool,
    ) -> Result<()> {
        let Product { input, out, jobs, routes, .. } = *product;
        if self.is_small(projector.handle.card(), product) {
            let argument = abi::DenseSmall { w: self.abi, input, out };
            let pairs = self.abi.tiles as usize * TILE / 2;
            let step = Step::new(Kind::DenseSmall, [pairs, jobs], &argument)
                .with_accesses(product.accesses());
            // Each warp has four floats.
            projector.handle.launch(step.with_scratch(abi::WORKER_WARPS * size_of::<[f32; 4]>()));
            return Ok(());
        }
        let grid = [self.abi.tiles as usize * TILE / 2 / FEW, jobs.div_ceil(FEW), 1];
        if self.is_plain(product)
            && jobs > 1
            && grid[0] * grid[1] <= 2 * projector.handle.card().processors
        {
            let (jobs, follows_gemm) = (jobs as u32, follows_gemm.into());
            let argument = abi::DenseFew { w: self.abi, input, out, jobs, follows_gemm };
            projector.handle.launch(Launch::new("dense_few", grid, 256, &argument));
            return Ok(());
        }
        let staged = projector
            .staged
            .reserve(product.rows() * (input.columns as usize).next_multiple_of(SWEEP))?;
        projector.handle.launch(Launch::new(
            "stage_rows",
            [product.rows(), 1, 1],
            WORKERS,
            &abi::Stage { input, staged },
        ));
        let tiles = self.abi.tiles as usize;
        let large_blocks = tiles.div_ceil(MANY_TILES) * jobs.div_ceil(MANY_JOBS);
        // Neighbouring jobs go to different experts, so they cannot share weights.
        let (kernel, blocks, threads) = if jobs == 1 || routes.experts != 0 {
            (self.kernels[0], tiles * jobs, 128)
        } else if jobs > FEW_TOKENS && 2 * large_blocks >= projector.handle.card().processors {
            (self.kernels[2], large_blocks, 256)
        } else {
            (self.kernels[1], tiles * jobs.div_ceil(4), 128)
        };
        let experts = routes.experts;
        let jobs_per_row = input.jobs_per_row.value;
        let argument = abi::DenseProduct {
            w: self.abi,
            out,
            staged,
            experts,
            jobs: jobs as u32,
            jobs_per_row,
        };
        let launch = Launch::new(kernel, [blocks, 1, 1], threads, &argument);
        // Each load in flight takes a line of the cache, so a small one limits the bandwidth.
        projector.handle.launch(Launch { needs_cache: true, ..launch });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_to_q8_0_keeps_every_value() {
        let mut random = fastrand::Rng::with_seed(1);
        let narrow: Vec<_> =
            (0..400).filter_map(Encoding::from_id).filter(|&e| widens_to_q8_0(e)).collect();
        assert_eq!(narrow.len(), 4);
        for encoding in narrow {
            let mut bytes: Vec<u8> = (0..encoding.bytes(256)).map(|_| random.u8(..)).collect();
            bytes.chunks_mut(encoding.block_bytes).for_each(|block| block[1] &= 0xbf);
            let mut values = [[0.0; 256]; 2];
            encoding.decode(&bytes, &mut values[0]).unwrap();
            Encoding::Q8_0.decode(&widen(encoding, &bytes).unwrap(), &mut values[1]).unwrap();
            assert_eq!(values[0], values[1], "{}", encoding.name);
        }
    }
}
