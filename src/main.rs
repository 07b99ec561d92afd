//! The `pitcher` binary.

fn main() -> std::process::ExitCode {
    pitcher::cli::main()
}
