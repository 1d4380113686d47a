//! A template's text, made ready for minijinja's parser.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use tritpack_ternary::{Result, limits};

use super::{invalid, past_limit, refusal, too_deep};

/// `template` with Jinja2's line breaks, and with transformers' `generation` blocks, which only
/// mark text, as `with` blocks. Refuses one that is too long or too deep to compile.
pub(super) fn prepare(template: &str, syntax: SyntaxConfig) -> Result<String> {
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    let mut prepared = String::new();
    let mut copied = 0;
    let mut nesting = Nesting::default();
    let mut starts_tag = false;
    for (count, token) in (1..).zip(tokenize(&template, false, syntax)) {
        let (token, span) = token.map_err(refusal)?;
        let keyword = match token {
            Token::Ident(name) if starts_tag => name,
            _ => "",
        };
        if let Some(end @ ("" | "end")) = keyword.strip_suffix("generation") {
            prepared.extend([&template[copied..span.start_offset as usize], end, "with"]);
            copied = span.end_offset as usize;
        }
        let spelling = || &template[span.start_offset as usize..span.end_offset as usize];
        // minijinja would keep this escape as it is.
        if matches!(token, Token::String(_)) && spelling().replace("\\\\", "").contains("\\U") {
            return Err(refusal(invalid("the escape `\\U` is not supported")));
        }
        starts_tag = matches!(token, Token::BlockStart);
        let most = limits::TEMPLATE_TOKENS.max;
        if count > most {
            return Err(past_limit(format!(
                "it has more than the limit of {most} words and signs"
            )));
        }
        if nesting.after(&token, keyword) > limits::TEMPLATE_DEPTH.max {
            return Err(past_limit(too_deep()));
        }
    }
    Ok(prepared + &template[copied..])
}

/// An upper bound on the depth of the syntax tree. minijinja limits brackets and blocks, but it
/// also recurses once for each link in a chain of operators or of `elif`s.
#[derive(Default)]
struct Nesting {
    depth: u64,
    /// For each open `if` block, its depth with the `elif`s so far.
    branches: Vec<u64>,
    /// For each open bracket, the depth at which its items start, and that of its deepest item.
    brackets: Vec<(u64, u64)>,
}

impl Nesting {
    /// The depth after `token`, which is `keyword` if it is the first word of a block tag.
    fn after(&mut self, token: &Token, keyword: &str) -> u64 {
        let outer = self.branches.last().copied().unwrap_or(0);
        if matches!(keyword, "elif" | "endif") {
            self.branches.pop();
        }
        if matches!(keyword, "if" | "elif") {
            self.branches.push(outer + 1);
        }
        match token {
            Token::BlockStart | Token::VariableStart => self.depth = outer,
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
                self.depth += 1;
                self.brackets.push((self.depth, self.depth));
            }
            Token::Comma => {
                if let Some((start, deepest)) = self.brackets.last_mut() {
                    *deepest = self.depth.max(*deepest);
                    self.depth = *start;
                }
            }
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                self.depth = self.depth.max(self.brackets.pop().map_or(0, |(_, deepest)| deepest));
            }
            Token::TemplateData(_) | Token::Str(_) | Token::String(_) | Token::Int(_) => {}
            _ => self.depth += 1,
        }
        self.depth
    }
}
