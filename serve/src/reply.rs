//! An answer as OpenAI's JSON: one object, or a stream of server-sent events.

use std::convert::Infallible;

use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use serde_json::{Value, json};

use crate::answer::{Answer, Delta, Usage};
use crate::failure::Outcome;
use crate::logprobs::Logprobs;
use crate::model::unix_time;
use crate::question::{Delivery, Shape};
use tritpack_runtime::Finish;

pub(crate) type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data serializes")
}

/// A response with `value` as its body.
pub(crate) fn json(value: &impl Serialize) -> Response {
    let mut response = Response::new(Full::new(to_bytes(value).into()).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Sends an answer in the way that its client has asked for.
pub(crate) async fn deliver(answer: Answer) -> Outcome<Response> {
    let prefix = if answer.question.shape == Shape::Chat { "chatcmpl" } else { "cmpl" };
    let id = format!("{prefix}-{:032x}", fastrand::u128(..));
    let reply = Reply { id, created: unix_time(), answer };
    match reply.answer.question.delivery {
        Delivery::Whole => reply.whole().await,
        Delivery::Stream { .. } => Ok(reply.stream()),
    }
}

/// An answer, or a chunk of one.
#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs>,
    finish_reason: Option<Finish>,
}

/// A choice's text, under the variant's name.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message {
        role: &'static str,
        content: String,
        refusal: (),
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: String,
    },
}

struct Reply {
    id: String,
    created: u64,
    answer: Answer,
}

impl Reply {
    async fn whole(mut self) -> Outcome<Response> {
        let mut parts = Vec::new();
        parts.resize_with(self.answer.question.request.choice_count(), Delta::default);
        while let Some((index, part)) = self.answer.next().await? {
            parts[index].append(part);
        }
        let choices = parts.into_iter().enumerate().map(|(index, part)| self.choice(index, part));
        Ok(json(&self.envelope(choices.collect(), Some(usage(self.answer.usage)))))
    }

    /// The body is read as fast as the client takes it. It owns the answer, so a client that goes
    /// away cancels its request.
    fn stream(self) -> Response {
        let frames = stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            let (events, goes_on) = match reply.next_chunk().await {
                Ok(Some(chunk)) => (chunk, true),
                Ok(None) => (reply.ending(), false),
                Err(failure) => (event(&failure.to_json()), false),
            };
            Some((Ok(Frame::data(events.into())), goes_on.then_some(reply)))
        });
        let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }

    /// The next event that has something to tell, until all choices have ended.
    async fn next_chunk(&mut self) -> Outcome<Option<Vec<u8>>> {
        while let Some((index, part)) = self.answer.next().await? {
            let names_role = part.is_first && self.answer.question.shape == Shape::Chat;
            let is_empty = part.text.is_empty() && part.tokens.is_empty();
            if names_role || !is_empty || part.finish.is_some() {
                let usage = self.counts_at_end().then_some(Value::Null);
                return Ok(Some(event(&self.envelope(vec![self.choice(index, part)], usage))));
            }
        }
        Ok(None)
    }

    fn counts_at_end(&self) -> bool {
        self.answer.question.delivery == Delivery::Stream { with_usage: true }
    }

    fn ending(&self) -> Vec<u8> {
        let mut events = Vec::new();
        if self.counts_at_end() {
            events = event(&self.envelope(Vec::new(), Some(usage(self.answer.usage))));
        }
        events.extend(b"data: [DONE]\n\n");
        events
    }

    fn envelope(&self, choices: Vec<Choice>, usage: Option<Value>) -> Envelope<'_> {
        let Self { id, created, answer } = self;
        let object = match (answer.question.shape, answer.question.delivery) {
            (Shape::Chat, Delivery::Whole) => "chat.completion",
            (Shape::Chat, Delivery::Stream { .. }) => "chat.completion.chunk",
            _ => "text_completion",
        };
        Envelope { id, object, created: *created, model: &answer.model.name, choices, usage }
    }

    fn choice(&self, index: usize, part: Delta) -> Choice {
        const ROLE: &str = "assistant";
        let Answer { question, model, .. } = &self.answer;
        let content = match (question.shape, question.delivery) {
            (Shape::Chat, Delivery::Whole) => {
                Content::Message { role: ROLE, content: part.text, refusal: () }
            }
            (Shape::Chat, Delivery::Stream { .. }) => {
                Content::Delta { role: part.is_first.then_some(ROLE), content: part.text }
            }
            _ => Content::Text(part.text),
        };
        let is_scored = question.request.token_scores.is_some();
        let logprobs =
            is_scored.then(|| Logprobs::new(question.shape, &part.tokens, &model.tokenizer));
        Choice { index, content, logprobs, finish_reason: part.finish }
    }
}

fn usage(Usage { prompt, reused, generated }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
        "prompt_tokens_details": { "cached_tokens": reused },
    })
}

fn event(value: &impl Serialize) -> Vec<u8> {
    [b"data: ", &to_bytes(value)[..], b"\n\n"].concat()
}
