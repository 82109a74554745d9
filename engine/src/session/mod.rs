//! Runs requests on a model: one thread owns it, and takes jobs from a queue. Internal.
//!
//! On that thread `worker` loops: `scheduler` decides the work and knows no device, and `runner` runs it on the model.

mod block_manager;
mod checkpoints;
mod conversation_cache;
mod costs;
mod cuts;
mod disk;
mod drafts;
mod heuristics;
mod inbox;
mod job;
mod lookup;
mod page_table;
mod planner;
mod reloader;
mod runner;
mod sampler;
mod scheduler;
mod sequence;
mod status;
mod switches;
mod worker;

use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use strata_kernels::backend::{Description, Footprint, Limits, PrefillPath};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub use costs::{CostMeter, Timing};
pub use drafts::{BlockRecord, draft_vocabulary};
pub use heuristics::assumed_costs;
pub use job::{Event, Finish, Generation, Job, Logprobs, Progress, Scoring, Summary, Task, Token, Totals, log_softmax};
pub use planner::Planner;
pub use sampler::SamplingOptions;
pub use status::{CacheUsage, JobStatus, Residence, Status};
pub use switches::Switches;
pub use worker::Worker;

use crate::chat::Chat;
use crate::images::Reader;
use crate::load;
use crate::load::Model;
use crate::models::Facts;
use crate::settings::Settings;
use crate::weights::Weights;
use disk::{DiskCache, Folder};
use inbox::{Inbox, Message};
use job::Ticket;
use reloader::Reloader;
use status::SharedStatus;

/// The handle by which other threads use a loaded model. When it is dropped, the worker ends.
pub struct Engine {
    pub settings: Settings,
    pub chat: Chat,
    /// The sampling of a request that sets none: the user's defaults, and under them the model file's advice.
    pub sampling: SamplingOptions,
    /// With a vision encoder: what reads images' files, and the token that holds an image's place in a prompt.
    pub images: Option<(Arc<Reader>, u32)>,
    pub file: ModelFile,
    pub facts: Facts,
    pub device: Description,
    pub limits: Limits,
    pub footprint: Footprint,
    queue: mpsc::Sender<Message>,
    /// One permit for each job that may run or wait.
    permits: Arc<Semaphore>,
    permit_count: usize,
    status: Arc<SharedStatus>,
}

pub struct ModelFile {
    pub name: String,
    pub quantization: String,
    pub synthetic: bool,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull,
    Stopped,
}

impl Engine {
    /// Loads the model of `settings`. The caller's thread should go on to [`Worker::run`].
    /// At most `queue` jobs wait while the batch is full.
    pub fn load(settings: Settings, queue: usize) -> Result<(Engine, Worker)> {
        let weights = load::open_weights(&settings.model)?;
        let settings = load::with_encoder_found(&weights, load::with_draft_found(&weights, settings)?)?;
        Self::with_weights(&weights, settings, queue)
    }

    pub fn with_weights(weights: &Weights, mut settings: Settings, queue: usize) -> Result<(Engine, Worker)> {
        // A file that cannot chat is refused before anything large is allocated.
        let mut chat = Chat::with_defaults(weights, settings.defaults.for_chat()?)?;
        let sampling = SamplingOptions::advised(weights.metadata(), &settings.defaults)
            .with_context(|| weights.path().display().to_string())?;
        let (folder, status) = (Folder::open(&settings)?, Arc::<SharedStatus>::default());
        let mut companions = load::Companions::open(weights, &settings)?;
        let model = load_model(weights, &companions, &settings)?;
        let disk =
            folder.map(|folder| DiskCache::new(folder, weights, &model, &settings, status.clone())).transpose()?;
        // A later load must not decide otherwise, since the scheduler has been told of the draft block.
        (settings.mtp, settings.mtp_is_optional) = (settings.mtp.filter(|_| model.facts().has_draft_block), false);
        companions.draft.take_if(|_| settings.mtp.is_none());
        let reloader = Reloader::new(weights, companions, &model, &settings);
        settings.cache_mib = Some(model.cache_mib());
        chat.sees_images = model.vision().is_some();

        let (sender, receiver) = mpsc::channel();
        let engine = Engine {
            chat,
            sampling,
            images: model.vision().map(|vision| (Reader::new(vision.preprocessing), vision.pad_token)),
            file: ModelFile {
                name: weights.name().into(),
                quantization: weights.quantization(),
                synthetic: weights.is_synthetic(),
                bytes: weights.file_bytes(),
            },
            facts: model.facts().clone(),
            device: model.device().clone(),
            limits: *model.limits(),
            footprint: model.footprint(),
            queue: sender,
            permits: Arc::new(Semaphore::new(settings.batch + queue)),
            permit_count: settings.batch + queue,
            status,
            settings,
        };
        engine.log();
        let worker = Worker::new(model, Inbox::new(receiver), disk, reloader, &engine);
        Ok((engine, worker))
    }

