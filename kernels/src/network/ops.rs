//! The operations that models are made of. Shapes describe one token's row; `s` is the logistic function.

use super::{Buffer, Matrix, Stack, Vector};
use crate::quant::Format;

/// `Attention`, `DeltaNet`, `Ngram` and `Join` each own state per sequence, which is empty at position 0.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a network has few, and they are never moved in a step")]
pub enum Op {
    Embed(Embed),
    Unpack(Unpack),
    Project(Project),
    Attention(Attention),
    FeedForward(FeedForward),
    Experts(Experts),
    HyperConnection(HyperConnection),
    DeltaNet(DeltaNet),
    Ngram(Ngram),
    Join(Join),
}

/// `weight * x / sqrt(mean(x^2) + epsilon)`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

/// What a matmul reads: a buffer, normalised on the way if there is a norm. The buffer is not changed.
#[derive(Clone, Debug)]
pub struct Input {
    pub buffer: Buffer,
    pub norm: Option<Norm>,
}

/// Where a result `y` goes.
#[derive(Clone, Copy, Debug)]
pub enum Output {
    /// `buffer = scale * y`. It is never the operation's input.
    Store { buffer: Buffer, scale: f32 },
    /// `buffer += scale * y`. It is the input only of `FeedForward` and `Experts`.
    Add { buffer: Buffer, scale: f32 },
    /// `streams[c] += weights[c] * y` for each stream `c`. `streams` is `[count, width]`, `weights` is `[count]`.
    Inject { streams: Buffer, weights: Buffer },
}

/// `scale * table[token]`, repeated to fill the output's width.
#[derive(Clone, Debug)]
pub struct Embed {
    pub table: Matrix,
    pub scale: f32,
    pub output: Buffer,
}

/// Decodes the blocks that the host has left in `packed`, so that they cross a card's link as the file has them.
#[derive(Clone, Debug)]
pub struct Unpack {
    /// Its values stand for four bytes each: see [`Unpack::packed_width`].
    pub packed: Buffer,
    pub format: Format,
    pub output: Buffer,
}

impl Unpack {
    /// A row's blocks, and padding: kernels read aligned pieces, and up to four bytes beyond the last block.
    pub fn packed_width(format: Format, output_width: usize) -> usize {
        (format.row_bytes(output_width) + 4).next_multiple_of(16) / size_of::<f32>()
    }
}

