//! A network that is loaded on a device, with what stays on the host.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use strata_kernels::backend::{
    Backend, Checkpoint, Chunk, Description, Device, Fill, Footprint, Limits, Part, Picked, Pipeline, Row, Sampling,
    Saved, Traffic,
};
use strata_kernels::cpu;
use strata_kernels::network::{Buffer, TokenGrid};

use super::budget::MemoryBudget;
use super::companions::Companions;
use super::device::open_further;
use super::plan::Plan;
use super::quirks::capped_prefill;
use super::ram::check_copies_fit;
use super::sight::{Encoded, Sight, padded};
use super::split::{self, Slice, WORKING_VRAM, plan_slices};
use super::{drafting, report};
use crate::images::PlacedImage;
use crate::models::{Blueprint, Facts, History, NgramTable, Vision};
use crate::profile::Recording;
use crate::settings::Settings;
use crate::weights::{Watch, Weights};

/// The error of a row of logits that holds a NaN or an infinity. Other sequences may still be sound.
#[derive(Debug, thiserror::Error)]
#[error("the model's logits are not finite: its file is damaged, or a kernel is wrong, which `strata doctor` checks")]
pub struct NotFinite;

/// The tokens of rows that must all give one.
pub fn tokens_of(picks: &[Picked]) -> Result<Vec<u32>, NotFinite> {
    picks.iter().map(|pick| pick.ok_or(NotFinite)).collect()
}

/// A [`Backend`] together with what stays on the host. Its methods mean what the back end's do.
pub struct Model {
    backend: Box<dyn Backend>,
    logits: Buffer,
    ngram_table: Option<NgramTable>,
    /// The last tokens of each state slot, which the n-gram table needs.
    histories: Vec<History>,
    /// With a vision encoder.
    sight: Option<Sight>,
    facts: Facts,
    /// Of several cards, this has all the names and numbers, and otherwise the first.
    device: Description,
    /// Each device, with the count of the operations that it runs.
    cards: Vec<(Description, usize)>,
    plan: Plan,
    /// Asked after each step, so that no result comes from a file that has changed.
    watch: Watch,
    /// While a profile is being taken, what it has so far.
    recording: Option<Recording>,
}

impl Model {
    /// Loads with the largest limits that `settings` ask for and that fit. `checkpoints` is a wish. Further cards are
    /// opened beside `device` as `settings` say.
    pub fn load(weights: &Weights, device: &dyn Device, settings: &Settings, checkpoints: usize) -> Result<Model> {
        Model::load_with(weights, &Companions::open(weights, settings)?, device, settings, checkpoints)
    }

    /// [`Model::load`], with the files that `settings` name open already.
    pub fn load_with(
        weights: &Weights,
        Companions { draft, encoder }: &Companions,
        device: &dyn Device,
        settings: &Settings,
        checkpoints: usize,
    ) -> Result<Model> {
        check_copies_fit(weights)?;
        let mut settings = Settings { run_ahead: Some(settings.runs_ahead(device.description())), ..settings.clone() };
        if let Description { architecture: Some(architecture), compiler: Some(compiler), .. } = device.description()
            && let Some((prefill, warning)) =
                capped_prefill(settings.prefill, architecture, std::env::consts::OS, compiler)
        {
            tracing::warn!("{warning}");
            settings.prefill = prefill;
        }
        let budget = MemoryBudget::of(device.description(), &settings)?;
        let (mut blueprint, mut watch) = drafting::blueprint(weights, draft.as_ref(), &settings, budget.bytes())?;
        if let Some(mmproj) = encoder {
            let vision = mmproj.watch().vouch_for(Vision::new(weights, mmproj, settings.image_max_tokens))?;
            (blueprint, watch) = (blueprint.seeing(vision), watch.and(mmproj.watch()));
        }
        let lacking_bytes = (blueprint.network.matrix_bytes() + WORKING_VRAM).saturating_sub(budget.bytes());
        let further = open_further(device.description(), lacking_bytes, &settings)?;
        let devices: Vec<&dyn Device> = [device].into_iter().chain(further.iter().map(|device| &**device)).collect();
        let loaded = Model::on_devices(blueprint, &devices, &settings, checkpoints, watch.clone());
        watch.vouch_for(loaded.with_context(|| weights.path().display().to_string()))
    }

