//! A network with the memory that its launches use.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::attention::Pages;
use super::handoff::Mailbox;
use super::mix::splits_by_stream;
use super::sample::{Pick, TokenAdjustment};
use super::{Lowering, Pass};
use crate::Result;
use crate::backend::{Footprint, Limits, MAX_DECODE_ROWS, PAGE_TOKENS, Route};
use crate::gpu::Tier;
use crate::gpu::abi::{Ptr, Rows, StepRow};
use crate::gpu::driver::Address;
use crate::gpu::jit::Variant;
use crate::gpu::memory::{Key, Kind, Memory};
use crate::gpu::offload::Layout;
use crate::gpu::pinned::FromCard;
use crate::gpu::queue::Queue;
use crate::gpu::upload::{Contents, stack_table_bytes};
use crate::network::{Buffer, Matrix, Network, Op, Stack, Vector};
use crate::quant::Format;

/// A matrix on the card, or one for each expert.
#[derive(Clone, Copy)]
pub struct Weights {
    /// The matrix, or for experts the table of their addresses.
    pub address: Ptr<u8>,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

/// The buffers and scratch of one prompt chunk, in memory that the expert cache lends.
struct Loan {
    rows: usize,
    memory: Memory,
}

/// The driver's page tables take 8 bytes of VRAM for every 4 KiB of pinned memory, at most.
const PINNED_PER_TABLE_BYTE: usize = 512;

pub struct Program {
    pub network: Arc<Network>,
    pub limits: Limits,
    pub(super) tier: Tier,
    pub(super) sm_count: usize,
    /// A bit for each format that a decode step's dense matmuls may meet: one kernel serves them all.
    pub(super) dense_formats: usize,
    /// Which buffers hold f16 at present.
    halves: Vec<bool>,
    pub memory: Memory,
    /// A step's picked tokens.
    pub picked: FromCard<u32>,
    pub mailbox: Mailbox,
    loan: Option<Loan>,
    /// What the survey found the largest chunk to borrow.
    largest_loan: usize,
}

/// Routers work in f32, so the rare quantized one is widened.
fn exact_format(matrix: &Matrix) -> Format {
    if matrix.format.is_quantized() { Format::F32 } else { matrix.format }
}

pub fn format_bits(formats: impl IntoIterator<Item = Format>) -> usize {
    formats.into_iter().fold(0, |bits, format| bits | 1 << format as usize)
}

fn dense_formats(op: &Op) -> Vec<Format> {
    match op {
        Op::Project(op) => op.products.iter().map(|(matrix, _)| matrix.format).collect(),
        Op::FeedForward(op) => vec![op.weights.gate.format, op.weights.up.format, op.weights.down.format],
        Op::Experts(op) => {
            let exact = op.shared.iter().flat_map(|shared| &shared.gate).chain([&op.router]).map(exact_format);
            let shared = op.shared.iter().flat_map(|shared| [shared.weights.gate.format, shared.weights.up.format]);
            exact.chain(shared).collect()
        }
        Op::Mix(op) => {
            let format = |matrix: &Matrix| if splits_by_stream(matrix, op.count) { matrix.format } else { Format::F32 };
            op.inject.iter().map(|(matrix, _)| matrix).chain([&op.down]).map(format).collect()
        }
        Op::Join(op) => vec![op.matrix.format],
        Op::Embed(_) | Op::Unpack(_) | Op::Attention(_) | Op::DeltaNet(_) | Op::Ngram(_) => Vec::new(),
    }
}

impl Program {
    pub fn new(network: Network, limits: Limits, tier: Tier, sm_count: usize, separate_allocations: bool) -> Program {
        Program {
            dense_formats: format_bits(network.ops().flat_map(dense_formats)),
            halves: vec![false; network.widths.len()],
            network: Arc::new(network),
            limits,
            tier,
            sm_count,
            memory: Memory::new(separate_allocations),
            picked: FromCard::default(),
            mailbox: Mailbox::default(),
            loan: None,
            largest_loan: 0,
        }
    }

    /// Lowers every kind of step, to learn the memory and the kernels that they need. Scratch grows with the rows, so
    /// the largest steps bound it.
    pub fn survey(&mut self) -> Result<HashSet<Variant>> {
        let mut variants = HashSet::new();
        let chunk = self.limits.chunk.min(self.limits.context);
        if let Some(offload) = self.limits.offload {
            self.cache_regions(&offload);
            self.largest_loan = self.survey_loan(&mut variants, chunk)?;
            self.loan = None;
        }
        self.survey_prompts(&mut variants, chunk.min(self.held_rows()))?;
        for rows in [1, 2, 4, MAX_DECODE_ROWS] {
            self.forget_halves();
            self.lower(&mut variants, Pass::Decode, rows)?;
            if self.network.draft.is_some() {
                self.lower(&mut variants, Pass::Draft, rows)?;
            }
        }
        let _ = (self.steps(), self.pages());
        variants.insert(super::spill::page_copier());
        Ok(variants)
    }

