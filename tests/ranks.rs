//! Several ranks under Open MPI: the same bits as one process, and no hang when one goes wrong.

mod launchers;
mod serving;
mod sources;

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::{MODELS, Run, Sandbox, binary, expected, read_logits, signal, testdata};

/// `mpirun` on this machine alone, with a limit that turns a hang into a failure.
fn mpirun(sandbox: &Sandbox, transport: &str, interface: &str) -> Command {
    let options = "--allow-run-as-root --oversubscribe --bind-to none --timeout 120 \
        --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl";
    let mut command = Command::new("mpirun");
    command.args(options.split_whitespace()).arg(format!("self,{transport}"));
    command.args(["--mca", "btl_tcp_if_include", interface, "--mca", "oob_tcp_if_include", "lo"]);
    command.current_dir(sandbox.path(""));
    command
}

/// Starts so many ranks with each list of arguments.
pub(crate) fn launch(sandbox: &Sandbox, groups: &[(usize, &[&str])]) -> Run {
    let mut command = mpirun(sandbox, "vader", "lo");
    for (index, (count, arguments)) in groups.iter().enumerate() {
        command
            .args((index > 0).then_some(":"))
            .args(["-n", &count.to_string()])
            .arg(binary())
            .args(*arguments);
    }
    command.output().unwrap().into()
}

fn launch_split(sandbox: &Sandbox, count: usize, split: &str, arguments: &[&str]) -> Run {
    launch(sandbox, &[(count, &[arguments, &["--split", split]].concat())])
}

/// Generates from `file`, and saves the prompt's logits.
fn run_arguments(file: &str) -> Vec<String> {
    let prompt = expected("bitnet")["prompt"].as_str().unwrap().to_owned();
    ["run", file, "-p", &prompt, "-n", "12", "--save-logits", "logits.npy", "--json"]
        .map(String::from)
        .into()
}

const SPLITS: [&str; 2] = ["rows", "layers"];

/// The one JSON object that a successful run printed, which must name `split`, without that key.
fn report(run: Run, split: Option<&str>) -> serde_json::Value {
    let mut report = run.exits(0).json();
    let named = report.as_object_mut().unwrap().remove("split");
    assert_eq!(named.as_ref().and_then(|name| name.as_str()), split);
    report
}

/// That, and the run's logits.
fn results(sandbox: &Sandbox, run: Run, split: Option<&str>) -> (serde_json::Value, Vec<Vec<f32>>) {
    let results = (report(run, split), read_logits(sandbox.path("logits.npy")));
    fs::remove_file(sandbox.path("logits.npy")).unwrap();
    results
}

