//! The seam between the engine and whatever runs a network.

mod images;
mod offload;
mod pipeline;
mod profile;
mod sampling;
mod stopwatch;
mod validator;
mod work;

use std::ops::{DerefMut, Range};

pub use images::{Embeddings, ImageSpan, RopePositions};
pub use offload::{CacheFootprint, Offload, RUN_AHEAD_TIMEOUT, STREAMING_TOKENS, Traffic};
pub use pipeline::Pipeline;
pub use profile::{Span, Stage};
pub(crate) use sampling::all_finite;
pub use sampling::{Adjustment, Picked, Sampling};
pub(crate) use stopwatch::Stopwatch;
pub use validator::CallValidator;
pub use work::{Arithmetic, Work};

use crate::Result;
pub use crate::network::PAGE_TOKENS;
use crate::network::{Buffer, Network, TokenGrid};

/// The most rows in a decode step or in one pass of the head.
pub const MAX_DECODE_ROWS: usize = 8;

/// How keys and values are stored. The reference keeps f32 whatever this says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    #[default]
    F16,
    /// One f16 scale for every 32 values.
    Int8,
}

/// The sizes that a back end allocates for, once, at load.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tokens in one sequence.
    pub context: usize,
    /// The most tokens in one prompt chunk.
    pub chunk: usize,
    /// Sequences that can run. They are also state slots `0..sequences`.
    pub sequences: usize,
    /// Further state slots, which only [`Backend::copy_state`] and a [`Checkpoint`] touch.
    pub checkpoints: usize,
    /// KV pages, shared by all sequences.
    pub pages: usize,
    pub kv: KvType,
    /// Only for a card: pages from this number on keep their keys and values in pinned RAM.
    pub resident_pages: Option<usize>,
    /// Only for a card: this many of the checkpoints, the last, are in pinned RAM.
    pub spilled_checkpoints: usize,
    /// Only for a card. Without it, all weights are resident.
    pub offload: Option<Offload>,
}

/// Bytes of a device's memory that a loaded network takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: usize,
    pub kv: usize,
    /// Recurrent state and its checkpoints.
    pub state: usize,
    pub scratch: usize,
    /// Of the KV cache in pinned RAM, which is no part of the total.
    pub spilled_kv: usize,
    /// Of checkpoints, likewise.
    pub spilled_state: usize,
    /// Of the vision encoder's weights, likewise. They are pinned for the first image.
    pub pinned_encoder: usize,
    /// With an [`Offload`]. The routed experts are then no part of `weights`.
    pub cache: Option<CacheFootprint>,
}

impl Footprint {
    pub fn total(&self) -> usize {
        self.weights + self.kv + self.state + self.scratch + self.cache.map_or(0, |cache| cache.pool_bytes)
    }
}

/// A device, as the log and `/props` name it.
#[derive(Clone, Debug)]
pub struct Description {
    /// `reference`, `cpu`, `cuda` or `hip`.
    pub backend: &'static str,
    /// As `--gpu` counts them; none on a CPU.
    pub cards: Vec<usize>,
    /// The card or processor, with its architecture or thread count.
    pub name: String,
    /// The instruction set or the GPU tier, such as `avx2` or `matrix`.
    pub kernels: String,
    /// The run-time kernel compiler and its version.
    pub compiler: Option<String>,
    /// VRAM that was free when the device was opened; `None` where the network lives in RAM.
    pub free_vram: Option<usize>,
    /// A generous estimate of the VRAM that the driver takes for us: the context, kernels and graphs.
    pub driver_vram: usize,
    /// The card's memory is the machine's RAM.
    pub unified_memory: bool,
    /// A card's, as its compiler spells it.
    pub architecture: Option<String>,
    /// That a card's launches may use.
    pub sm_count: Option<usize>,
    /// On a card, what meets quantized weights in a prompt: `int8` or `f16`.
    pub prompt_activations: Option<&'static str>,
}

/// Choices of a prompt that change its rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PrefillPath {
    /// Every matmul but the router's writes f16, saturating at the largest finite value. Sums stay f32.
    pub f16_products: bool,
    /// Experts go through the fused kernels.
    pub fused_experts: bool,
}

/// Consecutive tokens of one sequence's prompt.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    pub sequence: usize,
    /// The position of the first token.
    pub start: usize,
    pub tokens: &'a [u32],
    pub prefill_path: PrefillPath,
    pub checkpoint: Option<Checkpoint>,
    /// Its images' rows, which replace the results of [`Network::embedding`]. Other operations still see `tokens`.
    pub embeddings: &'a [Embeddings<'a>],
}

