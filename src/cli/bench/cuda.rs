//! `tritpack bench gemv` and `gemm` with `--device cuda`, beside cuBLAS and the read bandwidth.

use serde::Serialize;
use tritpack_kernels::cuda::peers::{self, Precision, median_seconds};
use tritpack_kernels::cuda::{Finish, Gpu, Input, Matrix, Stack, Unpacking, Workspace, exact};
use tritpack_kernels::probe::random_tensor;
use tritpack_ternary::{Activations, Progress, Shape, Survey, Tensor};

use super::gemv::{Point, Sweep, Timing};
use super::operands::{LAYOUTS, check_products};
use super::table;
use crate::cli::console::Outcome;
use crate::{Context, Layout, Result, Warning};

/// Without cuBLAS, which comes with the toolkit, there is still a result, and a warning.
fn outcome(report: &impl Serialize, text: String, has_cublas: bool) -> Outcome {
    let mut outcome = Outcome::new(report, text);
    let message =
        "cuBLAS was not measured: libcublas.so is not on the library path, or refused a shape";
    outcome.warnings.extend((!has_cublas).then(|| Warning::new("no_cublas", message)));
    outcome
}

fn cell(figure: Option<f64>, decimals: usize) -> String {
    figure.map_or("-".into(), |figure| format!("{figure:.decimals$}"))
}

/// Random int8. The first is 127, so that rounding them as floats changes none.
fn random_activations(count: usize) -> Vec<i8> {
    let mut random = fastrand::Rng::with_seed(0);
    std::iter::once(127).chain(std::iter::repeat_with(|| random.i8(-127..))).take(count).collect()
}

#[derive(Serialize)]
struct GemvPoint {
    #[serde(flatten)]
    layouts: Point,
    /// BITCOS with the other ways to unpack it.
    bitcos_one_table: Timing,
    bitcos_no_table: Timing,
}

#[derive(Serialize)]
struct GemvReport {
    hardware: String,
    kernel: &'static str,
    rows: usize,
    columns: usize,
    read_bytes_per_second: f64,
    cublas_f16_seconds: Option<f64>,
    points: Vec<GemvPoint>,
}

/// Checks and times the decoder's GEMV, the rounding of its input included, for each unpacking.
fn time_gemv<const N: usize>(
    gpu: &Gpu,
    (tensor, survey): (&Tensor, &Survey),
    layout: Layout,
    unpackings: [Unpacking; N],
) -> Result<[Timing; N]> {
    let activations = random_activations(tensor.shape.columns());
    let values = gpu.upload(&activations.iter().copied().map(f32::from).collect::<Vec<_>>())?;
    let load =
        || Matrix::load(gpu, Stack::Rows(&[(tensor, Some(survey))]), layout, &Progress::default());
    // Two copies take turns, so that neither is in the cache when its turn comes.
    let (mut copies, mut space) =
        ([load()?, load()?], Workspace::new(gpu, Activations::Token, 0.0));
    let mut seconds = [0.0; N];
    for (seconds, unpacking) in seconds.iter_mut().zip(unpackings) {
        copies.iter_mut().for_each(|matrix| matrix.unpack_with(unpacking));
        let (mut out, mut products) = (gpu.buffer(), vec![0.0; tensor.shape.rows()]);
        let mut multiply = |matrix, out: &mut _| {
            space.project(
                matrix,
                Input { values: &values, tokens: 0..1, norm: None },
                Finish::Store(1.0),
                out,
            )
        };
        multiply(&copies[0], &mut out)?;
        out.read(&mut products)?;
        check_products("cuda", tensor, &activations, &products)?;
        *seconds = median_seconds(gpu, || {
            copies.iter().try_for_each(|matrix| multiply(matrix, &mut out))
        })? / 2.0;
    }
    let bytes = copies[0].bytes();
    Ok(seconds.map(|seconds| Timing { bytes, seconds, bytes_per_second: bytes as f64 / seconds }))
}

