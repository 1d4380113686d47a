//! A parsed template. Chains are lists, so the tree is only as deep as the source's brackets.

use super::value::{Kind, Value};

pub(super) type Body = Vec<Statement>;

pub(super) enum Statement {
    Text(String),
    Print(Expression),
    /// Each condition with its branch, and then the `else`.
    If(Vec<(Expression, Body)>, Body),
    For(Box<For>),
    Set(Target, Expression),
    /// Statements whose variables end with them.
    Scope(Body),
    Break,
    Continue,
}

pub(super) struct For {
    pub target: Target,
    pub over: Expression,
    pub condition: Option<Expression>,
    pub is_recursive: bool,
    pub body: Body,
    pub otherwise: Body,
}

pub(super) enum Target {
    Name(String),
    /// A namespace and its attribute.
    Attribute(String, String),
    Tuple(Vec<Target>),
}

pub(super) struct Macro {
    /// Each name with its default.
    pub parameters: Vec<(String, Option<Expression>)>,
    pub body: Body,
    /// Whether the body mentions `varargs`, and so takes further positional arguments.
    pub has_varargs: bool,
    /// Likewise for `kwargs` and named arguments.
    pub has_kwargs: bool,
}

pub(super) enum Expression {
    Constant(Value),
    Name(String),
    Sequence(Kind, Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    Not(Box<Expression>),
    /// A number times -1 or +1.
    Signed(i64, Box<Expression>),
    /// Operators of one precedence, which apply from the left.
    Chain(Box<Expression>, Vec<(&'static str, Expression)>),
    /// As `a < b <= c`.
    Comparison(Box<Expression>, Vec<(&'static str, Expression)>),
    Conditional {
        condition: Box<Expression>,
        then: Box<Expression>,
        otherwise: Box<Expression>,
    },
    Suffixed(Box<Expression>, Vec<Suffix>),
    /// What some statements print.
    Captured(Body),
    Macro(Box<Macro>),
}

pub(super) enum Suffix {
    Attribute(String),
    Item(Expression),
    /// Start, stop and step.
    Slice(Box<[Expression; 3]>),
    Call(Vec<Argument>),
    Filter(String, Vec<Argument>),
    Test {
        name: String,
        arguments: Vec<Argument>,
        is_negated: bool,
    },
}

pub(super) enum Argument {
    Positional(Expression),
    Named(String, Expression),
    /// `*items`.
    Spread(Expression),
}
