//! `encoder/`: whole vision encoders. And `embed/given`: rows that take the place of a chunk's embeddings.

use super::Cases;
use crate::conformance::builder::{Builder, VOCABULARY};
use crate::conformance::script::{self, Script};
use crate::conformance::tolerance;
use crate::conformance::trial::Trial;
use crate::network::{Embed, Encoder, EncoderBlock, GROUP_PATCHES, Gelu, LayerNorm, Linear, Op, Perceptron};
use crate::quant::Format;

/// The width, the heads, the hidden values and the blocks.
type Shape = [usize; 4];

pub fn add(cases: &mut Cases) {
    // Each image is its rows and columns of tokens.
    let shapes: [(&str, Format, Shape, &[[usize; 2]]); 4] = [
        ("encoder/heads_of_16", Format::F32, [32, 2, 40, 2], &[[3, 7], [1, 1], [9, 4]]),
        ("encoder/heads_of_72", Format::BF16, [288, 4, 304, 1], &[[2, 9], [1, 2]]),
        ("encoder/quantized", Format::Q8_0, [64, 1, 96, 1], &[[5, 3]]),
        ("large/encoder/real_width", Format::BF16, [1152, 16, 4304, 2], &[[15, 20], [1, 3]]),
    ];
    for (name, format, shape, images) in shapes {
        cases.add(name, move |mut builder| {
            let encoder = encoder(&mut builder, format, shape, 32);
            let script = images.iter().fold(Script::new(), |script, &grid| script.encode(grid).prompt(0, &[9]));
            builder.encoder = Some(encoder);
            embedding(builder, script, tolerance::matmul(Format::F16))
        });
    }
    cases.add("embed/given", |builder| embedding(builder, script::images(Script::new()), tolerance::EXACT));
}

/// The body is one embedding, of 32 values into three streams.
fn embedding(mut builder: Builder, script: Script, tolerance: f32) -> Trial {
    let (table, output) = (builder.matrix(Format::F16, VOCABULARY, 32), builder.result(96));
    builder.embedding_width = Some(32);
    builder.trial(vec![Op::Embed(Embed { table, scale: 1.5, output })], script, tolerance)
}

pub fn encoder(
    builder: &mut Builder,
    format: Format,
    [width, heads, hidden, blocks]: Shape,
    outputs: usize,
) -> Encoder {
    let linear = |builder: &mut Builder, rows, columns, gain| Linear {
        matrix: builder.matrix_with_gain(format, rows, columns, gain),
        bias: builder.uniform(rows, -0.5, 0.5),
    };
    let norm = |builder: &mut Builder| LayerNorm {
        weight: builder.uniform(width, 0.7, 1.5),
        bias: builder.uniform(width, -0.5, 0.5),
        epsilon: 0.25,
    };
    let perceptron = |builder: &mut Builder, [inputs, hidden, outputs]: [usize; 3], gelu| Perceptron {
        norm: norm(builder),
        up: linear(builder, hidden, inputs, 1.0),
        gelu,
        down: linear(builder, outputs, hidden, 1.0),
    };
    let (quarter, merged) = (width / heads / 4, GROUP_PATCHES * width);
    let block = |builder: &mut Builder| EncoderBlock {
        norm: norm(builder),
        // Large scores let a few patches dominate, so that a wrong one shows.
        qkv: linear(builder, 3 * width, width, 1.25),
        output: linear(builder, width, width, 1.0),
        feed_forward: perceptron(builder, [width, hidden, width], Gelu::Tanh),
    };
    Encoder {
        means: [120.0, 127.5, 100.0],
        factors: [0.013, 0.01, 0.016],
        embedding: linear(builder, width, 96, 1.0),
        positions: builder.uniform(5 * 5 * width, -1.0, 2.0),
        blocks: (0..blocks).map(|_| block(builder)).collect(),
        merger: perceptron(builder, [merged, hidden.next_multiple_of(32), outputs], Gelu::Exact),
        heads,
        frequencies: (0..quarter).map(|pair| 1e2_f32.powf(-(pair as f32) / quarter as f32)).collect(),
        most_tokens: 300,
    }
}
