//! The files that go with a model.

use anyhow::{Context, Result};

use super::drafting;
use crate::models::{DraftWeights, open_encoder};
use crate::settings::Settings;
use crate::weights::Weights;

/// They are open, so their names may change from now on.
#[derive(Clone)]
pub struct Companions {
    pub draft: Option<DraftWeights>,
    pub encoder: Option<Weights>,
}

impl Companions {
    /// Those at the paths in `settings`.
    pub fn open(weights: &Weights, settings: &Settings) -> Result<Companions> {
        let encoder = settings
            .mmproj
            .as_ref()
            .map(|path| open_encoder(path)?.with_context(|| format!("{}: it has no vision encoder", path.display())));
        Ok(Companions { draft: drafting::open(weights, settings)?, encoder: encoder.transpose()? })
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weights> {
        self.draft.iter().map(|draft| &draft.weights).chain(&self.encoder)
    }
}
