//! Finds the files that hold a checkpoint's weights, and the tensors in them.

mod pickle;
mod pickle_size;
mod safetensors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use tritpack_ternary::{
    Code, Encoding, Error, Extent, InputFile, Progress, ReadAt, Result, Shape, Tensor, limits,
};

use crate::json::{Document, Node, is_present};

/// The names that weights or their index have, in the order that transformers looks for them.
/// Nothing else in a folder is read, so optimizer states and older checkpoints do no harm.
pub(crate) const ENTRY_POINTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// The type of a stored tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    /// One that ggml has too.
    Plain(Encoding),
    /// Bytes, in which transformers packs trits.
    U8,
    /// Words, in which MLX packs codes.
    U32,
    /// One that we cannot read, such as an 8-bit float.
    Other,
}

/// A tensor as its file has it.
#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) element: Element,
    pub(crate) shape: Shape,
    pub(crate) bytes: Extent,
}

impl Stored {
    /// The tensor, if its elements are its values.
    pub(crate) fn plain(&self, name: &str) -> Result<Tensor> {
        let Element::Plain(encoding) = self.element else {
            let message = "it is quantized in a way that is neither BitNet's nor MLX's, or its \
                           scales are missing";
            return Err(Error::unsupported(Code::UnsupportedQuantization, message).in_tensor(name));
        };
        Ok(Tensor::dense(name, self.shape.clone(), encoding, self.bytes.clone()))
    }
}

/// All the tensors of a checkpoint.
#[derive(Default)]
pub(crate) struct Weights {
    pub(crate) tensors: BTreeMap<String, Stored>,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) file_bytes: u64,
}

impl Weights {
    /// Opens the weights in `folder`. If the user `named` a file of weights, then those that it
    /// is part of, whatever else is there.
    pub(crate) fn open(
        folder: &Path,
        config: Node,
        named: Option<&Path>,
        progress: &Progress,
    ) -> Result<Self> {
        let named = named.filter(|file| holds_weights(file) || is_index(file));
        let named = named.and_then(Path::file_name).map(Path::new);
        let entries = match declared_weights(config)? {
            Some(entry) => vec![entry],
            None => ENTRY_POINTS.into_iter().filter(|e| is_present(&folder.join(e))).collect(),
        };
        for entry in entries {
            let index = is_index(Path::new(entry)).then(|| Index::read(folder, entry));
            let index = index.transpose()?;
            let files = index.as_ref().map_or_else(|| [entry].into(), Index::shards);
            let is_named = |name: &Path| name == entry || files.iter().any(|file| name == *file);
            if named.is_none_or(is_named) {
                let weights = Self::of(files.iter().map(|file| folder.join(file)), progress)?;
                index.as_ref().map_or(Ok(()), |index| index.check(&weights))?;
                return Ok(weights);
            }
        }
        match named.filter(|file| holds_weights(file)) {
            Some(file) => Self::of([folder.join(file)].into_iter(), progress),
            None => Err(no_weights().in_file(folder)),
        }
    }

    fn of(files: impl Iterator<Item = PathBuf>, progress: &Progress) -> Result<Self> {
        let mut weights = Self::default();
        for path in files {
            if !is_present(&path) {
                let message = format!("the shard `{}` is missing", path.display());
                return Err(Error::refused(Code::MissingShard, message, "download it too"));
            }
            let file = Extent::whole(InputFile::open(&path)?);
            weights.add(&path, &file, progress).map_err(|e| e.in_file(&path))?;
            weights.file_bytes += file.size();
            weights.files.push(path);
        }
        Ok(weights)
    }

    fn add(&mut self, path: &Path, file: &Extent, progress: &Progress) -> Result<()> {
        let tensors = match path.extension() {
            Some(extension) if extension == "safetensors" => safetensors::read(file)?,
            _ => pickle::read(path, file, progress)?,
        };
        limits::TENSORS.check((self.tensors.len() + tensors.len()) as u64)?;
        for (name, stored) in tensors {
            if self.tensors.contains_key(&name) {
                return Err(
                    Error::damaged(Code::Inconsistent, "it is in two shards").in_tensor(&name)
                );
            }
            self.tensors.insert(name, stored);
        }
        progress.advance(0)
    }
}

/// The file of weights, or their index, that `config` names in place of the usual ones.
pub(crate) fn declared_weights(config: Node<'_>) -> Result<Option<&str>> {
    let setting = config.at("transformers_weights");
    let Some(name) = setting.get::<&str>()? else { return Ok(None) };
    let is_safetensors =
        name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    if !is_safetensors || !stays_inside(name) {
        return Err(setting.invalid("a safetensors file or index in the checkpoint's folder"));
    }
    Ok(Some(name))
}

fn stays_inside(path: &str) -> bool {
    Path::new(path)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

pub(crate) fn no_weights() -> Error {
    let message = "it holds no `model.safetensors`, `pytorch_model.bin` or index of shards";
    let hint = "name the folder that holds the weights, or the file of weights itself";
    Error::refused(Code::MissingWeights, message, hint)
}

pub(crate) fn holds_weights(file: &Path) -> bool {
    file.extension()
        .is_some_and(|end| ["safetensors", "bin", "pt", "pth"].iter().any(|e| end == *e))
}

pub(crate) fn is_index(file: &Path) -> bool {
    file.as_os_str().as_encoded_bytes().ends_with(b".index.json")
}

/// Which shard holds each tensor.
pub(crate) struct Index(Document);

impl Index {
    pub(crate) fn read(folder: &Path, name: &str) -> Result<Self> {
        let document = Document::read(folder, name, limits::TEXT_BYTES)?;
        let map = document.root().at("weight_map");
        if map.members().next().is_none() {
            return Err(map.invalid("the name of each tensor's shard"));
        }
        for shard in map.members() {
            if !stays_inside(shard.require()?) {
                return Err(shard.invalid("a file in the checkpoint's folder"));
            }
        }
        Ok(Self(document))
    }

    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        let map = self.0.root().at("weight_map");
        map.members().filter_map(|shard| shard.value.as_str()).collect()
    }

    fn check(&self, weights: &Weights) -> Result<()> {
        let mut listed = self.0.root().at("weight_map").members();
        listed.find(|shard| !weights.tensors.contains_key(shard.key)).map_or(Ok(()), |shard| {
            let message = format!("the index puts it in {}, but no shard has it", shard.value);
            Err(Error::damaged(Code::Inconsistent, message).in_tensor(shard.key))
        })
    }
}
