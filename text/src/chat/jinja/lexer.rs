//! Cuts a template into tokens, with Jinja2's `trim_blocks` and `lstrip_blocks` on.

use tritpack_ternary::Result;

use super::budget::Budget;
use super::strings::is_space;
use super::{invalid, unsupported};

/// Names are hashed and compared without being paid for, so their length is bounded.
const LONGEST_NAME: usize = 255;

/// The longer ones first.
const SYMBOLS: [&str; 25] = [
    "**", "//", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<", ">", "=", ".", ":", "|",
    ",", "(", ")", "[", "]", "{", "}",
];

#[derive(Debug, PartialEq)]
pub(super) enum Token {
    /// Text between tags.
    Data(String),
    /// An operator, a bracket, or one of `{{`, `}}`, `{%` and `%}`.
    Symbol(&'static str),
    Name(String),
    Text(String),
    Int(i64),
    Float(f64),
}

/// Each token with its line.
pub(super) fn tokens(source: &str, budget: &Budget) -> Result<Vec<(Token, usize)>> {
    budget.spend(source.len())?;
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rest = source.strip_suffix('\n').unwrap_or(&source);
    let mut lexer = Lexer { rest, line: 1, starts_line: true, tokens: Vec::new(), budget };
    lexer.template().map_err(|error| error.at(format_args!("line {}", lexer.line)))?;
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    line: usize,
    starts_line: bool,
    tokens: Vec<(Token, usize)>,
    budget: &'a Budget,
}

/// What follows `word` in a tag that holds nothing else, from the tag's end on.
fn after_word<'a>(tag: &'a str, word: &str) -> Option<&'a str> {
    let inside = tag.strip_prefix("{%")?;
    let inside = inside.strip_prefix(['-', '+']).unwrap_or(inside);
    let end = inside.trim_start_matches(is_space).strip_prefix(word)?.trim_start_matches(is_space);
    end.strip_prefix(['-', '+']).unwrap_or(end).starts_with("%}").then_some(end)
}

