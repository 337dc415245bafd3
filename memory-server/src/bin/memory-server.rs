//! The `memory-server` command.

fn main() -> std::process::ExitCode {
    memory_server::command::main(std::env::args_os().collect())
}
