//! `Infinity`, `-Infinity` and `NaN`, which Python reads and writes although JSON has none of them.
//!
//! A parsed value cannot hold such a number, so it becomes `{"__float__": "Infinity"}`. That is
//! also how transformers 5 saves one.

use tritpack_ternary::json::NON_FINITE_TAG;

use super::census::Quoting;

/// `text` with each such number tagged, if it has any.
pub(super) fn tag(text: &str) -> Option<String> {
    let mut tagged = String::new();
    let mut quoting = Quoting::default();
    let mut copied = 0;
    let mut word_start = 0;
    for (place, byte) in text.bytes().enumerate() {
        if quoting.is_bare(byte) && (byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)) {
            continue;
        }
        if let Some(name) = text.get(word_start..place).and_then(name_of_word) {
            tagged += &text[copied..word_start];
            tagged += &format!(r#"{{"{NON_FINITE_TAG}":"{name}"}}"#);
            copied = place;
        }
        word_start = place + 1;
    }
    (copied > 0).then(|| tagged + &text[copied..])
}

/// Python also reads a number that is too large, such as `1e999`, as infinite.
fn name_of_word(word: &str) -> Option<&str> {
    if matches!(word, "Infinity" | "-Infinity" | "NaN") {
        return Some(word);
    }
    let is_digits = word.ends_with(|c: char| c.is_ascii_digit());
    let number = word.parse::<f64>().ok().filter(|number| is_digits && number.is_infinite())?;
    Some(if number < 0.0 { "-Infinity" } else { "Infinity" })
}
