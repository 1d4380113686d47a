//! The text of one continuation, as far as it is certain.
//!
//! A token may end inside a character, or inside what will turn out to be a stop text. Both are
//! held back, so that the pieces of a stream add up to the answer that is sent whole.

use tritpack_text::Characters;

pub(crate) struct Transcript {
    characters: Characters,
    /// Text that a stop text may begin with.
    held: String,
    /// The characters so far, held ones included.
    length: usize,
}

/// Text that can be sent.
#[derive(Debug, PartialEq)]
pub(crate) struct Release {
    pub text: String,
    /// Whether a stop text comes right after it.
    pub is_stopped: bool,
}

impl Transcript {
    pub fn new() -> Self {
        Self { characters: Characters::default(), held: String::new(), length: 0 }
    }

    /// The number of whole characters so far.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Adds the bytes of a token.
    pub fn push(&mut self, bytes: &[u8], stops: &[String]) -> Release {
        self.decode(bytes, false);
        if let Some(start) = stops.iter().filter_map(|stop| self.held.find(stop.as_str())).min() {
            self.held.truncate(start);
            return Release { text: std::mem::take(&mut self.held), is_stopped: true };
        }
        let may_stop = |&start: &usize| stops.iter().any(|s| s.starts_with(&self.held[start..]));
        let doubt = self.held.char_indices().map(|(start, _)| start).find(may_stop);
        let certain = doubt.unwrap_or(self.held.len());
        Release { text: self.held.drain(..certain).collect(), is_stopped: false }
    }

    /// What is left after the last token.
    pub fn finish(&mut self) -> String {
        self.decode(&[], true);
        std::mem::take(&mut self.held)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) {
        let text = self.characters.push(bytes, is_last);
        self.length += text.chars().count();
        self.held += &text;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is sent of `text` if each token has `step` bytes.
    fn sent(text: &[u8], step: usize, stops: &[&str]) -> String {
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let mut transcript = Transcript::new();
        let mut sent = String::new();
        for token in text.chunks(step) {
            let release = transcript.push(token, &stops);
            sent += &release.text;
            if release.is_stopped {
                return sent;
            }
        }
        sent + &transcript.finish()
    }

    #[test]
    fn the_text_does_not_depend_on_where_tokens_end() {
        let cases: [(&[u8], &[&str], &str); 6] = [
            ("naïve 🙂 text".as_bytes(), &[], "naïve 🙂 text"),
            ("a🙂b🙃c".as_bytes(), &["🙃"], "a🙂b"),
            (b"aaab aab", &["aab"], "a"),
            (b"one two three", &["three", " two"], "one"),
            (b"almost sto", &["stop"], "almost sto"),
            (b"a\xffb\xf0\x9f", &[], "a\u{fffd}b\u{fffd}"),
        ];
        for (text, stops, expected) in cases {
            (1..=text.len()).for_each(|step| assert_eq!(sent(text, step, stops), expected));
        }
    }

    #[test]
    fn only_what_may_begin_a_stop_text_is_held_back() {
        let release = Transcript::new().push(b"said: en", &["end".into()]);
        assert_eq!(release, Release { text: "said: ".into(), is_stopped: false });
    }
}
