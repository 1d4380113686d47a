//! Conversions that are stopped, starved or raced. Afterwards nothing incomplete has a final name,
//! an earlier output is intact, and running again succeeds and leaves no litter.
#![cfg(unix)]

mod injection;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::convert::{contents, names};
use crate::formats::raw::{Raw, text};
use crate::support::{Run, Sandbox, binary, testdata};

const PACK: [&str; 8] =
    ["pack", "m.gguf", "--format", "bitcos,tq1_0", "-o", "out", "--force", "-q"];
const STAGE: &str = "out/.m-BITCOS.gguf.partial";

/// A sandbox with a model that takes long enough to be caught in the act.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut raw = Raw::default();
    let mut random = fastrand::Rng::with_seed(1);
    for layer in 0..8 {
        let mut data = vec![0; 66 * 4 * 1024];
        random.fill(&mut data);
        // Code 3 becomes 2, and each block gets the scale 1.
        data.iter_mut().for_each(|byte| *byte &= !(*byte >> 1 & 0x55));
        data.chunks_mut(66).for_each(|block| block[64..].copy_from_slice(&[0x00, 0x3c]));
        raw.add(&format!("blk.{layer}.ffn_up.weight"), &[1024, 1024], 35, data);
    }
    raw.write(sandbox.path("m.gguf"));
    sandbox
}

