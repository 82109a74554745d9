//! A network that is loaded on a card.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use bytemuck::Zeroable;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::eager::Eager;
use super::encoder::Hold;
use super::graph::Graphs;
use super::launcher::Launcher;
use super::sizing::footprint;
use crate::backend::{
    Adjustment, Backend, CallValidator, Chunk, Embeddings, Fill, HostRows, ImageSpan, MAX_DECODE_ROWS, Part, Picked,
    RopePositions, Row, Sampling, Saved, Span, Stage, Traffic, Work, runs,
};
use crate::gpu::abi::{Ptr, RopeShift, Rows, StepRow};
use crate::gpu::driver::{Driver, Stream};
use crate::gpu::jit::{Toolchain, Variant};
use crate::gpu::memory::Kind;
use crate::gpu::offload::{ExpertCache, Regions, allocate_mailbox};
use crate::gpu::ops::inputs::{self, Pick};
use crate::gpu::ops::sample::NOT_FINITE;
use crate::gpu::ops::{Pass, Wait, attention};
use crate::gpu::pinned::{FromCard, PinnedValues, ToCard};
use crate::gpu::plan::{Program, Request, cached_ops};
use crate::network::{Buffer, Network, Op, TokenGrid};
use crate::{Error, Result};

/// How much the host hands to the link at once. Tests make these small, so that tiny networks need several turns.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// Values that the host makes for one transfer.
    pub staged_values: usize,
    /// See `ExpertCache::batch_bytes`.
    pub batch_bytes: usize,
}

impl Default for Sizes {
    /// The values hold Flash-Next's n-gram rows for 16K tokens.
    fn default() -> Sizes {
        Sizes { staged_values: 6 << 20, batch_bytes: 16 << 20 }
    }
}

/// One build of the kernels, with the graphs that launch them.
struct Executor {
    launcher: Launcher,
    /// By the tokens that their draft steps score, if those are not all.
    graphs: HashMap<Option<usize>, Graphs>,
}

pub struct Runner {
    driver: Arc<dyn Driver>,
    validator: CallValidator,
    program: Program,
    cache: Option<ExpertCache>,
    executor: Executor,
    /// The timed build while the plain one runs, and the other way round. It is loaded when first asked for.
    other_executor: Option<Executor>,
    /// Pinned memory, through which the host fills buffers.
    staging: ToCard<f32>,
    /// See [`Backend::limit_drafts`]. `None` stands for all tokens.
    draft_vocabulary: Option<usize>,
    /// For each such limit so far, the network from which draft steps are planned. It has the same regions of memory.
    cut_networks: HashMap<usize, Arc<Network>>,
    /// The vision encoder's weights, from the first image on.
    hold: Option<Hold>,
}

impl Runner {
    /// `more_variants` are found and compiled with those of the dry run, while the weights go to the card.
    pub fn load(
        driver: Arc<dyn Driver>,
        toolchain: Toolchain,
        mut program: Program,
        more_variants: impl FnOnce() -> Result<HashSet<Variant>> + Send,
        validator: CallValidator,
        sizes: Sizes,
    ) -> Result<Runner> {
        let (footprint, variants) = footprint(&mut program)?;
        let (network, limits) = (program.network.clone(), *program.limits());
        if let Some((offload, sizes)) = limits.offload.zip(footprint.cache) {
            if cached_ops(&network).next().is_none() {
                return Err(Error::Unsupported("the network has no experts to cache".into()));
            }
            if sizes.pool_bytes < sizes.least_pool_bytes {
                let (needed, free) = (sizes.least_pool_bytes, sizes.pool_bytes);
                return Err(Error::OutOfMemory { what: "a chunk".into(), memory: "the expert cache", needed, free });
            }
            program.mailbox = allocate_mailbox(&*driver, &network, &offload, limits.chunk)?;
        }
        program.picked = FromCard::allocate(&*driver, MAX_DECODE_ROWS)?;
        let widest = network.widths.iter().copied().max().unwrap_or(1);
        let staging = ToCard::allocate(&*driver, sizes.staged_values.clamp(widest, widest * limits.buffer_rows()))?;
        let launcher = thread::scope(|scope| {
            let launcher = scope.spawn(|| Launcher::load(driver.clone(), toolchain, &variants | &more_variants()?));
            program.resources.memory.allocate(&*driver).and(launcher.join().expect("the compiler's thread panicked"))
        })?;
        let cache = limits.offload.map(|offload| {
            let regions = Regions::place(&mut program.resources, &offload);
            ExpertCache::load(driver.clone(), &network, &offload, regions, program.mailbox, sizes.batch_bytes)
        });
        let (cache, mut executor) = (cache.transpose()?, Executor { launcher, graphs: HashMap::new() });
        let runs_ahead = cache.as_ref().is_some_and(ExpertCache::runs_ahead);
        executor.graphs.entry(None).or_default().get(
            &mut program,
            &mut executor.launcher,
            Request::new(Pass::Decode, 1),
            runs_ahead,
        )?;
        let (other_executor, draft_vocabulary, cut_networks) = Default::default();
        Ok(Runner {
            driver,
            validator,
            program,
            cache,
            executor,
            other_executor,
            staging,
            draft_vocabulary,
            cut_networks,
            hold: None,
        })
    }

