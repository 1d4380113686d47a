//! From a request to its response.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{ALLOW, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::access::Guard;
use crate::answer::Answer;
use crate::failure::{Failure, Outcome};
use crate::model::Model;
use crate::question::Question;
use crate::queue::RequestQueue;
use crate::reply::{self, Response};

/// The largest body. It holds half a million token ids, or a million tokens of text.
const MAX_BODY_BYTES: usize = 4 << 20;

/// The bodies that are parsed and tokenized at once, each in many times its own size. With two, one
/// large body holds up no other.
pub(crate) const READERS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Health,
    Models,
    Completions,
    Chat,
    Tokenize,
    Detokenize,
}

impl Route {
    fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/health" => Self::Health,
            "/v1/models" => Self::Models,
            "/v1/completions" => Self::Completions,
            "/v1/chat/completions" => Self::Chat,
            "/tokenize" => Self::Tokenize,
            "/detokenize" => Self::Detokenize,
            _ => return None,
        })
    }

    fn method(self) -> &'static str {
        if matches!(self, Self::Health | Self::Models) { "GET" } else { "POST" }
    }
}

/// What all connections share.
pub(crate) struct Routes {
    guard: Guard,
    model: Arc<Model>,
    pub queue: Arc<RequestQueue>,
    /// How long a client may take to send a request, or leave its response unread.
    pub timeout: Duration,
    readers: Arc<Semaphore>,
}

impl Routes {
    pub fn new(guard: Guard, model: Model, queue: Arc<RequestQueue>, timeout: Duration) -> Self {
        let readers = Arc::new(Semaphore::new(READERS));
        Self { guard, model: Arc::new(model), queue, timeout, readers }
    }

    pub async fn respond(&self, request: Request<Incoming>) -> Response {
        let route = Route::at(request.uri().path());
        let failure = match self.try_to_respond(route, request).await {
            Ok(response) => return response,
            Err(failure) => failure,
        };
        let mut response = reply::json(&failure.to_json());
        *response.status_mut() = failure.status;
        let advice = match failure.status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => route.map(|route| (ALLOW, route.method())),
            StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        let advice = advice.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(advice);
        response
    }

    async fn try_to_respond(
        &self,
        route: Option<Route>,
        request: Request<Incoming>,
    ) -> Outcome<Response> {
        self.guard.refuse_web_pages(request.headers())?;
        // Supervisors ask for the health without a key, and learn nothing else from it.
        if route != Some(Route::Health) {
            self.guard.check_key(request.headers())?;
        }
        let path = request.uri().path();
        let route = route.ok_or_else(|| {
            Failure::new(StatusCode::NOT_FOUND, "not_found", format!("there is no `{path:.100}`"))
        })?;
        let method =
            if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
        if method != route.method() {
            let message = format!("`{path}` takes only {}", route.method());
            return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message));
        }
        let body = request.into_body();
        match route {
            Route::Health => Ok(reply::json(&json!({ "status": "ok" }))),
            Route::Models => Ok(reply::json(&self.model.list())),
            Route::Tokenize => Ok(reply::json(&self.read(body, Model::tokenize).await?)),
            Route::Detokenize => Ok(reply::json(&self.read(body, Model::detokenize).await?)),
            Route::Completions => self.answer(self.read(body, Question::completion).await?).await,
            Route::Chat => self.answer(self.read(body, Question::chat).await?).await,
        }
    }

    /// Receives a body, and has another thread `interpret` it, so that streams keep flowing.
    async fn read<T: Send + 'static>(
        &self,
        body: Incoming,
        interpret: fn(&Model, &[u8]) -> Outcome<T>,
    ) -> Outcome<T> {
        let bytes = self.receive(body).await?;
        // Waiting here, and not in the threads' queue, frees the body if its client leaves.
        let turn = self.readers.clone().acquire_owned().await;
        let model = self.model.clone();
        let reading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            interpret(&model, &bytes)
        });
        reading.await.map_err(|cause| {
            Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause.to_string())
        })?
    }

    async fn receive(&self, body: Incoming) -> Outcome<Bytes> {
        let too_large = || {
            let message = format!("the body is larger than the limit of {MAX_BODY_BYTES} bytes");
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let receiving = Limited::new(body, MAX_BODY_BYTES).collect();
        match tokio::time::timeout(self.timeout, receiving).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
            Ok(Err(cause)) => {
                let message = format!("the body did not arrive whole: {cause}");
                Err(Failure::new(StatusCode::BAD_REQUEST, "invalid_json", message))
            }
            Err(_) => {
                let message = format!("the body did not arrive within {:?}", self.timeout);
                Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "timeout", message))
            }
        }
    }

    async fn answer(&self, question: Question) -> Outcome<Response> {
        let submission = self.queue.submit(question.request.clone())?;
        reply::deliver(Answer::new(question, self.model.clone(), submission)).await
    }
}
