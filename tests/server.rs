//! `verify --server`, against real engines and against servers that misbehave, all on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;

use crate::engines::programs::Server;
use crate::support::{Run, Sandbox, testdata, tool};

const LLAMA_CPP: &str = "TRITPACK_LLAMA_CPP";
const IK: &str = "TRITPACK_IK_LLAMA_CPP";

fn llama_cpp(sandbox: &Sandbox, arguments: &[&str]) -> Server {
    Server::llama(LLAMA_CPP, sandbox, arguments).unwrap()
}

impl Server {
    fn verify(&self, sandbox: &Sandbox, file: &str) -> Run {
        sandbox.run(["verify", file, "--server", &format!("http://{}", self.address)])
    }

    fn verify_with_key(&self, sandbox: &Sandbox, file: &str, key: &str) -> Run {
        let mut command = sandbox.command(["verify", file, "--server", &self.address]);
        command.env("LLAMA_API_KEY", key).output().unwrap().into()
    }
}

/// One of ik_llama.cpp's RPC workers, which is ended when this is dropped.
struct Worker {
    child: Child,
    address: String,
}

impl Worker {
    fn start() -> Self {
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(tool(IK).join("rpc-server"));
        command.args(["--host", "127.0.0.1", "--port", &free.port().to_string(), "-t", "1"]);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut worker = Self { child: command.spawn().unwrap(), address: free.to_string() };
        while TcpStream::connect(free).is_err() {
            assert!(worker.child.try_wait().unwrap().is_none(), "rpc-server did not start");
            std::thread::sleep(Duration::from_millis(50));
        }
        worker
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_passes_with_the_file_and_fails_with_another_model() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("llama3", "tq1_0");
    let engine = llama_cpp(&sandbox, &["-m", &file]);
    engine.verify(&sandbox, &file).exits(0).says("passed  server");
    // The first has the same tokenizer, and the second has not.
    engine
        .verify(&sandbox, &sandbox.convert("bitnet", "tq1_0"))
        .exits(1)
        .says("FAILED  server          mean KL");
    engine.verify(&sandbox, &sandbox.convert("catq", "bitcos")).exits(1).says("on the server and");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_that_runs_squared_relu_with_silu_fails() {
    let sandbox = Sandbox::new();
    sandbox.copy("bitnet", "silu");
    sandbox.edit("silu/config.json", |config| config["hidden_act"] = json!("silu"));
    sandbox.run(["convert", "silu", "--format", "tq1_0", "-o", "silu.gguf"]).exits(0);
    let engine = llama_cpp(&sandbox, &["-m", "silu.gguf"]);
    engine.verify(&sandbox, "silu.gguf").exits(0);
    engine.verify(&sandbox, &sandbox.convert("bitnet", "tq1_0")).exits(1).says("FAILED  server");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_with_keys_is_told_one_from_the_environment() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("qwen2", "f16");
    let keys = r#""with,comma",test-key"#;
    let engine = llama_cpp(&sandbox, &["-m", &file, "--api-key", keys]);
    engine.verify(&sandbox, &file).refuses("LLAMA_API_KEY");
    for keys in [keys, "test-key", "with,comma", "stale,,test-key"] {
        engine.verify_with_key(&sandbox, &file, keys).exits(0);
    }
    engine.verify_with_key(&sandbox, &file, "stale,wrong").refuses("LLAMA_API_KEY");
}

fn assert_router_is_asked_for_the_file(variable: &str) {
    let sandbox = Sandbox::new();
    let files = ["qwen2", "catq"].map(|model| sandbox.convert(model, "f16"));
    let router = Server::llama(variable, &sandbox, &["--models-dir", "."]).unwrap();
    for file in &files {
        router.verify(&sandbox, file).exits(0).says("passed  server");
    }
    fs::create_dir(sandbox.path("elsewhere")).unwrap();
    fs::copy(sandbox.path(&files[0]), sandbox.path("elsewhere/renamed.gguf")).unwrap();
    let verify = |query: &str| {
        let address = format!("{}{query}", router.address);
        sandbox.run(["verify", "elsewhere/renamed.gguf", "--server", &address])
    };
    verify("").refuses("is a router").says("`qwen2-f16`");
    verify("/v1?model=qwen2-f16").exits(0);
    verify("?model=catq-f16").exits(1).says("FAILED  server");
    verify("?model=absent").refuses("`absent`");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_router_is_asked_for_the_model_with_the_files_name() {
    assert_router_is_asked_for_the_file(LLAMA_CPP);
}

#[test]
#[ignore = "needs llama.cpp b11556 or later in TRITPACK_RECENT_LLAMA_CPP"]
fn a_recent_router_is_asked_for_the_model_with_the_files_name() {
    assert_router_is_asked_for_the_file("TRITPACK_RECENT_LLAMA_CPP");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_may_take_long_rope_factors_for_a_short_text() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bitcpm", "f16");
    // Its context is never below 256 tokens, which is beyond the stand-in's original 128.
    let short = ["--override-kv", "minicpm.rope.scaling.original_context_length=int:256"];
    for (more, takes_long) in [(&[][..], true), (&short[..], false)] {
        let engine = llama_cpp(&sandbox, &[&["-m", &file, "-c", "256"], more].concat());
        let verify = ["verify", &file, "--server", &engine.address, "--max-kl", "0.002"];
        assert_eq!(sandbox.run(verify).exits(0).stderr.contains("-c 128"), takes_long);
    }
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_may_use_the_nearest_tokenizer_that_it_has_and_no_other() {
    let sandbox = Sandbox::new();
    sandbox.copy("catq", "whole");
    // No merge yields this token, and llama.cpp's `qwen2` knows nothing of `ignore_merges`.
    sandbox.edit("whole/tokenizer.json", |tokenizer| {
        let model = &mut tokenizer["model"];
        model["ignore_merges"] = json!(true);
        let merges = model["merges"].as_array_mut().unwrap();
        merges.retain(|merge| *merge != json!(["Ġa", "nd"]));
    });
    sandbox
        .run(["convert", "whole", "--format", "f16", "-o", "a.gguf"])
        .exits(0)
        .says("ignore_merges");
    let engine = llama_cpp(&sandbox, &["-m", "a.gguf"]);
    engine.verify(&sandbox, "a.gguf").exits(0).says("the check allows for that");
    engine.verify(&sandbox, &sandbox.convert("catq", "f16")).exits(1).says("on the server and");
}

/// With a tokenizer that it was not trained on, the model predicts bytes that are no text. Servers
/// then fail on some requests.
fn assert_server_agrees_closely_on_any_token(variable: &str) {
    let sandbox = Sandbox::new();
    let folder = sandbox.copy("catq", "mixed");
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    for file in ["tokenizer.model", "tokenizer_config.json"] {
        fs::copy(testdata(&format!("onebit/{file}")), folder.join(file)).unwrap();
    }
    sandbox.run(["convert", "mixed", "--format", "f16", "-o", "a.gguf"]).exits(0);
    let engine = Server::llama(variable, &sandbox, &["-m", "a.gguf"]).unwrap();
    sandbox.run(["verify", "a.gguf", "--server", &engine.address, "--max-kl", "0.002"]).exits(0);
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_agrees_closely_even_where_it_predicts_no_text() {
    assert_server_agrees_closely_on_any_token(LLAMA_CPP);
}

#[test]
#[ignore = "needs ik_llama.cpp in TRITPACK_IK_LLAMA_CPP"]
fn ik_server_agrees_closely_even_where_it_predicts_no_text() {
    assert_server_agrees_closely_on_any_token(IK);
}

#[test]
#[ignore = "needs ik_llama.cpp, built with GGML_RPC, in TRITPACK_IK_LLAMA_CPP"]
fn ik_server_passes_over_two_rpc_workers() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bitnet", "iq2_bn");
    let workers = [0, 1].map(|_| Worker::start());
    let rpc = format!("{},{}", workers[0].address, workers[1].address);
    let devices = workers.each_ref().map(|worker| format!("RPC0[{}]", worker.address));
    // The split counts compute buffers, which outweigh this model. 9 to 10 gives each a layer.
    let engine = Server::llama(
        IK,
        &sandbox,
        &["-m", &file, "--rpc", &rpc, "-dev", &devices.join(","), "-ngl", "99", "-ts", "9,10"],
    )
    .unwrap();
    engine.verify(&sandbox, &file).exits(0).says("passed  server");
    let log =
        String::from_utf8_lossy(&fs::read(sandbox.path("llama-server.log")).unwrap()).into_owned();
    assert!(
        devices.iter().all(|device| log.contains(&format!("{device} KV buffer size"))),
        "{log}"
    );
    engine.verify(&sandbox, &sandbox.convert("llama3", "iq2_bn")).exits(1).says("FAILED  server");
}

/// Gives the `answers` in turn, the last for ever, and is silent if there are none.
fn mock(answers: &'static [(u16, &'static str)]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (turn, stream) in listener.incoming().enumerate() {
            let mut reader = BufReader::new(stream.unwrap());
            let headers =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let length = headers
                .filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                .last();
            std::io::copy(&mut reader.by_ref().take(length.unwrap_or(0)), &mut std::io::sink())
                .unwrap();
            match answers.get(turn).or(answers.last()) {
                Some((status, body)) => {
                    let head = format!(
                        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}",
                        body.len()
                    );
                    write!(reader.get_mut(), "{head}\r\n\r\n{body}").unwrap();
                }
                None => drop(reader.read(&mut [0])),
            }
        }
    });
    address
}

