//! `--device wgpu`: what it says where it cannot run, and what it computes on an adapter.

#[cfg(feature = "wgpu")]
mod models;

use crate::support::{Run, Sandbox};

const WGPU: [&str; 2] = ["--device", "wgpu"];

/// Every command that takes this device.
fn commands(sandbox: &Sandbox) -> impl Iterator<Item = Vec<String>> {
    crate::cuda::commands(sandbox, WGPU).into_iter().filter(|command| command[1] != "gemm")
}

#[test]
fn every_command_says_what_it_lacks_and_none_falls_back_to_the_cpu() {
    let (exit, code, remedy) = match cfg!(feature = "wgpu") {
        true => (3, "no_device", "WGPU_BACKEND"),
        false => (2, "wgpu_unavailable", "--features wgpu"),
    };
    let sandbox = Sandbox::new();
    for command in commands(&sandbox) {
        // OpenGL is not built in, so this leaves any machine without an adapter.
        let output = sandbox.command(&command).arg("--json").env("WGPU_BACKEND", "gl").output();
        let run = Run::from(output.unwrap()).exits(exit).says(remedy);
        assert_eq!(run.json()["error"]["code"], code, "{command:?}");
    }
    assert!(!sandbox.path("verified.gguf").exists());
    sandbox.run(["bench", "gemm", "--device", "wgpu"]).refuses("does not take --device wgpu");
}
