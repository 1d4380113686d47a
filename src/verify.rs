//! Proving a GGUF file by decoding it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tritpack_runtime::{OpenSource, Request};

use crate::{Absmean, Context, DecodeOptions, Error, Result, Source, Verification};

/// What to verify a file against. By default it is checked alone.
#[derive(Clone, Debug)]
pub struct VerifyOptions {
    against: Option<Source>,
    text: Option<String>,
    max_kl: f64,
    server: Option<String>,
    server_timeout: Duration,
    decoding: DecodeOptions,
}

impl Default for VerifyOptions {
    fn default() -> Self {
        Self {
            against: None,
            text: None,
            max_kl: 0.02,
            server: None,
            server_timeout: Duration::from_secs(30),
            decoding: DecodeOptions::default(),
        }
    }
}

impl VerifyOptions {
    /// Also compares every weight, setting and token with this source, and the logits with the
    /// reference decoder's. Changes that the file records, absmean among them, are repeated on it.
    #[must_use]
    pub fn against(mut self, source: impl Into<Option<Source>>) -> Self {
        self.against = source.into();
        self
    }

    /// Compares logits over this text, rather than a built-in one.
    #[must_use]
    pub fn text(mut self, text: impl Into<Option<String>>) -> Self {
        self.text = text.into();
        self
    }

    /// Fails a file whose mean KL divergence is above this. The default is 0.02.
    #[must_use]
    pub fn max_kl(mut self, limit: f64) -> Self {
        self.max_kl = limit;
        self
    }

    /// Also checks the llama.cpp or ik_llama.cpp server at this address, which has the file loaded.
    #[must_use]
    pub fn server(mut self, url: impl Into<Option<String>>) -> Self {
        self.server = url.into();
        self
    }

    /// Waits this long for a server that is loading, busy or silent. The default is 30 seconds.
    #[must_use]
    pub fn server_timeout(mut self, timeout: Duration) -> Self {
        self.server_timeout = timeout;
        self
    }

    /// Decodes the file this way.
    #[must_use]
    pub fn decoding(mut self, options: DecodeOptions) -> Self {
        self.decoding = options;
        self
    }
}

/// Verifies a GGUF file. One that is wrong gives a report that says so, and only one that cannot
/// be opened gives an error.
///
/// ```
/// use tritpack::{Context, VerifyOptions, verify};
///
/// let options = VerifyOptions::default();
/// let refusal = verify("testdata/bitnet", &options, &Context::default()).unwrap_err();
/// assert_eq!(refusal.code(), "usage");
/// ```
pub fn verify(
    file: impl Into<PathBuf>,
    options: &VerifyOptions,
    context: &Context,
) -> Result<Verification> {
    let source = Source::new(file);
    context.install(|| {
        let location = source.locate(&context.progress)?;
        if !location.is_gguf {
            let message = format!("`{}` is not a GGUF file", source.path().display());
            return Err(Error::usage(
                message,
                "verify a GGUF, and name its checkpoint with --against",
            ));
        }
        run(&location.path, options, context)
    })
}

/// Verifies a file that was just written from `source`, whatever its name, on the current threads.
pub(crate) fn staged(
    path: &Path,
    source: &Source,
    decoding: &DecodeOptions,
    context: &Context,
) -> Result<Verification> {
    run(path, &VerifyOptions::default().against(source.clone()).decoding(decoding.clone()), context)
}

fn run(path: &Path, options: &VerifyOptions, context: &Context) -> Result<Verification> {
    let VerifyOptions { against, text, max_kl, server, server_timeout, decoding } = options;
    if max_kl.is_nan() || *max_kl < 0.0 {
        return Err(Error::usage(format!("--max-kl is {max_kl}"), "use a limit such as 0.02"));
    }
    context.ranks.agree("options", format!("--max-kl {max_kl}, --server {server:?}"))?;
    let (settings, progress) = (&decoding.settings(context)?, &context.progress);
    let open = against
        .as_ref()
        .map(|source| move |rule: Option<Absmean>| source.clone().absmean(rule).open(progress));
    let request = Request {
        source: open.as_ref().map(|open| open as OpenSource),
        text: text.as_deref(),
        max_kl: *max_kl,
        server: server.as_deref().map(|url| (url, *server_timeout)),
        settings,
    };
    tritpack_runtime::verify(path, &request, progress)
}