fn start(sandbox: &Sandbox, extra: &[&str]) -> Child {
    let mut command = sandbox.command([&PACK, extra].concat());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Run {
    child.wait_with_output().unwrap().into()
}

fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Starts a conversion that has surveyed its source and waits, for as long as the lock is kept.
fn start_held(sandbox: &Sandbox) -> (Child, File) {
    hold(sandbox, || start(sandbox, &[]))
}

/// The same for any command that writes `m` to `out`, as BITCOS and TQ1_0.
fn hold(sandbox: &Sandbox, start: impl FnOnce() -> Child) -> (Child, File) {
    let stage = sandbox.path("out/.m-TQ1_0.gguf.partial");
    fs::create_dir_all(&stage).unwrap();
    let lock = File::create(stage.join("lock")).unwrap();
    lock.lock().unwrap();
    let mut child = start();
    while !sandbox.path(STAGE).exists() {
        assert!(child.try_wait().unwrap().is_none(), "{:?}", finish(child));
        std::thread::sleep(Duration::from_millis(1));
    }
    (child, lock)
}

#[test]
fn a_signal_at_any_point_leaves_the_old_file_or_the_new() {
    let sandbox = sandbox();
    let mut random = fastrand::Rng::with_seed(2);
    let started = Instant::now();
    sandbox.run(PACK).exits(0);
    let duration = started.elapsed();
    let finished = contents(&sandbox, "out");
    for name in ["INT", "TERM", "KILL"].repeat(6) {
        let earlier = (finished[0].0.clone(), b"an earlier output".to_vec());
        fs::write(sandbox.path("out").join(&earlier.0), &earlier.1).unwrap();
        fs::remove_file(sandbox.path("out").join(&finished[1].0)).unwrap();
        let child = start(&sandbox, &[]);
        std::thread::sleep(duration.mul_f64(random.f64()));
        signal(&child, name);
        assert!(matches!(finish(child).code, None | Some(0 | 130)));

        let (hidden, named): (Vec<_>, Vec<_>) =
            names(&sandbox, "out").into_iter().partition(|name| name.starts_with('.'));
        assert!(named.contains(&earlier.0) && (hidden.is_empty() || name == "KILL"), "{hidden:?}");
        for name in named.into_iter().filter(|name| sandbox.path("out").join(name).exists()) {
            let file = (name.clone(), fs::read(sandbox.path("out").join(name)).unwrap());
            assert!(file == earlier || finished.contains(&file), "{}", file.0);
        }
        sandbox.run(PACK).exits(0);
        assert!(contents(&sandbox, "out") == finished);
    }
}

#[test]
fn a_killed_runs_litter_goes_whatever_options_the_next_has() {
    let sandbox = sandbox();
    let (child, lock) = start_held(&sandbox);
    signal(&child, "KILL");
    finish(child);
    drop(lock);
    fs::write(sandbox.path(STAGE).join("m-BITCOS-00002-of-00009.gguf"), "half").unwrap();
    sandbox.run(PACK).exits(0);
    assert_eq!(names(&sandbox, "out"), ["m-BITCOS.gguf", "m-TQ1_0.gguf"]);
}

#[test]
fn waiting_for_another_conversion_can_be_interrupted() {
    let sandbox = sandbox();
    let (child, _lock) = start_held(&sandbox);
    signal(&child, "INT");
    finish(child).exits(130);
    assert_eq!(names(&sandbox, "out"), [".m-TQ1_0.gguf.partial"]);
}

#[test]
fn conversions_to_one_output_take_turns() {
    let sandbox = sandbox();
    let children = [&[][..], &["--threads", "1"], &[], &["--threads", "3"]];
    for child in children.map(|extra| start(&sandbox, extra)) {
        finish(child).exits(0);
    }
    let raced = contents(&sandbox, "out");
    sandbox.run(PACK).exits(0);
    assert!(raced.len() == 2 && raced == contents(&sandbox, "out"));
}

#[test]
fn a_file_that_appears_meanwhile_is_kept() {
    let sandbox = sandbox();
    let (child, lock) = hold(&sandbox, || {
        let mut command = sandbox.command(&PACK[..6]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    fs::write(sandbox.path("out/m-TQ1_0.gguf"), "mine").unwrap();
    drop(lock);
    finish(child).refuses("--force");
    assert_eq!(contents(&sandbox, "out"), [("m-TQ1_0.gguf".to_owned(), b"mine".to_vec())]);
}

/// Starts `command` for two models at once, and gives the runs.
fn race(sandbox: &Sandbox, command: impl Fn(&str) -> String) -> [Run; 2] {
    let start = |model: &str| {
        let mut command = sandbox.command(command(model).split(' '));
        command.arg(testdata(model)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    ["catq", "qwen2"].map(start).map(finish)
}

#[test]
fn of_two_models_that_race_for_one_output_one_is_there_whole() {
    for command in ["export -o out", "convert -o out/m.gguf --split-size 60K"] {
        let alone = ["catq", "qwen2"].map(|model| {
            let sandbox = Sandbox::new();
            sandbox.run(command.split(' ').chain([testdata(model).as_str()])).exits(0);
            contents(&sandbox, "out")
        });
        for (force, wanted) in [("", [Some(0), Some(2)]), (" --force", [Some(0); 2])] {
            let sandbox = Sandbox::new();
            let mut codes = race(&sandbox, |_| format!("{command}{force}")).map(|run| run.code);
            let winner = alone.iter().position(|files| *files == contents(&sandbox, "out"));
            assert_eq!(codes[winner.expect(command)], Some(0));
            codes.sort();
            assert_eq!((codes, names(&sandbox, ".")), (wanted, vec!["out".to_owned()]));
        }
    }
}

#[test]
fn two_models_that_race_for_the_modelfile_never_get_each_other_s() {
    let sandbox = Sandbox::new();
    let runs = race(&sandbox, |model| format!("convert --json --for ollama -o out/{model}.gguf"));
    assert!(runs.iter().any(|run| run.code == Some(0)));
    for run in runs.iter().filter(|run| run.code == Some(0)) {
        let output = &run.json()["outputs"][0];
        let text = fs::read_to_string(sandbox.path(output["modelfile"].as_str().unwrap())).unwrap();
        assert!(text.contains(&output["path"].as_str().unwrap()["out".len()..]), "{text}");
    }
}

#[test]
fn a_source_that_is_cut_while_it_is_read_is_a_fault() {
    let sandbox = sandbox();
    let (child, lock) = start_held(&sandbox);
    File::options().write(true).open(sandbox.path("m.gguf")).unwrap().set_len(1 << 20).unwrap();
    drop(lock);
    finish(child).exits(3).says("shrank");
    assert_eq!(names(&sandbox, "out"), [""; 0]);
}

/// Changes the last byte of a file where it lies, and sets its time back as `cp -p` would.
fn rewrite(path: &Path) {
    let modified = path.metadata().unwrap().modified().unwrap();
    let mut content = fs::read(path).unwrap();
    *content.last_mut().unwrap() ^= 1;
    let mut file = File::options().write(true).open(path).unwrap();
    file.write_all(&content).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_gguf_that_is_rewritten_while_it_is_read_is_a_fault() {
    let sandbox = sandbox();
    let (child, lock) = start_held(&sandbox);
    rewrite(&sandbox.path("m.gguf"));
    drop(lock);
    finish(child).exits(3).says("`m.gguf`: it changed");
    assert_eq!(names(&sandbox, "out"), [""; 0]);
}

/// Converts and verifies the checkpoint `m`, and calls `change` on its `file` midway.
fn convert_despite(file: &str, change: fn(&Path)) -> (Run, Vec<String>) {
    let sandbox = Sandbox::new();
    let folder = sandbox.copy("llama3", "m");
    let (child, lock) = hold(&sandbox, || {
        let mut command = sandbox.command([&["convert", "m", "--verify"], &PACK[2..]].concat());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    change(&folder.join(file));
    drop(lock);
    (finish(child), names(&sandbox, "out"))
}

#[test]
fn a_change_to_any_file_of_a_checkpoint_is_a_fault() {
    let replace = |path: &Path| {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    for (file, change) in [
        ("model.safetensors", rewrite as fn(&Path)),
        ("model.safetensors", replace),
        ("config.json", rewrite),
        ("tokenizer.json", |path| fs::remove_file(path).unwrap()),
        ("chat_template.jinja", |path| fs::write(path, "new").unwrap()),
    ] {
        let (run, outputs) = convert_despite(file, change);
        run.exits(3).says(&format!("{file}`: it changed"));
        assert_eq!(outputs, [""; 0]);
    }
}

#[test]
fn a_change_that_leaves_the_model_alone_is_no_fault() {
    for (file, change) in [
        ("optimizer.pt", (|path| fs::write(path, "state").unwrap()) as fn(&Path)),
        ("report.json", |path| fs::write(path, "{}").unwrap()),
        ("model.safetensors", |path| fs::hard_link(path, path.with_extension("kept")).unwrap()),
    ] {
        convert_despite(file, change).0.exits(0);
    }
}

#[test]
fn a_model_that_is_open_gives_no_weights_of_a_later_file() {
    let sandbox = sandbox();
    let source = tritpack::Source::new(sandbox.path("m.gguf"));
    let context = tritpack::Context::default();
    let model = tritpack::Weights::open(&source, &context).unwrap();
    rewrite(&sandbox.path("m.gguf"));
    let error = model.trits("blk.0.ffn_up.weight", &context).err().unwrap();
    assert_eq!(error.code(), "source_changed");
}

#[test]
fn more_parts_than_may_be_open_are_written_and_read() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::default();
    raw.set("general.architecture", text("other"));
    for layer in 0..100 {
        raw.add(&format!("blk.{layer}.ffn_up.weight"), &[256, 16], 35, vec![0x11; 16 * 66]);
    }
    raw.write(sandbox.path("m.gguf"));
    let script = r#"set -e; ulimit -n 48; set -- --format tq2_0 --split-size 1 --threads 2
        "$0" pack m.gguf "$@" --zstd --dry-run
        "$0" pack m.gguf "$@" -o a.gguf.zst
        "$0" pack a-00001-of-00100.gguf.zst "$@" -o b.gguf --verify
        "$0" pack a-00001-of-00100.gguf.zst "$@" -o b.gguf
        "$0" pack b-00001-of-00100.gguf --format tq2_0 --threads 2 -o c.gguf"#;
    in_shell(&sandbox, Command::new("sh"), script).exits(0);
    assert!(Raw::read(sandbox.path("c.gguf")).weights() == raw.weights());
}

#[test]
fn a_usage_error_shows_control_characters_as_text() {
    let sandbox = Sandbox::new();
    let typed = "a\u{9b}2J\u{202e}\r\nerror: forged\u{1b}[0m";
    let flag = format!("--{typed}");
    for arguments in [
        &[typed][..],
        &["convert", "x", "--format", typed],
        &["convert", "x", "--threads", typed],
        &["convert", "x", &flag],
    ] {
        let run = sandbox.run(arguments).exits(2).says(r"a\u{9b}2J\u{202e}\r\nerror: forged");
        assert!(!run.stderr.contains(['\u{9b}', '\u{202e}', '\r', '\u{1b}']), "{run:?}");
    }
}

/// Runs `script` with the command as `$0` and the arguments of [`PACK`].
fn in_shell(sandbox: &Sandbox, mut shell: Command, script: &str) -> Run {
    shell.args(["-c", script]).arg(binary()).args(PACK).current_dir(sandbox.path("."));
    shell.output().unwrap().into()
}

#[test]
fn a_file_size_limit_is_a_full_disk_and_spares_the_earlier_output() {
    let sandbox = sandbox();
    sandbox.run(PACK).exits(0);
    let earlier = contents(&sandbox, "out");
    let script = r#"trap '' XFSZ; ulimit -f 100; exec "$0" "$@""#;
    in_shell(&sandbox, Command::new("sh"), script).exits(3).says("free some space");
    assert!(contents(&sandbox, "out") == earlier);
}

#[test]
#[ignore = "needs unshare, and leave to mount a tmpfs in a new namespace"]
fn tmpfs_a_disk_that_fills_up_is_left_empty() {
    let sandbox = sandbox();
    for options in ["", "--zstd", "--split-size 500K"] {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh"]);
        let script = format!(
            r#"mkdir -p out; mount -t tmpfs -o size=2m none out; "$0" "$@" {options}; echo $?; ls -A out"#
        );
        assert_eq!(in_shell(&sandbox, unshare, &script).says("No space left").stdout, "3\n");
    }
}

#[test]
fn a_closed_pipe_does_not_stop_a_conversion() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox.command(["convert", &testdata("llama3"), "--format", "tq1_0"]);
    let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert!(status.success());
    sandbox.run(["verify", "llama3-TQ1_0.gguf"]).exits(0);
}

#[test]
#[ignore = "needs strace"]
fn strace_a_file_is_synced_before_it_is_named_and_its_folder_after() {
    let sandbox = sandbox();
    let script = r#"strace -f -y -o trace -e trace=fsync,rename,renameat,renameat2 "$0" "$@""#;
    in_shell(&sandbox, Command::new("sh"), script).exits(0);
    let trace = fs::read_to_string(sandbox.path("trace")).unwrap();
    let step = |call: &str, name: &str| {
        trace.lines().position(|line| line.contains(call) && line.contains(name)).expect(&trace)
    };
    assert!(step("fsync", "/m-TQ1_0.gguf>") < step("rename", "m-BITCOS.gguf"));
    assert!(step("rename", "m-BITCOS.gguf") < step("fsync", "/out>"));
}