    fn survey_prompts(&mut self, variants: &mut HashSet<Variant>, chunk: usize) -> Result<()> {
        let fused = Route { f16_products: false, fused_experts: true };
        let mut prompts = vec![(0, fused, chunk), (self.limits.context - chunk, fused, chunk), (0, fused, 1)];
        prompts.extend([(0, Route::default(), chunk), (0, Route { f16_products: true, fused_experts: false }, 1)]);
        for (start, route, rows) in prompts {
            self.forget_halves();
            self.lower(variants, Pass::Prompt { start, route, tail: 0 }, rows)?;
        }
        self.forget_halves();
        // The host may touch these even if no kernel does.
        (0..self.halves.len()).for_each(|index| _ = self.buffer(Buffer(index)));
        Ok(())
    }

    /// Starts a new loan for steps of `rows`, and gives its bytes. A decode step's rows need none.
    fn survey_loan(&mut self, variants: &mut HashSet<Variant>, rows: usize) -> Result<usize> {
        self.loan = (rows > MAX_DECODE_ROWS).then(|| Loan { rows, memory: Memory::new(false) });
        if self.loan.is_some() {
            self.survey_prompts(variants, rows.min(self.limits.context))?;
        }
        Ok(self.loan.as_ref().map_or(0, |loan| loan.memory.bytes()))
    }

    /// Replaces the loan by one for steps of `rows`, at the address that `lend` gives for its bytes, or keeps the old.
    pub fn borrow(&mut self, rows: usize, lend: impl FnOnce(usize) -> Result<Address>) -> Result<()> {
        let old = self.loan.take();
        let address = self.survey_loan(&mut HashSet::new(), rows).and_then(lend).inspect_err(|_| self.loan = old)?;
        self.loan.iter_mut().for_each(|loan| loan.memory.lay_out(address));
        Ok(())
    }

    /// Rows that the buffers have at present, but for the logits.
    pub fn held_rows(&self) -> usize {
        let own = if self.limits.offload.is_some() { MAX_DECODE_ROWS } else { self.limits.buffer_rows() };
        self.loan.as_ref().map_or(own, |loan| loan.rows)
    }

    /// Where the buffers and a prompt's scratch are.
    pub(super) fn step_memory(&mut self) -> &mut Memory {
        self.loan.as_mut().map_or(&mut self.memory, |loan| &mut loan.memory)
    }

    /// After the survey.
    pub fn footprint(&self) -> Footprint {
        let mut footprint = self.memory.footprint();
        if let Some(offload) = &self.limits.offload {
            let cache = Layout::new(&self.network, offload).footprint(self.limits.chunk, self.largest_loan);
            footprint.scratch += if offload.pins { cache.host_bytes / PINNED_PER_TABLE_BYTE } else { 0 };
            footprint.cache = Some(cache);
        }
        footprint.scratch += (footprint.spilled_kv + footprint.spilled_state) / PINNED_PER_TABLE_BYTE;
        footprint
    }

    pub fn lower(&mut self, queue: &mut dyn Queue, pass: Pass, rows: usize) -> Result<()> {
        self.lower_part(queue, pass, rows, 0..usize::MAX)
    }

    /// Only those of the pass's operations that are among `ops`.
    pub fn lower_part(&mut self, queue: &mut dyn Queue, pass: Pass, rows: usize, ops: Range<usize>) -> Result<()> {
        let network = self.network.clone();
        let (head, tail, end) = (network.body.len(), network.body.len() + network.head.len(), network.ops().count());
        let runs = |place: &usize| match pass {
            Pass::Prompt { .. } => *place < head,
            Pass::Head { .. } => (head..tail).contains(place),
            Pass::Decode => *place < tail,
            Pass::Draft => network.draft_part().contains(place) || *place >= tail,
        };
        let mut lowering = Lowering {
            program: self,
            queue,
            pass,
            rows,
            op: 0,
            end: ops.end,
            taken: [0; 3],
            pieces: 0,
            pending: None,
            deferred: None,
            appended: None,
            router_parts: Default::default(),
        };
        for (place, op) in network.ops().enumerate().filter(|(place, _)| runs(place) && ops.contains(place)) {
            lowering.lower(place, op)?;
        }
        if lowering.is_prompt() {
            return lowering.flush();
        }
        if let Some((place, join)) = network.join().filter(|_| pass == Pass::Draft) {
            lowering.remember_draft(place, join)?;
        }
        lowering.begin(end);
        lowering.sample()
    }

    /// A decode step writes only f32.
    pub fn forget_halves(&mut self) {
        self.halves.fill(false);
    }

