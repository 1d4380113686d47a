//! A matrix that is not ternary on the device, in the layout of `kernels/cuda/dense.cuh`.

use tritpack_ternary::{Encoding, Float, Progress, Result, bands};

use super::abi::{self, Launch, SWEEP};
use super::product::{Product, Workspace};
use super::stack::Share;
use super::{Buffer, Gpu, Stack};

/// The types that the device decodes, with the kernels for one job and for four at a time.
const KERNELS: [(Encoding, [&str; 2]); 6] = [
    (Encoding::F32, ["dense_one_F32", "dense_four_F32"]),
    (Encoding::F16, ["dense_one_F16", "dense_four_F16"]),
    (Encoding::BF16, ["dense_one_BF16", "dense_four_BF16"]),
    (Encoding::Q8_0, ["dense_one_Q8_0", "dense_four_Q8_0"]),
    (Encoding::Q4_K, ["dense_one_Q4_K", "dense_four_Q4_K"]),
    (Encoding::Q6_K, ["dense_one_Q6_K", "dense_four_Q6_K"]),
];

pub(super) struct DenseMatrix {
    pub abi: abi::Dense,
    pub rows: Buffer<u8>,
    kernels: [&'static str; 2],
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

/// Calls `put` with each row of a share, in `encoding`: its own, or F32.
fn for_rows(share: &Share, encoding: Encoding, mut put: impl FnMut(usize, &[u8])) -> Result<()> {
    let tensor = share.part.0;
    let columns = tensor.shape.columns();
    let mut put_band = |rows: std::ops::Range<usize>, bytes: &[u8]| {
        rows.zip(bytes.chunks_exact(encoding.bytes(columns)))
            .for_each(|(row, bytes)| put(row, bytes));
        Ok(())
    };
    if tensor.encoding() == Some(encoding) {
        return tensor.for_bytes(share.rows.clone(), put_band);
    }
    bands(share.rows.clone(), columns).try_for_each(|rows| {
        let (mut values, mut bytes) = (vec![0.0; rows.len() * columns], Vec::new());
        tensor.read_values(rows.clone(), &mut values)?;
        Float::F32.encode(&values, &mut bytes);
        put_band(rows, &bytes)
    })
}

impl DenseMatrix {
    /// Parts of different types meet in F32. So does a type that we cannot decode, whose refusal
    /// then comes from reading its values.
    pub fn load(gpu: &Gpu, stack: Stack, progress: &Progress) -> Result<Self> {
        let is_common =
            |encoding| stack.parts().iter().all(|(tensor, _)| tensor.encoding() == Some(encoding));
        let (encoding, kernels) =
            KERNELS.into_iter().find(|&(encoding, _)| is_common(encoding)).unwrap_or(KERNELS[0]);
        let (columns, row_bytes) = (stack.columns(), row_bytes(encoding, stack.columns()));
        let stretches = stack.map_stretches(|rows, shares| {
            let mut bytes = vec![0; rows * row_bytes];
            for share in shares {
                for_rows(share, encoding, |row, from| {
                    arrange(
                        encoding,
                        from,
                        &mut bytes[share.place(row) * row_bytes..][..row_bytes],
                    );
                })?;
                progress.advance((share.rows.len() * columns) as u64)?;
            }
            Ok(bytes)
        })?;
        let rows = gpu.upload(&stretches.concat())?;
        let abi = abi::Dense {
            rows: rows.address(),
            row_bytes: row_bytes as u64,
            tiles: stack.tiles() as u32,
            columns: columns as u32,
            encoding: encoding.id,
            padding: 0,
        };
        Ok(Self { abi, rows, kernels })
    }

    pub fn multiply(&self, space: &mut Workspace, product: &Product) -> Result<()> {
        let Product { input, out, jobs, routes, .. } = *product;
        let staged = space
            .staged
            .reserve(product.rows() * (input.columns as usize).next_multiple_of(SWEEP))?;
        space.gpu.launch(Launch::new(
            "stage_rows",
            [product.rows(), 1, 1],
            256,
            &abi::Stage { input, staged },
        ));
        // Neighbouring jobs go to different experts, so they cannot share weights.
        let (kernel, batches) = match jobs == 1 || routes.experts != 0 {
            true => (self.kernels[0], jobs),
            false => (self.kernels[1], jobs.div_ceil(4)),
        };
        let (experts, jobs_per_row) = (routes.experts, input.jobs_per_row);
        let argument = abi::DenseProduct {
            w: self.abi,
            out,
            staged,
            experts,
            jobs: jobs as u32,
            jobs_per_row,
        };
        space.gpu.launch(Launch::new(
            kernel,
            [self.abi.tiles as usize * batches, 1, 1],
            128,
            &argument,
        ));
        Ok(())
    }
}