pub(super) fn gemv(sweep: &Sweep, context: &Context) -> Result<Outcome> {
    use Unpacking::{NoTable, OneTable, TablePerLane};
    let (gpu, rows, columns) = (Gpu::open()?, sweep.rows.get(), sweep.columns.get());
    let shape = Shape::of(&[rows, columns])?;
    gpu.require("the matrix in F16", 2 * shape.weights())?;
    context.progress.begin("multiplying", sweep.zero_densities.len() as u64);
    let mut points = Vec::new();
    for &zero_density in &sweep.zero_densities {
        let tensor = random_tensor("weights", shape.clone(), zero_density, 128)?;
        let weights = (&tensor, &Survey::of(&tensor, &Progress::default())?);
        let [two_bit] = time_gemv(&gpu, weights, Layout::TwoBit, [TablePerLane])?;
        let [bitcos, bitcos_one_table, bitcos_no_table] =
            time_gemv(&gpu, weights, Layout::Bitcos, [TablePerLane, OneTable, NoTable])?;
        let layouts =
            Point { zero_density, speedup: two_bit.seconds / bitcos.seconds, two_bit, bitcos };
        points.push(GemvPoint { layouts, bitcos_one_table, bitcos_no_table });
        context.progress.advance(1)?;
    }
    let (hardware, bandwidth) = (gpu.card().name.clone(), peers::read_bandwidth(&gpu)?);
    let cublas = peers::cublas_seconds(&gpu, Precision::F16, [1, rows, columns])?;

    let title = format!("GEMV {rows} x {columns} from memory: {hardware}");
    sweep.draw(&title, points.iter().map(|point| &point.layouts))?;
    let lines = points.iter().map(|GemvPoint { layouts, bitcos_one_table, bitcos_no_table }| {
        let micros = |timing: &Timing| format!("{:.1}", 1e6 * timing.seconds);
        let mut cells = vec![format!("{:.2}", layouts.zero_density)];
        for timing in [&layouts.two_bit, &layouts.bitcos] {
            let share = format!("{:.0}%", 100.0 * timing.bytes_per_second / bandwidth);
            cells.extend([
                micros(timing),
                share,
                cell(cublas.map(|cublas| cublas / timing.seconds), 2),
            ]);
        }
        cells.extend([
            format!("{:.2}", layouts.speedup),
            micros(bitcos_one_table),
            micros(bitcos_no_table),
        ]);
        cells
    });
    let headings = [
        "zeros",
        "2-bit us",
        "of read",
        "x cuBLAS",
        "BITCOS us",
        "of read",
        "x cuBLAS",
        "speed-up",
        "one table us",
        "no table us",
    ];
    let limits = format!(
        "read bandwidth {:.0} GB/s; cuBLAS F16 {} us",
        bandwidth / 1e9,
        cell(cublas.map(|s| 1e6 * s), 1)
    );
    let text = format!("{title}\n{limits}\n{}", table(&headings, lines));
    let report = GemvReport {
        hardware,
        kernel: "cuda",
        rows,
        columns,
        read_bytes_per_second: bandwidth,
        cublas_f16_seconds: cublas,
        points,
    };
    Ok(outcome(&report, text, cublas.is_some()))
}

/// A multiply and an add count as two operations.
#[derive(Serialize)]
struct GemmPoint {
    size: usize,
    kernel: &'static str,
    layout: &'static str,
    seconds: f64,
    operations_per_second: f64,
    cublas_int8_operations_per_second: Option<f64>,
}

#[derive(Serialize)]
struct GemmReport {
    hardware: String,
    points: Vec<GemmPoint>,
}

pub(super) fn gemm(sizes: &[u16], context: &Context) -> Result<Outcome> {
    let (gpu, mut points) = (Gpu::open()?, Vec::new());
    context.progress.begin("multiplying", sizes.len() as u64);
    for size in sizes.iter().copied().map(usize::from) {
        let tensor = random_tensor("weights", Shape::of(&[size, size])?, 0.4, size)?;
        let activations = random_activations(size * size);
        let speed = |seconds: f64| 2.0 * (size as f64).powi(3) / seconds;
        let cublas = peers::cublas_seconds(&gpu, Precision::Int8, [size; 3])?;
        for layout in LAYOUTS {
            let matrix = exact::load(&gpu, &tensor, layout)?;
            let mut operands = exact::Operands::new(&gpu, &matrix, &activations)?;
            operands.multiply()?;
            let products = operands.products()?;
            for (token, products) in
                activations.chunks(size).zip(products.chunks(size)).rev().step_by(127)
            {
                check_products("cuda", &tensor, token, products)?;
            }
            let seconds = median_seconds(&gpu, || operands.multiply())?;
            points.push(GemmPoint {
                size,
                kernel: "cuda",
                layout: layout.name(),
                seconds,
                operations_per_second: speed(seconds),
                cublas_int8_operations_per_second: cublas.map(speed),
            });
        }
        context.progress.advance(1)?;
    }
    let lines = points.iter().map(|point| {
        let (ours, cublas) = (point.operations_per_second, point.cublas_int8_operations_per_second);
        let figures = [
            Some(1e6 * point.seconds),
            Some(ours / 1e12),
            cublas.map(|c| c / 1e12),
            cublas.map(|c| 100.0 * ours / c),
        ];
        [point.size.to_string(), point.layout.into()]
            .into_iter()
            .chain(figures.map(|figure| cell(figure, 1)))
            .collect()
    });
    let table = table(&["size", "layout", "us", "T ops/s", "cuBLAS int8", "% of cuBLAS"], lines);
    let has_cublas = points.iter().all(|point| point.cublas_int8_operations_per_second.is_some());
    let report = GemmReport { hardware: gpu.card().name.clone(), points };
    Ok(outcome(&report, format!("{}\n{table}", report.hardware), has_cublas))
}
