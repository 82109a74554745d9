//! `strata serve`.

use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    anyhow::bail!("this build has no server for {}", arguments.settings.model)
}