impl<'a> Chunk<'a> {
    /// Of sequence 0, on the default prefill path.
    pub fn new(start: usize, tokens: &'a [u32]) -> Chunk<'a> {
        Chunk { sequence: 0, start, tokens, prefill_path: PrefillPath::default(), checkpoint: None, embeddings: &[] }
    }

    /// Its tokens after the checkpoint.
    pub fn tail(&self) -> usize {
        self.checkpoint.map_or(0, |checkpoint| checkpoint.tail)
    }

    pub fn rows(&self) -> Vec<Row> {
        let row = |(&token, position)| Row { sequence: self.sequence, position, token };
        self.tokens.iter().zip(self.start..).map(row).collect()
    }
}

/// A [`Backend::copy_state`] from within a chunk.
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    pub slot: usize,
    /// The chunk's tokens that follow it: at most [`MAX_DECODE_ROWS`], and not all.
    pub tail: usize,
}

/// One token of a decode step. Rows of one sequence are adjacent and have consecutive positions.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub sequence: usize,
    pub position: usize,
    pub token: u32,
}

/// Each sequence's rows of a step.
pub fn runs(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|row, next| row.sequence == next.sequence)
}

/// What a back end keeps of a sequence, in the units that can leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// A KV page of every layer, with the indexer's keys.
    Page(u32),
    /// A state slot.
    State(usize),
}

/// A [`Part`] in host memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saved {
    /// In the back end's own layout: they fit only the same kind of device, network and [`KvType`].
    pub bytes: Vec<u8>,
    /// The tokens that a state has read. 0 for a page.
    pub position: usize,
}

/// Hardware that can load a network.
pub trait Device: Send {
    fn description(&self) -> &Description;

    /// What [`Device::load`] would take. Allocates nothing large and reads no matrix.
    fn footprint(&self, network: &Network, limits: &Limits) -> Result<Footprint>;

    fn load(&self, network: Network, limits: Limits) -> Result<Box<dyn Backend>>;

    /// Measured now, if this is a card.
    fn bandwidths(&self) -> Result<Option<Bandwidths>> {
        Ok(None)
    }

    /// A card's rate from pinned RAM, in bytes a second, as it was at its first use here. So plans that rest on it repeat.
    fn usual_link_rate(&self) -> Result<Option<f64>> {
        Ok(None)
    }
}

/// In bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidths {
    /// Read plus written, in a copy.
    pub vram: f64,
    /// From pinned RAM to the card.
    pub link: f64,
}

/// See [`Backend::fill`].
pub type Fill<'a> = &'a mut dyn FnMut(usize, &mut [f32]);

/// Host memory for rows: see [`Backend::allocate_rows`].
pub type HostRows = Box<dyn DerefMut<Target = [f32]> + Send>;

/// A loaded network with its caches.
///
/// A sequence continues at its next position, or starts over at 0. It may also continue from an earlier position if the
/// network has no recurrent state, or after [`Backend::copy_state`] or [`Backend::rewind`] has brought back that state.
///
/// Calls return when their work is done, because behind an expert cache the host serves the card all through a step. Back
/// ends that are to work at the same time each need a thread, which a [`Pipeline`] gives them.
pub trait Backend: Send {
    /// Position `p` of `sequence` now lives in KV page `pages[p / PAGE_TOKENS]`.
    fn map_pages(&mut self, sequence: usize, pages: &[u32]) -> Result<()>;

    /// The sequence now has these images, in order, which decides its [`RopePositions`]. Only chunks read their tokens.
    fn place_images(&mut self, sequence: usize, images: &[ImageSpan]) -> Result<()>;

    /// Runs the vision encoder on `[grid.patches(), a patch's levels]`, and gives `[grid.tokens(), embedding width]`.
    /// What buffers held is lost, but not the logits.
    fn encode(&mut self, grid: TokenGrid, patches: &[u8]) -> Result<Vec<f32>>;

