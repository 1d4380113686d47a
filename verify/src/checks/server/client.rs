//! Talks to `llama-server`: waits for it, finds a key that it takes, and words its failures.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use reqwest::{StatusCode, Url, blocking, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tritpack_ternary::{Code, Error, Progress, Result};

use super::router::Models;

const MAX_ANSWER_BYTES: u64 = 16 << 20;
/// The variable that `llama-server` itself takes its keys from.
const KEY_VARIABLE: &str = "LLAMA_API_KEY";
const PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Client<'a> {
    http: blocking::Client,
    root: String,
    /// The file that the server should have.
    file: &'a Path,
    /// Its name there, if the server is a router.
    model: Option<String>,
    /// The keys that the server has not refused yet. The last is in use.
    keys: Vec<String>,
    timeout: Duration,
    progress: &'a Progress,
}

struct Answer {
    status: StatusCode,
    body: Vec<u8>,
}

impl Answer {
    fn reason(&self) -> String {
        let body = serde_json::from_slice::<Value>(&self.body).unwrap_or_default();
        body["error"]["message"].as_str().unwrap_or("no reason given").to_owned()
    }
}

/// The keys that the variable may mean. ik_llama.cpp's key is one text, commas and all, so that is
/// tried first. llama.cpp reads the variable as a row of CSV, and takes any key in it.
fn keys() -> Vec<String> {
    let Ok(whole) = std::env::var(KEY_VARIABLE) else { return Vec::new() };
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(whole.as_bytes());
    let row = reader.records().flatten().next().unwrap_or_default();
    let listed = row.iter().filter(|key| !key.is_empty() && *key != whole);
    let mut keys: Vec<String> = listed.rev().map(str::to_owned).collect();
    keys.push(whole);
    keys
}

impl<'a> Client<'a> {
    /// `address` may end in `?model=NAME`, to name one of a router's models.
    pub(super) fn new(
        address: &str,
        file: &'a Path,
        timeout: Duration,
        progress: &'a Progress,
    ) -> Result<Self> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{address}")).ok();
        let mut url =
            url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                Error::usage(
                    format!("`{address}` is no HTTP address"),
                    "write it as http://host:8080",
                )
            })?;
        let model = url.query_pairs().find(|(key, _)| key == "model").map(|(_, name)| name.into());
        url.set_query(None);
        url.set_fragment(None);
        let root = url.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let http = blocking::Client::builder().redirect(redirect::Policy::none()).build();
        let http = http
            .map_err(|e| Error::fault(Code::Network, e.to_string(), "check the proxy settings"))?;
        Ok(Self { http, root, file, model, keys: keys(), timeout, progress })
    }

    /// The answer to `question`, which is an object.
    pub(super) fn post<T: DeserializeOwned>(
        &mut self,
        route: &str,
        mut question: Value,
    ) -> Result<T> {
        if let Some(model) = &self.model {
            question["model"] = model.as_str().into();
        }
        let answer = self.ask(route, Some(&question))?;
        // That is how a router answers a question that names no model.
        if answer.status == StatusCode::BAD_REQUEST && self.model.is_none() {
            let listing = self.ask("/v1/models", None)?;
            if let Ok(models) = serde_json::from_slice::<Models>(&listing.body) {
                self.model = Some(models.pick(self.file, &self.root)?);
                return self.post(route, question);
            }
        }
        let root = &self.root;
        match (answer.status, &self.model) {
            (StatusCode::OK, _) => {
                serde_json::from_slice(&answer.body).map_err(|e| self.other_shape(route, e))
            }
            (StatusCode::BAD_REQUEST, Some(model)) => Err(Error::refused(
                Code::ServerModel,
                format!("the server at {root} refuses `{model}`: {}", answer.reason()),
                "load that model there, or end --server in ?model=NAME to name another",
            )),
            (status, _) if status.is_server_error() => {
                let message =
                    format!("the server at {root} failed with {status}: {}", answer.reason());
                Err(Error::fault(Code::ServerFailed, message, "see the server's log"))
            }
            (status, _) => {
                Err(self.other_shape(route, format_args!("{status}, {}", answer.reason())))
            }
        }
    }

    /// Asks until the server takes a key and is neither loading nor busy, or the time is up.
    fn ask(&mut self, route: &str, question: Option<&Value>) -> Result<Answer> {
        let start = Instant::now();
        loop {
            let answer = self.ask_once(route, question)?;
            let root = &self.root;
            match answer.status {
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.keys.len() > 1 => {
                    self.keys.pop();
                }
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                    let message = format!("the server at {root} wants an API key, or another one");
                    let hint = format!("put the key in {KEY_VARIABLE}");
                    return Err(Error::refused(Code::ServerKey, message, hint));
                }
                StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                    if start.elapsed() >= self.timeout {
                        let message = format!(
                            "the server at {root} is still loading or busy after {} s: {}",
                            self.timeout.as_secs(),
                            answer.reason()
                        );
                        let hint = "try again, or raise --server-timeout";
                        return Err(Error::fault(Code::ServerBusy, message, hint));
                    }
                    std::thread::sleep(PAUSE);
                    self.progress.advance(0)?;
                }
                _ => return Ok(answer),
            }
        }
    }

    fn ask_once(&self, route: &str, question: Option<&Value>) -> Result<Answer> {
        let root = &self.root;
        let url = format!("{root}{route}");
        let mut request = match question {
            Some(question) => self.http.post(url).json(question),
            None => self.http.get(url),
        };
        if let Some(key) = self.keys.last() {
            request = request.bearer_auth(key);
        }
        let silent = || {
            let seconds = self.timeout.as_secs();
            let message = format!("the server at {root} gave no answer within {seconds} s");
            Error::fault(Code::ServerSilent, message, "check on it, or raise --server-timeout")
        };
        let response = request.timeout(self.timeout).send().map_err(|cause| {
            if cause.is_timeout() {
                return silent();
            }
            let hint = "start `llama-server -m FILE`, and check the address";
            Error::fault(Code::ServerUnreachable, format!("cannot reach a server at {root}"), hint)
        })?;
        let status = response.status();
        let mut body = Vec::new();
        response.take(MAX_ANSWER_BYTES).read_to_end(&mut body).map_err(|_| silent())?;
        Ok(Answer { status, body })
    }

    pub(super) fn other_shape(&self, route: &str, cause: impl std::fmt::Display) -> Error {
        let message = format!("{}{route} does not answer as llama.cpp does: {cause}", self.root);
        let hint = "point --server at a recent llama.cpp or ik_llama.cpp server";
        Error::refused(Code::ServerProtocol, message, hint)
    }
}
