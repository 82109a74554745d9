//! A network that is loaded on a card.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use bytemuck::Zeroable;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::abi::{Ptr, StepRow};
use super::driver::{Driver, Graph, Stream};
use super::jit::Toolchain;
use super::lower::{Mailbox, NOT_FINITE, Pass, Pick, Program};
use super::memory::Kind;
use super::offload::{ExpertCache, cached_ops};
use super::pinned::{FromCard, ToCard};
use super::queue::{CachedChunk, Kernels, Segment};
use crate::backend::{
    Adjustment, Backend, CallValidator, Chunk, Fill, MAX_DECODE_ROWS, Picked, Row, Sampling, Traffic, runs,
};
use crate::network::Buffer;
use crate::{Error, Result};

/// The most values that the host makes for one transfer: Flash-Next's n-gram rows for 16K tokens, or so few that tests need several.
const STAGED_VALUES: usize = if cfg!(test) { 1 << 14 } else { 6 << 20 };

pub struct Runner {
    driver: Arc<dyn Driver>,
    validator: CallValidator,
    program: Program,
    kernels: Kernels,
    cache: Option<ExpertCache>,
    /// A decode step of each row count, captured when it is first needed. The cache may cut it into segments.
    graphs: [Vec<Graph>; MAX_DECODE_ROWS],
    draft_graphs: [Option<Graph>; MAX_DECODE_ROWS],
    /// Pinned memory, through which the host fills buffers.
    staging: ToCard<f32>,
}

impl Runner {
    pub fn load(
        driver: Arc<dyn Driver>,
        toolchain: Arc<Toolchain>,
        mut program: Program,
        validator: CallValidator,
    ) -> Result<Runner> {
        let variants = program.survey()?;
        let (network, offload) = (program.network.clone(), program.limits.offload);
        if let Some((offload, sizes)) = offload.zip(program.footprint().cache) {
            if cached_ops(&network).next().is_none() {
                return Err(Error::Unsupported("the network has no experts to cache".into()));
            }
            if sizes.pool_bytes < sizes.least_pool_bytes {
                let (needed, free) = (sizes.least_pool_bytes, sizes.pool_bytes);
                return Err(Error::OutOfMemory { what: "a chunk".into(), memory: "the expert cache", needed, free });
            }
            program.mailbox = Mailbox::allocate(&*driver, &network, &offload, program.limits.chunk)?;
        }
        program.picked = FromCard::allocate(&*driver, MAX_DECODE_ROWS)?;
        let widest = network.widths.iter().copied().max().unwrap_or(1);
        let staged_values = STAGED_VALUES.clamp(widest, widest * program.limits.buffer_rows());
        let staging = ToCard::allocate(&*driver, staged_values)?;
        let kernels = thread::scope(|scope| {
            let kernels = scope.spawn(|| Kernels::load(driver.clone(), toolchain, variants));
            program.memory.allocate(&*driver).and(kernels.join().expect("the compiler's thread panicked"))
        })?;
        let cache = offload
            .map(|offload| ExpertCache::load(driver.clone(), &network, &offload, program.cache_regions(&offload)));
        let (cache, graphs, draft_graphs) = (cache.transpose()?, Default::default(), Default::default());
        let mut runner = Runner { driver, validator, program, kernels, cache, graphs, draft_graphs, staging };
        runner.capture(1)?;
        Ok(runner)
    }

    /// With an expert cache, borrows the memory for a step of `rows`, and gives back what an earlier one borrowed.
    fn make_room(&mut self, rows: usize) -> Result<()> {
        let rows = rows.max(MAX_DECODE_ROWS);
        let Some(cache) = self.cache.as_mut().filter(|_| rows != self.program.held_rows()) else { return Ok(()) };
        self.program.borrow(rows, |bytes| cache.make_room(rows, bytes))
    }

    fn check_held(&self, end_row: usize) -> Result<()> {
        let held = self.program.held_rows();
        if end_row > held {
            return Err(Error::Shape(format!("the buffers now have {held} rows, so not {end_row}")));
        }
        Ok(())
    }

    /// `to` is a region that the survey sized for the most that the call validator lets through.
    fn send<T: bytemuck::Pod, U>(&self, to: Ptr<U>, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        // SAFETY: as the comment above says.
        unsafe { self.driver.copy_in(to.0, bytemuck::cast_slice(values)) }
    }

