//! The `tritpack` command.

fn main() -> std::process::ExitCode {
    tritpack::cli::main(std::env::args_os().skip(1)).into()
}
