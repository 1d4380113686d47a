//! Runs a parsed template: statements, scopes and calls.

use std::collections::HashMap;
use std::rc::Rc;

use tritpack_ternary::Result;

use super::access::{self, Objects};
use super::budget::{Budget, ITEM_BYTES, Text};
use super::syntax::{Argument, Expression, For, Macro, Statement, Suffix, Target};
use super::value::{Arguments, Kind, Loop, Value};
use super::{filters, invalid, methods, operators, predicates, print};

/// What is charged for a scope that outlives its block: the size of a small hash table.
const SCOPE_BYTES: usize = 256;

#[derive(Default)]
struct Scope<'t> {
    parent: Option<usize>,
    variables: HashMap<&'t str, Value>,
}

/// How statements ended.
#[derive(PartialEq, Eq)]
enum Flow {
    Finished,
    Break,
    Continue,
}

pub(super) struct Interpreter<'t> {
    budget: &'t Budget,
    objects: Objects<'t>,
    scopes: Vec<Scope<'t>>,
    current: usize,
    /// The first so many scopes outlive their blocks, because a macro may still read them.
    kept: usize,
    /// Each with the scope that it was defined in.
    macros: Vec<(&'t Macro, usize)>,
    recursive_loops: Vec<(&'t For, usize)>,
}

impl<'t> Interpreter<'t> {
    pub(super) fn new(budget: &'t Budget) -> Self {
        let functions = methods::FUNCTIONS.map(|name| (name, Value::Function(name)));
        Self {
            budget,
            objects: Objects { budget, namespaces: Vec::new() },
            scopes: vec![Scope { parent: None, variables: functions.into() }],
            current: 0,
            kept: 1,
            macros: Vec::new(),
            recursive_loops: Vec::new(),
        }
    }

    pub(super) fn define(&mut self, name: &'t str, value: Value) {
        self.scopes[self.current].variables.insert(name, value);
    }

    pub(super) fn render(&mut self, body: &'t [Statement]) -> Result<String> {
        let mut out = self.budget.text();
        match self.run(body, &mut out)? {
            Flow::Finished => Ok(out.into_string()),
            _ => Err(invalid("`break` or `continue` stands outside a loop")),
        }
    }

    fn look_up(&self, name: &str) -> Result<Value> {
        let mut place = Some(self.current);
        while let Some(scope) = place.map(|index| &self.scopes[index]) {
            self.budget.spend(name.len())?;
            if let Some(value) = scope.variables.get(name) {
                return Ok(value.clone());
            }
            place = scope.parent;
        }
        Ok(Value::undefined(name))
    }

    /// Does `work` in a new scope, which also sees the variables of `parent`.
    fn within<T>(&mut self, parent: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.budget.step()?;
        let outer = self.current;
        let inner = self.scopes.len();
        self.scopes.push(Scope { parent: Some(parent), ..Scope::default() });
        self.current = inner;
        let outcome = work(self);
        self.current = outer;
        self.scopes.truncate(inner.max(self.kept));
        outcome
    }

    fn keep_scopes(&mut self) -> Result<usize> {
        self.budget.spend(ITEM_BYTES + (self.scopes.len() - self.kept) * SCOPE_BYTES)?;
        self.kept = self.scopes.len();
        Ok(self.current)
    }

    fn run(&mut self, body: &'t [Statement], out: &mut Text) -> Result<Flow> {
        let _level = self.budget.descend()?;
        for statement in body {
            self.budget.step()?;
            let flow = self.statement(statement, out)?;
            if flow != Flow::Finished {
                return Ok(flow);
            }
        }
        Ok(Flow::Finished)
    }

    fn statement(&mut self, statement: &'t Statement, out: &mut Text) -> Result<Flow> {
        match statement {
            Statement::Text(text) => out.push(text)?,
            Statement::Print(expression) => print::write(out, &self.evaluate(expression)?)?,
            Statement::Set(target, expression) => {
                let value = self.evaluate(expression)?;
                self.assign(target, value)?;
            }
            Statement::If(branches, otherwise) => {
                for (condition, body) in branches {
                    if self.evaluate(condition)?.is_true() {
                        return self.run(body, out);
                    }
                }
                return self.run(otherwise, out);
            }
            Statement::For(block) => {
                let over = self.evaluate(&block.over)?;
                return self.run_loop(block, &over, 0, out);
            }
            Statement::Scope(body) => return self.within(self.current, |this| this.run(body, out)),
            Statement::Break => return Ok(Flow::Break),
            Statement::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Finished)
    }

    fn run_loop(
        &mut self,
        block: &'t For,
        over: &Value,
        level: usize,
        out: &mut Text,
    ) -> Result<Flow> {
        let mut items = Vec::new();
        for item in over.items(self.budget)? {
            self.budget.step()?;
            let is_wanted = block.condition.as_ref().map_or(Ok(true), |condition| {
                self.within(self.current, |this| {
                    this.assign(&block.target, item.clone())?;
                    Ok(this.evaluate(condition)?.is_true())
                })
            })?;
            items.extend(is_wanted.then_some(item));
        }
        let Value::Sequence(over) = self.budget.copies(Kind::List, &items)? else {
            unreachable!("a list is a sequence");
        };
        let recursion = block.is_recursive.then_some(self.recursive_loops.len());
        if block.is_recursive {
            let scope = self.keep_scopes()?;
            self.recursive_loops.push((block, scope));
        }
        // Jinja2 runs the `else` unless some pass has reached the end of the body.
        let mut has_finished_a_pass = false;
        for (index, item) in items.into_iter().enumerate() {
            let state = Loop { over: over.clone(), index, level, recursion };
            let flow = self.within(self.current, |this| {
                this.define("loop", Value::Loop(Rc::new(state)));
                this.assign(&block.target, item)?;
                this.run(&block.body, out)
            })?;
            match flow {
                Flow::Finished => has_finished_a_pass = true,
                Flow::Continue => {}
                Flow::Break => break,
            }
        }
        if has_finished_a_pass {
            return Ok(Flow::Finished);
        }
        self.within(self.current, |this| this.run(&block.otherwise, out))
    }

    fn assign(&mut self, target: &'t Target, value: Value) -> Result<()> {
        self.budget.step()?;
        match target {
            Target::Name(name) => self.define(name, value),
            Target::Attribute(name, attribute) => match self.look_up(name)? {
                Value::Namespace(namespace) => self.objects.set(namespace, attribute, value)?,
                other => return Err(other.is_not("a namespace")),
            },
            Target::Tuple(targets) => {
                let items = value.items(self.budget)?;
                if items.len() != targets.len() {
                    let message = format!("{} values go to {} names", items.len(), targets.len());
                    return Err(invalid(message));
                }
                for (target, item) in targets.iter().zip(items) {
                    self.assign(target, item)?;
                }
            }
        }
        Ok(())
    }

    fn evaluate(&mut self, expression: &'t Expression) -> Result<Value> {
        let budget = self.budget;
        let _level = budget.descend()?;
        budget.step()?;
        match expression {
            Expression::Constant(value) => Ok(value.clone()),
            Expression::Name(name) => self.look_up(name),
            Expression::Sequence(kind, items) => {
                budget.sequence(*kind, items.iter().map(|item| self.evaluate(item)))
            }
            Expression::Dict(entries) => budget.dict(
                entries.iter().map(|(key, value)| Ok((self.evaluate(key)?, self.evaluate(value)?))),
            ),
            Expression::Not(operand) => Ok(Value::Bool(!self.evaluate(operand)?.is_true())),
            Expression::Signed(sign, operand) => {
                operators::arithmetic("*", &Value::Int(*sign), &self.evaluate(operand)?)
            }
            Expression::Chain(first, rest) => {
                let mut value = self.evaluate(first)?;
                for (operator, operand) in rest {
                    value = match (*operator, value.is_true()) {
                        ("or", true) | ("and", false) => break,
                        ("or" | "and", _) => self.evaluate(operand)?,
                        _ => operators::apply(budget, operator, &value, &self.evaluate(operand)?)?,
                    };
                }
                Ok(value)
            }
            Expression::Comparison(first, rest) => {
                let mut left = self.evaluate(first)?;
                for (operator, operand) in rest {
                    let right = self.evaluate(operand)?;
                    if !operators::compare(budget, operator, &left, &right)? {
                        return Ok(Value::Bool(false));
                    }
                    left = right;
                }
                Ok(Value::Bool(true))
            }
            Expression::Conditional { condition, then, otherwise } => {
                let holds = self.evaluate(condition)?.is_true();
                self.evaluate(if holds { then } else { otherwise })
            }
            Expression::Suffixed(base, suffixes) => {
                let base = self.evaluate(base)?;
                suffixes.iter().try_fold(base, |value, suffix| self.apply(&value, suffix))
            }
            Expression::Captured(body) => {
                budget.string(&self.within(self.current, |this| this.render(body))?)
            }
            Expression::Macro(definition) => {
                let scope = self.keep_scopes()?;
                self.macros.push((definition, scope));
                Ok(Value::Macro(self.macros.len() - 1))
            }
        }
    }

    fn apply(&mut self, value: &Value, suffix: &'t Suffix) -> Result<Value> {
        self.budget.step()?;
        match suffix {
            Suffix::Attribute(name) => self.objects.attribute(value, name),
            Suffix::Item(key) => {
                let key = self.evaluate(key)?;
                self.objects.item(value, &key)
            }
            Suffix::Slice(bounds) => {
                let [start, stop, step] = &**bounds;
                let bounds = [self.evaluate(start)?, self.evaluate(stop)?, self.evaluate(step)?];
                access::slice(self.budget, value, &bounds)
            }
            Suffix::Call(arguments) => {
                let arguments = self.arguments(arguments)?;
                self.call(value, arguments)
            }
            Suffix::Filter(name, arguments) => {
                let arguments = self.arguments(arguments)?;
                filters::apply(&self.objects, name, value, &arguments)
            }
            Suffix::Test { name, arguments, is_negated } => {
                let arguments = self.arguments(arguments)?;
                let holds = predicates::test(self.budget, name, value, &arguments.positional)?;
                Ok(Value::Bool(holds != *is_negated))
            }
        }
    }

    fn arguments(&mut self, written: &'t [Argument]) -> Result<Arguments<'t>> {
        let mut arguments = Arguments::default();
        for argument in written {
            match argument {
                Argument::Positional(value) => arguments.positional.push(self.evaluate(value)?),
                Argument::Named(name, value) => {
                    // Named arguments are searched one by one, so many of them cost their square.
                    self.budget.spend(arguments.named.len() * ITEM_BYTES)?;
                    arguments.named.push((name, self.evaluate(value)?));
                }
                Argument::Spread(values) => {
                    arguments.positional.extend(self.evaluate(values)?.items(self.budget)?);
                }
            }
        }
        Ok(arguments)
    }

    fn call(&mut self, callee: &Value, arguments: Arguments<'t>) -> Result<Value> {
        match callee {
            Value::Function(name) => methods::call_function(&mut self.objects, name, &arguments),
            Value::Method(receiver, name) => {
                methods::call(&self.objects, receiver, name, &arguments)
            }
            Value::Macro(number) => {
                let (definition, scope) = self.macros[*number];
                self.budget.string(&self.within(scope, |this| {
                    this.bind(definition, arguments)?;
                    this.render(&definition.body)
                })?)
            }
            Value::Loop(state) => {
                let number = state.recursion.ok_or_else(|| invalid("the loop is not recursive"))?;
                let (block, scope) = self.recursive_loops[number];
                let [over] = arguments.bind(["iterable"])?;
                let over = super::value::required(over)?;
                let mut out = self.budget.text();
                self.within(scope, |this| this.run_loop(block, over, state.level + 1, &mut out))?;
                out.into_value()
            }
            _ => Err(callee.is_not("callable")),
        }
    }

    /// Defines a macro's parameters in the current scope.
    fn bind(&mut self, definition: &'t Macro, arguments: Arguments<'t>) -> Result<()> {
        let budget = self.budget;
        let mut positional = arguments.positional.into_iter();
        let mut named = arguments.named;
        let mut take_named = |wanted: &str| {
            budget.spend(ITEM_BYTES * (1 + named.len()))?;
            let place = named.iter().position(|(name, _)| *name == wanted);
            Result::<_>::Ok(place.map(|place| named.remove(place).1))
        };
        for (name, default) in &definition.parameters {
            budget.step()?;
            let given =
                positional.next().map_or_else(|| take_named(name), |value| Ok(Some(value)))?;
            let value = match (given, default) {
                (Some(value), _) => value,
                (None, Some(default)) => self.evaluate(default)?,
                (None, None) => Value::undefined(name),
            };
            self.define(name, value);
        }
        if let Some(caller) = take_named("caller")? {
            self.define("caller", caller);
        }
        if definition.has_varargs {
            self.define("varargs", budget.sequence(Kind::Tuple, positional.map(Ok))?);
        } else if positional.next().is_some() {
            return Err(invalid("a macro is given too many arguments"));
        }
        if definition.has_kwargs {
            let pairs = named.into_iter().map(|(name, value)| Ok((budget.string(name)?, value)));
            self.define("kwargs", budget.dict(pairs)?);
        } else if let Some((name, _)) = named.first() {
            return Err(invalid(format!("a macro does not take the argument `{name}`")));
        }
        Ok(())
    }
}