    fn send_step(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        let (mut picks, mut adjustments) = ([Pick::zeroed(); MAX_DECODE_ROWS], Vec::<Adjustment>::new());
        picks.iter_mut().zip(samplings).for_each(|(pick, sampling)| *pick = Pick::new(sampling, &mut adjustments));
        let step_rows: Vec<_> =
            runs(rows).flat_map(|run| run.iter().enumerate().map(|(index, &row)| step_row(row, index))).collect();
        let (picks_region, adjustments_region) = (self.program.picks(), self.program.adjustments());
        self.send(picks_region, &[bytemuck::bytes_of(&picks), bytemuck::cast_slice(&step_rows)].concat())?;
        self.send(adjustments_region, &adjustments)
    }

    fn capture(&mut self, rows: usize) -> Result<()> {
        let segments = self.cache.as_ref().map_or(1, ExpertCache::segments);
        for segment in self.graphs[rows - 1].len()..segments {
            let mut record = || match segments {
                1 => self.program.lower(&mut self.kernels, Pass::Decode, rows),
                _ => self.program.lower(&mut Segment::new(&mut self.kernels, segment), Pass::Decode, rows),
            };
            self.graphs[rows - 1].push(self.driver.capture(&mut record)?);
        }
        Ok(())
    }

    fn run_decode(&mut self, rows: usize, task: &mut dyn FnMut()) -> Result<()> {
        self.capture(rows)?;
        match &mut self.cache {
            Some(cache) => {
                // The host is busy with the cache for all of the step.
                task();
                cache.decode(&self.graphs[rows - 1], rows)
            }
            None => self.driver.replay(self.graphs[rows - 1][0]).map(|()| task()),
        }
    }

    fn run_draft(&mut self, rows: usize) -> Result<()> {
        let graph = match self.draft_graphs[rows - 1] {
            Some(graph) => graph,
            None => self.driver.capture(&mut || self.program.lower(&mut self.kernels, Pass::Draft, rows))?,
        };
        self.draft_graphs[rows - 1] = Some(graph);
        self.driver.replay(graph)
    }

    /// No copy from the staging memory may be under way.
    fn send_rows(&mut self, buffer: Buffer, count: usize, fill: Fill, stream: Stream) -> Result<()> {
        let width = self.program.network.width(buffer);
        let (rows, run_rows) = (self.program.written(buffer, false), self.staging.capacity() / width);
        for first in (0..count).step_by(run_rows) {
            while first > 0 && !self.driver.is_idle(stream)? {}
            // SAFETY: the last copy from the staging memory has ended.
            let run = unsafe { self.staging.fill(run_rows.min(count - first) * width) };
            fill(first, run);
            // SAFETY: the call validator has checked that the buffer has these rows.
            unsafe { self.driver.send(stream, rows.skip(first).data.0, bytemuck::cast_slice(run))? };
            if stream == Stream::Copy {
                self.driver.order(Stream::Copy, Stream::Compute)?;
            }
        }
        Ok(())
    }

    fn begin_chunk(&mut self, chunk: &Chunk) -> Result<()> {
        self.validator.prompt(chunk)?;
        self.make_room(chunk.tokens.len())?;
        self.send_step(&chunk.rows(), &[])?;
        self.cache.as_mut().map_or(Ok(()), |cache| cache.begin_chunk(chunk.tokens.len()))
    }

    /// State goes by position, and can go back as far as the tail, so a checkpoint is a plain copy after the chunk.
    fn end_chunk(&mut self, chunk: &Chunk) -> Result<()> {
        chunk.checkpoint.map_or(Ok(()), |checkpoint| self.copy_slot(chunk.sequence, checkpoint.slot))?;
        self.driver.synchronize()
    }

    fn copy_slot(&self, from: usize, to: usize) -> Result<()> {
        let slot = |kind| if let Kind::State(bytes) = kind { Some(bytes) } else { None };
        let mut states = self.program.memory.units(slot).filter(|_| from != to);
        // SAFETY: these are two slots of one region.
        states.try_for_each(|slots| unsafe { self.driver.copy(slots.address(to), slots.address(from), slots.bytes) })
    }

    fn run_body(&mut self, chunk: &Chunk, ops: Range<usize>) -> Result<()> {
        let pass = Pass::Prompt { start: chunk.start, route: chunk.route, tail: chunk.tail() };
        let (tokens, kernels) = (chunk.tokens.len(), &mut self.kernels);
        match &mut self.cache {
            Some(cache) => self.program.lower_part(&mut CachedChunk { kernels, cache, tokens }, pass, tokens, ops),
            None => self.program.lower_part(kernels, pass, tokens, ops),
        }
    }

