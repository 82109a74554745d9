//! Loads a model again that gave its memory back while it was idle.

use std::time::Duration;

use anyhow::Result;
use strata_kernels::network::Storage;

use crate::load::{Companions, Model};
use crate::settings::{BackendChoice, Gpus, Settings};
use crate::weights::Weights;

pub(super) struct Reloader {
    /// How long the model stays loaded without a job.
    pub patience: Duration,
    /// The files stay open, so it is the same model even if their names have since been given to another.
    pub weights: Weights,
    companions: Companions,
    pub settings: Settings,
}

impl Reloader {
    /// `None` if `settings` ask for no unloading. `model` was loaded with them.
    pub fn new(weights: &Weights, companions: Companions, model: &Model, settings: &Settings) -> Option<Self> {
        // Clients have been told the context, and a card that is busy for now must not mean the CPU from now on.
        let backend = match model.device().backend {
            "cuda" => BackendChoice::Cuda,
            "hip" => BackendChoice::Hip,
            "cpu" => BackendChoice::Cpu,
            _ => settings.backend,
        };
        let gpu = Gpus(model.device().cards.clone());
        (settings.idle_unload_seconds > 0).then(|| Self {
            patience: Duration::from_secs(settings.idle_unload_seconds.into()),
            weights: weights.clone(),
            companions,
            settings: Settings { backend, gpu, max_context: Some(model.limits().context), ..settings.clone() },
        })
    }

    /// Frees the model's memory. The system keeps the files' pages for as long as nothing else needs their RAM.
    pub fn unload(&self, model: Model) {
        drop(model);
        let files = self.companions.weights().chain([&self.weights]).flat_map(Weights::files);
        files.for_each(|(_, mapping)| mapping.release(0..mapping.bytes().len()));
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: the call takes the allocator's own locks, and touches only free memory, which glibc would keep.
        unsafe {
            libc::malloc_trim(0);
        }
        tracing::info!("unloaded the model after {} s without a request", self.patience.as_secs());
    }

    /// Plans the memory anew, since other programs may have taken some.
    pub fn load(&self) -> Result<Model> {
        tracing::info!("loading the model again");
        super::load_model(&self.weights, &self.companions, &self.settings)
    }
}
