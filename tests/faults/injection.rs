//! Fails each call on the file system in turn, and kills the run at each, while an output is
//! published. A reader must then find the old files or the new ones, and a rerun after a kill
//! must tidy up.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Run, Sandbox, binary, testdata};

/// The calls that write, name or look at files. Reading a source is tested elsewhere.
const CALLS: &str = "/^(mkdir|rename|link|symlink|unlink|rmdir|readlink|open|statx|getdents|fsync|\
                     ftruncate|flock|pwrite|write$)";

/// The content of each file in the folder `out` by its path, as a reader finds it.
type Files = BTreeMap<String, Vec<u8>>;

/// With `strictly`, a hidden name or a link counts as a file too.
fn files(folder: &Path, strictly: bool) -> Files {
    let mut found = Files::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        let (name, path) = (entry.file_name().into_string().unwrap(), entry.path());
        if name.starts_with('.') || (strictly && path.is_symlink()) {
            found.extend(strictly.then_some((name, Vec::new())));
        } else if path.is_dir() {
            let inner = files(&path, strictly).into_iter();
            found.extend(inner.map(|(inner, content)| (format!("{name}/{inner}"), content)));
        } else if path.exists() {
            found.insert(name, fs::read(path).unwrap());
        }
    }
    found
}

struct Scene {
    sandbox: Sandbox,
    command: Vec<String>,
    old: Files,
}

impl Scene {
    /// `command` is to write the model `qwen2` to `out`, where `earlier` has written `catq`.
    fn new(earlier: Option<&str>, command: &str) -> Self {
        let words = |command: &str, model| -> Vec<String> {
            let words = command.split(' ').chain(["--threads=1"]).map(str::to_owned);
            words.chain([testdata(model)]).collect()
        };
        let sandbox = Sandbox::new();
        if let Some(earlier) = earlier {
            fs::create_dir(sandbox.path("out")).unwrap();
            sandbox.run(words(earlier, "catq")).exits(0);
        }
        let old = files(&sandbox.path("out"), true);
        Self { sandbox, command: words(command, "qwen2"), old }
    }

    fn files(&self, strictly: bool) -> Files {
        files(&self.sandbox.path("out"), strictly)
    }

    /// Runs the command over the old files, under strace with these `options`.
    fn run(&self, options: &[&str]) -> Run {
        _ = fs::remove_dir_all(self.sandbox.path("out"));
        for (name, content) in &self.old {
            let path = self.sandbox.path("out").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let mut strace = Command::new("strace");
        strace.args(["-f", "-o", "trace", "-e", &format!("trace={CALLS}")]).args(options);
        strace.arg(binary()).args(&self.command).current_dir(self.sandbox.path(""));
        strace.output().unwrap().into()
    }

    /// Each call of the last run from the first sync on, with its number. strace counts a kind of
    /// call for each thread, so one that another thread makes earlier under that number is left out.
    fn calls(&self) -> Vec<(String, usize)> {
        let trace = fs::read_to_string(self.sandbox.path("trace")).unwrap();
        let mut counts = HashMap::new();
        let (mut calls, mut seen, mut has_begun) = (Vec::new(), Vec::new(), false);
        for line in trace.lines() {
            let (thread, rest) = line.split_once(' ').unwrap();
            let Some((name, _)) = rest.trim().split_once('(') else { continue };
            if name.starts_with('<') {
                continue;
            }
            let count = counts.entry((thread, name)).or_insert(0);
            *count += 1;
            has_begun |= name == "fsync";
            let call = (name.to_owned(), *count);
            let is_message = ["write(1,", "write(2,"].iter().any(|call| rest.contains(call));
            if has_begun && !is_message && !seen.contains(&call) {
                calls.push(call.clone());
            }
            seen.push(call);
        }
        calls
    }

    /// Where there is no old model, the files without `entry_point` are none either.
    fn check(&self, entry_point: &str, options: &[&str]) {
        self.run(options).exits(0);
        let (new, calls) = (self.files(true), self.calls());
        assert!(new != self.old && calls.iter().any(|(name, _)| name.starts_with("rename")));
        let has_links = options.is_empty();
        for (name, count) in calls {
            // A kill before a call that changes nothing is as one before the next that does.
            let changes = !["statx", "getdents", "readlink", "fsync", "open"]
                .iter()
                .any(|start| name.starts_with(start));
            let kill = (has_links && changes).then_some("signal=KILL");
            let failure = (has_links || changes).then_some("error=EIO");
            for fault in failure.into_iter().chain(kill) {
                let injection = format!("inject={name}:{fault}:when={count}");
                let run = self.run(&[&["-e", &injection], options].concat());
                let found = self.files(false);
                let is_old = found == self.old
                    || (self.old.is_empty()
                        && run.code.is_none()
                        && !found.contains_key(entry_point));
                let is_allowed = match run.code {
                    Some(0) => found == new,
                    None | Some(2 | 3) => is_old || found == new,
                    _ => false,
                };
                assert!(is_allowed, "{injection}: {:?}\n{run:?}", found.keys());
                if run.code.is_none() {
                    self.sandbox.run(&self.command).exits(0);
                    assert!(self.files(true) == new, "{injection}");
                    assert!(!self.sandbox.path(".out.partial").exists(), "{injection}");
                }
            }
        }
    }
}

#[test]
#[ignore = "needs strace"]
fn strace_a_split_is_old_or_new_whatever_call_fails() {
    let split = "convert -o out/m.gguf --split-size 100K";
    Scene::new(Some("convert -o out/m.gguf --zstd"), &format!("{split} --force")).check("", &[]);
}

#[test]
#[ignore = "needs strace"]
fn strace_a_file_and_its_modelfile_are_old_or_new_whatever_call_fails() {
    let command = "convert -o out/m.gguf --for ollama --force";
    Scene::new(None, command).check("m.gguf", &[]);
    let scene = Scene::new(Some(command), command);
    scene.check("", &[]);
    // As on a file system without links.
    scene.check("", &["-e", "inject=/^symlink:error=EPERM"]);
}

#[test]
#[ignore = "needs strace"]
fn strace_an_export_is_old_or_new_whatever_call_fails() {
    Scene::new(None, "export -o out").check("config.json", &[]);
    let mut scene = Scene::new(Some("export -o out"), "export -o out --force");
    scene.old.insert("additional_chat_templates/tools.jinja".into(), b"{{ 1 }}".into());
    scene.old.insert("README.md".into(), b"---\nlicense: mit\n---\n".into());
    scene.old.insert("notes.txt".into(), b"mine".into());
    scene.check("", &[]);
}

#[test]
#[ignore = "needs strace"]
fn strace_a_report_is_old_or_new_whatever_call_fails() {
    let command = "inspect --html out/report.html";
    Scene::new(Some(command), command).check("", &[]);
}
