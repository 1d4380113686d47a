//! `remove_live_staging` is for the end of a process, so its test has one to itself.

use std::fs;

use tritpack_packer::{StagedFolder, remove_live_staging, write_report};
use tritpack_ternary::Progress;

#[test]
fn a_process_that_exits_at_once_removes_its_unfinished_outputs_alone() {
    let (folder, progress) = (tempfile::tempdir().unwrap(), Progress::default());
    write_report(&folder.path().join("done.svg"), "svg", "chart", &progress).unwrap();
    fs::create_dir(folder.path().join(".others.partial")).unwrap();
    let staged = StagedFolder::new(&folder.path().join("model"), &progress).unwrap();
    fs::write(staged.path().join("config.json"), "{}").unwrap();
    std::mem::forget(staged);

    remove_live_staging();
    // A second failed allocation must not wait for the first.
    remove_live_staging();
    let names = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.collect();
    names.sort();
    assert_eq!(names, [".others.partial", "done.svg"]);
}
