//! What `torch.save` writes: a zip archive of a pickle and the storages that its tensors view.
//!
//! The pickle is parsed, never run. The parser hands out only whole tensors, where we want bands of
//! rows. So each tensor is read once, to find the member of the archive that has the same bytes,
//! and is read from there afterwards. The rare one that is only a view of a storage is copied to a
//! temporary file. Either way, one tensor at a time is in memory.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use pytorch_reader::{DType, PickleValue, PytorchReader, Tensor};
use tritpack_ternary::{
    Code, Encoding, Error, Extent, InputFile, Progress, ReadAt, Result, Shape, limits,
};

use super::trainer_state::Entry;
use super::{Contents, Element, Stored};

/// How many times its file's size the tensors may add up to. Tied tensors count twice.
const MAX_EXPANSION: u64 = 8;

pub(super) fn read(path: &Path, file: &Extent, progress: &Progress) -> Result<Contents> {
    let (tensors, left_out) = parse(path)?;
    let total = tensors.iter().fold(0_u64, |sum, t| sum.saturating_add(t.byte_len() as u64));
    if total / MAX_EXPANSION > file.size() {
        return Err(invalid(format!("its {} bytes claim to hold {total}", file.size())));
    }
    progress.begin("reading the PyTorch file", total);
    let members = members(path, file);
    let mut copies = Copies::default();
    let mut places = Vec::new();
    for tensor in &tensors {
        let bytes = tensor.read().map_err(invalid)?;
        places.push(match members.get(&(bytes.len() as u64, crc32fast::hash(&bytes))) {
            Some(member) if holds(member, &bytes)? => Place::Member(member.clone()),
            _ => Place::Copy(copies.add(&bytes).map_err(cannot_copy)?),
        });
        progress.advance(bytes.len() as u64)?;
    }
    let copies = copies.finish()?;
    let stored = tensors.into_iter().zip(places).map(|(tensor, place)| {
        let bytes = match place {
            Place::Member(member) => member,
            Place::Copy(offset) => copies.slice(offset, tensor.byte_len() as u64)?,
        };
        let shape = Shape::of(tensor.shape()).map_err(|e| e.in_tensor(&tensor.name))?;
        let element = element(tensor.dtype());
        Ok((tensor.name, Stored { element, shape, bytes }))
    });
    Ok(Contents { tensors: stored.collect::<Result<_>>()?, left_out, saved_by_mlx: false })
}

enum Place {
    Member(Extent),
    Copy(u64),
}

fn invalid(cause: impl Display) -> Error {
    let hint = "if PyTorch loads it, save the model's state dict alone, without complex tensors; if \
                not, it is damaged, so copy or download it again";
    Error::refused(Code::InvalidPickle, format!("not a readable PyTorch checkpoint: {cause}"), hint)
}

/// The model's tensors under its own names, and the trainer's entries that are left out.
fn parse(path: &Path) -> Result<(Vec<Tensor>, Vec<String>)> {
    let tensors = PytorchReader::new(path).map_err(invalid)?.into_tensors();
    limits::TENSORS.check(tensors.len() as u64)?;
    let root = PytorchReader::read_pickle_data(path, None).map_err(invalid)?;
    let mut objects = Vec::new();
    let selection = outline(&root, "", &tensors, &mut objects).select()?;

    let own = tensors.into_values().filter_map(|mut tensor| {
        tensor.name = selection.own_name(&tensor.name)?.to_owned();
        Some(tensor)
    });
    let mut own: Vec<Tensor> = own.collect();
    own.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    // The parser skips an entry that only running code could build, and does not say so.
    if let Some(name) = objects.iter().filter_map(|name| selection.own_name(name)).min() {
        let message =
            format!("the entry `{name:.100}` is not a plain tensor, and pickles are never run");
        let hint = "save the model's state dict alone, best as safetensors";
        return Err(Error::refused(Code::InvalidPickle, message, hint));
    }
    Ok((own, selection.left_out))
}

/// The structure of `value`, which is called `name`. Adds to `objects` the names of the entries that
/// are neither `tensors` nor plain data.
fn outline<'a>(
    value: &'a PickleValue,
    name: &str,
    tensors: &HashMap<String, Tensor>,
    objects: &mut Vec<String>,
) -> Entry<'a> {
    let mut child = |key: &dyn Display, value| {
        let name = if name.is_empty() { key.to_string() } else { format!("{name}.{key}") };
        outline(value, &name, tensors, objects)
    };
    match (value, tensors.get(name)) {
        (PickleValue::Dict(entries), _) => Entry::dictionary(
            entries.iter().map(|(key, value)| (key.as_str(), child(key, value))).collect(),
        ),
        (PickleValue::List(items), _) => {
            Entry::list(items.iter().enumerate().map(|(index, item)| child(&index, item)))
        }
        (_, Some(tensor)) => Entry::tensor(tensor.shape()),
        (PickleValue::Unsupported(_), None) => {
            objects.push(name.to_owned());
            Entry::default()
        }
        _ => Entry::default(),
    }
}

fn element(dtype: DType) -> Element {
    match dtype {
        DType::F16 => Element::Plain(Encoding::F16),
        DType::BF16 => Element::Plain(Encoding::BF16),
        DType::F32 => Element::Plain(Encoding::F32),
        DType::F64 => Element::Plain(Encoding::F64),
        DType::I8 | DType::Bool => Element::Plain(Encoding::I8),
        DType::I16 => Element::Plain(Encoding::I16),
        DType::I32 => Element::Plain(Encoding::I32),
        DType::I64 => Element::Plain(Encoding::I64),
        DType::U8 => Element::U8,
        DType::U32 => Element::U32,
        DType::U16 | DType::U64 => Element::Other,
    }
}

/// The archive's members by size and checksum. A file from before PyTorch 1.6 has none.
fn members(path: &Path, file: &Extent) -> HashMap<(u64, u32), Extent> {
    let archive = File::open(path).ok().and_then(|f| zip::ZipArchive::new(BufReader::new(f)).ok());
    let Some(mut archive) = archive else { return HashMap::new() };
    let members = (0..archive.len()).filter_map(|index| {
        let member = archive.by_index_raw(index).ok()?;
        let bytes = file.slice(member.data_start()?, member.size()).ok()?;
        Some(((member.size(), member.crc32()), bytes))
    });
    members.collect()
}

fn holds(member: &Extent, mut bytes: &[u8]) -> Result<bool> {
    let mut equal = true;
    member.for_pieces(|piece| {
        equal &= bytes.split_off(..piece.len()) == Some(piece);
        Ok(())
    })?;
    Ok(equal)
}

/// Tensors back to back in a file without a name, which is made when the first one comes.
#[derive(Default)]
struct Copies {
    file: Option<File>,
    size: u64,
}

impl Copies {
    /// Returns where `bytes` start.
    fn add(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.file.insert(file).write_all(bytes)?;
        self.size += bytes.len() as u64;
        Ok(self.size - bytes.len() as u64)
    }

    fn finish(self) -> Result<Extent> {
        match self.file {
            Some(file) => InputFile::new(file, &std::env::temp_dir()).map(Extent::whole),
            None => Ok(Extent::whole(Vec::new())),
        }
    }
}

fn cannot_copy(cause: io::Error) -> Error {
    Error::io("write a temporary file in", &std::env::temp_dir(), &cause)
        .with_hint("point TMPDIR at a folder with room for the weights")
}
