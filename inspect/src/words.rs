//! Numbers as people read them.

use bytesize::ByteSize;

/// A share as a percentage.
pub(crate) fn percent(share: f64, decimals: usize) -> String {
    format!("{:.decimals$}%", 100.0 * share)
}

/// A size in decimal units, to three digits: formats often differ by only a few percent.
pub(crate) fn size(bytes: u64) -> String {
    let decimals = 2 - bytes.max(1).ilog10() as usize % 3;
    format!("{:.decimals$}", ByteSize(bytes).display().si())
}

/// A count with its thousands set apart.
pub(crate) fn count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// A count of something with a regular plural.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// `text` in at most `width` characters. It keeps the end, where paths and variants differ.
pub(crate) fn shortened(text: &str, width: usize) -> String {
    match text.chars().count().checked_sub(width) {
        None | Some(0) => text.to_owned(),
        Some(excess) => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
    }
}
