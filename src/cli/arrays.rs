//! Reads the `.npy` files of `--tokens` and `--logits`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use half::f16;
use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};
use tritpack_ternary::Code;
use tritpack_ternary::limits;

use crate::{Error, Result};

const HINT: &str = "for one text, write `numpy.save(\"tokens.npy\", ids.numpy())` and \
                    `numpy.save(\"logits.npy\", model(ids).logits.detach().float().numpy())`";

/// An open file.
struct Array<'a> {
    path: &'a Path,
    file: NpyFile<BufReader<File>>,
}

fn invalid(path: &Path, cause: impl ToString) -> Error {
    Error::refused(Code::InvalidArray, cause.to_string(), HINT).in_file(path)
}

impl<'a> Array<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::io("open", path, &cause))?;
        let file = NpyFile::new(BufReader::new(file));
        let file = file.map_err(|cause| invalid(path, format!("it is no .npy file: {cause}")))?;
        let values = file.shape().iter().fold(1_u64, |all, &length| all.saturating_mul(length));
        limits::SAVED_VALUES.check(values).map_err(|e| e.in_file(path))?;
        Ok(Self { path, file })
    }

    /// The `N` dimensions. Frameworks put a batch of one before them.
    fn dimensions<const N: usize>(&self, expected: &str) -> Result<[usize; N]> {
        let shape = self.file.shape();
        let own = if shape.len() > N { shape.strip_prefix(&[1]) } else { Some(shape) };
        match own.and_then(<[u64]>::as_array::<N>) {
            Some(own) => Ok(own.map(|length| length as usize)),
            None => Err(invalid(self.path, format!("its shape is {shape:?}, not {expected}"))),
        }
    }

    /// The kind of its numbers, and the bytes of each.
    fn number(&self) -> Option<(TypeChar, u64)> {
        let DType::Plain(plain) = self.file.dtype() else { return None };
        Some((plain.type_char(), plain.size_field()))
    }

    fn wrong_type(&self, expected: &str) -> Error {
        invalid(self.path, format!("its type is {}, not {expected}", self.file.dtype().descr()))
    }

    fn values<T: Deserialize, U>(self, convert: impl Fn(T) -> U) -> Result<Vec<U>> {
        let path = self.path;
        let values = self.file.data::<T>().map_err(|cause| invalid(path, cause))?;
        let values: io::Result<Vec<U>> = values.map(|value| value.map(&convert)).collect();
        values.map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => invalid(path, "it ends before its last value"),
            _ => Error::io("read", path, &cause),
        })
    }
}

pub(super) fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    let array = Array::open(path)?;
    array.dimensions::<1>("[tokens]")?;
    let tokens: Vec<Option<u32>> = match array.number() {
        Some((TypeChar::Int, 4)) => array.values(|id: i32| id.try_into().ok())?,
        Some((TypeChar::Int, 8)) => array.values(|id: i64| id.try_into().ok())?,
        Some((TypeChar::Uint, 2)) => array.values(|id: u16| Some(id.into()))?,
        Some((TypeChar::Uint, 4)) => array.values(|id: u32| Some(id))?,
        Some((TypeChar::Uint, 8)) => array.values(|id: u64| id.try_into().ok())?,
        _ => return Err(array.wrong_type("int32 or int64")),
    };
    let tokens: Option<Vec<u32>> = tokens.into_iter().collect();
    tokens.ok_or_else(|| invalid(path, "it holds a number that is no token's id"))
}

/// Reads a row of logits for each of so many `tokens`.
pub(super) fn read_logits(path: &Path, tokens: usize) -> Result<Vec<f32>> {
    let array = Array::open(path)?;
    let [rows, columns] = array.dimensions("[tokens, vocabulary]")?;
    if rows != tokens {
        return Err(invalid(path, format!("it has {rows} rows, but there are {tokens} tokens")));
    }
    let order = array.file.order();
    let logits = match array.number() {
        Some((TypeChar::Float, 2)) => array.values(f16::to_f32)?,
        Some((TypeChar::Float, 4)) => array.values(|logit: f32| logit)?,
        Some((TypeChar::Float, 8)) => array.values(|logit: f64| logit as f32)?,
        _ => return Err(array.wrong_type("float16, float32 or float64")),
    };
    let by_rows = (0..logits.len()).map(|at| logits[at % columns * rows + at / columns]);
    Ok(if order == Order::Fortran { by_rows.collect() } else { logits })
}