    /// With an expert cache, borrows the memory for a step of `rows`, and gives back what an earlier one borrowed.
    fn make_room(&mut self, rows: usize) -> Result<()> {
        let rows = self.program.rows_to_borrow(rows);
        let Some(cache) = self.cache.as_mut().filter(|_| rows != self.program.resources.held_rows()) else {
            return Ok(());
        };
        self.program.borrow(rows, |bytes| cache.make_room(rows, bytes))
    }

    fn check_held(&self, end_row: usize) -> Result<()> {
        let held = self.program.resources.held_rows();
        if end_row > held {
            return Err(Error::Shape(format!("the buffers now have {held} rows, so not {end_row}")));
        }
        Ok(())
    }

    /// `to` is a region that the dry run sized for the most that the call validator lets through.
    fn send<T: bytemuck::Pod, U>(&self, to: Ptr<U>, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        // SAFETY: the region has room, as this method requires.
        unsafe { self.driver.copy_in(to.0, bytemuck::cast_slice(values)) }
    }

    fn send_step(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        let (mut picks, mut adjustments) = ([Pick::zeroed(); MAX_DECODE_ROWS], Vec::<Adjustment>::new());
        picks.iter_mut().zip(samplings).for_each(|(pick, sampling)| *pick = Pick::new(sampling, &mut adjustments));
        let block_tokens = self.program.network.indexer_blocks().next().unwrap_or(1);
        let of_row =
            |(index, &row): (usize, &Row)| step_row(row, index, self.validator.rope(row.sequence), block_tokens);
        let step_rows: Vec<_> = runs(rows).flat_map(|run| run.iter().enumerate().map(of_row)).collect();
        let (picks_region, adjustments_region) =
            (inputs::picks(&mut self.program.resources), inputs::adjustments(&mut self.program.resources));
        self.send(picks_region, &[bytemuck::bytes_of(&picks), bytemuck::cast_slice(&step_rows)].concat())?;
        self.send(adjustments_region, &adjustments)
    }

    /// Runs a decode or draft step, and `task` while the card works.
    fn replay(
        &mut self,
        pass: Pass,
        rows: &[Row],
        samplings: &[Sampling],
        task: &mut dyn FnMut(),
    ) -> Result<Vec<Picked>> {
        self.make_room(rows.len())?;
        self.program.resources.forget_halves();
        self.send_step(rows, samplings)?;
        let Runner { driver, program, executor: Executor { launcher, graphs }, .. } = self;
        // A draft block's experts are always resident.
        let mut cache = self.cache.as_mut().filter(|_| pass == Pass::Decode);
        let runs_ahead = cache.as_ref().is_some_and(|cache| cache.runs_ahead());
        let (cut, whole) = (self.draft_vocabulary.filter(|_| pass == Pass::Draft), program.network.clone());
        plan_from(program, cut.map_or(&whole, |vocabulary| &self.cut_networks[&vocabulary]));
        let captured =
            graphs.entry(cut).or_default().get(program, launcher, Request::new(pass, rows.len()), runs_ahead);
        plan_from(program, &whole);
        let captured = captured?;
        if let Some(cache) = &mut cache {
            // The host is busy with the cache for all of the step.
            task();
            cache.decode(&captured.segments, rows.len())?;
        } else {
            driver.replay(captured.segments[0])?;
            task();
            driver.synchronize()?;
        }
        if let Some(timeline) = &mut launcher.timeline {
            let keys = rows.iter().map(|row| row.position + 1).sum::<usize>() / rows.len();
            timeline.close_pass(&**driver, &captured.marks, keys, |wait| match (wait, &cache) {
                (Wait::Routed(layer), Some(cache)) => cache.held_up_by(layer),
                _ => Stage::Idle,
            })?;
        }
        Ok(self.picked(samplings.len()))
    }

