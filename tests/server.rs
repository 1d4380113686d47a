//! `verify --server`, against real engines and against servers that misbehave, all on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;

use crate::support::{Run, Sandbox, tool};

/// A server process, which is ended when this is dropped.
struct Engine {
    child: Child,
    address: String,
}

impl Engine {
    fn start(folder: &str, program: &str, sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(tool(folder).join(program));
        command
            .args(["--host", "127.0.0.1", "--port", &free.port().to_string(), "-t", "1"])
            .args(arguments);
        let log = fs::File::create(sandbox.path(&format!("{program}.log"))).unwrap();
        command.current_dir(sandbox.path("")).stdout(Stdio::null()).stderr(log);
        let mut engine = Self { child: command.spawn().unwrap(), address: free.to_string() };
        while TcpStream::connect(free).is_err() {
            assert!(engine.child.try_wait().unwrap().is_none(), "{program} did not start");
            std::thread::sleep(Duration::from_millis(50));
        }
        engine
    }

    fn llama_cpp(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        Self::start("TRITPACK_LLAMA_CPP", "llama-server", sandbox, arguments)
    }

    fn verify(&self, sandbox: &Sandbox, file: &str) -> Run {
        sandbox.run(["verify", file, "--server", &format!("http://{}", self.address)])
    }
}

impl Drop for Engine {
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
    let engine = Engine::llama_cpp(&sandbox, &["-m", &file]);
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
    let engine = Engine::llama_cpp(&sandbox, &["-m", "silu.gguf"]);
    engine.verify(&sandbox, "silu.gguf").exits(0);
    engine.verify(&sandbox, &sandbox.convert("bitnet", "tq1_0")).exits(1).says("FAILED  server");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_server_with_a_key_is_told_it_from_the_environment() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("llama3", "tq2_0");
    let engine = Engine::llama_cpp(&sandbox, &["-m", &file, "--api-key", "test-key"]);
    engine.verify(&sandbox, &file).refuses("LLAMA_API_KEY");
    let mut command = sandbox.command(["verify", &file, "--server", &engine.address]);
    Run::from(command.env("LLAMA_API_KEY", "test-key").output().unwrap()).exits(0);
}

#[test]
#[ignore = "needs ik_llama.cpp, built with GGML_RPC, in TRITPACK_IK_LLAMA_CPP"]
fn ik_server_passes_over_two_rpc_workers() {
    let sandbox = Sandbox::new();
    let folder = "TRITPACK_IK_LLAMA_CPP";
    let file = sandbox.convert("bitnet", "iq2_bn");
    let workers = [0, 1].map(|_| Engine::start(folder, "rpc-server", &sandbox, &[]));
    let rpc = format!("{},{}", workers[0].address, workers[1].address);
    let devices = workers.each_ref().map(|worker| format!("RPC0[{}]", worker.address));
    // The split counts compute buffers, which outweigh this model. 9 to 10 gives each a layer.
    let engine = Engine::start(
        folder,
        "llama-server",
        &sandbox,
        &["-m", &file, "--rpc", &rpc, "-dev", &devices.join(","), "-ngl", "99", "-ts", "9,10"],
    );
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
            std::io::copy(&mut reader.by_ref().take(length.unwrap()), &mut std::io::sink())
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
    let cases: [(&[_], _, _); 7] = [
        (&[LOADING], 3, "server_busy"),
        (&[(429, "")], 3, "server_busy"),
        (&[], 3, "server_silent"),
        (&[(500, "")], 3, "server_failed"),
        (&[(401, "")], 2, "server_key"),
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
