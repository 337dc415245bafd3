//! The `benchmark` command.

fn main() -> std::process::ExitCode {
    farleaf_bench::main()
}