    /// `embeddings` replace results of the pass's first operation.
    fn run_eagerly(
        &mut self,
        request: Request,
        embeddings: &[Embeddings],
        send_host_rows: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let embedded = self.program.network.embedding().map(|embed| embed.output).filter(|_| !embeddings.is_empty());
        let embedded = embedded.map(|buffer| self.program.resources.written(buffer, false));
        let (launcher, cache, driver) = (&mut self.executor.launcher, self.cache.as_mut(), &*self.driver);
        let (mut eager, mut plan) =
            (Eager { launcher, cache, tokens: request.rows, send_rows: send_host_rows }, self.program.plan(request));
        if let Some(rows) = embedded {
            eager.run(plan.by_ref().take(1))?;
            for given in embeddings {
                let mut fill = |first: usize, run: &mut [f32]| given.spread(first, run, rows.width as usize);
                send_rows(driver, Stream::Compute, self.staging, rows.skip(given.first), given.rows(), &mut fill)?;
                driver.synchronize()?;
            }
        }
        eager.run(plan)
    }

    /// Waits for all that was launched eagerly.
    fn finish_eager(&mut self) -> Result<()> {
        self.driver.synchronize()?;
        let Some(timeline) = &mut self.executor.launcher.timeline else { return Ok(()) };
        let marks = timeline.take_marks();
        timeline.close_pass(&*self.driver, &marks, 0, |wait| match wait {
            Wait::HostRows => Stage::NgramTable,
            Wait::Routed(_) => Stage::ExpertCache,
            Wait::Given(_) => Stage::Link,
            Wait::Multiplied(_) => Stage::CpuExperts,
        })
    }

    /// `host_rows` are a buffer, its count of rows, and what makes them while the operations before its first use run.
    fn run_chunk(&mut self, chunk: &Chunk, host_rows: Option<(Buffer, usize, Fill)>) -> Result<()> {
        let tokens = chunk.tokens.len();
        self.validator.prompt(chunk)?;
        self.make_room(tokens)?;
        self.send_step(&chunk.rows(), &[])?;
        self.cache.as_mut().map_or(Ok(()), |cache| cache.begin_chunk(tokens))?;
        let request = Request::new(
            Pass::Prompt { start: chunk.start, prefill_path: chunk.prefill_path, tail: chunk.tail() },
            tokens,
        );
        match host_rows {
            None => self.run_eagerly(request, chunk.embeddings, &mut || Ok(()))?,
            Some((buffer, count, fill)) => {
                self.check_held(count)?;
                let first_use = self.program.network.body.iter().position(|op| op.uses(buffer)).unwrap_or(0);
                // An expert cache has later layers' experts queued on the copy stream.
                let stream = if self.cache.is_some() { Stream::Compute } else { Stream::Copy };
                let (driver, staging, rows) =
                    (self.driver.clone(), self.staging, self.program.resources.written(buffer, false));
                let mut send = || send_rows(&*driver, stream, staging, rows, count, fill);
                self.run_eagerly(Request { host_rows_at: Some(first_use), ..request }, chunk.embeddings, &mut send)?;
            }
        }
        // State goes by position, and can go back as far as the tail, so a checkpoint is a plain copy after the chunk.
        chunk.checkpoint.map_or(Ok(()), |checkpoint| self.copy_slot(chunk.sequence, checkpoint.slot))?;
        self.finish_eager()
    }

    /// The call validator has checked the rows, which fill `values`.
    fn copy_rows(&mut self, buffer: Buffer, range: Range<usize>, values: &mut [f32]) -> Result<()> {
        self.check_held(range.end)?;
        let (rows, count) = (self.program.resources.buffer(buffer).skip(range.start), values.len());
        // SAFETY: the buffer has these rows.
        unsafe {
            self.driver.copy_out(&mut bytemuck::cast_slice_mut(values)[..count * rows.value_bytes()], rows.data.0)?
        };
        if rows.half {
            let widened = bytemuck::cast_slice::<f32, f16>(values)[..count].to_f32_vec();
            values.copy_from_slice(&widened);
        }
        Ok(())
    }

    fn copy_slot(&self, from: usize, to: usize) -> Result<()> {
        let mut states = self.program.resources.memory.units(Kind::slot_bytes).filter(|_| from != to);
        // SAFETY: these are two slots of one region.
        states.try_for_each(|slots| unsafe { self.driver.copy(slots.address(to), slots.address(from), slots.bytes) })
    }

