//! A Hub on loopback that serves one repository, `owner/model`, and misbehaves on request.
//!
//! As on the real one, a small file's ETag is its Git hash, and a file of weights is a redirect to
//! storage that carries its SHA-256.

use std::collections::{BTreeMap, VecDeque};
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
    /// Answer 429 with this header.
    Limit(&'static str),
    /// Send a body of the right size, with one bit wrong.
    Corrupt,
    /// Send the whole file, whatever range is asked for.
    IgnoreRange,
    /// Answer properly, after a pause.
    Slow,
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
    /// Where each request for the rest of a file started.
    pub resumed: Vec<usize>,
    /// Whether `model.safetensors` is also in Xet's storage.
    pub xet: bool,
    endpoint: String,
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
        let state = State { revision: "main", endpoint: endpoint.clone(), ..State::default() };
        let state = Arc::new(Mutex::new(state));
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
    let start = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
    let (mut response, fault) = {
        let mut state = state.lock().unwrap();
        let path = path.replace("%2F", "/").replace("%23", "#").replace("%20", " ");
        let (subject, mut response) = state.answer(method, &path, token);
        let request = format!("{method} {subject}");
        let fault = state.faults.get_mut(request.as_str()).and_then(VecDeque::pop_front);
        state.requests.push(request);
        if let Some(start) = start.map(|start| start.parse().unwrap())
            && response.status == 200
            && !matches!(fault, Some(Fault::IgnoreRange))
        {
            state.resumed.push(start);
            response.status = 206;
            response.body.drain(..start);
        }
        (response, fault)
    };
    match fault {
        Some(Fault::Status(status)) => response = refusal(status, "Unknown"),
        Some(Fault::Limit(header)) => {
            response = Response { status: 429, headers: format!("{header}\r\n"), body: Vec::new() };
        }
        Some(Fault::Slow) => thread::sleep(std::time::Duration::from_millis(200)),
        Some(Fault::Corrupt) => *response.body.last_mut().unwrap() ^= 1,
        _ => {}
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

fn content(body: impl Into<Vec<u8>>) -> Response {
    Response { status: 200, headers: String::new(), body: body.into() }
}

fn escape(path: &str) -> String {
    path.replace('#', "%23").replace(' ', "%20")
}

fn is_large(file: &str) -> bool {
    [".safetensors", ".bin", ".gguf"].iter().any(|extension| file.ends_with(extension))
}

pub fn etag(file: &str, body: &[u8]) -> String {
    if is_large(file) {
        return hmac_sha256::Hash::hash(body).map(|byte| format!("{byte:02x}")).concat();
    }
    let object = [format!("blob {}\0", body.len()).as_bytes(), body].concat();
    sha1_smol::Sha1::from(object).digest().to_string()
}

impl State {
    /// What a request is for, and the Hub's answer to it.
    fn answer<'a>(&self, method: &str, path: &'a str, token: Option<&str>) -> (&'a str, Response) {
        if let Some(revision) = path.strip_prefix("/api/models/owner/model/revision/") {
            if ![self.revision, COMMIT].contains(&revision) {
                return ("listing", refusal(404, "RevisionNotFound"));
            }
            let files: Vec<_> =
                self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            let listing = json!({ "id": "owner/model", "sha": COMMIT, "siblings": files });
            return ("listing", content(listing.to_string()));
        }
        if let Some(file) = path.strip_prefix("/storage/") {
            return (file, content(self.files[file].clone()));
        }
        if let Some(answer) = self.answer_for_xet(path) {
            return answer;
        }
        if path.contains("/owner/old-name/") {
            let headers = format!("Location: {}\r\n", escape(path).replace("old-name", "model"));
            return ("redirect", Response { status: 307, headers, body: Vec::new() });
        }
        let Some(file) = path.strip_prefix(&format!("/owner/model/resolve/{COMMIT}/")) else {
            return (path, refusal(401, "RepoNotFound"));
        };
        if self.token.is_some() && token != self.token {
            return (file, refusal(401, "GatedRepo"));
        }
        let Some(body) = self.files.get(file) else { return (file, refusal(404, "EntryNotFound")) };
        let etag = etag(file, body);
        let mut headers = format!("X-Repo-Commit: {COMMIT}\r\n");
        if !is_large(file) {
            headers += &format!("ETag: \"{etag}\"\r\n");
            return (file, Response { headers, ..content(body.clone()) });
        }
        headers += &format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}\r\n", body.len());
        headers += &format!("Location: {}/storage/{}\r\n", self.endpoint, escape(file));
        if self.xet {
            headers += &format!("X-Xet-Hash: {}\r\n", "ab".repeat(32));
        }
        let subject = if method == "HEAD" { file } else { "redirect" };
        (subject, Response { status: 302, headers, body: b"Found.".into() })
    }

    /// Xet's three steps: a token, the list of a file's chunks, and the block that holds them.
    fn answer_for_xet(&self, path: &str) -> Option<(&'static str, Response)> {
        let weights = self.files.get("model.safetensors").filter(|_| self.xet)?;
        if path.contains("/xet-read-token/") {
            let grant = json!({ "casUrl": self.endpoint, "accessToken": "x", "exp": u32::MAX });
            return Some(("xet token", content(grant.to_string())));
        }
        let chunks = weights.chunks(64 << 10);
        let range = json!({ "start": 0, "end": chunks.len() });
        // A chunk has a version, its stored size, a compression scheme and its plain size.
        let size = |chunk: &[u8]| ((chunk.len() as u32) << 8).to_le_bytes();
        let block: Vec<u8> =
            chunks.flat_map(|chunk| [&size(chunk), &size(chunk), chunk].concat()).collect();
        if path.starts_with("/v1/reconstructions/") {
            let hash = "cd".repeat(32);
            let place = json!({
                "range": range,
                "url": format!("{}/xorb", self.endpoint),
                "url_range": { "start": 0, "end": block.len() - 1 },
            });
            let recipe = json!({
                "offset_into_first_range": 0,
                "terms": [{ "hash": hash, "unpacked_length": weights.len(), "range": range }],
                "fetch_info": { hash: [place] },
            });
            return Some(("xet recipe", content(recipe.to_string())));
        }
        match path {
            "/xorb" => Some(("xet block", Response { status: 206, ..content(block) })),
            _ if path.starts_with("/v") => Some(("xet other", refusal(404, "Unknown"))),
            _ => None,
        }
    }
}
