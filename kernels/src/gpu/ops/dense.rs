//! Projections and feed-forward blocks: GEMMs in a prompt, and GEMVs in decode.

use super::attention::{self, AppendArgs};
use super::builder::{Builder, Lifetime, moving};
use super::gemm::{self, ExpertTiling, Gemm, GemmInput, Groups, Heads, Layout, Matmul};
use super::gemv::router_parts::RouterParts;
use super::gemv::{Gemv, Source};
use super::resources::Weights;
use super::rows::{self, ActivateArgs, ROWS};
use super::step::Grid;
use crate::Result;
use crate::gpu::abi::{Epilogue, Rows};
use crate::network::{Attention, FeedForward, Gated, Matrix, Output, Project};

/// Hidden values are the one f16 input that no norm bounds. Stored at this scale they reach a million.
const HIDDEN_SCALE: f32 = 1.0 / 16.0;

/// The matmul at `deferred` may leave its results uncombined until the next that go to the same output.
pub fn project_prompt(builder: &mut Builder, op: &Project, deferred: Option<usize>) -> Result<()> {
    project(builder, op, deferred, None).map(drop)
}

/// A prompt's projection whose GEMM also appends the heads of the attention after it.
pub fn project_heads(builder: &mut Builder, op: &Project, next: &Attention) -> Result<AppendArgs> {
    Ok(project(builder, op, None, Some(next))?.expect("there is an attention").append)
}

fn project(
    builder: &mut Builder,
    op: &Project,
    deferred: Option<usize>,
    next: Option<&Attention>,
) -> Result<Option<Heads>> {
    let matrices: Vec<_> = op.matmuls.iter().map(|(matrix, _)| builder.resources.matrix(matrix)).collect();
    let input = rows::prepare(builder, &op.input, &matrices)?;
    let mut matmuls = Vec::new();
    for (index, ((matrix, output), weights)) in op.matmuls.iter().zip(matrices).enumerate() {
        matmuls.push(if let Output::Store { buffer, scale } = *output {
            Matmul {
                scale,
                ..Matmul::new(weights, builder.resources.written(buffer, builder.prefill_path().f16_products))
            }
        } else {
            let lifetime = if deferred == Some(index) { Lifetime::Deferred } else { Lifetime::Results };
            Matmul::new(weights, builder.results(lifetime, builder.rows, matrix.rows))
        });
    }
    let heads = next.map(|next| Heads { append: attention::appended_by_gemm(builder, next), width: next.head_width });
    gemm::launch(builder, &Gemm { heads, ..Gemm::new(builder.rows, input, &matmuls) })?;
    for (index, ((_, output), matmul)) in op.matmuls.iter().zip(&matmuls).enumerate() {
        if !matches!(output, Output::Store { .. }) {
            rows::combine(builder, matmul.output, output, deferred == Some(index));
        }
    }
    Ok(heads)
}

/// `router` is what the blocks make for the experts that follow, if anything.
pub fn project_decode(builder: &mut Builder, op: &Project, router: RouterParts) -> Result<()> {
    let source = Source::of(builder, &op.input);
    let matmul =
        |(matrix, output): &(Matrix, Output)| (builder.resources.matrix(matrix), builder.epilogue(output, matrix.rows));
    let matmuls: Vec<_> = op.matmuls.iter().map(matmul).collect();
    Gemv { router, spread: true, ..Gemv::new(builder.rows, source, &matmuls) }.launch(builder)
}

pub fn feed_forward(builder: &mut Builder, op: &FeedForward) -> Result<()> {
    if builder.is_prompt() {
        let weights = gated_weights(builder, &op.weights);
        let input = rows::prepare(builder, &op.input, &weights[..2])?;
        let results = gated(builder, input, weights, None, true)?;
        rows::combine(builder, results, &op.output, false);
        return Ok(());
    }
    let ((both, matmuls), source) = (gate_and_up(builder, &op.weights), Source::of(builder, &op.input));
    Gemv { spread: true, ..Gemv::new(builder.rows, source, &matmuls) }.launch(builder)?;
    let down = builder.resources.matrix(&op.weights.down);
    let matmuls = [(down, builder.epilogue(&op.output, down.rows))];
    Gemv::new(builder.rows, Source { rows: both, gated: true, ..Source::default() }, &matmuls).launch(builder)
}

