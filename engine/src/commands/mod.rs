//! The `strata` command line: one file for each subcommand.

mod bench;
mod bench_images;
mod convert;
mod doctor;
mod fetch;
mod kernel;
mod line;
mod models;
mod profile;
mod run;
mod score;
mod serve;
mod synth;
mod workload;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::log;

/// Runs mixture-of-experts language models on GPUs or on the CPU.
#[derive(Parser)]
#[command(name = "strata", bin_name = "strata", version = crate::VERSION, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over an OpenAI-compatible API
    Serve(serve::Arguments),
    /// Measure raw prompt and decode speed on random tokens
    Bench(bench::Arguments),
    /// Show where the time of a prompt and of decode goes, by stage and by kernel
    Profile(profile::Arguments),
    /// Download and convert a model ahead of its first use, and print where it lies
    Fetch(fetch::Arguments),
    /// List the models in the cache
    Models(models::ListArguments),
    /// Delete a model from the cache
    Remove(models::RemoveArguments),
    /// Write a model as one GGUF file, in another type or with fewer layers
    Convert(convert::Arguments),
    /// Write a GGUF file with random weights in a real model's shape
    Synth(synth::Arguments),
    /// Check the device's kernels against the reference, and time its raw products
    Doctor(doctor::Arguments),
    /// Internal: teacher-forced perplexity, and KL divergence from an oracle
    #[command(hide = true)]
    Score(score::Arguments),
    /// Answer one prompt, or chat, in the terminal
    Run(run::Arguments),
}

/// Internal: runs the `strata` command. The first argument is the program's name.
///
/// It starts its own async runtime and logger, so call it from a plain `main`.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let program = Cli::command().mut_subcommands(line::prepared);
    let words = line::completed(&program, arguments.into_iter().collect());
    let words = words.unwrap_or_else(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit());
    let cli = Cli::from_arg_matches(&program.get_matches_from(words)).unwrap_or_else(|error| error.exit());
    let _log = log::start();
    let outcome = match cli.command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Profile(arguments) => profile::run(arguments),
        Command::Fetch(arguments) => fetch::run(arguments),
        Command::Models(arguments) => models::list(arguments),
        Command::Remove(arguments) => models::remove(arguments),
        Command::Convert(arguments) => convert::run(arguments),
        Command::Synth(arguments) => synth::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Score(arguments) => score::run(arguments),
        Command::Run(arguments) => run::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::print(format_args!("error: {error:#}\n"));
            ExitCode::FAILURE
        }
    }
}