    /// [`Model::load`], with the layers split over exactly these devices.
    pub fn on_devices(
        blueprint: Blueprint,
        devices: &[&dyn Device],
        settings: &Settings,
        checkpoints: usize,
        watch: Watch,
    ) -> Result<Model> {
        let slices = plan_slices(&blueprint, devices, settings, checkpoints)?;
        // Before the load, which may take minutes or fail.
        report::lines(&slices, &blueprint.facts).iter().for_each(|line| tracing::info!("{line}"));
        Model::place(blueprint, slices, watch)
    }

    /// Loads with exactly these limits.
    pub fn with_limits(weights: &Weights, device: &dyn Device, limits: Limits) -> Result<Model> {
        Model::of_blueprint(Blueprint::new(weights)?, weights, device, limits)
    }

    /// [`Model::with_limits`], for a caller that has changed the network.
    pub fn of_blueprint(blueprint: Blueprint, weights: &Weights, device: &dyn Device, limits: Limits) -> Result<Model> {
        let footprint = device.footprint(&blueprint.network, &limits)?;
        let plan = Plan { limits, footprint, cache_mib: 0, budget: None, notes: Vec::new() };
        let slice = Slice { device, network: blueprint.network.clone(), plan };
        Model::place(blueprint, vec![slice], weights.watch())
    }

    fn place(blueprint: Blueprint, slices: Vec<Slice>, watch: Watch) -> Result<Model> {
        let (Blueprint { network, ngram_table, facts, vision }, plan) = (blueprint, split::joined(&slices));
        let cards: Vec<_> =
            slices.iter().map(|slice| (slice.device.description().clone(), slice.network.body.len())).collect();
        let load = |Slice { device, network, plan }| Ok((network.clone(), device.load(network, plan.limits)?));
        let mut loaded = slices.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let backend = if loaded.len() == 1 {
            loaded.remove(0).1
        } else {
            Box::new(Pipeline::new(&network, loaded, &plan.limits)?)
        };
        let device = Description {
            name: Vec::from_iter(cards.iter().map(|(card, _)| &*card.name)).join(" + "),
            cards: cards.iter().flat_map(|(card, _)| card.cards.clone()).collect(),
            ..cards[0].0.clone()
        };
        // This thread goes on to serve the card and the CPU's workers.
        cpu::prefer_fast_cores(1);
        Ok(Model {
            logits: network.logits,
            backend,
            ngram_table,
            histories: vec![History::default(); plan.limits.sequences + plan.limits.checkpoints],
            sight: vision.map(|vision| Sight::new(vision, plan.limits.sequences)),
            facts,
            device,
            cards,
            plan,
            watch,
            recording: None,
        })
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn limits(&self) -> &Limits {
        &self.plan.limits
    }

    pub fn device(&self) -> &Description {
        &self.device
    }

    /// Each device, with the count of the operations that it runs.
    pub fn slices(&self) -> &[(Description, usize)] {
        &self.cards
    }

    pub fn footprint(&self) -> Footprint {
        self.plan.footprint
    }

    /// See [`Plan::cache_mib`].
    pub fn cache_mib(&self) -> usize {
        self.plan.cache_mib
    }

    pub fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        Ok(self.backend.map_pages(sequence, pages)?)
    }

    /// Gives sequence 0 every page, for a caller that runs no other.
    pub fn map_all_pages(&mut self) -> Result<()> {
        let pages = self.limits().context.div_ceil(strata_kernels::backend::PAGE_TOKENS);
        self.map_pages(0, &(0..pages as u32).collect::<Vec<_>>())
    }

    pub fn vision(&self) -> Option<&Vision> {
        self.sight.as_ref().map(|sight| &sight.vision)
    }

