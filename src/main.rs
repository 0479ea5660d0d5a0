//! The `samebits` command.

fn main() -> std::process::ExitCode {
    samebits::cli::run(None, std::env::args_os().collect()).into()
}
