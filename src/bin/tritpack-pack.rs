//! `tritpack pack` under its own name.

#[global_allocator]
static ALLOCATOR: tritpack::cli::Allocator = tritpack::cli::ALLOCATOR;

fn main() -> std::process::ExitCode {
    tritpack::cli::main(std::iter::once("pack".into()).chain(std::env::args_os().skip(1))).into()
}
