//! A network sized for one card, which gives the steps of any pass.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::sync::Arc;

use super::encoder::EncoderLayout;
use super::launchers::Launchers;
use super::nodes::nodes;
use super::row_fusion::RowFusion;
use crate::Result;
use crate::backend::{Limits, MAX_DECODE_ROWS, PrefillPath};
use crate::gpu::driver::Address;
use crate::gpu::jit::Variant;
use crate::gpu::memory::{Kind, Memory};
use crate::gpu::ops::encoder::EncoderPlan;
use crate::gpu::ops::moe::Mailbox;
use crate::gpu::ops::{
    BorrowedScratch, Builder, Lifetime, Pass, Resources, Step, Target, Wait, attention, exact_format, format_bits,
    hyper_connection, inputs,
};
use crate::gpu::pinned::FromCard;
use crate::network::{Buffer, Network, Op, SharedExpert, TokenGrid};
use crate::quant::Format;

const FUSED: PrefillPath = PrefillPath { f16_products: false, fused_experts: true };

/// One pass over the network.
#[derive(Clone, Copy)]
pub struct Request {
    pub pass: Pass,
    pub rows: usize,
    /// The operation that first reads rows which the host makes during the pass. It gets a [`Wait::HostRows`].
    pub host_rows_at: Option<usize>,
}

impl Request {
    pub fn new(pass: Pass, rows: usize) -> Request {
        Request { pass, rows, host_rows_at: None }
    }
}

pub struct Program {
    pub network: Arc<Network>,
    pub resources: Resources,
    /// Where a step's picked tokens go. Null in a dry run, as is the mailbox.
    pub picked: FromCard<u32>,
    pub mailbox: Mailbox,
    target: Target,
    dense_formats: usize,
    /// What the dry run found the largest chunk to borrow from the expert cache.
    pub most_borrowed_bytes: usize,
    /// The layouts of scratch that was borrowed before, by its rows. Sizing one anew leaves the card idle for milliseconds.
    sized_loans: HashMap<usize, Memory>,
    /// After the dry run, if the network has a vision encoder.
    pub encoder: Option<EncoderLayout>,
}

