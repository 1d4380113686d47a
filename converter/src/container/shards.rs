//! Which files of a folder hold a checkpoint's weights. Nothing else is read, so optimizer states
//! and older checkpoints do no harm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use tritpack_ternary::{Code, Error, Result, limits, text};

use super::Weights;
use crate::json::{Document, Node};

/// The names that weights or their index have, in the order that transformers looks for them.
pub(crate) const ENTRY_POINTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const INDEX: &str = ".index.json";

/// The files that hold the weights.
pub(crate) struct Shards {
    pub(crate) files: Vec<String>,
    index: Option<Document>,
}

impl Shards {
    /// Chooses among the `present` files of `folder`. If the user `named` a file of weights, these
    /// are the ones that it is part of, whatever else is there. `fetch` brings an index into
    /// `folder`.
    pub(crate) fn find(
        folder: &Path,
        present: &BTreeSet<String>,
        config: Node,
        named: Option<&str>,
        fetch: impl Fn(&str) -> Result<()>,
    ) -> Result<Self> {
        let named = named.filter(|file| holds_weights(file.as_ref()) || is_index(file.as_ref()));
        let entries = match declared_weights(config)? {
            Some(entry) => vec![entry.trim_start_matches("./")],
            None => ENTRY_POINTS.into_iter().filter(|&entry| present.contains(entry)).collect(),
        };
        for entry in entries {
            let shards = match entry.strip_suffix(INDEX) {
                Some(whole) => {
                    fetch(entry)?;
                    Self::listed(
                        Document::read(folder, entry, limits::TEXT_BYTES)?,
                        whole,
                        present,
                    )?
                }
                None => Self::without_index(vec![entry.to_owned()]),
            };
            if named.is_none_or(|name| name == entry || shards.files.iter().any(|f| f == name)) {
                return Ok(shards);
            }
        }
        if let Some(file) = named.filter(|file| holds_weights(file.as_ref())) {
            let files =
                Numbering::of(file).map_or(vec![file.to_owned()], |(set, _)| set.files(present));
            return Ok(Self::without_index(files));
        }
        let numbered = ENTRY_POINTS.iter().find_map(|whole| numbered(whole, present).transpose());
        numbered
            .unwrap_or_else(|| Err(no_weights(present).in_file(folder)))
            .map(Self::without_index)
    }

    /// The shards that the index `entry` in `folder` lists, whether they are there or not.
    pub(crate) fn of_index(folder: &Path, entry: &str) -> Result<Self> {
        Self::listed(Document::read(folder, entry, limits::TEXT_BYTES)?, entry, &BTreeSet::new())
    }

    fn without_index(files: Vec<String>) -> Self {
        Self { files, index: None }
    }

    /// The shards of `whole` that `index` lists. Some converters copy their source's index, which
    /// then names none of the shards beside it.
    fn listed(index: Document, whole: &str, present: &BTreeSet<String>) -> Result<Self> {
        let map = index.root().at("weight_map");
        let shard = |shard: Node| match shard.require()? {
            name if stays_inside(name) => Ok(name.trim_start_matches("./").to_owned()),
            _ => Err(shard.invalid("a file in the checkpoint's folder")),
        };
        let files = map.members().map(shard).collect::<Result<BTreeSet<_>>>()?;
        if files.is_empty() {
            return Err(map.invalid("the name of each tensor's shard"));
        }
        if files.is_disjoint(present)
            && let Some(files) = numbered(whole, present)?
        {
            return Ok(Self::without_index(files));
        }
        Ok(Self { files: files.into_iter().collect(), index: Some(index) })
    }

    /// Refuses `weights` that lack a tensor of the index.
    pub(crate) fn check(&self, weights: &Weights) -> Result<()> {
        let mut listed =
            self.index.iter().flat_map(|index| index.root().at("weight_map").members());
        listed.find(|shard| !weights.tensors.contains_key(shard.key)).map_or(Ok(()), |shard| {
            let message = format!("the index puts it in {}, but no shard has it", shard.value);
            let hint = "download the shards again, or remove the index if it is another model's";
            Err(Error::refused(Code::Inconsistent, message, hint).in_tensor(shard.key))
        })
    }
}

/// What the names of a set of shards, such as `model-00001-of-00003.safetensors`, have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Numbering<'a> {
    stem: &'a str,
    count: &'a str,
    extension: &'a str,
}

impl<'a> Numbering<'a> {
    /// The set that `file` is in, and its number there.
    fn of(file: &'a str) -> Option<(Self, u16)> {
        let (name, extension) = file.rsplit_once('.')?;
        let (start, count) = name.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let number = number.parse().ok()?;
        (1..=count.parse().ok()?)
            .contains(&number)
            .then_some((Self { stem, count, extension }, number))
    }

    /// The name of each shard: the one that is `present`, or else the usual one.
    fn files(self, present: &BTreeSet<String>) -> Vec<String> {
        let Self { stem, count, extension } = self;
        let numbered = |file: &'_ String| {
            Some((Numbering::of(file).filter(|(set, _)| *set == self)?.1, file.clone()))
        };
        let mut found: BTreeMap<u16, String> = present.iter().filter_map(numbered).collect();
        let usual =
            |number| format!("{stem}-{number:0width$}-of-{count}.{extension}", width = count.len());
        (1..=count.parse().unwrap_or(0))
            .map(|number| found.remove(&number).unwrap_or_else(|| usual(number)))
            .collect()
    }
}

/// All the shards of `whole`, if some are `present`.
fn numbered(whole: &str, present: &BTreeSet<String>) -> Result<Option<Vec<String>>> {
    let sets = present.iter().filter_map(|file| Numbering::of(file)).map(|(set, _)| set);
    let (stem, extension) = whole.split_once('.').unwrap_or_default();
    let sets = sets.filter(|set| [stem, whole].contains(&set.stem) && set.extension == extension);
    let sets: Vec<Numbering> = sets.collect::<BTreeSet<_>>().into_iter().collect();
    if let [_, _, ..] = sets[..] {
        let counts = text::list(sets.iter().map(|set| set.count.trim_start_matches('0')), "and");
        let message = format!("no index says which shards are meant, of sets of {counts}");
        return Err(Error::refused(Code::MissingWeights, message, "name a shard of the right set"));
    }
    Ok(sets.first().map(|set| set.files(present)))
}

/// The file of weights, or their index, that `config` names in place of the usual ones.
pub(crate) fn declared_weights(config: Node<'_>) -> Result<Option<&str>> {
    let setting = config.at("transformers_weights");
    let Some(name) = setting.get::<&str>()? else { return Ok(None) };
    let is_safetensors = name.trim_end_matches(INDEX).ends_with(".safetensors");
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

fn no_weights(present: &BTreeSet<String>) -> Error {
    let message = "it holds no `model.safetensors`, `pytorch_model.bin` or shards of them";
    let hint = match present.iter().find(|file| holds_weights(file.as_ref())) {
        Some(file) => format!("name the file of weights itself, such as `{file}`"),
        None => "name the folder that holds the weights".to_owned(),
    };
    Error::refused(Code::MissingWeights, message, hint)
}

pub(crate) fn holds_weights(file: &Path) -> bool {
    const ENDINGS: [&str; 7] =
        [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar"];
    ENDINGS.iter().any(|ending| file.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes()))
}

pub(crate) fn is_index(file: &Path) -> bool {
    file.as_os_str().as_encoded_bytes().ends_with(INDEX.as_bytes())
}