    /// Sends what a decode or draft step needs to know.
    fn begin_step(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<()> {
        self.make_room(rows.len())?;
        self.program.forget_halves();
        self.send_step(rows, samplings)
    }

    fn picked(&self, count: usize) -> Result<Vec<Picked>> {
        self.driver.synchronize()?;
        Ok(self.program.picked.read(count).into_iter().map(|token| (token != NOT_FINITE).then_some(token)).collect())
    }
}

fn step_row(row: Row, earlier: usize) -> StepRow {
    StepRow {
        token: row.token as i32,
        sequence: row.sequence as i32,
        position: row.position as i32,
        earlier: earlier as i32,
    }
}

impl Backend for Runner {
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()> {
        self.validator.map_pages(sequence, pages)?;
        let table = self.program.pages();
        self.send(table.table.skip(sequence * table.per_sequence as usize), pages)
    }

    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()> {
        let count = self.validator.fill(buffer, length)?;
        self.make_room(count)?;
        self.driver.synchronize()?;
        self.send_rows(buffer, count, fill, Stream::Compute)
    }

    fn read(&mut self, buffer: Buffer, range: Range<usize>) -> Result<Vec<f32>> {
        let count = self.validator.read(buffer, &range)? * range.len();
        self.check_held(range.end)?;
        let rows = self.program.buffer(buffer).skip(range.start);
        let mut values = vec![0.0_f32; count];
        let bytes = &mut bytemuck::cast_slice_mut(&mut values)[..count * rows.value_bytes()];
        // SAFETY: the call validator has checked that the buffer has these rows.
        unsafe { self.driver.copy_out(bytes, rows.data.0)? };
        Ok(if rows.half { bytemuck::cast_slice::<f32, f16>(&values)[..count].to_f32_vec() } else { values })
    }

    fn prompt(&mut self, chunk: &Chunk) -> Result<()> {
        self.begin_chunk(chunk)?;
        self.run_body(chunk, 0..usize::MAX)?;
        self.end_chunk(chunk)
    }

    fn fill_and_prompt(&mut self, buffer: Buffer, length: usize, fill: Fill, chunk: &Chunk) -> Result<()> {
        let count = self.validator.fill(buffer, length)?;
        let first_use = self.program.network.body.iter().position(|op| op.uses(buffer)).unwrap_or(0);
        self.driver.synchronize()?;
        self.begin_chunk(chunk)?;
        self.check_held(count)?;
        self.run_body(chunk, 0..first_use)?;
        // An expert cache has later layers' experts queued on the copy stream.
        self.send_rows(buffer, count, fill, if self.cache.is_some() { Stream::Compute } else { Stream::Copy })?;
        self.run_body(chunk, first_use..usize::MAX)?;
        self.end_chunk(chunk)
    }

    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.head(first_row, samplings)?;
        self.check_held(first_row + samplings.len())?;
        self.send_step(&[], samplings)?;
        self.program.lower(&mut self.kernels, Pass::Head { first_row }, samplings.len())?;
        self.picked(samplings.len())
    }

    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.decode_during(rows, samplings, &mut || ())
    }

    fn decode_during(&mut self, rows: &[Row], samplings: &[Sampling], task: &mut dyn FnMut()) -> Result<Vec<Picked>> {
        self.validator.decode(rows, samplings)?;
        self.begin_step(rows, samplings)?;
        self.run_decode(rows.len(), task)?;
        self.picked(rows.len())
    }

    /// Rings, KV pages and the delta nets' trails all go by position, so the card has nothing to do.
    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()> {
        self.validator.rewind(sequence, count)
    }

    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>> {
        self.validator.draft(rows, samplings)?;
        self.begin_step(rows, samplings)?;
        self.run_draft(rows.len())?;
        self.picked(rows.len())
    }

    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()> {
        self.validator.copy_pages(copies)?;
        self.program.copy_pages(&mut self.kernels, copies)
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.validator.copy_state(from, to)?;
        self.copy_slot(from, to)
    }

    fn keep_all_on_card(&mut self, all_on_card: bool) {
        self.cache.iter_mut().for_each(|cache| cache.all_on_card = all_on_card);
    }

    fn traffic(&self) -> Option<Traffic> {
        self.cache.as_ref().map(|cache| cache.traffic)
    }
}
