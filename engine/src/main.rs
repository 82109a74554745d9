use std::process::ExitCode;

fn main() -> ExitCode {
    strata_engine::main(std::env::args_os())
}