/// For decode: scratch that holds a gate's results and then an up matrix's in each row, with the matmuls that fill it.
pub fn gate_and_up(builder: &mut Builder, weights: &Gated<Matrix>) -> (Rows, [(Weights, Epilogue); 2]) {
    let [gate, up] = [&weights.gate, &weights.up].map(|matrix| builder.resources.matrix(matrix));
    let both = builder.scratch_rows(Lifetime::Op, builder.rows, 2 * gate.rows, false);
    let second_half = Rows { data: both.data.skip(gate.rows * size_of::<f32>()), ..both };
    (both, [(gate, Epilogue::store(both)), (up, Epilogue::store(second_half))])
}

/// The gate, up and down matrices.
pub fn gated_weights(builder: &mut Builder, weights: &Gated<Matrix>) -> [Weights; 3] {
    [&weights.gate, &weights.up, &weights.down].map(|matrix| builder.resources.matrix(matrix))
}

/// What the results of experts are stored times. In f32 they are a sixth of a layer's traffic, so after int8
/// products, which round far more, they are f16 at the hidden values' scale.
pub fn scale_of_parts(builder: &Builder, tiling: ExpertTiling) -> f32 {
    if tiling.layout == Layout::Int8 && !builder.prefill_path().f16_products { HIDDEN_SCALE } else { 1.0 }
}

/// `down . (silu(gate . x) * (up . x))` for each token of a prompt, or for each of its assignments to an expert. If
/// `fused`, one kernel does gate, up and activation, where one can.
pub fn gated(
    builder: &mut Builder,
    input: GemmInput,
    [gate, up, down]: [Weights; 3],
    groups: Option<Groups>,
    fused: bool,
) -> Result<Rows> {
    let (tokens, layout) = (builder.rows, groups.map_or(Layout::F16, |groups| groups.tiling.layout));
    let count = tokens * groups.map_or(1, |groups| groups.outputs_per_input);
    let hidden = builder.scratch_rows(Lifetime::Op, count, gate.rows, true);
    let results = builder.results(Lifetime::Results, count, down.rows.max(2 * gate.rows));
    let meets_int8 = |weights| groups.map_or(gemm::meets_int8(builder.target, &weights, 1), |_| layout == Layout::Int8);
    let [gate_is_int8, up_is_int8, down_is_int8] = [gate, up, down].map(meets_int8);
    if fused && (gate.format == up.format || !(gate_is_int8 || up_is_int8)) {
        let matmul = Matmul { up: Some(up), scale: HIDDEN_SCALE, ..Matmul::new(gate, hidden) };
        gemm::launch(builder, &Gemm { groups, ..Gemm::new(tokens, input, &[matmul]) })?;
    } else {
        // The down matmul's results come later, so their scratch serves until then.
        let (gated, ordered) = (Rows { width: hidden.width, ..results }, layout == Layout::F16Interleaved);
        let arguments = ActivateArgs { gate: gated, up: gated.skip(count), hidden, scale: HIDDEN_SCALE, ordered };
        let matmuls = [Matmul::new(gate, arguments.gate), Matmul::new(up, arguments.up)];
        gemm::launch(builder, &Gemm { groups, ..Gemm::new(tokens, input, &matmuls) })?;
        let (grid, work) = (Grid::new([count], rows::THREADS), moving(count, &[gated, gated, hidden]));
        builder.launch((&ROWS, "activate"), &[], grid, &arguments, work)?;
    }
    let scale = groups.map_or(1.0, |groups| scale_of_parts(builder, groups.tiling));
    let output = Rows { width: down.rows as i32, half: results.half || scale != 1.0, ..results };
    let records = if groups.is_some() {
        // Hidden values have long tails: one scale for 64 of them would add half to their squared error.
        gemm::experts_records(builder.target, &[down], Layout::Int8Shuffled)
    } else {
        gemm::dense_records(count)
    };
    let input = rows::with_records(builder, hidden, count, down_is_int8.then_some(records))?;
    let input = GemmInput { layout, scale: scale / HIDDEN_SCALE, ..input };
    let groups = groups.map(|groups| Groups { outputs_per_input: 1, ..groups });
    gemm::launch(builder, &Gemm { groups, ..Gemm::new(tokens, input, &[Matmul::new(down, output)]) })?;
    Ok(output)
}