    fn log(&self) {
        let Description { backend, name, kernels, compiler, .. } = &self.device;
        let compiler = compiler.as_ref().map(|compiler| format!(", {compiler}")).unwrap_or_default();
        tracing::info!("device: {backend}, {name}, {kernels} kernels{compiler}");
        let ModelFile { name, quantization, synthetic, .. } = &self.file;
        let origin = if *synthetic { ", synthetic weights" } else { "" };
        tracing::info!("model: {name}, {}, {quantization}{origin}", self.facts.architecture);
        if let Some(path) = &self.settings.mmproj {
            let (name, most) = (path.file_name().unwrap_or_default().display(), self.settings.image_max_tokens);
            tracing::info!("images: up to {most} tokens each, by the encoder of {name}");
        }
        let routes = job::describe(job::prefill_path(&self.settings, &self.facts, usize::MAX));
        match self.settings.switch_min_tokens {
            0 => tracing::info!("routes: {routes}"),
            least => tracing::info!("routes: {routes} for prompts of {least} tokens or more"),
        }
        tracing::info!("settings: {}", self.resolved_settings());
    }

    /// The settings in force, after the memory plan.
    pub fn resolved_settings(&self) -> serde_json::Value {
        let mut resolved = self.settings.resolved(&self.device, &self.limits);
        self.settings
            .defaults
            .resolved(self.chat.template_source())
            .into_iter()
            .for_each(|(name, value)| resolved[name] = value);
        resolved
    }

    /// The chunks and the prefill path of a prompt of this length, with nothing of it cached.
    pub fn layout(&self, prompt_tokens: usize, switches: Switches) -> (Vec<usize>, PrefillPath) {
        let settings = switches.over(&self.settings);
        let chunks = Planner::new(&settings, self.limits.chunk).chunks(prompt_tokens);
        (chunks, job::prefill_path(&settings, &self.facts, prompt_tokens))
    }

    /// How many jobs run, and how many wait.
    pub fn occupancy(&self) -> (usize, usize) {
        let running = self.status.lock().running.len();
        (running, (self.permit_count - self.permits.available_permits()).saturating_sub(running))
    }

    pub fn totals(&self) -> Totals {
        self.status.lock().totals
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Queues a job, whose prompt must be within the context and the vocabulary. Dropping the receiver cancels it.
    /// Its events are never waited for, so a slow reader holds up nobody.
    pub fn submit(&self, job: Job) -> Result<UnboundedReceiver<Event>, Refusal> {
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| Refusal::QueueFull)?;
        let (events, receiver) = unbounded_channel();
        self.queue.send(Message::Job(Ticket { job, events, permit, told_ahead: 0 })).map_err(|_| Refusal::Stopped)?;
        Ok(receiver)
    }

    /// Has the worker end after its present pass, once it has written the idle conversations to any disk cache.
    pub fn stop(&self) {
        let _ = self.queue.send(Message::Stop);
    }
}

fn load_model(weights: &Weights, companions: &load::Companions, settings: &Settings) -> Result<Model> {
    // Two checkpoints for each running conversation, and for one more.
    let checkpoints = 2 * (settings.batch + 1);
    Model::load_with(weights, companions, &*load::open_device(settings)?, settings, checkpoints)
}

#[cfg(test)]
mod reuse_tests;
#[cfg(test)]
mod tests;
