//! `strata synth`.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::DecimalBytes;

use crate::synth::Synthesis;
use crate::weights::gguf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The GGUF file to write
    #[arg(long, short, visible_alias = "out", value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    synthesis: Synthesis,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let bytes = arguments.synthesis.write(&arguments.output)?;
    println!("wrote {} ({}, random weights)", arguments.output.display(), DecimalBytes(bytes));
    if arguments.synthesis.mmproj {
        println!("wrote its vision encoder to {}", gguf::encoder_beside(&arguments.output).display());
    }
    Ok(())
}
