//! Compares a running llama.cpp or ik_llama.cpp server with our own decoder.
//!
//! Both serve `/tokenize`, and on `/v1/completions` both give the likeliest tokens by id, with
//! probabilities from before any sampling. Their own `/completion` routes differ in shape.
//!
//! Two deviations are the engine's and no fault of the file, so they pass with a warning: a
//! tokenizer that GGUF's keys only approximate, and LongRoPE's long factors on a short text.

mod client;
mod router;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use tritpack_runtime::{Decoder, Divergence, likeliest, log_total};
use tritpack_ternary::{Code, Error, Model, Progress, Result, RopeScaling, Warning};
use tritpack_text::Tokenizer;

use self::client::Client;
use super::{USUAL_KL, judge};
use crate::{Check, Request, text};

/// How far along the text to ask, one request a position.
const POSITIONS: usize = 64;
/// The tokens whose probabilities are compared one by one. The rest count as one outcome.
const CANDIDATES: usize = 32;
/// The same where the server fails on that many.
const FEW_CANDIDATES: usize = 4;
const COMPLETIONS: &str = "/v1/completions";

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

/// The check `server`, over the first of `tokens`. What it allows for is added to `warnings`.
pub(crate) fn check(
    decoder: &mut Decoder,
    model: &Model,
    tokens: &[u32],
    request: &Request,
    warnings: &mut Vec<Warning>,
    progress: &Progress,
) -> Result<Check> {
    let (address, timeout) = request.server.expect("only a named server is checked");
    let tokens = &tokens[..tokens.len().min(POSITIONS)];
    let logits = decoder.all_logits(tokens)?;
    let long = LongFactors::decode(decoder, tokens)?;
    // Every rank had to decode, but only one needs to ask the server.
    if request.settings.ranks.rank() > 0 {
        return Ok(Check::passed("server", "rank 0 asks the server"));
    }
    let mut client = Client::new(address, &model.files[0], timeout, progress)?;
    progress.begin("waiting for the server", 1);
    if let Some(difference) = compare_tokens(&mut client, model, warnings)? {
        return Ok(Check::failed("server", difference));
    }
    progress.begin("asking the server", tokens.len() as u64);
    let theirs = predictions(&mut client, tokens, progress)?;
    let Some(mut closest) = divergence(&theirs, &logits) else {
        let difference = "the server predicts a token with no probability, or one the file lacks";
        return Ok(Check::failed("server", difference));
    };
    if let Some(long) = long
        && let Some(with_long) = divergence(&theirs, &long.logits)
        && with_long.mean_kl() < closest.mean_kl()
    {
        closest = with_long;
        warnings.push(long.warning());
    }
    Ok(judge("server", closest, Some(request.gates.max_kl.unwrap_or(USUAL_KL))))
}

/// A short text under LongRoPE's long factors. llama.cpp applies those to every text once its
/// context is large.
struct LongFactors {
    original_context: usize,
    logits: Vec<f32>,
}

impl LongFactors {
    /// `None` unless the model has such factors, and would not take them for `tokens` itself.
    fn decode(decoder: &mut Decoder, tokens: &[u32]) -> Result<Option<Self>> {
        let architecture = decoder.architecture();
        let original =
            architecture.attentions().find_map(|attention| match attention.rope.scaling {
                RopeScaling::Long { original_context, .. } => Some(original_context),
                _ => None,
            });
        let lengths = tokens.len()..architecture.settings.context;
        let Some(original_context) = original.filter(|length| lengths.contains(length)) else {
            return Ok(None);
        };
        decoder.start(original_context + 1)?;
        let mut logits = Vec::new();
        decoder.logits(tokens, |row| {
            logits.extend(row);
            Ok(())
        })?;
        Ok(Some(Self { original_context, logits }))
    }

    fn warning(&self) -> Warning {
        let length = self.original_context;
        let message = format!(
            "the server applies LongRoPE's long factors even to short texts, which the check \
             allows for; start it with `-c {length}` to get the short ones, as the source does"
        );
        Warning::new(Code::EngineCaveat, message)
    }
}