    /// Once the card is idle.
    fn picked(&self, count: usize) -> Vec<Picked> {
        self.program.picked.read(count).into_iter().map(|token| (token != NOT_FINITE).then_some(token)).collect()
    }
}

fn plan_from(program: &mut Program, network: &Arc<Network>) {
    (program.network, program.resources.network) = (network.clone(), network.clone());
}

/// Makes the first `count` of these f32 rows, which the validator has checked. No copy from `staging` may be under way.
fn send_rows(
    driver: &dyn Driver,
    stream: Stream,
    staging: ToCard<f32>,
    rows: Rows,
    count: usize,
    fill: Fill,
) -> Result<()> {
    let (width, run_rows) = (rows.width as usize, staging.capacity() / rows.width as usize);
    for first in (0..count).step_by(run_rows) {
        while first > 0 && !driver.is_idle(stream)? {}
        // SAFETY: the last copy from the staging memory has ended.
        let run = unsafe { staging.fill(run_rows.min(count - first) * width) };
        fill(first, run);
        // SAFETY: the call validator has checked that the buffer has these rows.
        unsafe { driver.send(stream, rows.skip(first).data.0, bytemuck::cast_slice(run))? };
        if stream == Stream::Copy {
            driver.order(Stream::Copy, Stream::Compute)?;
        }
    }
    Ok(())
}

fn step_row(row: Row, earlier: usize, rope: &RopePositions, block_tokens: usize) -> StepRow {
    let shift_at = |index: usize| {
        let [time, row, column] = rope.at(index).map(|position| position as i32 - index as i32);
        RopeShift { time, row, column }
    };
    StepRow {
        token: row.token as i32,
        sequence: row.sequence as i32,
        position: row.position as i32,
        earlier: earlier as i32,
        shift: shift_at(row.position),
        block_shift: shift_at(row.position / block_tokens * block_tokens),
    }
}

