//! The front of a GGUF file: counts, metadata and the tensor directory.
//!
//! The layout is that of `docs/gguf.md` in ggml.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use tritpack_ternary::{
    Code, Error, Extent, Metadata, ReadAt, Result, TextsBuilder, Value, ValueType, limits,
};
use twox_hash::XxHash3_64;

const MAGIC: [u8; 4] = *b"GGUF";
/// The version that we write.
const VERSION: u32 = 3;
/// The size of those two, and of the counts of tensors and of keys.
const PREAMBLE_BYTES: u64 = 4 + 4 + 8 + 8;

/// The alignment of the tensors that we write, and GGUF's default.
pub(crate) const ALIGNMENT: u64 = 32;
pub(crate) const ALIGNMENT_KEY: &str = "general.alignment";
pub(crate) const MAX_DIMENSIONS: usize = 4;
/// ggml keeps a name in 64 bytes, with a zero at its end.
pub(crate) const MAX_NAME_BYTES: usize = 63;

/// A line of the tensor directory.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    /// Outermost first, the reverse of their order in the file.
    pub dimensions: Vec<u64>,
    pub type_id: u32,
    /// From the start of the data.
    pub offset: u64,
}

impl Entry {
    /// The size of a line without a name or dimensions.
    const LEAST_BYTES: u64 = 8 + 4 + 4 + 8;

    pub(crate) fn header_bytes(&self) -> u64 {
        Self::LEAST_BYTES + (self.name.len() + 8 * self.dimensions.len()) as u64
    }
}

/// A key, with the XXH3-64 of its value's type and bytes as the file has them.
#[derive(Clone)]
pub(crate) struct KeyDigest {
    pub name: String,
    pub digest: u64,
}

/// A header as it was read.
pub(crate) struct Header {
    pub metadata: Metadata,
    pub digests: Vec<KeyDigest>,
    pub entries: Vec<Entry>,
    /// Where the directory ends.
    pub end: u64,
    pub alignment: u64,
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::damaged(Code::InvalidGguf, message)
}

impl Header {
    pub(crate) fn read(file: &Extent) -> Result<Self> {
        let mut reader = Reader { file, loaded: Vec::new(), position: 0, values: 0 };
        reader.version()?;
        let tensors = limits::TENSORS.check(reader.u64()?)?;
        let mut metadata = Metadata::default();
        let mut digests = Vec::new();
        for _ in 0..limits::METADATA_KEYS.check(reader.u64()?)? {
            let key = reader.text()?.to_owned();
            let start = reader.position;
            let value = reader.value_type().and_then(|kind| reader.value(kind, 0));
            let value = value.map_err(|e| e.at(format_args!("key `{key:.100}`")))?;
            if metadata.set(key.clone(), value).is_some() {
                return Err(invalid(format!("the key `{key:.100}` appears twice")));
            }
            let digest = XxHash3_64::oneshot(&reader.loaded[start..reader.position]);
            digests.push(KeyDigest { name: key, digest });
        }
        reader.expect(tensors as u64 * Entry::LEAST_BYTES)?;
        let entries = (0..tensors).map(|_| reader.entry()).collect::<Result<_>>()?;
        let alignment = metadata.get::<u32>(ALIGNMENT_KEY)?.map_or(ALIGNMENT, u64::from);
        if !alignment.is_power_of_two() {
            return Err(invalid(format!("the alignment is {alignment}, not a power of two")));
        }
        Ok(Self { metadata, digests, entries, end: reader.position as u64, alignment })
    }
}

struct Reader<'a> {
    file: &'a Extent,
    /// The start of the file, as far as it has been needed.
    loaded: Vec<u8>,
    position: usize,
    /// Array elements so far.
    values: u64,
}

