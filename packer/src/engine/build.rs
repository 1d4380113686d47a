//! An engine as a user has it installed.

use std::fmt;
use std::str::FromStr;

use tritpack_ternary::{Error, Result};

use super::Engine;

/// The build of llama.cpp that brought its ternary types. The table says nothing of older ones.
const OLDEST: u32 = 3672;

/// A version of ollama.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub u16, pub u16, pub u16);

impl Version {
    /// The table says nothing of older ones.
    pub(super) const OLDEST: Self = Self(0, 24, 0);

    fn parse(text: &str) -> Option<Self> {
        let numbers = text.strip_prefix(['v', 'V']).unwrap_or(text).split('.');
        match numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?[..] {
            [major, minor] => Some(Self(major, minor, 0)),
            [major, minor, patch] => Some(Self(major, minor, patch)),
            _ => None,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// An engine, and perhaps one build of llama.cpp or one version of ollama. It is parsed from a text
/// such as `ik_llama.cpp`, `llama.cpp@b9222` or `ollama@0.24`. Without a build, the newest is meant,
/// and without a version, every one from 0.24 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngineBuild {
    pub(crate) engine: Engine,
    pub(crate) build: Option<u32>,
    pub(super) version: Option<Version>,
}

impl EngineBuild {
    /// conda-forge's llama.cpp, which CI runs. What it lacks counts as recent.
    pub(crate) const PACKAGED: Self =
        Self { engine: Engine::LlamaCpp, build: Some(9222), version: None };

    /// The engine, whatever its build.
    pub fn engine(self) -> Engine {
        self.engine
    }

    /// Whether this has what came with the build `first`.
    pub(crate) fn includes(self, first: u32) -> bool {
        self.build.is_none_or(|build| build >= first)
    }
}

impl From<Engine> for EngineBuild {
    fn from(engine: Engine) -> Self {
        Self { engine, build: None, version: None }
    }
}

impl fmt::Display for EngineBuild {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.build, self.version) {
            (Some(build), _) => write!(f, "{}@b{build}", self.engine),
            (None, Some(version)) => write!(f, "{}@{version}", self.engine),
            (None, None) => self.engine.fmt(f),
        }
    }
}

impl FromStr for EngineBuild {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((name, build)) = text.split_once('@') else {
            return text.parse::<Engine>().map(Self::from);
        };
        let engine: Engine = name.parse()?;
        if engine == Engine::Ollama {
            return match Version::parse(build).filter(|&version| version >= Version::OLDEST) {
                None => Err(Error::usage(
                    format!("`{build}` is no version of ollama that tritpack knows"),
                    format!("name a version from {0} on, as in ollama@{0}", Version::OLDEST),
                )),
                version => Ok(Self { version, ..engine.into() }),
            };
        }
        if engine != Engine::LlamaCpp {
            let message = format!("tritpack does not tell the builds of {engine} apart");
            return Err(Error::usage(
                message,
                format!("only llama.cpp and ollama take one: use {engine}"),
            ));
        }
        match build.strip_prefix(['b', 'B']).unwrap_or(build).parse() {
            Ok(build) if build >= OLDEST => Ok(Self { build: Some(build), ..engine.into() }),
            _ => Err(Error::usage(
                format!("`{build}` is no build of llama.cpp that tritpack knows"),
                format!("name a build from b{OLDEST} on, as in {}", Self::PACKAGED),
            )),
        }
    }
}