#[test]
fn a_server_that_misbehaves_gets_a_bounded_wait_and_its_own_message() {
    const LOADING: (u16, &str) = (503, r#"{"error":{"message":"Loading model"}}"#);
    let sandbox = Sandbox::new();
    let file = sandbox.convert("catq", "bitcos");
    let verify = |address: &str| {
        sandbox.run(["verify", &file, "--server", address, "--server-timeout", "2", "--json"])
    };
    let cases: [(&[_], _, _); 9] = [
        (&[LOADING], 3, "server_busy"),
        (&[(429, "")], 3, "server_busy"),
        (&[], 3, "server_silent"),
        (&[(500, "")], 3, "server_failed"),
        (&[(401, "")], 2, "server_key"),
        (&[(400, "")], 2, "server_protocol"),
        (&[(400, ""), (200, r#"{"data":[]}"#)], 2, "server_model"),
        (&[(404, "")], 2, "server_protocol"),
        (&[(200, "<html>")], 2, "server_protocol"),
    ];
    for (answers, code, name) in cases {
        assert_eq!(verify(&mock(answers)).exits(code).json()["error"]["code"], name);
    }
    // Once it has loaded, this one turns out to have another tokenizer.
    verify(&mock(&[LOADING, (200, r#"{"tokens":[1,2]}"#)]))
        .exits(1)
        .says("token 0 of the text is 1");

    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    verify(&closed).exits(3).says("server_unreachable");
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 1);
}