/// Describes the first token of the built-in text that the server has differently, unless the
/// server does just what GGUF's own keys tell it to.
fn compare_tokens(
    client: &mut Client,
    model: &Model,
    warnings: &mut Vec<Warning>,
) -> Result<Option<String>> {
    let question = json!({ "content": text::BUILT_IN, "add_special": true });
    let theirs = client.post::<Tokens>("/tokenize", question)?.tokens;
    let ours = Tokenizer::new(model)?.encode(text::BUILT_IN)?;
    let mut places = 0..ours.len().max(theirs.len());
    let Some(place) = places.find(|&place| ours.get(place) != theirs.get(place)) else {
        return Ok(None);
    };
    let show = |tokens: &[u32]| tokens.get(place).map_or("missing".into(), u32::to_string);
    let difference = format!(
        "token {place} of the text is {} on the server and {} in the file",
        show(&theirs),
        show(&ours)
    );
    let vocabulary = Ok(Arc::new(tritpack_packer::as_engines_read(model.vocabulary()?)));
    if Tokenizer::new(&Model { vocabulary, ..model.clone() })?.encode(text::BUILT_IN)? != theirs {
        return Ok(Some(difference));
    }
    let message = format!(
        "{difference}, because llama.cpp only has a tokenizer that is near this one; the check \
         allows for that, and sends the server token ids"
    );
    warnings.push(Warning::new(Code::EngineTokenizesOtherwise, message));
    Ok(None)
}

/// The server's likeliest tokens after each of `tokens`. At some places it gives none.
fn predictions(
    client: &mut Client,
    tokens: &[u32],
    progress: &Progress,
) -> Result<Vec<Vec<Candidate>>> {
    // Some builds fail whenever a token that they list is no UTF-8 by itself. A shorter list may
    // avoid it, and a few places can be done without.
    let is_failure = |error: &Error| error.id() == Code::ServerFailed;
    let mut failure = None;
    let mut all = Vec::new();
    for end in 1..=tokens.len() {
        let answer = match candidates(client, &tokens[..end], CANDIDATES) {
            Err(error) if is_failure(&error) => candidates(client, &tokens[..end], FEW_CANDIDATES),
            answer => answer,
        };
        all.push(match answer {
            Err(error) if is_failure(&error) => {
                failure = Some(error);
                Vec::new()
            }
            answer => answer?,
        });
        progress.advance(1)?;
    }
    if 2 * all.iter().filter(|candidates| !candidates.is_empty()).count() < tokens.len() {
        let silence = || client.other_shape(COMPLETIONS, "it gives no token probabilities");
        return Err(failure.unwrap_or_else(silence));
    }
    Ok(all)
}

/// The `count` likeliest tokens after `prompt`.
fn candidates(client: &mut Client, prompt: &[u32], count: usize) -> Result<Vec<Candidate>> {
    let question = json!({
        "prompt": prompt, "max_tokens": 1, "temperature": 0,
        "n_probs": count, "post_sampling_probs": false, "cache_prompt": true,
    });
    let Completion { choices: [choice] } = client.post(COMPLETIONS, question)?;
    let first = choice.logprobs.and_then(|predictions| predictions.content.into_iter().next());
    Ok(first.map_or(Vec::new(), |prediction| prediction.top_logprobs))
}

/// How a server's softmax sums up the tokens that it does not list.
#[derive(Clone, Copy)]
enum Rest {
    Once,
    /// As in some builds of ik_llama.cpp. A share `s` of the probability is then reported as
    /// `s / (2 - s)`.
    Twice,
}

/// How far `predictions` are from `logits`, unless one has no probability or is no token of ours.
fn divergence(predictions: &[Vec<Candidate>], logits: &[f32]) -> Option<Divergence> {
    let once = divergence_if(Rest::Once, predictions, logits)?;
    let twice = divergence_if(Rest::Twice, predictions, logits)?;
    Some(if twice.mean_kl() < once.mean_kl() { twice } else { once })
}

fn divergence_if(rest: Rest, predictions: &[Vec<Candidate>], logits: &[f32]) -> Option<Divergence> {
    // The server sums in f32, so smaller remainders than this are noise.
    const LEAST_REST: f64 = 1e-6;
    let mut divergence = Divergence::default();
    for (theirs, ours) in predictions.iter().zip(logits.chunks(logits.len() / predictions.len())) {
        let Some(top) = theirs.first() else { continue };
        let total = log_total(ours);
        let listed: f64 = theirs.iter().filter_map(|c| c.logprob).map(f64::exp).sum();
        let correction = match rest {
            Rest::Once => 0.0,
            Rest::Twice => (2.0 / (1.0 + listed)).ln(),
        };
        let mut kl = 0.0;
        // The probability of all other tokens.
        let mut their_rest = 1.0;
        let mut our_rest = 1.0;
        for candidate in theirs {
            let p = candidate.logprob? + correction;
            let q = f64::from(*ours.get(candidate.id)?) - total;
            kl += p.exp() * (p - q);
            their_rest -= p.exp();
            our_rest -= q.exp();
        }
        let p = f64::max(their_rest, LEAST_REST);
        let q = f64::max(our_rest, LEAST_REST);
        divergence.record(kl + p * (p / q).ln(), top.id == likeliest(ours));
    }
    Some(divergence)
}