impl<'a> Lexer<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.line += taken.matches('\n').count();
        if !taken.is_empty() {
            self.starts_line = taken.ends_with('\n');
        }
        taken
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.rest.starts_with(text);
        if found {
            self.take(text.len());
        }
        found
    }

    fn push(&mut self, token: Token) -> Result<()> {
        self.tokens.push((token, self.line));
        self.budget.step()
    }

    fn template(&mut self) -> Result<()> {
        loop {
            let is_tag = |pair: &[u8]| matches!(pair, [b'{', b'{' | b'%' | b'#']);
            let tag = self.rest.as_bytes().windows(2).position(is_tag);
            self.data(tag.unwrap_or(self.rest.len()))?;
            if tag.is_none() {
                return Ok(());
            }
            if let Some(end) = after_word(self.rest, "raw") {
                self.raw(end)?;
                continue;
            }
            let opening = self.take(2);
            _ = self.eat("-") || self.eat("+");
            match opening {
                "{{" => self.tag("{{", "}}")?,
                "{%" => self.tag("{%", "%}")?,
                _ => self.comment()?,
            }
        }
    }

    /// Takes `bytes` of text, less the white space that the tag behind them strips.
    fn data(&mut self, bytes: usize) -> Result<()> {
        let starts_line = self.starts_line;
        let mut text = self.take(bytes);
        match self.rest.as_bytes() {
            [_, _, b'-', ..] => text = text.trim_end_matches(is_space),
            [] | [_, b'{', ..] | [_, _, b'+', ..] => {}
            _ => {
                let last_line = text.rfind('\n').map_or(0, |newline| newline + 1);
                if (last_line > 0 || starts_line) && text[last_line..].chars().all(is_space) {
                    text = &text[..last_line];
                }
            }
        }
        if text.is_empty() { Ok(()) } else { self.push(Token::Data(text.into())) }
    }

    /// Takes the end of a tag if it comes next, with the white space that it strips.
    fn close(&mut self, closing: &str) -> bool {
        let is_block = closing != "}}";
        let is_signed = |sign| self.rest.strip_prefix(sign).is_some_and(|r| r.starts_with(closing));
        if is_signed('-') {
            self.take(3);
            self.take_while(is_space);
        } else if is_block && is_signed('+') {
            self.take(3);
        } else if !self.eat(closing) {
            return false;
        } else if is_block {
            self.eat("\n");
        }
        true
    }

    fn comment(&mut self) -> Result<()> {
        let end = self.rest.find("#}").ok_or_else(|| invalid("a comment has no end"))?;
        self.take(end - usize::from(self.rest[..end].ends_with(['-', '+'])));
        self.close("#}");
        Ok(())
    }

    fn raw(&mut self, tag_end: &str) -> Result<()> {
        self.take(self.rest.len() - tag_end.len());
        // Unlike other tags, this one keeps the newline behind it.
        _ = self.eat("%}") || self.close("%}");
        let rest = self.rest;
        let mut tags = rest.match_indices("{%").map(|(start, _)| start);
        let found = tags.find_map(|start| Some((start, after_word(&rest[start..], "endraw")?)));
        let (start, tag_end) = found.ok_or_else(|| invalid("`raw` has no `endraw`"))?;
        self.data(start)?;
        self.take(self.rest.len() - tag_end.len());
        self.close("%}");
        Ok(())
    }

    fn tag(&mut self, opening: &'static str, closing: &'static str) -> Result<()> {
        self.push(Token::Symbol(opening))?;
        let mut open_brackets = 0_usize;
        loop {
            self.take_while(is_space);
            if open_brackets == 0 && self.close(closing) {
                return self.push(Token::Symbol(closing));
            }
            let token = self.token()?;
            match token {
                Token::Symbol("(" | "[" | "{") => open_brackets += 1,
                Token::Symbol(")" | "]" | "}") => open_brackets = open_brackets.saturating_sub(1),
                _ => {}
            }
            self.push(token)?;
        }
    }

    fn token(&mut self) -> Result<Token> {
        match self.rest.chars().next().ok_or_else(|| invalid("a tag has no end"))? {
            quote @ ('"' | '\'') => self.string(quote).map(Token::Text),
            '0'..='9' => self.number(),
            first if first.is_alphabetic() || first == '_' => {
                let name = self.take_while(|c| c.is_alphanumeric() || c == '_');
                if name.len() > LONGEST_NAME {
                    return Err(unsupported(format!("a name of {} bytes", name.len())));
                }
                Ok(Token::Name(name.into()))
            }
            other => (SYMBOLS.into_iter().find(|symbol| self.eat(symbol)).map(Token::Symbol))
                .ok_or_else(|| invalid(format!("{other:?} is not expected"))),
        }
    }

    fn number(&mut self) -> Result<Token> {
        let start = self.rest;
        let out_of_range = || unsupported(format!("the number at `{start:.24}`"));
        for (prefix, radix) in [("0x", 16), ("0o", 8), ("0b", 2)] {
            if self.eat(prefix) {
                let digits = self.take_while(|c| c.is_digit(radix) || c == '_').replace('_', "");
                return i64::from_str_radix(&digits, radix)
                    .map(Token::Int)
                    .map_err(|_| out_of_range());
            }
        }
        let is_digit = |c: char| c.is_ascii_digit() || c == '_';
        let whole = self.take_while(is_digit).len();
        // In `a.0.1`, the digits are two subscripts.
        if !matches!(self.tokens.last(), Some((Token::Symbol("."), _))) {
            for mark in [".", "e", "E", "e-", "E-", "e+", "E+"] {
                let after = self.rest.strip_prefix(mark);
                if after.is_some_and(|after| after.starts_with(|c: char| c.is_ascii_digit())) {
                    self.take(mark.len());
                    self.take_while(is_digit);
                }
            }
        }
        let length = start.len() - self.rest.len();
        let digits = start[..length].replace('_', "");
        let token = match length == whole {
            true => digits.parse().map(Token::Int).ok(),
            false => digits.parse().map(Token::Float).ok(),
        };
        token.ok_or_else(out_of_range)
    }

    fn string(&mut self, quote: char) -> Result<String> {
        self.take(1);
        let mut text = String::new();
        loop {
            text += self.take_while(|c| c != quote && c != '\\');
            if self.eat("\\") {
                text.extend(self.escape()?);
            } else if self.rest.is_empty() {
                return Err(invalid("a string has no end"));
            } else {
                self.take(1);
                return Ok(text);
            }
        }
    }

    /// The character that Python reads for the escape behind a backslash.
    fn escape(&mut self) -> Result<Option<char>> {
        if let Some((_, c)) = ["a", "b", "f", "n", "r", "t", "v", "\\", "'", "\""]
            .into_iter()
            .zip("\x07\x08\x0c\n\r\t\x0b\\'\"".chars())
            .find(|(letter, _)| self.eat(letter))
        {
            return Ok(Some(c));
        }
        let octal = self.rest.chars().take(3).take_while(|c| c.is_digit(8)).count();
        let (prefix, digits, radix) = match self.rest.chars().next() {
            Some('x') => (1, 2, 16),
            Some('u') => (1, 4, 16),
            Some('U') => (1, 8, 16),
            Some('N') => return Err(unsupported("the escape `\\N`")),
            _ if octal > 0 => (0, octal, 8),
            _ if self.eat("\n") => return Ok(None),
            _ => return Ok(Some('\\')),
        };
        let code = self.rest.get(prefix..prefix + digits);
        let c = code.and_then(|code| char::from_u32(u32::from_str_radix(code, radix).ok()?));
        let c = c.ok_or_else(|| invalid("an escape in a string is not a character"))?;
        self.take(prefix + digits);
        Ok(Some(c))
    }
}
