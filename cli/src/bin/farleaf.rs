//! The `farleaf` command.

fn main() -> std::process::ExitCode {
    farleaf_cli::main(std::env::args_os().collect())
}
