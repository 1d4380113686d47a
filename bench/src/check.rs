//! The check that comes before every timing, so that a wrong kernel is never reported as fast.

use tritpack_ternary::{Code, Error, Result, Tensor};

/// This many rows are checked at each end of the matrix, where partly filled tiles are.
const EDGE_ROWS: usize = 32;
/// Between the ends, one row in this many is checked. A prime meets every place within a tile.
const ROW_STEP: usize = 251;
/// The error allowed, as a share of the terms' summed magnitudes. The integer sums are exact, so
/// this only has to cover scaling and adding them in f32.
const TOLERANCE: f64 = 1e-6;

/// Compares a sample of one token's `products` with plain sums over the weights.
pub(crate) fn check_products(
    kernel: &str,
    tensor: &Tensor,
    token: &[i8],
    products: &[f32],
) -> Result<()> {
    let rows = tensor.shape.rows();
    let is_sampled =
        |&row: &usize| row < EDGE_ROWS || row + EDGE_ROWS >= rows || row % ROW_STEP == 0;
    let mut weights = vec![0.0; tensor.shape.columns()];
    for row in (0..rows).filter(is_sampled) {
        tensor.read_values(row..row + 1, &mut weights)?;
        let terms = weights.iter().zip(token).map(|(&w, &x)| f64::from(w) * f64::from(x));
        let sum: f64 = terms.clone().sum();
        let magnitude: f64 = terms.map(f64::abs).sum();
        // Written this way round, a NaN is wrong.
        let is_right = (f64::from(products[row]) - sum).abs() <= TOLERANCE * magnitude;
        if !is_right {
            let message = format!("the {kernel} kernel gives a wrong sum in row {row}");
            return Err(Error::fault(Code::Kernel, message, "use another --kernel or --device"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tritpack_kernels::exact::unit_tensor;

    use super::*;

    #[test]
    fn a_wrong_sum_or_a_nan_is_found_at_either_end_and_between_them() {
        const ROWS: usize = 600;
        let tensor = unit_tensor(&[1, -1].repeat(ROWS), 2).unwrap();
        let check = |products: &[f32]| check_products("scalar", &tensor, &[5, 3], products);
        check(&[2.0; ROWS]).unwrap();
        for row in [0, ROW_STEP, ROWS - 1] {
            for wrong in [3.0, f32::NAN] {
                let mut products = [2.0; ROWS];
                products[row] = wrong;
                assert_eq!(check(&products).unwrap_err().code(), "kernel");
            }
        }
    }
}