    /// A sequence keeps its images until the next call. Each is encoded when a chunk first reads it.
    pub fn place_images(&mut self, sequence: usize, images: Vec<PlacedImage>) -> Result<()> {
        ensure!(images.is_empty() || self.sight.is_some(), "the model has no vision encoder");
        let Some(sight) = &mut self.sight else { return Ok(()) };
        self.backend.place_images(sequence, &Vec::from_iter(images.iter().map(|image| image.span)))?;
        sight.placed[sequence] = images;
        Ok(())
    }

    pub fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>> {
        let tokens = self.backend.encode(grid, patches);
        self.watch.vouch_for(tokens.map_err(Into::into))
    }

    /// What chunks have had encoded since the last call.
    pub fn take_encoded(&mut self) -> Encoded {
        self.sight.as_mut().map(|sight| std::mem::take(&mut sight.encoded)).unwrap_or_default()
    }

    pub fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.prompt_before(chunk, &[])
    }

    /// While a card runs the chunk, the host reads what the `next` chunk's tokens need. A CPU has no core to spare for that.
    pub fn prompt_before(&mut self, chunk: &Chunk, next: &[u32]) -> Result<()> {
        let next = if self.device.free_vram.is_some() { next } else { &[] };
        let seen = self.sight.as_mut().map(|sight| sight.images_of(chunk, &mut *self.backend)).transpose()?;
        let embeddings = Vec::from_iter(seen.iter().flatten().map(|image| image.within(chunk)));
        let [tokens, next] = [chunk.tokens, next].map(|tokens| padded(self.sight.as_ref(), tokens));
        let chunk = &Chunk { tokens: &tokens, embeddings: &embeddings, ..*chunk };
        self.with_ngrams(&chunk.rows(), &next, |backend, ngrams| match ngrams {
            Some((buffer, length, fill)) => backend.fill_and_prompt(buffer, length, fill, chunk),
            None => backend.prompt(chunk),
        })?;
        if let Some(Checkpoint { slot, tail }) = chunk.checkpoint {
            self.histories[slot] = self.histories[chunk.sequence];
            self.histories[slot].pop(tail);
        }
        Ok(())
    }

    pub fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<u32>> {
        let picks = self.backend.head(first_row, samplings);
        Ok(tokens_of(&self.watch.vouch_for(picks.map_err(Into::into))?)?)
    }

    pub fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>> {
        Ok(tokens_of(&self.decode_during(rows, samplings, || ())?)?)
    }

    /// For a batch, in which a row that is not finite concerns only its own sequence.
    pub fn decode_during(
        &mut self,
        rows: &[Row],
        samplings: &[Sampling],
        mut task: impl FnMut(),
    ) -> Result<Vec<Picked>> {
        self.with_ngrams(rows, &[], |backend, embeddings| {
            embeddings.map_or(Ok(()), |(buffer, length, fill)| backend.fill(buffer, length, fill))?;
            backend.decode_during(rows, samplings, &mut task)
        })
    }

    pub fn refill_experts(&mut self) -> Result<()> {
        self.watch.vouch_for(self.backend.refill_experts().map_err(Into::into))
    }

    pub fn keep_all_on_card(&mut self, all_on_card: bool) {
        self.backend.keep_all_on_card(all_on_card);
    }

    pub fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.backend.rewind(sequence, count)?;
        self.histories[sequence].pop(count);
        Ok(())
    }

    pub fn limit_drafts(&mut self, vocabulary: usize) {
        self.backend.limit_drafts(vocabulary);
    }

    pub fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        let picks = self.backend.draft(rows, samplings);
        self.watch.vouch_for(picks.map_err(Into::into))
    }

    /// Rows of the last [`Model::head`], [`Model::decode`] or [`Model::draft`], one after another.
    pub fn logits(&mut self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.read(self.logits, rows)
    }

    pub fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>> {
        Ok(self.backend.read(buffer, rows)?)
    }

    pub fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        Ok(self.backend.copy_pages(copies)?)
    }

    pub fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.backend.copy_state(from, to)?;
        self.histories[to] = self.histories[from];
        Ok(())
    }

    pub fn export_page(&mut self, page: u32) -> Result<Vec<u8>> {
        Ok(self.backend.export(Part::Page(page))?.bytes)
    }

    pub fn import_page(&mut self, page: u32, bytes: Vec<u8>) -> Result<()> {
        Ok(self.backend.import(Part::Page(page), &Saved { bytes, position: 0 })?)
    }

    pub fn export_state(&mut self, slot: usize) -> Result<Vec<u8>> {
        Ok(self.backend.export(Part::State(slot))?.bytes)
    }

    /// `bytes` are the exported state of a sequence that had read `tokens`.
    pub fn import_state(&mut self, slot: usize, bytes: Vec<u8>, tokens: &[u32]) -> Result<()> {
        self.backend.import(Part::State(slot), &Saved { bytes, position: tokens.len() })?;
        let tokens = padded(self.sight.as_ref(), tokens);
        tokens.iter().enumerate().for_each(|(position, &token)| self.histories[slot].push(position, token));
        Ok(())
    }

    /// Of the model's files, its draft block's and its vision encoder's.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.backend.traffic()
    }

    /// Records where the time of the steps that follow goes, until [`Model::stop_recording`]. A recording grows with
    /// each step, so it should cover few. On a card, the first call compiles the timed kernels.
    pub fn start_recording(&mut self) -> Result<()> {
        self.backend.set_profiling(true)?;
        self.recording = Some(Recording::start(self.traffic()));
        Ok(())
    }

    /// `None` if nothing was being recorded.
    pub fn stop_recording(&mut self) -> Result<Option<Recording>> {
        let Some(recording) = self.recording.take() else { return Ok(None) };
        let end = Instant::now();
        self.backend.set_profiling(false)?;
        Ok(Some(recording.finish(end, self.backend.take_spans(), self.traffic())))
    }

    /// What all lookups in the n-gram table have taken so far, if the model has one.
    pub fn ngram_time(&self) -> Option<Duration> {
        self.ngram_table.as_ref().map(|table| table.time)
    }

    /// Drops the n-gram table from RAM, to measure with its pages cold.
    pub fn evict_ngram_table(&self) -> Result<()> {
        self.ngram_table.as_ref().context("the model has no n-gram table")?.evict()
    }

    /// Gives a step what [`Backend::fill`] takes for its tokens' n-gram rows. The histories move only if it succeeds.
    fn with_ngrams<T>(
        &mut self,
        rows: &[Row],
        next: &[u32],
        step: impl FnOnce(&mut dyn Backend, Option<(Buffer, usize, Fill)>) -> strata_kernels::Result<T>,
    ) -> Result<T> {
        let vouched = |outcome: strata_kernels::Result<T>| self.watch.vouch_for(outcome.map_err(Into::into));
        let Some(table) = &mut self.ngram_table else { return vouched(step(&mut *self.backend, None)) };
        for row in rows {
            ensure!(row.sequence < self.plan.limits.sequences, "there is no sequence {}", row.sequence);
        }
        let (mut histories, buffer, width) = (self.histories.clone(), table.buffer, table.width());
        let mut fill = |first: usize, packed: &mut [f32]| {
            let (end, mut windows) = (first + packed.len() / width, Vec::with_capacity(packed.len() / width));
            for row in &rows[first..end] {
                histories[row.sequence].push(row.position, row.token);
                windows.push(histories[row.sequence]);
            }
            let lookup = table.look_up(&windows, packed);
            self.recording.iter_mut().for_each(|recording| recording.note_lookup(lookup.clone()));
            if end == rows.len() && !next.is_empty() {
                table.read_ahead(histories[rows[end - 1].sequence], next);
            }
        };
        let result = vouched(step(&mut *self.backend, Some((buffer, rows.len() * width, &mut fill))))?;
        self.histories = histories;
        Ok(result)
    }
}
