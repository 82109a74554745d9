//! Matmuls with a prompt's many tokens. Each kernel is a file that implements [`GemmKernel`].

mod problem;
mod tiled;

pub use int8::{experts_records, meets_int8};
pub use int8_long::dense_records;
pub use problem::{
    ExpertTile, ExpertTiling, Gemm, GemmInput, Groups, Heads, Layout, Matmul, RECORD_BYTES, RECORD_VALUES,
};
pub use tiled::{NARROW_TILE, WIDE_TILE};

use super::builder::Builder;
use super::resources::Weights;
use super::target::{Activations, Target};
use crate::Result;
use crate::gpu::tier::Tier;

/// Declares each module, and lists its `KERNEL`.
macro_rules! kernels {
    ($($module:ident,)*) => {
        $(mod $module;)*
        static KERNELS: &[&dyn GemmKernel] = &[$(&$module::KERNEL),*];
    };
}

// The first that takes a GEMM runs it, so the fastest come first.
kernels! {
    int8_long,
    int8_experts,
    int8,
    few_rows,
    hopper_dense,
    hopper_experts,
    plain_f16,
    mma_f16,
    wmma,
    dot,
}

pub trait GemmKernel: Sync {
    fn runs_on(&self, tier: Tier) -> bool;

    /// The layouts of input that it reads.
    fn layouts(&self) -> &'static [Layout];

    /// Whether it can do all of this GEMM, in the card's shared memory.
    fn takes(&self, target: Target, gemm: &Gemm) -> bool;

    /// Describes the launches of a GEMM that it takes.
    fn launch(&self, builder: &mut Builder, gemm: &Gemm) -> Result<()>;

    /// How it wants tokens grouped for experts with these gate, up and down matrices, if it has a wish.
    fn expert_tiling(&self, _target: Target, _weights: [Weights; 3], _tokens_each: usize) -> Option<ExpertTiling> {
        None
    }

    /// What it does beyond plain dense matmuls, for any format. `None` leaves that to the next kernel.
    fn extras(&self, _tier: Tier) -> Option<Extras> {
        None
    }
}

/// What a card's dense GEMM can take over from other kernels.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// It reads two f16 terms for each value, which comes close to f32's accuracy on the matrix units.
    pub two_terms: bool,
    /// It has few, large tiles, so a small matrix keeps more SMs busy if its columns are split.
    pub splits_small_matrices: bool,
    /// It weighs a hyper-connection's four streams itself, up to this rank.
    pub widest_stream_rank: usize,
    /// It norms, turns and appends attention's heads: see [`Heads`].
    pub appends_heads: bool,
}

fn kernels_on(target: Target) -> impl Iterator<Item = &'static dyn GemmKernel> {
    KERNELS.iter().copied().filter(move |kernel| kernel.runs_on(target.tier))
}

pub fn extras(target: Target) -> Extras {
    let extras = kernels_on(target).find_map(|kernel| kernel.extras(target.tier)).unwrap_or_default();
    Extras { appends_heads: extras.appends_heads && target.activations == Activations::F16, ..extras }
}

/// For experts that get about `tokens_each`.
pub fn expert_tiling(target: Target, weights: [Weights; 3], tokens_each: usize) -> ExpertTiling {
    let wish = kernels_on(target).find_map(|kernel| kernel.expert_tiling(target, weights, tokens_each));
    wish.unwrap_or(ExpertTiling { tokens: NARROW_TILE, unit: NARROW_TILE / 4, layout: Layout::F16 })
}

/// Dense matmuls of each of the step's rows.
pub fn dense(builder: &mut Builder, input: GemmInput, matmuls: &[Matmul]) -> Result<()> {
    launch(builder, &Gemm::new(builder.rows, input, matmuls))
}

/// Each matmul reads the input as int8 if it comes so too, and its weights meet that.
pub fn launch(builder: &mut Builder, gemm: &Gemm) -> Result<()> {
    let (target, input) = (builder.target, gemm.input);
    let reads_records = |matmul: &&Matmul| input.records.0 != 0 && meets_int8(target, &matmul.weights, input.splits);
    let (int8, others): (Vec<Matmul>, Vec<Matmul>) = gemm.matmuls.iter().partition(reads_records);
    let parts = [(others, input), (int8, input.as_int8(gemm.matmuls[0].weights.columns))];
    let mut parts = parts.iter().filter(|(matmuls, _)| !matmuls.is_empty());
    parts.try_for_each(|(matmuls, input)| launch_alike(builder, &Gemm { matmuls, input: *input, ..*gemm }))
}

/// In one piece if a kernel takes it, and otherwise in runs of one format.
fn launch_alike(builder: &mut Builder, gemm: &Gemm) -> Result<()> {
    let target = builder.target;
    let kernel_for = |gemm: &Gemm| {
        kernels_on(target).find(|kernel| kernel.layouts().contains(&gemm.input.layout) && kernel.takes(target, gemm))
    };
    if let Some(kernel) = kernel_for(gemm) {
        return kernel.launch(builder, gemm);
    }
    let mut sorted = gemm.matmuls.to_vec();
    sorted.sort_by_key(Matmul::formats);
    let alike = sorted.chunk_by(|matmul, next| matmul.formats() == next.formats());
    alike.flat_map(|alike| alike.chunks(tiled::MOST_MATMULS)).try_for_each(|matmuls| {
        let part = Gemm { matmuls, ..*gemm };
        kernel_for(&part).expect("extras and tilings are asked only of kernels that have them").launch(builder, &part)
    })
}
