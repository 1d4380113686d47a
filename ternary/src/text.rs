//! Text on its way in from files and out to terminals.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::limits::Limit;
use crate::{Code, Error, Result};

/// Reads a text file as editors save it: UTF-8, or UTF-16 behind a byte-order mark, with either
/// kind of line end.
pub fn read(path: &Path, limit: Limit) -> Result<String> {
    let unreadable = |cause| Error::io("read", path, &cause);
    let file = File::open(path).map_err(unreadable)?;
    limit.check(file.metadata().map_err(unreadable)?.len()).map_err(|e| e.in_file(path))?;
    // A pipe has no length to check in advance.
    let mut bytes = Vec::new();
    file.take(limit.max + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    limit.check(bytes.len() as u64).map_err(|e| e.in_file(path))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let message = format!("`{}` is not UTF-8 text", path.display());
        return Err(Error::refused(Code::InvalidText, message, "save the file as UTF-8"));
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text.into_owned() })
}

/// Explains a file that is one of the things a failed download leaves in its place.
pub fn refuse_placeholder(start: &[u8]) -> Result<()> {
    let begins = |mark: &str| {
        let start = start.trim_ascii_start();
        start.get(..mark.len()).is_some_and(|head| head.eq_ignore_ascii_case(mark.as_bytes()))
    };
    if begins("version https://git-lfs") {
        let message = "this is a Git LFS pointer, not the file it stands for";
        return Err(Error::refused(Code::LfsPointer, message, "run `git lfs pull` in its folder"));
    }
    if begins("<!doctype html") || begins("<html") {
        let hint = "download the file itself (its `resolve/` address), or use `hf:owner/name`";
        return Err(Error::refused(Code::HtmlPage, "this is an HTML page, not a model file", hint));
    }
    Ok(())
}

/// Spells out the characters that a terminal would obey rather than show.
pub fn printable(text: &str) -> String {
    escape_controls(text, |_| false)
}

/// As [`printable`], but keeps line breaks and tabs.
pub fn printable_lines(text: &str) -> String {
    escape_controls(text, |c| matches!(c, '\n' | '\t'))
}

fn escape_controls(text: &str, keep: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (c.is_control() || reorders) && !keep(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Joins names as a sentence does: `a, b or c`.
pub fn list(items: impl IntoIterator<Item = impl ToString>, conjunction: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => {
            format!("{} {conjunction} {last}", rest.join(", "))
        }
        _ => items.concat(),
    }
}