    pub fn buffer(&mut self, buffer: Buffer) -> Rows {
        let (width, is_logits) = (self.network.width(buffer), buffer == self.network.logits);
        let (rows, memory) =
            if is_logits { (MAX_DECODE_ROWS, &mut self.memory) } else { (self.held_rows(), self.step_memory()) };
        let address = memory.place(Key::Buffer(buffer.0), Kind::Scratch, rows * width * size_of::<f32>(), || None);
        Rows { data: Ptr::new(address), width: width as i32, half: self.halves[buffer.0] }
    }

    /// A buffer that is about to be overwritten, in f16 or f32. The residual, which the head reads, stays f32.
    pub fn written(&mut self, buffer: Buffer, half: bool) -> Rows {
        self.halves[buffer.0] = half && buffer != self.network.residual;
        self.buffer(buffer)
    }

    pub(super) fn named<T>(&mut self, name: &'static str, count: usize) -> Ptr<T> {
        Ptr::new(self.memory.place(Key::Named(name), Kind::Scratch, count * size_of::<T>(), || None))
    }

    /// [`MAX_DECODE_ROWS`] of them, and then the steps' rows, so that one copy brings both.
    pub fn picks(&mut self) -> Ptr<Pick> {
        let bytes = MAX_DECODE_ROWS * size_of::<Pick>() + self.limits.buffer_rows() * size_of::<StepRow>();
        self.named::<u8>("picks and steps", bytes).cast()
    }

    pub(super) fn steps(&mut self) -> Ptr<StepRow> {
        self.picks().skip(MAX_DECODE_ROWS).cast()
    }

    pub fn adjustments(&mut self) -> Ptr<TokenAdjustment> {
        self.named("adjustments", MAX_DECODE_ROWS * self.network.width(self.network.logits))
    }

    pub fn pages(&mut self) -> Pages {
        let per_sequence = self.limits.context.div_ceil(PAGE_TOKENS);
        Pages { table: self.named("pages", self.limits.sequences * per_sequence), per_sequence: per_sequence as i32 }
    }

    /// Kernels leave them at 0 between uses.
    pub(super) fn counters(&mut self, name: &'static str, count: usize) -> Ptr<i32> {
        self.zeros(Key::OfOp(name, count), count)
    }

    /// Scratch that is 0 at load.
    pub(super) fn zeros<T>(&mut self, key: Key, count: usize) -> Ptr<T> {
        let bytes = count * size_of::<T>();
        Ptr::new(self.memory.place(key, Kind::Scratch, bytes, || Some(Contents::Bytes(vec![0; bytes].into()))))
    }

    /// An operation's cache, with `count` values for each page.
    pub(super) fn paged<T>(&mut self, name: &'static str, op: usize, count: usize) -> Ptr<T> {
        let bytes = count * size_of::<T>();
        Ptr::new(self.memory.place(Key::OfOp(name, op), Kind::Kv(bytes), bytes * self.limits.pages, || None))
    }

    /// An operation's state, with `count` values for each slot.
    pub(super) fn state<T>(&mut self, name: &'static str, op: usize, count: usize) -> Ptr<T> {
        let (key, bytes, spilled) = (Key::OfOp(name, op), count * size_of::<T>(), self.limits.spilled_checkpoints);
        let address =
            self.memory.place(key, Kind::State(bytes), bytes * (self.limits.state_slots() - spilled), || None);
        self.memory.spill(key, bytes * spilled);
        Ptr::new(address)
    }

    fn weights<T>(&mut self, key: Key, bytes: usize, contents: impl FnOnce() -> Contents) -> Ptr<T> {
        Ptr::new(self.memory.place(key, Kind::Weights, bytes, || Some(contents())))
    }

    pub(super) fn vector(&mut self, vector: &Vector) -> Ptr<f32> {
        let key = Key::Weights("vector", (vector.as_ptr().addr(), vector.len()));
        self.weights(key, size_of_val(&**vector), || Contents::Vector(vector.clone()))
    }

    pub(super) fn matrix(&mut self, matrix: &Matrix) -> Weights {
        let &Matrix { ref bytes, format, rows, columns } = matrix;
        let address =
            self.weights(Key::Weights("matrix", bytes.identity()), bytes.len(), || Contents::Bytes(bytes.clone()));
        Weights { address, format, rows, columns }
    }

    pub(super) fn exact_matrix(&mut self, matrix: &Matrix) -> Weights {
        let (format, &Matrix { rows, columns, .. }) = (exact_format(matrix), matrix);
        if format == matrix.format {
            return self.matrix(matrix);
        }
        let key = Key::Weights("widened", matrix.bytes.identity());
        let address = self.weights(key, rows * format.row_bytes(columns), || Contents::Widened(matrix.clone()));
        Weights { address, format, rows, columns }
    }

    pub(super) fn stack(&mut self, stack: &Stack) -> Weights {
        let bytes = stack_table_bytes(stack) + stack.count * stack.expert_bytes();
        let address =
            self.weights(Key::Weights("stack", stack.bytes.identity()), bytes, || Contents::Experts(stack.clone()));
        Weights { address, format: stack.format, rows: stack.rows, columns: stack.columns }
    }
}
