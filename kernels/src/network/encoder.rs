//! A vision encoder as data: a transformer without state, from an image's patches to rows that stand for tokens.

use super::{Matrix, Vector};

/// Patches that merge into one token: two by two.
pub const GROUP_PATCHES: usize = 4;

/// ```text
/// x = embedding(the patch's levels, normalised) + the patch's sample of `positions`
/// for each block:  x += attention(x);  x += feed_forward(x)
/// token = merger(the four x of a group, side by side)
/// ```
#[derive(Clone, Debug)]
pub struct Encoder {
    /// For red, green and blue: a level of 0 to 255 becomes `(level - mean) * factor`.
    pub means: [f32; 3],
    pub factors: [f32; 3],
    /// Its inputs are `[(red, green, blue), pixels]`, with a multiple of 32 pixels. Its outputs, the encoder's width, are a
    /// multiple of 32 too.
    pub embedding: Linear,
    /// `[side, side, width]`. It is sampled bilinearly, with its corners on the image's corner patches.
    pub positions: Vector,
    pub blocks: Vec<EncoderBlock>,
    pub merger: Perceptron,
    /// Of each block's attention. A head has a multiple of 4 values, at most 128.
    pub heads: usize,
    /// A quarter of a head's width. Value `j` of a query or key turns with the one half a head further: in the first
    /// quarter by the patch's row times frequency `j`, and in the second likewise by its column.
    pub frequencies: Vector,
    /// In one image. Memory is planned for it.
    pub most_tokens: usize,
}

/// Attention in which every patch sees all, with scores divided by the root of a head's width; then a perceptron.
#[derive(Clone, Debug)]
pub struct EncoderBlock {
    pub norm: LayerNorm,
    /// Gives `[(query, key, value), heads, head width]`.
    pub qkv: Linear,
    pub output: Linear,
    pub feed_forward: Perceptron,
}

/// `down(gelu(up(norm(x))))`. The norm takes one patch at a time.
#[derive(Clone, Debug)]
pub struct Perceptron {
    pub norm: LayerNorm,
    pub up: Linear,
    pub gelu: Gelu,
    pub down: Linear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    /// `x s(1.5958 (x + 0.044715 x^3))`, with the logistic function `s`.
    Tanh,
    /// `x` times the normal distribution's share below `x`.
    Exact,
}

/// `weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    pub weight: Vector,
    pub bias: Vector,
    pub epsilon: f32,
}

/// `matrix . x + bias`. Back ends make their own copy of the matrix, so its columns need only fill its format's blocks.
#[derive(Clone, Debug)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Vector,
}

impl Encoder {
    pub fn width(&self) -> usize {
        self.embedding.matrix.rows
    }

    pub fn head_width(&self) -> usize {
        self.width() / self.heads
    }

    /// The values that a token gets.
    pub fn output_width(&self) -> usize {
        self.merger.down.matrix.rows
    }

    /// Of the table of positions.
    pub fn side(&self) -> usize {
        (self.positions.len() / self.width()).isqrt()
    }

    /// In the order of their use.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let blocks = self.blocks.iter();
        let blocks = blocks.flat_map(|it| [&it.qkv, &it.output, &it.feed_forward.up, &it.feed_forward.down]);
        [&self.embedding].into_iter().chain(blocks).chain([&self.merger.up, &self.merger.down])
    }

    /// Patches' levels as the embedding takes them.
    pub fn normalised(&self, patches: &[u8]) -> Vec<f32> {
        let mut values = Vec::with_capacity(patches.len());
        for (plane, channel) in patches.chunks_exact(self.embedding.matrix.columns / 3).zip((0..3).cycle()) {
            values.extend(plane.iter().map(|&level| (f32::from(level) - self.means[channel]) * self.factors[channel]));
        }
        values
    }

    /// The four rows of the table that a patch samples, each with its weight.
    pub fn samples(&self, grid: TokenGrid, patch: usize) -> [(&[f32], f32); 4] {
        let (side, width, [row, column]) = (self.side(), self.width(), grid.place_of(patch));
        let [rows, columns] = [(row, grid.rows), (column, grid.columns)].map(|(place, groups)| {
            let exact = (place * (side - 1)) as f32 / (2 * groups - 1) as f32;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
        });
        [0, 1, 2, 3].map(|corner| {
            let ((row, along), (column, across)) = (rows[corner / 2], columns[corner % 2]);
            (&self.positions[(row * side + column) * width..][..width], along * across)
        })
    }
}

/// An image's size in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenGrid {
    pub rows: usize,
    pub columns: usize,
}

impl TokenGrid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    pub fn patches(self) -> usize {
        GROUP_PATCHES * self.tokens()
    }

    /// A patch's row and column among patches. Groups come row by row, and so do the patches within each.
    pub fn place_of(self, patch: usize) -> [usize; 2] {
        let (group, own) = (patch / GROUP_PATCHES, patch % GROUP_PATCHES);
        [2 * (group / self.columns) + own / 2, 2 * (group % self.columns) + own % 2]
    }
}
