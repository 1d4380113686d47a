//! `tritpack convert` under its own name.

fn main() -> std::process::ExitCode {
    tritpack::cli::main(std::iter::once("convert".into()).chain(std::env::args_os().skip(1))).into()
}
