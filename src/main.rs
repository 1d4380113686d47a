//! The `tritpack` command.

#[global_allocator]
static ALLOCATOR: tritpack::cli::Allocator = tritpack::cli::ALLOCATOR;

fn main() -> std::process::ExitCode {
    tritpack::cli::main(std::env::args_os().skip(1)).into()
}