impl Backend for Runner {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.validator.map_pages(sequence, pages)?;
        let tables = inputs::page_tables(&mut self.program.resources);
        self.send(tables.table.skip(sequence * tables.per_sequence as usize), pages)
    }

    fn place_images(&mut self, sequence: usize, images: &[ImageSpan]) -> Result<()> {
        self.validator.place_images(sequence, images)
    }

    fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>> {
        let encoder = self.validator.encode(grid, patches)?;
        let plan =
            self.program.plan_encoder(grid, |bytes| Some(self.cache.as_mut()?.make_room(MAX_DECODE_ROWS, bytes)))?;
        let tokens = self.hold.take().map_or_else(|| Hold::new(&*self.driver, &plan.stages), Ok).and_then(|hold| {
            let count = grid.tokens() * encoder.output_width();
            self.hold.insert(hold).run(&mut self.executor.launcher, plan, patches, count)
        });
        self.cache.as_mut().map(|cache| cache.make_room(MAX_DECODE_ROWS, 0)).transpose()?;
        self.finish_eager().and(tokens)
    }

    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()> {
        let count = self.validator.fill(buffer, length)?;
        self.make_room(count)?;
        self.driver.synchronize()?;
        let rows = self.program.resources.written(buffer, false);
        send_rows(&*self.driver, Stream::Compute, self.staging, rows, count, fill)
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        let count = self.validator.fill(buffer, values.len())?;
        self.make_room(count)?;
        let rows = self.program.resources.written(buffer, false);
        // Pinned values are read only when the copy runs.
        self.send(rows.data, values).and_then(|()| self.driver.synchronize())
    }

    fn allocate_rows(&self, length: usize) -> Result<HostRows> {
        Ok(Box::new(PinnedValues::allocate(self.driver.clone(), length)?))
    }

    fn read(&mut self, buffer: Buffer, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.validator.read(buffer, &range)? * range.len()];
        self.copy_rows(buffer, range, &mut values).map(|()| values)
    }

    fn read_into(&mut self, buffer: Buffer, rows: usize, values: &mut [f32]) -> Result<()> {
        assert_eq!(self.validator.read(buffer, &(0..rows))? * rows, values.len());
        self.copy_rows(buffer, 0..rows, values)
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.run_chunk(chunk, None)
    }

    fn fill_and_prompt(&mut self, buffer: Buffer, length: usize, fill: Fill, chunk: &Chunk) -> Result<()> {
        let count = self.validator.fill(buffer, length)?;
        self.driver.synchronize()?;
        self.run_chunk(chunk, Some((buffer, count, fill)))
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.head(first_row, samplings)?;
        self.check_held(first_row + samplings.len())?;
        self.send_step(&[], samplings)?;
        self.run_eagerly(Request::new(Pass::Head { first_row }, samplings.len()), &[], &mut || Ok(()))?;
        self.finish_eager()?;
        Ok(self.picked(samplings.len()))
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.decode_during(rows, samplings, &mut || ())
    }

    fn decode_during(&mut self, rows: &[Row], samplings: &[Sampling], task: &mut dyn FnMut()) -> Result<Vec<Picked>> {
        self.validator.decode(rows, samplings)?;
        self.replay(Pass::Decode, rows, samplings, task)
    }

    /// Rings, KV pages and the delta nets' trails all go by position, so the card has nothing to do.
    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.validator.rewind(sequence, count)
    }

    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.draft(rows, samplings)?;
        self.replay(Pass::Draft, rows, samplings, &mut || ())
    }

    fn limit_drafts(&mut self, vocabulary: usize) {
        let head = self.program.network.cut_draft_head(vocabulary);
        self.draft_vocabulary = head.is_some().then_some(vocabulary);
        let Some(head) = head else { return };
        self.cut_networks.entry(vocabulary).or_insert_with(|| {
            let mut network = Network::clone(&self.program.network);
            network.widths[network.logits.0] = vocabulary;
            *network.draft.as_mut().and_then(|draft| draft.tail.last_mut()).expect("it has a head") = Op::Project(head);
            Arc::new(network)
        });
    }

    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        self.validator.copy_pages(copies)?;
        let launcher = &mut self.executor.launcher;
        attention::page_copies(&self.program.resources.memory, copies)
            .into_iter()
            .try_for_each(|copy| launcher.launch(copy))?;
        // A profile's next pass must start with no marks.
        if launcher.timeline.is_some() { self.finish_eager() } else { Ok(()) }
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.validator.copy_state(from, to)?;
        self.copy_slot(from, to)
    }

    fn export(&mut self, part: Part) -> Result<Saved> {
        let mut saved = Saved { position: self.validator.export(part)?, bytes: Vec::new() };
        for (address, length) in self.program.resources.memory.pieces(part) {
            let start = saved.bytes.len();
            saved.bytes.resize(start + length, 0);
            // SAFETY: the piece lies in a region.
            unsafe { self.driver.copy_out(&mut saved.bytes[start..], address)? };
        }
        Ok(saved)
    }

    fn import(&mut self, part: Part, saved: &Saved) -> Result<()> {
        self.validator.export(part)?;
        let (pieces, mut rest) = (self.program.resources.memory.pieces(part), &saved.bytes[..]);
        self.validator.import(part, saved, pieces.iter().map(|(_, length)| length).sum())?;
        pieces.into_iter().try_for_each(|(address, length)| {
            self.send(Ptr::<u8>::new(address), rest.split_off(..length).expect("the lengths add up"))
        })
    }

    fn keep_all_on_card(&mut self, all_on_card: bool) {
        self.cache.iter_mut().for_each(|cache| cache.all_on_card = all_on_card);
    }

    fn refill_experts(&mut self) -> Result<()> {
        if self.cache.is_none() || self.program.resources.held_rows() == MAX_DECODE_ROWS {
            return Ok(());
        }
        let start = Instant::now();
        self.make_room(MAX_DECODE_ROWS)?;
        self.cache.as_mut().map_or(Ok(()), ExpertCache::refill)?;
        let span = Span { stage: Stage::Link, kernel: "", op: 0, start, time: start.elapsed(), work: Work::default() };
        self.executor.launcher.timeline.iter_mut().for_each(|timeline| timeline.spans.push(span));
        Ok(())
    }

    fn set_profiling(&mut self, on: bool) -> Result<()> {
        if on == self.executor.launcher.timeline.is_some() {
            return Ok(());
        }
        let other = match self.other_executor.take() {
            Some(other) => other,
            None => Executor { launcher: self.executor.launcher.timed()?, graphs: HashMap::new() },
        };
        self.other_executor = Some(std::mem::replace(&mut self.executor, other));
        Ok(())
    }

    fn take_spans(&mut self) -> Vec<Span> {
        let executors = [&mut self.executor].into_iter().chain(&mut self.other_executor);
        executors
            .filter_map(|executor| executor.launcher.timeline.as_mut())
            .flat_map(|timeline| timeline.spans.drain(..))
            .collect()
    }

    fn traffic(&self) -> Option<Traffic> {
        self.cache.as_ref().map(ExpertCache::traffic)
    }
}