/// Products that share an input.
#[derive(Clone, Debug)]
pub struct Project {
    pub input: Input,
    pub matmuls: Vec<(Matrix, Output)>,
}

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` with `2i + 1`.
    Neighbours,
    /// `i` with `i + frequencies.len()`.
    Halves,
}

/// Turns pair `i` of a head by the f32 product `position * frequencies[i]`, and multiplies it by `magnitude`.
/// Values beyond the pairs are left alone. After an image the position is not the token's index: see
/// [`crate::backend::RopePositions`].
#[derive(Clone, Debug)]
pub struct Rope {
    pub pairing: Pairing,
    pub frequencies: Vector,
    pub magnitude: f32,
}

/// Norms and turns queries and keys, appends keys and values to its cache, and attends causally.
/// Query head `h` reads KV head `h / (heads / kv_heads)`. It may overwrite its inputs.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `[heads, head_width]`, or `[heads, (query, gate), head_width]` if `gated`.
    pub query: Buffer,
    /// `[kv_heads, head_width]`.
    pub key: Buffer,
    /// `[kv_heads, head_width]`.
    pub value: Buffer,
    /// `[heads, head_width]`, multiplied by `s(gate)` if `gated`.
    pub output: Buffer,
    pub heads: usize,
    pub kv_heads: usize,
    /// A multiple of 32, at most 256.
    pub head_width: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub gated: bool,
    /// Per head, before the rope.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub rope: Rope,
    pub indexer: Option<Indexer>,
}

/// Makes attention sparse. A token at position `p` sees the `budget_blocks` best of the `(p + 1) / block_tokens` whole
/// blocks, and the tokens after the last whole block. A block's key is the mean of its raw keys, normed, then turned by
/// the attention's rope at its first position. Its score is `sum over heads of max(0, query . key)`, with the queries
/// normed and turned too. The lower block wins a tie.
#[derive(Clone, Debug)]
pub struct Indexer {
    /// `[heads, width]`.
    pub query: Buffer,
    /// `[width]`.
    pub key: Buffer,
    pub heads: usize,
    pub width: usize,
    /// Divides [`crate::backend::PAGE_TOKENS`].
    pub block_tokens: usize,
    pub budget_blocks: usize,
    pub query_norm: Norm,
    pub key_norm: Norm,
}

/// `down . (silu(gate . x) * (up . x))`, with one matrix each or one for each expert.
#[derive(Clone, Debug)]
pub struct Gated<Weights> {
    pub gate: Weights,
    pub up: Weights,
    pub down: Weights,
}

#[derive(Clone, Debug)]
pub struct FeedForward {
    pub input: Input,
    pub weights: Gated<Matrix>,
    pub output: Output,
}

/// The `chosen` experts with the largest `router . x`, weighted by a softmax over those logits alone, plus the shared
/// expert. The router works in f32 on the unrounded input, and the lower expert wins a tie.
#[derive(Clone, Debug)]
pub struct Experts {
    pub input: Input,
    pub router: Matrix,
    pub chosen: usize,
    pub routed: Gated<Stack>,
    pub shared: Option<SharedExpert>,
    pub output: Output,
}

#[derive(Clone, Debug)]
pub struct SharedExpert {
    pub weights: Gated<Matrix>,
    /// One row: the expert's weight is `s(gate . x)`, or 1 without it.
    pub gate: Option<Matrix>,
}

/// Reads a block's input from `count` residual streams. With `n` the streams normed one by one:
/// `m = s(up . silu(down . n / count))`, and `output[d]` is the mean over streams `c` of `m[c, d] * n[c, d]`.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// `[count, width]`, as is the norm's weight. The width is a multiple of 32.
    pub streams: Buffer,
    pub count: usize,
    pub norm: Norm,
    pub down: Matrix,
    pub up: Matrix,
    /// Writes `2 s(matrix . n / count)` to a `[count]` buffer, for [`Output::Inject`].
    pub inject: Option<(Matrix, Buffer)>,
    pub output: Buffer,
}

/// A causal convolution of each channel over tokens. The last tap is the present token.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// `[channels, taps]`.
    pub weights: Vector,
    pub taps: usize,
    /// Tokens between taps.
    pub dilation: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Sigmoid,
    Silu,
}

/// A gated delta net. `(q, k, v) = silu(convolution(qkv))`; `q` and `k` get unit length (1e-6 under the root), and `q`
/// is divided by `sqrt(head_width)`. Value head `j` uses key head `j % key_heads` and an f32 state `S`:
/// `S *= exp(decay[j] * softplus(alpha[j] + alpha_bias[j]))`, `S += k (s(beta[j]) (v - S^T k))^T`,
/// `output[j] = norm(S^T q) * gate_activation(gate[j])`. It may overwrite its inputs.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Queries `[key_heads, head_width]`, keys likewise, then values `[value_heads, head_width]`.
    pub qkv: Buffer,
    /// `[value_heads, head_width]`.
    pub gate: Buffer,
    /// `[value_heads]`.
    pub alpha: Buffer,
    /// `[value_heads]`.
    pub beta: Buffer,
    /// `[value_heads, head_width]`.
    pub output: Buffer,
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of 32, at most 128.
    pub head_width: usize,
    pub convolution: Convolution,
    /// `[value_heads]`, negative.
    pub decay: Vector,
    /// `[value_heads]`.
    pub alpha_bias: Vector,
    /// `[head_width]`, for every head.
    pub norm: Norm,
    pub gate_activation: Activation,
}

/// Adds an n-gram embedding to the residual streams; every norm is stream by stream.
/// `a[c] = key_norm(key)[c] . query_norm(streams)[c] / sqrt(width)`,
/// `u[c] = s(sign(a[c]) sqrt(max(|a[c]|, 1e-6))) value`, `streams += u + silu(convolution(convolution_norm(u)))`.
/// It may overwrite `key` and `value`.
#[derive(Clone, Debug)]
pub struct Ngram {
    /// `[count, width]`, as are `key` and the norms' weights. The width is a multiple of 32.
    pub streams: Buffer,
    pub count: usize,
    pub key: Buffer,
    /// `[width]`.
    pub value: Buffer,
    pub key_norm: Norm,
    pub query_norm: Norm,
    pub convolution_norm: Norm,
    pub convolution: Convolution,
}

/// Starts a draft block's residual: `streams[c] = matrix . [embedding_norm(embedding) | norm(before)[c]]`, where `before`
/// is the previous token's `source`, or zeros at position 0. `norm` is stream by stream. No prefill path rounds the matmul.
#[derive(Clone, Debug)]
pub struct Join {
    /// `[count, width]`, as are `streams` and the weight of `norm`. The width is a multiple of 32.
    pub source: Buffer,
    pub count: usize,
    pub norm: Norm,
    /// `[width]`.
    pub embedding: Buffer,
    pub embedding_norm: Norm,
    pub matrix: Matrix,
    pub streams: Buffer,
}
