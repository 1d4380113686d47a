//! The HTML report in a real browser.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::models::{write_experts, write_hostile};
use crate::support::{MODELS, Run, Sandbox, testdata, tool};

/// Clicks as a reader would, and leaves what it saw as the document's only content.
const READER: &str = r#"<script>
addEventListener("load", () => {
  const table = [...document.querySelectorAll("table.tensors")].at(-1);
  const headers = [...table.tHead.rows[0].cells];
  const column = headers.findIndex((header) => header.textContent === "0");
  const click = () => {
    headers[column].querySelector("button").click();
    const cells = [...table.tBodies[0].rows].map((row) => row.cells[column].dataset.n);
    return cells.filter((cell) => cell !== undefined).map(Number);
  };
  document.documentElement.textContent = "SEEN" + JSON.stringify({
    ascending: click(),
    descending: click(),
    requests: performance.getEntriesByType("resource").length,
    visible: table.offsetHeight > 0 || !table.closest("details").open,
    images: document.images.length,
    charts: document.querySelectorAll("svg").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  }) + "SEEN";
});
</script>"#;

/// Opens `page` with [`READER`] added, and returns what that saw and the console's messages.
fn read(sandbox: &Sandbox, page: &str) -> (Value, Vec<String>) {
    let path = sandbox.path("read.html");
    fs::write(&path, page.replace("</body>", &format!("{READER}</body>"))).unwrap();
    let mut chromium = Command::new(tool("TRITPACK_CHROMIUM"));
    chromium
        .args(["--headless", "--disable-gpu", "--disable-background-networking"])
        .args(["--disable-component-update", "--disable-sync", "--no-first-run"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"])
        .args(["--window-size=500,900", "--dump-dom"])
        .arg(format!("--user-data-dir={}", sandbox.path("profile").display()))
        .args(is_root(sandbox).then_some("--no-sandbox"))
        .arg(path);
    let run = Run::from(chromium.output().unwrap()).exits(0);
    let seen = serde_json::from_str(run.stdout.split("SEEN").nth(1).unwrap_or_default());
    let console = run.stderr.lines().filter(|line| line.contains(":CONSOLE")).map(String::from);
    (
        seen.unwrap_or_else(|_| panic!("the reader did not finish: {}", run.stderr)),
        console.collect(),
    )
}

/// Chromium's sandbox does not start for root.
fn is_root(_sandbox: &Sandbox) -> bool {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::uid(&fs::metadata(_sandbox.path("")).unwrap()) == 0;
    #[cfg(not(unix))]
    false
}

fn report(sandbox: &Sandbox, sources: &[&str]) -> (Value, String) {
    let report = sandbox.json([&["inspect", "--html", "report.html"], sources].concat());
    (report, fs::read_to_string(sandbox.path("report.html")).unwrap())
}

#[test]
#[ignore = "needs Chromium, in TRITPACK_CHROMIUM"]
fn chromium_shows_and_sorts_each_report_with_no_error_and_no_request() {
    let sandbox = Sandbox::new();
    let ten: Vec<String> =
        MODELS[MODELS.len() - 10..].iter().map(|(model, _)| testdata(model)).collect();
    let ten: Vec<&str> = ten.iter().map(String::as_str).collect();
    for sources in [&ten[..1], &ten, &[write_experts(&sandbox)], &[write_hostile(&sandbox)]] {
        let (report, page) = report(&sandbox, sources);
        let (seen, console) = read(&sandbox, &page);
        assert_eq!(console, [""; 0], "{sources:?}");
        assert_eq!([&seen["requests"], &seen["images"]], [0, 0], "{sources:?}");
        assert_eq!([&seen["visible"], &seen["overflows"]], [true, false], "{sources:?}");
        assert!(seen["charts"].as_u64().unwrap() >= 3, "{sources:?}");

        // A long table shows its first 40 rows, but sorts them all.
        let tensors = report["models"][sources.len() - 1]["tensors"].as_array().unwrap();
        let mut zeros: Vec<f64> =
            tensors.iter().filter_map(|t| t["zero_density"].as_f64()).collect();
        zeros.sort_by(f64::total_cmp);
        for order in ["ascending", "descending"] {
            let shown: Vec<f64> = serde_json::from_value(seen[order].clone()).unwrap();
            assert_eq!(shown, zeros[..zeros.len().min(40)], "{sources:?}");
            zeros.reverse();
        }
    }
}

#[test]
#[ignore = "needs Chromium, in TRITPACK_CHROMIUM"]
fn chromium_would_show_an_error_or_a_request_if_the_page_made_one() {
    let sandbox = Sandbox::new();
    let (_, page) = report(&sandbox, &[&testdata("trilm")]);
    let faults = "<script>missing()</script><img src=other.png></body>";
    let (seen, console) = read(&sandbox, &page.replace("</body>", faults));
    assert_eq!(seen["images"], json!(1));
    for sign in ["missing is not defined", "other.png"] {
        assert!(console.iter().any(|line| line.contains(sign)), "{console:?}");
    }
}