impl Program {
    pub fn new(network: Network, limits: Limits, target: Target, memory: Memory) -> Program {
        let (dense_formats, network) =
            (format_bits(network.ops().flat_map(|op| dense_formats(target, op))), Arc::new(network));
        let (picked, mailbox, most_borrowed_bytes, sized_loans, encoder) = Default::default();
        let resources = Resources::new(network.clone(), limits, memory);
        Program {
            network,
            resources,
            picked,
            mailbox,
            target,
            dense_formats,
            most_borrowed_bytes,
            sized_loans,
            encoder,
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.resources.limits
    }

    /// A pass's steps in order, a node's at a time. Planned lazily, so that the card can start on the first layer while
    /// the host plans the others. A pass must be planned to its end, since that settles which buffers hold f16.
    pub fn plan(&mut self, request: Request) -> impl Iterator<Item = Result<Vec<Step>>> {
        let (Request { pass, rows, host_rows_at }, limits) = (request, self.resources.limits);
        let Program { network, resources, mailbox, picked, target, dense_formats, .. } = self;
        let nodes = nodes(network, &limits, *target, pass, rows);
        let launchers = Launchers::new(network, limits, mailbox);
        let (mut builder, mut fusion) =
            (Builder::new(resources, *target, *dense_formats, pass, rows), RowFusion::new(rows));
        nodes.into_iter().map(Some).chain([None]).map(move |node| {
            match node {
                Some((place, node)) => {
                    if host_rows_at.is_some_and(|first_use| (place..place + node.length()).contains(&first_use)) {
                        builder.push(Step::Wait(Wait::HostRows));
                    }
                    launchers.node(&mut builder, place, node)?;
                }
                None => launchers.ending(&mut builder, *picked)?,
            }
            let mut steps = Vec::new();
            builder.pieces.drain(..).for_each(|piece| fusion.push(piece, builder.op, &mut steps));
            if node.is_none() {
                fusion.flush(builder.op, &mut steps);
            }
            Ok(steps)
        })
    }

    /// A whole pass as one list.
    pub fn steps(&mut self, request: Request) -> Result<Vec<Step>> {
        Ok(self.plan(request).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Plans every kind of pass, to learn the memory and the kernels that they need. Scratch grows with the rows, so the
    /// largest passes bound it.
    pub fn dry_run(&mut self) -> Result<HashSet<Variant>> {
        let mut variants = HashSet::from([attention::page_copier()]);
        let mut note = |steps: Vec<Step>| variants.extend(variants_of(steps));
        let chunk = self.limits().chunk.min(self.limits().context);
        if self.limits().offload.is_some() {
            self.most_borrowed_bytes = self.size_borrowed(chunk, &mut note)?;
            self.resources.borrowed = None;
        }
        self.dry_run_prompts(chunk.min(self.resources.held_rows()), &mut note)?;
        let passes = [Pass::Decode].into_iter().chain(self.network.draft.as_ref().map(|_| Pass::Draft));
        for request in passes.flat_map(|pass| (1..=MAX_DECODE_ROWS).map(move |rows| Request::new(pass, rows))) {
            self.resources.forget_halves();
            note(self.steps(request)?);
        }
        if let Some(encoder) = self.network.encoder.clone() {
            let (layout, plan) =
                EncoderLayout::new(encoder.clone(), encoder.most_tokens, &mut self.resources, self.target)?;
            note(plan.stages.into_iter().flat_map(|stage| stage.launches).map(Step::Launch).collect());
            if self.limits().offload.is_none() {
                idle_scratch(&mut self.resources, layout.bytes());
            }
            self.encoder = Some(layout);
        }
        // The host writes these even if no kernel reads them.
        let _ = (inputs::step_rows(&mut self.resources), inputs::page_tables(&mut self.resources));
        let _ = inputs::adjustments(&mut self.resources);
        Ok(variants)
    }

    /// The kernels of prompts and images that are smaller than the dry run's, and get other tiles. Compiled on first use,
    /// they would hold up a request for seconds.
    pub fn variants_by_size(mut self) -> Result<HashSet<Variant>> {
        // Some tiles serve only lengths that are within a sixth of each other.
        let up_to = |most| successors(Some(1), |size| Some(size + 1 + size / 8)).take_while(move |&size| size <= most);
        let mut variants = HashSet::new();
        for rows in up_to(self.limits().chunk.min(self.limits().context)) {
            variants.extend(self.prompt_variants(0, rows)?);
        }
        for tokens in up_to(self.network.encoder.as_ref().map_or(0, |encoder| encoder.most_tokens)) {
            variants.extend(self.image_variants(tokens)?);
        }
        Ok(variants)
    }

    /// On the prefill path that is on by default.
    pub(super) fn prompt_variants(&mut self, start: usize, rows: usize) -> Result<Vec<Variant>> {
        let borrows = self.limits().offload.is_some() && rows > MAX_DECODE_ROWS;
        self.resources.borrowed = borrows.then(|| BorrowedScratch { rows, memory: Memory::new(false) });
        self.resources.forget_halves();
        let steps = self.steps(Request::new(Pass::Prompt { start, prefill_path: FUSED, tail: 0 }, rows))?;
        Ok(variants_of(steps).collect())
    }

    pub(super) fn image_variants(&mut self, tokens: usize) -> Result<Vec<Variant>> {
        let encoder = self.network.encoder.clone().expect("only a network with an encoder has images");
        let (_, plan) = EncoderLayout::new(encoder, tokens, &mut self.resources, self.target)?;
        Ok(plan.stages.into_iter().flat_map(|stage| stage.launches).map(|launch| launch.variant).collect())
    }

    /// The encoder's stages for one image. `lend` gives the address for so many bytes of an expert cache, if there is
    /// one. That ends any loan to a chunk.
    pub fn plan_encoder(
        &mut self,
        grid: TokenGrid,
        lend: impl FnOnce(usize) -> Option<Result<Address>>,
    ) -> Result<EncoderPlan> {
        let layout = self.encoder.as_mut().expect("the call validator has checked for an encoder");
        let address = lend(layout.bytes()).unwrap_or_else(|| Ok(idle_scratch(&mut self.resources, layout.bytes())))?;
        self.sized_loans.extend(self.resources.borrowed.take().map(|loan| (loan.rows, loan.memory)));
        layout.plan_at(address, grid, &mut self.resources, self.target)
    }

    fn dry_run_prompts(&mut self, chunk: usize, note: &mut dyn FnMut(Vec<Step>)) -> Result<()> {
        let mut prompts = vec![(0, FUSED, chunk), (self.limits().context - chunk, FUSED, chunk), (0, FUSED, 1)];
        prompts.extend([
            (0, PrefillPath::default(), chunk),
            (0, PrefillPath { f16_products: true, fused_experts: false }, 1),
        ]);
        for (start, prefill_path, rows) in prompts {
            self.resources.forget_halves();
            self.plan(Request::new(Pass::Prompt { start, prefill_path, tail: 0 }, rows))
                .try_for_each(|steps| steps.map(&mut *note))?;
        }
        self.resources.forget_halves();
        // The host may touch these even if no kernel does.
        (0..self.network.widths.len()).for_each(|index| _ = self.resources.buffer(Buffer(index)));
        Ok(())
    }

    /// Starts new borrowed scratch for passes of `rows`, and gives its bytes. A decode step's rows need none.
    fn size_borrowed(&mut self, rows: usize, note: &mut dyn FnMut(Vec<Step>)) -> Result<usize> {
        self.resources.borrowed =
            (rows > MAX_DECODE_ROWS).then(|| BorrowedScratch { rows, memory: Memory::new(false) });
        if self.resources.borrowed.is_some() {
            self.dry_run_prompts(rows.min(self.limits().context), note)?;
        }
        Ok(self.resources.borrowed.as_ref().map_or(0, |borrowed| borrowed.memory.bytes()))
    }

    /// The rows to borrow for a pass of `rows`: at most an eighth more. With only eight sizes between two powers of two,
    /// most passes find theirs in `sized_loans`.
    pub fn rows_to_borrow(&self, rows: usize) -> usize {
        let rows = rows.max(MAX_DECODE_ROWS);
        rows.next_multiple_of(1 << (rows.ilog2() - 3)).min(self.limits().chunk.max(rows))
    }

    /// Moves a chunk's buffers and scratch, for passes of up to `rows`, to the address that `lend` gives for their bytes.
    /// After an error they stay where they were.
    pub fn borrow(&mut self, rows: usize, lend: impl FnOnce(usize) -> Result<Address>) -> Result<()> {
        let old = self.resources.borrowed.take();
        let bytes = match self.sized_loans.remove(&rows) {
            Some(memory) => Ok(self.resources.borrowed.insert(BorrowedScratch { rows, memory }).memory.bytes()),
            None => self.size_borrowed(rows, &mut drop),
        };
        match bytes.and_then(lend) {
            Ok(address) => {
                self.resources.borrowed.iter_mut().for_each(|loan| loan.memory.lay_out(address));
                self.sized_loans.extend(old.map(|loan| (loan.rows, loan.memory)));
                Ok(())
            }
            Err(error) => {
                self.resources.borrowed = old;
                Err(error)
            }
        }
    }
}

fn variants_of(steps: Vec<Step>) -> impl Iterator<Item = Variant> {
    steps.into_iter().filter_map(|step| Some(step.launch()?.variant.clone()))
}

/// Without an expert cache to lend it memory, the encoder takes that of a chunk's results.
fn idle_scratch(resources: &mut Resources, bytes: usize) -> Address {
    resources.memory.place(Lifetime::Results.region(), Kind::Scratch, bytes, || None)
}

/// The formats that an operation brings to the dense GEMV.
fn dense_formats(target: Target, op: &Op) -> Vec<Format> {
    match op {
        Op::Project(op) => op.matmuls.iter().map(|(matrix, _)| matrix.format).collect(),
        Op::FeedForward(op) => vec![op.weights.gate.format, op.weights.up.format, op.weights.down.format],
        Op::Experts(op) => {
            let exact = op.shared.iter().flat_map(|shared| &shared.gate).chain([&op.router]).map(exact_format);
            let shared =
                op.shared.iter().flat_map(|SharedExpert { weights, .. }| [&weights.gate, &weights.up, &weights.down]);
            exact.chain(shared.map(|matrix| matrix.format)).collect()
        }
        Op::HyperConnection(op) => hyper_connection::first_matrices(target, op).map(|(_, format)| format).collect(),
        Op::Join(op) => vec![op.matrix.format],
        Op::Embed(_) | Op::Unpack(_) | Op::Attention(_) | Op::DeltaNet(_) | Op::Ngram(_) => Vec::new(),
    }
}