    /// Fills the first rows of a buffer for the next step, as with n-gram rows that were looked up on the host.
    /// With an [`Offload`] they must be as many as that step has, and what buffers held before may be lost.
    /// `fill` makes the `length` values in place: it gets runs of whole rows in order, each with its first row's number.
    fn fill(&mut self, buffer: Buffer, length: usize, fill: Fill) -> Result<()>;

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        let mut left = values;
        self.fill(buffer, values.len(), &mut |_, run| {
            run.copy_from_slice(left.split_off(..run.len()).expect("the runs add up to the length"));
        })
    }

    /// Rows of the logits, or of a buffer that the last operation to touch it wrote.
    fn read(&mut self, buffer: Buffer, rows: Range<usize>) -> Result<Vec<f32>>;

    /// [`Backend::read`] of the first `rows`, which fill `values`.
    fn read_into(&mut self, buffer: Buffer, rows: usize, values: &mut [f32]) -> Result<()> {
        values.copy_from_slice(&self.read(buffer, 0..rows)?);
        Ok(())
    }

    /// Memory for `length` values, with which [`Backend::write`] and [`Backend::read_into`] are fastest on any of the
    /// vendor's cards.
    fn allocate_rows(&self, length: usize) -> Result<HostRows> {
        Ok(Box::new(vec![0.0; length]))
    }

    /// Runs the body on a chunk.
    fn prompt(&mut self, chunk: &Chunk) -> Result<()>;

    /// [`Backend::fill`], then [`Backend::prompt`]. What comes before the buffer's first use may run during the fill.
    fn fill_and_prompt(&mut self, buffer: Buffer, length: usize, fill: Fill, chunk: &Chunk) -> Result<()> {
        self.fill(buffer, length, fill)?;
        self.prompt(chunk)
    }

    /// Runs the head on `samplings.len()` rows of the last chunk, from `first_row` on, and picks a token for each.
    /// Their logits are then the first rows of the logits buffer, without the samplings' adjustments.
    fn head(&mut self, first_row: usize, samplings: &[Sampling]) -> Result<Vec<Picked>>;

    /// Runs the body and the head on up to [`MAX_DECODE_ROWS`] rows, and picks a token for each. A slice without a head
    /// takes no samplings.
    fn decode(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>>;

    /// [`Backend::decode`], with a short task for the host. It runs while a card does the step, or else before it.
    fn decode_during(&mut self, rows: &[Row], samplings: &[Sampling], task: &mut dyn FnMut()) -> Result<Vec<Picked>> {
        task();
        self.decode(rows, samplings)
    }

    /// Takes back the last `count` rows that a sequence had in its latest decode step, as if they had never run. Its
    /// first row there stays, and no other call may have touched the sequence since. Only the logits outlast this.
    fn rewind(&mut self, sequence: usize, count: usize) -> Result<()>;

    /// Runs the draft block on one row of each of some sequences, and picks a guess of the token after each. A row is
    /// the sequence's next, or follows its last draft row, whose result then stands in for the body's. The sequence
    /// itself does not move.
    fn draft(&mut self, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<Picked>>;

    /// Lets the draft steps that follow guess among the first `vocabulary` tokens only, which spares most of their bytes.
    /// Of their logits, only the first row's for those tokens can then be read. A card keeps graphs for each value, so there should be few.
    fn limit_drafts(&mut self, vocabulary: usize);

    /// Copies KV pages in every layer, with the indexer's keys: from and to, one pair after another.
    fn copy_pages(&mut self, copies: &[(u32, u32)]) -> Result<()>;

    /// Copies all that is not in KV pages (delta nets, convolutions, the indexer's open block) between state slots.
    fn copy_state(&mut self, from: usize, to: usize) -> Result<()>;

    fn export(&mut self, part: Part) -> Result<Saved>;

    /// Brings back what [`Backend::export`] gave, as this or any other page or slot.
    fn import(&mut self, part: Part, saved: &Saved) -> Result<()>;

    /// Behind an expert cache, whether the steps that follow leave the CPU no share of the experts. Their bits are then
    /// those of a resident model, whatever the timing.
    fn keep_all_on_card(&mut self, _all_on_card: bool) {}

    /// Between a prompt's last chunk and its reply: an expert cache takes back the slots that the chunks borrowed, and
    /// refills them for a small share of the chunks' time. The chunk's buffers are lost, but not the logits.
    fn refill_experts(&mut self) -> Result<()> {
        Ok(())
    }

    /// Starts or stops recording where the steps' time goes. While it is off, that costs nothing.
    fn set_profiling(&mut self, _on: bool) -> Result<()> {
        Ok(())
    }

    /// What has been recorded since the last call, in order.
    fn take_spans(&mut self) -> Vec<Span> {
        Vec::new()
    }

    /// What the expert cache has done since loading, if there is one.
    fn traffic(&self) -> Option<Traffic> {
        None
    }
}
