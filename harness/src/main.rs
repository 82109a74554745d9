use std::process::ExitCode;

fn main() -> ExitCode {
    strata_bench::cli::main()
}