impl Reader<'_> {
    /// Refuses to go on unless the file has `bytes` more, and gives their end.
    fn expect(&self, bytes: u64) -> Result<usize> {
        let end = limits::HEADER_BYTES.check(bytes.saturating_add(self.position as u64))?;
        self.file.slice(self.position as u64, bytes).map(|_| end)
    }

    fn take(&mut self, bytes: u64) -> Result<&[u8]> {
        let start = self.position;
        let loaded = self.loaded.len();
        if bytes > (loaded - start) as u64 {
            // The reads grow, since on the Hub each is a request.
            let ahead = (self.expect(bytes)? + loaded.min(1 << 20)).next_multiple_of(64 << 10);
            self.loaded.resize(self.file.size().min(ahead as u64) as usize, 0);
            self.file.read_at(loaded as u64, &mut self.loaded[loaded..])?;
        }
        self.position += bytes as usize;
        Ok(&self.loaded[start..self.position])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(*self.take(N as u64)?.as_array().expect("`take` gives what it is asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<&str> {
        let start = self.position;
        let length = self.u64()?;
        let text = str::from_utf8(self.take(length)?);
        text.map_err(|_| invalid(format!("the text at byte {start} is not UTF-8")))
    }

    fn version(&mut self) -> Result<()> {
        if self.array()? != MAGIC {
            let hint = "give a GGUF file, or the folder of a checkpoint";
            return Err(Error::refused(Code::NotGguf, "this is not a GGUF file", hint));
        }
        match self.u32()? {
            2 | VERSION => Ok(()),
            version if (1..=3).contains(&version.swap_bytes()) => Err(Error::refused(
                Code::BigEndian,
                "this GGUF file is big-endian",
                "use the little-endian file, or make one with llama.cpp's gguf_convert_endian.py",
            )),
            version => Err(Error::refused(
                Code::UnsupportedVersion,
                format!("this is GGUF version {version}, but only 2 and 3 are known"),
                "convert the model again from its checkpoint, or update tritpack",
            )),
        }
    }

    fn value_type(&mut self) -> Result<ValueType> {
        let id = self.u32()?;
        ValueType::from_id(id).ok_or_else(|| invalid(format!("{id} is no type of value")))
    }

    fn value(&mut self, kind: ValueType, depth: u64) -> Result<Value> {
        if let Some(size) = kind.size() {
            let value = kind.decode(self.take(size as u64)?);
            return value.ok_or_else(|| invalid("a flag is neither 0 nor 1"));
        }
        if kind == ValueType::String {
            return Ok(Value::String(self.text()?.to_owned()));
        }
        limits::NESTING.check(depth + 1)?;
        let element_type = self.value_type()?;
        let length = self.u64()?;
        self.values = self.values.saturating_add(length);
        limits::METADATA_VALUES.check(self.values)?;
        self.expect(length * element_type.size().unwrap_or(8) as u64)?;
        if element_type == ValueType::String {
            let mut texts = TextsBuilder::default();
            for _ in 0..length {
                texts.push(self.text()?);
            }
            return Ok(Value::Texts(texts.finish()));
        }
        let mut values = Vec::with_capacity(length as usize);
        for _ in 0..length {
            values.push(self.value(element_type, depth + 1)?);
        }
        Ok(Value::Array(element_type, values))
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text()?.to_owned();
        let rank = self.u32()? as usize;
        if rank > MAX_DIMENSIONS {
            let message = format!("it has {rank} dimensions, but GGUF allows {MAX_DIMENSIONS}");
            return Err(invalid(message).in_tensor(&format!("{name:.100}")));
        }
        let mut dimensions = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        dimensions.reverse();
        Ok(Entry { name, dimensions, type_id: self.u32()?, offset: self.u64()? })
    }
}

/// Metadata as the bytes that a file holds.
#[derive(Clone, Default)]
pub(crate) struct Encoded {
    digests: Vec<KeyDigest>,
    /// Each key with its value.
    entries: Vec<Arc<Vec<u8>>>,
}

impl Encoded {
    pub(crate) fn new(metadata: &Metadata) -> Self {
        Self::default().edited(&Metadata::default(), metadata)
    }

    /// The encoding of `new`, where this is that of `old`. Values that the two share, such as a
    /// vocabulary, are not encoded again.
    pub(crate) fn edited(&self, old: &Metadata, new: &Metadata) -> Self {
        let places: HashMap<_, usize> = old
            .iter()
            .zip(0..)
            .map(|((key, value), at)| ((key, ptr::from_ref(value)), at))
            .collect();
        let encode = |(key, value): (&str, &Value)| {
            if let Some(&at) = places.get(&(key, ptr::from_ref(value))) {
                return (self.digests[at].clone(), self.entries[at].clone());
            }
            let mut bytes = Vec::new();
            Value::encode_text(key, &mut bytes);
            let start = bytes.len();
            bytes.extend((value.value_type() as u32).to_le_bytes());
            value.encode(&mut bytes);
            let digest = XxHash3_64::oneshot(&bytes[start..]);
            (KeyDigest { name: key.to_owned(), digest }, Arc::new(bytes))
        };
        let (digests, entries) = new.iter().map(encode).unzip();
        Self { digests, entries }
    }

    pub(crate) fn digests(&self) -> &[KeyDigest] {
        &self.digests
    }

    pub(crate) fn size(&self) -> u64 {
        self.entries.iter().map(|bytes| bytes.len() as u64).sum()
    }
}

/// The size of a header with its padding.
pub(crate) fn size<'a>(metadata_bytes: u64, entries: impl Iterator<Item = &'a Entry>) -> u64 {
    let directory: u64 = entries.map(Entry::header_bytes).sum();
    (PREAMBLE_BYTES + metadata_bytes + directory).next_multiple_of(ALIGNMENT)
}

/// A header, without its padding.
pub(crate) fn encode(metadata: &[&Encoded], entries: &[&Entry]) -> Vec<u8> {
    let keys: usize = metadata.iter().map(|encoded| encoded.digests.len()).sum();
    let mut out = [MAGIC, VERSION.to_le_bytes()].concat();
    out.extend([entries.len(), keys].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    metadata.iter().flat_map(|encoded| &encoded.entries).for_each(|bytes| out.extend(&**bytes));
    for entry in entries {
        Value::encode_text(&entry.name, &mut out);
        out.extend((entry.dimensions.len() as u32).to_le_bytes());
        out.extend(entry.dimensions.iter().rev().flat_map(|n| n.to_le_bytes()));
        out.extend(entry.type_id.to_le_bytes());
        out.extend(entry.offset.to_le_bytes());
    }
    out
}