fn assert_same_on(sandbox: &Sandbox, file: &str, jobs: &[(&str, usize)]) {
    let arguments = run_arguments(file);
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let alone = results(sandbox, sandbox.run(&arguments), None);
    for &(split, count) in jobs {
        let run = launch_split(sandbox, count, split, &arguments);
        assert!(results(sandbox, run, Some(split)) == alone, "{file} by {split} on {count} ranks");
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_logits_are_bit_identical_in_both_splits() {
    let sandbox = Sandbox::new();
    // Two layers and a head are five blocks, so five ranks cut at every place, and a sixth has none.
    let counts = [(3, 6), (4, 2), (3, 3), (2, 6), (4, 4)].into_iter().cycle();
    for ((model, _), (rows, layers)) in MODELS.iter().zip(counts) {
        let jobs = [("rows", rows), ("layers", layers)];
        assert_same_on(&sandbox, &sandbox.convert(model, "bitcos"), &jobs);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_read_checkpoints_and_split_and_compressed_files() {
    let sandbox = Sandbox::new();
    let source = testdata("llama3");
    let convert = |more: &[&str]| {
        let report = sandbox.json([&["convert", &source], more].concat());
        report["outputs"][0]["path"].as_str().unwrap().to_owned()
    };
    let split = convert(&["--format", "tq1_0", "--split-size", "600K"]);
    for file in [
        split,
        convert(&["--format", "iq1_bn", "--zstd"]),
        source.clone(),
        testdata("bitnet-master"),
    ] {
        assert_same_on(&sandbox, &file, &[("rows", 3), ("layers", 2)]);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_verify_perplexity_sampling_and_bench_work_with_one_voice() {
    let sandbox = Sandbox::new();
    let source = testdata("catq-moe");
    let file = sandbox.convert("catq-moe", "q2_0");
    fs::write(sandbox.path("text"), "And the king said unto the people. ".repeat(9)).unwrap();
    let commands: [&[&str]; 3] = [
        &["verify", &file, "--against", &source, "--json"],
        &["perplexity", &file, "--text", "text", "--context", "24", "--json"],
        &["run", &file, "-p", "And", "--temperature", "1", "--seed", "3", "--json"],
    ];
    for command in commands {
        let alone = report(sandbox.run(command), None);
        for split in SPLITS {
            assert_eq!(report(launch_split(&sandbox, 3, split, command), Some(split)), alone);
        }
    }
    launch(&sandbox, &[(2, &["run", &file, "-p", "And"])]).exits(0).says("split: by ");

    let bench = ["bench", "decode", &file, "--streams", "3", "-n", "8", "--json"];
    let alone = sandbox.run(bench).exits(0).json();
    let [rows, layers] = SPLITS.map(|own| launch_split(&sandbox, 2, own, &bench).exits(0).json());
    assert_eq!([&rows["checksum"], &layers["checksum"]], [&alone["checksum"]; 2]);
    // Attention and the mixture exchange twice each in two layers, and the head once.
    assert_eq!(rows["ranks"][1]["exchanges_per_token"], 9.0);
    // Each of two groups of streams passes its residuals on.
    assert_eq!(layers["ranks"][1]["exchanges_per_token"], 2.0);
    for key in ["weight_bytes", "cache_bytes"] {
        let bytes = |report: &serde_json::Value, rank: usize| report["ranks"][rank][key].as_u64();
        assert_eq!(bytes(&layers, 0).zip(bytes(&layers, 1)).map(|(a, b)| a + b), bytes(&alone, 0));
    }

    let mut bytes = fs::read(sandbox.path(&file)).unwrap();
    *bytes.iter_mut().nth_back(100).unwrap() ^= 1;
    fs::write(sandbox.path(&file), bytes).unwrap();
    launch(&sandbox, &[(3, commands[0])]).exits(1).says("has digest");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_each_step_of_a_divided_engine_matches_the_reference() {
    let sandbox = Sandbox::new();
    for (model, split) in [("mistral", "rows"), ("qwen2", "rows"), ("bonsai2", "layers")] {
        let file = sandbox.convert(model, "bitcos");
        let verify = ["verify", &file, "--against", &testdata(model), "--strict"];
        launch_split(&sandbox, 3, split, &verify).exits(0).says("steps match the reference");
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_a_step_that_leaves_its_bound_names_its_rank() {
    let sandbox = Sandbox::new();
    sandbox.copy("qwen2", "right");
    sandbox.copy("qwen2", "wrong");
    // Only the rank that computes this matrix has its later rows in another order.
    sandbox.edit_tensor("wrong", "model.layers.1.mlp.down_proj.weight", |bytes| {
        let quarter = bytes.len() / 4;
        bytes[quarter..].rotate_left(quarter);
    });
    let [right, wrong] =
        ["right", "wrong"].map(|own| ["bench", "decode", own, "--verify", "--split", "layers"]);
    let run = launch(&sandbox, &[(3, &right), (1, &wrong), (1, &right)]);
    run.exits(3).says("layer 1, ").says("(on rank 3)");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_a_rank_with_another_file_or_option_ends_the_job_and_is_named() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bitnet", "tq1_0");
    let other = sandbox.convert("llama3", "tq1_0");
    let mut bytes = fs::read(sandbox.path(&file)).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(sandbox.path("damaged.gguf"), bytes).unwrap();
    let cases: [(&[&str], &str); 7] = [
        (&["verify", "missing.gguf"], "rank 2: cannot"),
        (&["verify", &other], "rank 2 differs from rank 0 in its model digest"),
        (&["verify", &file, "--max-kl", "1"], "rank 2 differs from rank 0 in its options"),
        (&["verify", &file, "--split", "rows"], "rank 2 differs from rank 0 in its options"),
        (&["verify", &file, "--kernel", "scalar"], "rank 2 differs from rank 0 in its arithmetic"),
        (
            &["verify", &file, "--against", &testdata("bitnet")],
            "rank 2 differs from rank 0 in its source",
        ),
        (&["run", &file, "-p", "a"], "rank 2 differs from rank 0 in its command"),
    ];
    for (odd, cause) in cases {
        let run = launch(&sandbox, &[(2, &["verify", &file]), (1, odd)]).exits(2).says(cause);
        assert!(!run.stdout.contains("passed"), "{run:?}");
    }
    launch(&sandbox, &[(2, &["verify", &file]), (1, &["verify", "damaged.gguf"])])
        .exits(1)
        .says("(on rank 2)");
}

#[test]
#[cfg(unix)]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_a_killed_rank_ends_the_job_without_a_result() {
    let sandbox = Sandbox::new();
    let source = testdata("bitnet");
    fs::write(sandbox.path("text"), "And the king said unto the people. ".repeat(100_000)).unwrap();
    let mut command = mpirun(&sandbox, "vader", "lo");
    command.args(["-n", "2", "sh", "-c", r#"echo $$ > pid$OMPI_COMM_WORLD_RANK; exec "$@""#, "sh"]);
    command.arg(binary()).args(["perplexity", &source, "--text", "text"]);
    let job = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = loop {
        std::thread::sleep(Duration::from_secs(1));
        if let Ok(pid) = fs::read_to_string(sandbox.path("pid1")) {
            break pid;
        }
    };
    signal("KILL", pid.trim().parse().unwrap());
    let run = Run::from(job.wait_with_output().unwrap()).exits(137).says("rank 1");
    assert!(!run.stdout.contains("perplexity"));
}

#[test]
#[ignore = "needs Open MPI, --features mpi, and the right to make network namespaces"]
fn namespaces_hold_ranks_that_talk_over_tcp() {
    // The job gets a network of its own with a bridge in it, and each rank another, on that bridge.
    const JOB: &str = r#"ip link set lo up && ip link add hub type bridge &&
        ip address add 10.9.0.254/24 dev hub && ip link set hub up && exec "$@""#;
    const RANK: &str = r#"n=$((OMPI_COMM_WORLD_RANK + 1)); export n; exec unshare --net sh -c '
        ip link add wire type veth peer name port$n netns $PPID &&
        nsenter --net=/proc/$PPID/ns/net ip link set port$n master hub up &&
        ip address add 10.9.0.$n/24 dev wire && ip link set wire up && ip link set lo up && exec "$@"' sh "$@""#;
    let sandbox = Sandbox::new();
    let arguments = run_arguments(&sandbox.convert("catq-moe", "bitcos"));
    let mut command = Command::new("unshare");
    command
        .args(["--net", "sh", "-c", JOB, "sh", "mpirun"])
        .args(mpirun(&sandbox, "tcp", "wire").get_args());
    command.args(["-n", "3", "sh", "-c", RANK, "sh"]).arg(binary()).args(&arguments);
    command.args(["--split", "layers"]);
    // Ranks reach the launcher over the bridge too.
    command
        .env("PMIX_MCA_ptl_tcp_remote_connections", "1")
        .env("PMIX_MCA_ptl_tcp_if_include", "hub");
    command
        .env("PMIX_MCA_ptl_base_remote_connections", "1")
        .env("PMIX_MCA_ptl_base_if_include", "hub");
    let run = command.current_dir(sandbox.path("")).output().unwrap().into();
    let apart = results(&sandbox, run, Some("layers"));
    assert!(apart == results(&sandbox, sandbox.run(&arguments), None));
}

#[test]
fn a_launcher_that_this_build_cannot_join_starts_no_copies() {
    let sandbox = Sandbox::new();
    let source = testdata("bitnet");
    let under_mpich = |arguments: &[&str]| {
        let mut command = sandbox.command(arguments);
        command.env("PMI_SIZE", "2").env("PMI_RANK", "0").env("OMPI_MCA_btl", "self");
        Run::from(command.env("OMPI_MCA_ess_singleton_isolated", "1").output().unwrap())
    };
    let cause = if cfg!(feature = "mpi") { "but MPI found 1" } else { "built without MPI" };
    assert_eq!(
        under_mpich(&["run", &source, "-p", "And"]).refuses(cause).says("rank 0").stdout,
        ""
    );
    under_mpich(&["convert", &source]).refuses(cause);
    under_mpich(&["export", &source, "-o", "out"]).refuses("run this command once");
}
