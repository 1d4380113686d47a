//! From tokens to statements, by Jinja2's grammar.

mod expression;

use tritpack_ternary::{Error, Result};

use super::budget::Budget;
use super::lexer::Token;
use super::syntax::{Argument, Body, Expression, For, Macro, Statement, Suffix, Target};
use super::{invalid, unsupported};

pub(super) fn parse(mut tokens: Vec<(Token, usize)>, budget: &Budget) -> Result<Body> {
    tokens.reverse();
    let mut parser = Parser { tokens, line: 1, varargs_seen: 0, kwargs_seen: 0, budget };
    let body = parser.body(&[]).map_err(|error| error.at(format_args!("line {}", parser.line)))?;
    Ok(body.0)
}

struct Parser<'a> {
    /// The next one last.
    tokens: Vec<(Token, usize)>,
    line: usize,
    /// How often the name `varargs` has been read so far.
    varargs_seen: usize,
    kwargs_seen: usize,
    budget: &'a Budget,
}

impl Parser<'_> {
    fn peek(&self, ahead: usize) -> Option<&Token> {
        self.tokens.iter().rev().nth(ahead).map(|(token, _)| token)
    }

    fn next(&mut self) -> Option<Token> {
        let (token, line) = self.tokens.pop()?;
        self.line = line;
        Some(token)
    }

    /// Whether the token so far `ahead` is this symbol or name.
    fn is_ahead(&self, ahead: usize, text: &str) -> bool {
        match self.peek(ahead) {
            Some(Token::Symbol(symbol)) => *symbol == text,
            Some(Token::Name(name)) => name == text,
            _ => false,
        }
    }

    fn is_at(&self, text: &str) -> bool {
        self.is_ahead(0, text)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.is_at(text) && self.next().is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(expected(&format!("`{text}`"))) }
    }

    fn name(&mut self) -> Result<String> {
        if let Some(Token::Name(name)) = self.next() { Ok(name) } else { Err(expected("a name")) }
    }

    /// Items between commas, up to and with `closing`.
    fn list<T>(
        &mut self,
        closing: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.is_at(closing) {
            items.push(item(self)?);
            if !self.eat(",") {
                break;
            }
        }
        self.expect(closing)?;
        Ok(items)
    }

    /// Statements up to a tag that starts with one of `ends`, and which of them it was.
    fn body(&mut self, ends: &[&'static str]) -> Result<(Body, &'static str)> {
        let _level = self.budget.descend()?;
        let mut body = Vec::new();
        while let Some(token) = self.next() {
            if let Token::Data(text) = token {
                body.push(Statement::Text(text));
            } else if token == Token::Symbol("{{") {
                body.push(Statement::Print(self.tuple(Self::expression)?));
                self.expect("}}")?;
            } else if let Some(end) = ends.iter().find(|end| self.eat(end)) {
                return Ok((body, end));
            } else {
                body.push(self.statement()?);
                self.expect("%}")?;
            }
        }
        ends.last().map_or(Ok((body, "")), |end| Err(expected(&format!("`{end}`"))))
    }

    /// As [`Self::body`], from the end of the tag that opens it.
    fn block(&mut self, ends: &[&'static str]) -> Result<(Body, &'static str)> {
        self.eat(":");
        self.expect("%}")?;
        self.body(ends)
    }

    fn statement(&mut self) -> Result<Statement> {
        match self.name()?.as_str() {
            "if" => self.branches(),
            "for" => self.for_loop(),
            "set" => self.set(),
            "with" => self.with(),
            "call" => self.call(),
            "break" => Ok(Statement::Break),
            "continue" => Ok(Statement::Continue),
            "print" => self.expression().map(Statement::Print),
            // transformers' own tag, which only marks the assistant's text.
            "generation" => Ok(Statement::Scope(self.block(&["endgeneration"])?.0)),
            "macro" => {
                let name = self.name()?;
                let parameters = self.parameters()?;
                Ok(Statement::Set(Target::Name(name), self.macro_body(parameters, "endmacro")?))
            }
            "filter" => {
                let first = self.filter()?;
                self.captured(vec![first], "endfilter").map(Statement::Print)
            }
            other => Err(unsupported(format!("the tag `{other}` in this place"))),
        }
    }

    fn branches(&mut self) -> Result<Statement> {
        let mut branches = Vec::new();
        loop {
            let condition = self.tuple(Self::condition)?;
            let (body, end) = self.block(&["elif", "else", "endif"])?;
            branches.push((condition, body));
            match end {
                "elif" => {}
                "else" => return Ok(Statement::If(branches, self.block(&["endif"])?.0)),
                _ => return Ok(Statement::If(branches, Vec::new())),
            }
        }
    }

    fn for_loop(&mut self) -> Result<Statement> {
        let target = self.target()?;
        self.expect("in")?;
        let over = self.tuple(Self::condition)?;
        let condition = self.eat("if").then(|| self.expression()).transpose()?;
        let is_recursive = self.eat("recursive");
        let (body, end) = self.block(&["else", "endfor"])?;
        let otherwise = if end == "else" { self.block(&["endfor"])?.0 } else { Vec::new() };
        Ok(Statement::For(Box::new(For { target, over, condition, is_recursive, body, otherwise })))
    }

    fn set(&mut self) -> Result<Statement> {
        let target = self.target()?;
        let value = match self.eat("=") {
            true => self.tuple(Self::expression)?,
            false => self.captured(Vec::new(), "endset")?,
        };
        Ok(Statement::Set(target, value))
    }

    /// All the values are found before any is assigned, so they are assigned as one tuple.
    fn with(&mut self) -> Result<Statement> {
        let assignments = self.list("%}", |parser| {
            let target = parser.target()?;
            parser.expect("=")?;
            Ok((target, parser.expression()?))
        })?;
        let (targets, values) = assignments.into_iter().unzip();
        let values = Expression::Sequence(super::value::Kind::Tuple, values);
        let mut body = vec![Statement::Set(Target::Tuple(targets), values)];
        body.extend(self.body(&["endwith"])?.0);
        Ok(Statement::Scope(body))
    }

    /// The block is a macro, which is passed as the argument `caller`.
    fn call(&mut self) -> Result<Statement> {
        let parameters = if self.is_at("(") { self.parameters()? } else { Vec::new() };
        let mut call = self.expression()?;
        let caller = self.macro_body(parameters, "endcall")?;
        if let Expression::Suffixed(_, suffixes) = &mut call
            && let Some(Suffix::Call(arguments)) = suffixes.last_mut()
        {
            arguments.push(Argument::Named("caller".into(), caller));
            return Ok(Statement::Print(call));
        }
        Err(expected("a call"))
    }

    /// A block's text, put through `filters` and any that follow them.
    fn captured(&mut self, mut filters: Vec<Suffix>, end: &'static str) -> Result<Expression> {
        while self.eat("|") {
            filters.push(self.filter()?);
        }
        Ok(Expression::Suffixed(Box::new(Expression::Captured(self.block(&[end])?.0)), filters))
    }

    fn parameters(&mut self) -> Result<Vec<(String, Option<Expression>)>> {
        self.expect("(")?;
        self.list(")", |parser| {
            let name = parser.name()?;
            Ok((name, parser.eat("=").then(|| parser.expression()).transpose()?))
        })
    }

    fn macro_body(
        &mut self,
        parameters: Vec<(String, Option<Expression>)>,
        end: &'static str,
    ) -> Result<Expression> {
        let varargs_before = self.varargs_seen;
        let kwargs_before = self.kwargs_seen;
        let body = self.block(&[end])?.0;
        let has_varargs = self.varargs_seen > varargs_before;
        let has_kwargs = self.kwargs_seen > kwargs_before;
        Ok(Expression::Macro(Box::new(Macro { parameters, body, has_varargs, has_kwargs })))
    }

    fn target(&mut self) -> Result<Target> {
        let _level = self.budget.descend()?;
        let first = self.single_target()?;
        if !self.is_at(",") {
            return Ok(first);
        }
        let mut targets = vec![first];
        while self.eat(",") && !["in", "=", ")"].iter().any(|end| self.is_at(end)) {
            targets.push(self.single_target()?);
        }
        Ok(Target::Tuple(targets))
    }

    fn single_target(&mut self) -> Result<Target> {
        if self.eat("(") {
            let target = self.target()?;
            return self.expect(")").map(|()| target);
        }
        let name = self.name()?;
        Ok(if self.eat(".") { Target::Attribute(name, self.name()?) } else { Target::Name(name) })
    }
}

fn expected(what: &str) -> Error {
    invalid(format!("{what} is expected"))
}
