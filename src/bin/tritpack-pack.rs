//! `tritpack pack` under its own name.

fn main() -> std::process::ExitCode {
    tritpack::cli::main(std::iter::once("pack".into()).chain(std::env::args_os().skip(1))).into()
}
