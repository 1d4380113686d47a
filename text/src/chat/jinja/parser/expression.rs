//! Expressions, from the loosest operator to the tightest.

use tritpack_ternary::Result;

use super::super::lexer::Token;
use super::super::syntax::{Argument, Expression, Suffix};
use super::super::value::{Kind, Value};
use super::{Parser, expected};

/// Unlike in Python, `**` applies from the left and binds less tightly than a sign.
const ARITHMETIC: [&[&str]; 4] = [&["+", "-"], &["~"], &["*", "/", "//", "%"], &["**"]];
const COMPARISONS: [&str; 7] = ["==", "!=", "<", "<=", ">", ">=", "in"];

impl Parser<'_> {
    /// One `item`, or a tuple of them if there is a comma.
    pub(super) fn tuple(
        &mut self,
        item: fn(&mut Self) -> Result<Expression>,
    ) -> Result<Expression> {
        let first = item(self)?;
        if !self.is_at(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(",") && !["}}", "%}", ")"].iter().any(|end| self.is_at(end)) {
            items.push(item(self)?);
        }
        Ok(Expression::Sequence(Kind::Tuple, items))
    }

    pub(super) fn expression(&mut self) -> Result<Expression> {
        let mut expression = self.condition()?;
        let mut levels = Vec::new();
        while self.eat("if") {
            levels.push(self.budget.descend()?);
            let condition = Box::new(self.condition()?);
            let otherwise = Box::new(match self.eat("else") {
                true => self.expression()?,
                false => Expression::Constant(Value::undefined("else")),
            });
            expression =
                Expression::Conditional { condition, then: Box::new(expression), otherwise };
        }
        Ok(expression)
    }

    /// An expression without an `if`.
    pub(super) fn condition(&mut self) -> Result<Expression> {
        let _level = self.budget.descend()?;
        self.chain(&["or"], |parser| parser.chain(&["and"], Self::negation))
    }

    fn chain(
        &mut self,
        operators: &[&'static str],
        operand: impl Fn(&mut Self) -> Result<Expression>,
    ) -> Result<Expression> {
        let first = operand(self)?;
        let mut rest = Vec::new();
        while let Some(&operator) = operators.iter().find(|operator| self.eat(operator)) {
            rest.push((operator, operand(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Chain(Box::new(first), rest) })
    }

    fn negation(&mut self) -> Result<Expression> {
        if self.eat("not") {
            let _level = self.budget.descend()?;
            return Ok(Expression::Not(Box::new(self.negation()?)));
        }
        let first = self.arithmetic(&ARITHMETIC)?;
        let mut rest = Vec::new();
        while let Some(operator) = self.comparison() {
            rest.push((operator, self.arithmetic(&ARITHMETIC)?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Comparison(Box::new(first), rest) })
    }

    fn comparison(&mut self) -> Option<&'static str> {
        if self.is_ahead(1, "in") && self.eat("not") {
            self.next();
            return Some("not in");
        }
        COMPARISONS.into_iter().find(|operator| self.eat(operator))
    }

    fn arithmetic(&mut self, levels: &[&[&'static str]]) -> Result<Expression> {
        if let Some((operators, tighter)) = levels.split_first() {
            return self.chain(operators, |parser| parser.arithmetic(tighter));
        }
        let operand = self.signed()?;
        self.suffixed(operand, |parser| match () {
            () if parser.eat("|") => parser.filter().map(Some),
            () if parser.eat("is") => parser.test().map(Some),
            () if parser.is_at("(") => parser.access(),
            () => Ok(None),
        })
    }

    fn signed(&mut self) -> Result<Expression> {
        for (symbol, sign) in [("-", -1), ("+", 1)] {
            if self.eat(symbol) {
                let _level = self.budget.descend()?;
                return Ok(Expression::Signed(sign, Box::new(self.signed()?)));
            }
        }
        let primary = self.primary()?;
        self.suffixed(primary, Self::access)
    }

    fn suffixed(
        &mut self,
        base: Expression,
        suffix: fn(&mut Self) -> Result<Option<Suffix>>,
    ) -> Result<Expression> {
        let mut suffixes = Vec::new();
        while let Some(suffix) = suffix(self)? {
            suffixes.push(suffix);
        }
        suffixes.shrink_to_fit();
        Ok(if suffixes.is_empty() { base } else { Expression::Suffixed(Box::new(base), suffixes) })
    }

    /// An attribute, a subscript or a call, if one comes next.
    fn access(&mut self) -> Result<Option<Suffix>> {
        if self.is_at("(") {
            return Ok(Some(Suffix::Call(self.arguments()?)));
        } else if self.eat("[") {
            return self.subscript().map(Some);
        } else if !self.eat(".") {
            return Ok(None);
        }
        match self.next() {
            Some(Token::Name(name)) => Ok(Some(Suffix::Attribute(name))),
            Some(Token::Int(index)) => {
                Ok(Some(Suffix::Item(Expression::Constant(Value::Int(index)))))
            }
            _ => Err(expected("a name")),
        }
    }

    fn subscript(&mut self) -> Result<Suffix> {
        let start = self.bound()?;
        let suffix = if self.eat(":") {
            let stop = self.bound()?;
            self.eat(":");
            Suffix::Slice(Box::new([start, stop, self.bound()?]))
        } else {
            Suffix::Item(start)
        };
        self.expect("]").map(|()| suffix)
    }

    fn bound(&mut self) -> Result<Expression> {
        if self.is_at(":") || self.is_at("]") {
            return Ok(Expression::Constant(Value::None));
        }
        self.expression()
    }

    /// The arguments in brackets, if any come next.
    fn arguments(&mut self) -> Result<Vec<Argument>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            if parser.eat("*") {
                parser.expression().map(Argument::Spread)
            } else if parser.is_ahead(1, "=") {
                let name = parser.name()?;
                parser.next();
                Ok(Argument::Named(name, parser.expression()?))
            } else {
                parser.expression().map(Argument::Positional)
            }
        })
    }

    pub(super) fn filter(&mut self) -> Result<Suffix> {
        Ok(Suffix::Filter(self.name()?, self.arguments()?))
    }

    fn test(&mut self) -> Result<Suffix> {
        let is_negated = self.eat("not");
        let name = self.name()?;
        let has_bare_argument = match self.peek(0) {
            Some(Token::Name(word)) => !["else", "or", "and"].contains(&word.as_str()),
            Some(Token::Symbol(symbol)) => ["[", "{"].contains(symbol),
            _ => true,
        };
        let arguments = if has_bare_argument {
            let primary = self.primary()?;
            vec![Argument::Positional(self.suffixed(primary, Self::access)?)]
        } else {
            self.arguments()?
        };
        Ok(Suffix::Test { name, arguments, is_negated })
    }

    fn primary(&mut self) -> Result<Expression> {
        Ok(match self.next() {
            Some(Token::Int(number)) => Expression::Constant(Value::Int(number)),
            Some(Token::Float(number)) => Expression::Constant(Value::Float(number)),
            Some(Token::Text(mut text)) => {
                while matches!(self.peek(0), Some(Token::Text(_)))
                    && let Some(Token::Text(more)) = self.next()
                {
                    text += &more;
                }
                Expression::Constant(Value::Text(text.into()))
            }
            Some(Token::Name(name)) => match name.as_str() {
                "true" | "True" => Expression::Constant(Value::Bool(true)),
                "false" | "False" => Expression::Constant(Value::Bool(false)),
                "none" | "None" => Expression::Constant(Value::None),
                _ => {
                    self.varargs_seen += usize::from(name == "varargs");
                    self.kwargs_seen += usize::from(name == "kwargs");
                    Expression::Name(name)
                }
            },
            Some(Token::Symbol("(")) if self.eat(")") => Expression::Sequence(Kind::Tuple, vec![]),
            Some(Token::Symbol("(")) => {
                let inner = self.tuple(Self::expression)?;
                self.expect(")")?;
                inner
            }
            Some(Token::Symbol("[")) => {
                Expression::Sequence(Kind::List, self.list("]", Self::expression)?)
            }
            Some(Token::Symbol("{")) => Expression::Dict(self.list("}", |parser| {
                let key = parser.expression()?;
                parser.expect(":")?;
                Ok((key, parser.expression()?))
            })?),
            _ => return Err(expected("an expression")),
        })
    }
}
