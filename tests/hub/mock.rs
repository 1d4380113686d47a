//! A Hub on loopback that serves one repository, `owner/model`, and misbehaves on request.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What to do in place of answering a request properly.
#[derive(Clone, Copy)]
pub enum Fault {
    /// Close the connection without a word.
    HangUp,
    /// Say nothing, and keep the connection open.
    Silence,
    /// Send half the body, and close.
    Break,
    /// Send half the body, and keep the connection open.
    Stall,
    /// Answer with this status and a page of text.
    Status(u16),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub revision: &'static str,
    /// The token that files need, if the repository is gated.
    pub token: Option<&'static str>,
    /// By method and file, such as `GET config.json` or `GET listing`. Each is used once.
    pub faults: BTreeMap<&'static str, VecDeque<Fault>>,
    /// Each request so far, in the same form.
    pub requests: Vec<String>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { revision: "main", ..State::default() }));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head.first().map_or(Vec::new(), |line| line.split(' ').collect())[..]
    else {
        return Ok(());
    };
    let token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "));
    let (mut response, fault) = {
        let mut state = state.lock().unwrap();
        let (subject, response) = state.answer(path, token);
        let request = format!("{method} {subject}");
        let fault = state.faults.get_mut(request.as_str()).and_then(VecDeque::pop_front);
        state.requests.push(request);
        (response, fault)
    };
    if let Some(Fault::Status(status)) = fault {
        response = refusal(status, "Unknown");
    }
    if !matches!(fault, Some(Fault::HangUp | Fault::Silence)) {
        let Response { status, headers, body } = response;
        let length = body.len();
        write!(
            stream,
            "HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
        )?;
        let sent =
            if matches!(fault, Some(Fault::Break | Fault::Stall)) { length / 2 } else { length };
        stream.write_all(if method == "HEAD" { &[] } else { &body[..sent] })?;
    }
    if matches!(fault, Some(Fault::Silence | Fault::Stall)) {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

fn refusal(status: u16, code: &str) -> Response {
    Response { status, headers: format!("X-Error-Code: {code}\r\n"), body: b"Sorry.".into() }
}

impl State {
    /// What a request is for, and the Hub's answer to it.
    fn answer<'a>(&self, path: &'a str, token: Option<&str>) -> (&'a str, Response) {
        if let Some(revision) = path.strip_prefix("/api/models/owner/model/revision/") {
            if ![self.revision, COMMIT].contains(&revision.replace("%2F", "/").as_str()) {
                return ("listing", refusal(404, "RevisionNotFound"));
            }
            let files: Vec<_> =
                self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            let body = json!({ "id": "owner/model", "sha": COMMIT, "siblings": files }).to_string();
            return (
                "listing",
                Response { status: 200, headers: String::new(), body: body.into() },
            );
        }
        let Some(file) = path.strip_prefix(&format!("/owner/model/resolve/{COMMIT}/")) else {
            return (path, refusal(401, "RepoNotFound"));
        };
        let response = match self.files.get(file) {
            _ if self.token.is_some() && token != self.token => refusal(401, "GatedRepo"),
            None => refusal(404, "EntryNotFound"),
            Some(body) => {
                let mut hasher = DefaultHasher::new();
                body.hash(&mut hasher);
                let headers =
                    format!("ETag: \"{:x}\"\r\nX-Repo-Commit: {COMMIT}\r\n", hasher.finish());
                Response { status: 200, headers, body: body.clone() }
            }
        };
        (file, response)
    }
}
