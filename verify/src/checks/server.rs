//! Compares a running llama.cpp or ik_llama.cpp server with our own decoder.
//!
//! Both serve `/tokenize`, and on `/v1/completions` both give the likeliest tokens by id, with
//! probabilities from before any sampling. Their own `/completion` routes differ in shape.

use std::io::Read;
use std::time::{Duration, Instant};

use reqwest::blocking::Client;
use reqwest::{StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tritpack_runtime::{Decoder, Divergence, Tokenizer, likeliest, log_total};
use tritpack_ternary::{Code, Error, Progress, Result};

use super::{USUAL_KL, judge};
use crate::{Check, Request, text};

/// How far along the text to ask, one request a position.
const POSITIONS: usize = 64;
/// The tokens whose probabilities are compared one by one. The rest count as one outcome.
const CANDIDATES: usize = 32;
const MAX_ANSWER_BYTES: u64 = 16 << 20;
/// The variable that `llama-server` itself takes its key from.
const KEY_VARIABLE: &str = "LLAMA_API_KEY";

#[derive(Deserialize)]
struct Tokens {
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Completion {
    choices: [Choice; 1],
}

#[derive(Deserialize)]
struct Choice {
    /// Missing where the chosen token is only part of a character.
    logprobs: Option<Predictions>,
}

#[derive(Deserialize)]
struct Predictions {
    content: Vec<Prediction>,
}

#[derive(Deserialize)]
struct Prediction {
    top_logprobs: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Candidate {
    id: usize,
    /// A NaN arrives as `null`.
    logprob: Option<f64>,
}

/// The check `server`, over the first of `tokens`.
pub(crate) fn check(
    decoder: &mut Decoder,
    tokenizer: &Tokenizer,
    tokens: &[u32],
    request: &Request,
    progress: &Progress,
) -> Result<Check> {
    let (address, patience) = request.server.expect("only a named server is checked");
    let tokens = &tokens[..tokens.len().min(POSITIONS)];
    let logits = decoder.all_logits(tokens)?;
    // Every rank had to decode, but only one needs to ask the server.
    if request.settings.ranks.rank() > 0 {
        return Ok(Check::passed("server", "rank 0 asks the server"));
    }
    let server = Server::new(address, patience, progress)?;
    if let Some(difference) = server.compare_tokens(tokenizer, text::BUILT_IN)? {
        return Ok(Check::failed("server", difference));
    }
    let limit = request.gates.max_kl.unwrap_or(USUAL_KL);
    Ok(match server.compare_predictions(tokens, &logits)? {
        Ok(divergence) => judge("server", divergence, Some(limit)),
        Err(difference) => Check::failed("server", difference),
    })
}

struct Server<'a> {
    client: Client,
    root: String,
    patience: Duration,
    progress: &'a Progress,
}

impl<'a> Server<'a> {
    fn new(address: &str, patience: Duration, progress: &'a Progress) -> Result<Self> {
        let url =
            if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
        if !Url::parse(&url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            return Err(Error::usage(
                format!("`{address}` is no HTTP address"),
                "write it as http://host:8080",
            ));
        }
        let root = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let client = Client::builder().redirect(redirect::Policy::none()).build();
        let client = client
            .map_err(|e| Error::fault(Code::Network, e.to_string(), "check the proxy settings"))?;
        Ok(Self { client, root, patience, progress })
    }

    /// Describes the first token of `text` that the server has differently.
    fn compare_tokens(&self, tokenizer: &Tokenizer, text: &str) -> Result<Option<String>> {
        self.progress.begin("waiting for the server", 1);
        let theirs = self
            .post::<Tokens>("/tokenize", &json!({ "content": text, "add_special": true }))?
            .tokens;
        let ours = tokenizer.encode(text)?;
        let place = (0..ours.len().max(theirs.len())).find(|&i| ours.get(i) != theirs.get(i));
        let show = |token: Option<&u32>| token.map_or("missing".into(), u32::to_string);
        Ok(place.map(|i| {
            let theirs = show(theirs.get(i));
            let ours = show(ours.get(i));
            format!("token {i} of the text is {theirs} on the server and {ours} in the file")
        }))
    }

    /// How far the server is from `logits`, our rows for `tokens`, or why it cannot be our model.
    fn compare_predictions(
        &self,
        tokens: &[u32],
        logits: &[f32],
    ) -> Result<Result<Divergence, String>> {
        self.progress.begin("asking the server", tokens.len() as u64);
        let mut divergence = Divergence::default();
        for (position, ours) in logits.chunks(logits.len() / tokens.len()).enumerate() {
            let question = json!({
                "prompt": tokens[..=position], "max_tokens": 1, "temperature": 0,
                "n_probs": CANDIDATES, "post_sampling_probs": false, "cache_prompt": true,
            });
            let Completion { choices: [choice] } = self.post("/v1/completions", &question)?;
            self.progress.advance(1)?;
            let theirs =
                choice.logprobs.and_then(|predictions| predictions.content.into_iter().next());
            let Some(theirs) = theirs.map(|p| p.top_logprobs).filter(|top| !top.is_empty()) else {
                continue;
            };
            let total = log_total(ours);
            let mut kl = 0.0;
            // The probability of all other tokens, on the server and here.
            let mut rest = (1.0, 1.0);
            for candidate in &theirs {
                let (Some(p), Some(&q)) = (candidate.logprob, ours.get(candidate.id)) else {
                    return Ok(Err(format!(
                        "the server predicts token {} with no probability, or the file lacks it",
                        candidate.id
                    )));
                };
                let q = f64::from(q) - total;
                kl += p.exp() * (p - q);
                rest = (rest.0 - p.exp(), rest.1 - q.exp());
            }
            // The server sums in f32, so smaller remainders than this are noise.
            let p = f64::max(rest.0, 1e-6);
            let q = f64::max(rest.1, 1e-6);
            divergence.record(kl + p * (p / q).ln(), theirs[0].id == likeliest(ours));
        }
        if 2 * divergence.positions < tokens.len() {
            return Err(self.other_shape("/v1/completions", "it gives no token probabilities"));
        }
        Ok(Ok(divergence))
    }

    /// Asks until the server is neither loading nor busy, or patience runs out.
    fn post<T: DeserializeOwned>(&self, route: &str, question: &Value) -> Result<T> {
        let start = Instant::now();
        let root = &self.root;
        let seconds = self.patience.as_secs();
        loop {
            let mut request =
                self.client.post(format!("{root}{route}")).json(question).timeout(self.patience);
            if let Ok(key) = std::env::var(KEY_VARIABLE) {
                request = request.bearer_auth(key);
            }
            let silent = || {
                let message = format!("the server at {root} gave no answer within {seconds} s");
                Error::fault(Code::ServerSilent, message, "check on it, or raise --server-timeout")
            };
            let response = request.send().map_err(|cause| match cause.is_timeout() {
                true => silent(),
                false => {
                    let message = format!("cannot reach a server at {root}");
                    Error::fault(
                        Code::ServerUnreachable,
                        message,
                        "start `llama-server -m FILE`, and check the address",
                    )
                }
            })?;
            let status = response.status();
            let mut body = Vec::new();
            response.take(MAX_ANSWER_BYTES).read_to_end(&mut body).map_err(|_| silent())?;
            let reason = serde_json::from_slice::<Value>(&body).unwrap_or_default();
            let reason = reason["error"]["message"].as_str().unwrap_or("no reason given");
            match status {
                StatusCode::OK => {
                    return serde_json::from_slice(&body).map_err(|e| self.other_shape(route, e));
                }
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                    let message = format!("the server at {root} wants an API key, or another one");
                    return Err(Error::refused(
                        Code::ServerKey,
                        message,
                        format!("put the key in {KEY_VARIABLE}"),
                    ));
                }
                StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS
                    if start.elapsed() < self.patience =>
                {
                    std::thread::sleep(Duration::from_millis(200));
                    self.progress.advance(0)?;
                }
                StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                    let message = format!(
                        "the server at {root} is still loading or busy after {seconds} s: {reason}"
                    );
                    return Err(Error::fault(
                        Code::ServerBusy,
                        message,
                        "try again, or raise --server-timeout",
                    ));
                }
                _ if status.is_server_error() => {
                    let message = format!("the server at {root} failed with {status}: {reason}");
                    return Err(Error::fault(Code::ServerFailed, message, "see the server's log"));
                }
                _ => return Err(self.other_shape(route, format_args!("{status}, {reason}"))),
            }
        }
    }

    fn other_shape(&self, route: &str, cause: impl std::fmt::Display) -> Error {
        let message = format!("{}{route} does not answer as llama.cpp does: {cause}", self.root);
        Error::refused(
            Code::ServerProtocol,
            message,
            "point --server at a recent llama.cpp or ik_llama.cpp server",
        )
    }
}
