//! `experts/`.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Cases, F16_PATH, KINDS, LONG};
use crate::backend::PrefillPath;
use crate::conformance::builder::{Builder, OutputKind, fill_normal};
use crate::conformance::script::Script;
use crate::conformance::tolerance;
use crate::conformance::trial::{Rerun, Trial};
use crate::network::{Experts, Input, Matrix, Op, Output, Project, SharedExpert};
use crate::quant::Format;
use crate::reference::{dot, normalise};

#[derive(Clone)]
struct Layer {
    /// Of gate, up and down.
    formats: [Format; 3],
    router: Format,
    /// The count of experts, the width, and an expert's hidden width.
    shape: [usize; 3],
    chosen: usize,
    /// Router rows repeat after this many, so that their experts tie exactly.
    distinct_rows: usize,
    /// How far the last chosen logit is from the nearest that differs from it.
    margin: Range<f32>,
    interleaved: bool,
    /// The shared expert's format and hidden width, and whether it has a gate.
    shared: Option<(Format, usize, bool)>,
    normed: bool,
    /// `None` adds to the input.
    kind: Option<OutputKind>,
    chunks: &'static [usize],
}

impl Layer {
    fn of(format: Format) -> Layer {
        Layer {
            formats: [format; 3],
            router: Format::F32,
            shape: match format.block_values() {
                256 => [5, 256, 256],
                64 => [5, 192, 64],
                _ => [7, 96, 160],
            },
            chosen: 2,
            distinct_rows: usize::MAX,
            margin: 0.01..f32::INFINITY,
            interleaved: false,
            shared: None,
            normed: true,
            kind: Some(OutputKind::Store),
            chunks: &[3, 41],
        }
    }
}

pub fn add(cases: &mut Cases) {
    let mut add = |name: String, layer: Layer| {
        let plain = PrefillPath::default();
        let fused = PrefillPath { fused_experts: true, ..plain };
        let prompts = |prefill_path| Script::new().prefill_path(prefill_path).prompt(0, layer.chunks);
        for (way, script) in [("plain", prompts(plain)), ("fused", prompts(fused)), ("decode", Script::new().decodes())]
        {
            let layer = layer.clone();
            cases.add(format!("{name}/{way}"), move |builder| experts(builder, &layer, script.clone()));
        }
    };
    for &format in Format::ALL {
        add(format!("experts/{format}"), Layer::of(format));
        if format.is_quantized() && format.block_values() < 256 {
            add(format!("experts/whole_steps/{format}"), Layer { shape: [5, 384, 128], ..Layer::of(format) });
        }
    }
    // Hopper's kernel has code for each count of tokens, and holds several tiles and spans of weights at once.
    for format in [Format::Q2_0, Format::Q8_0, Format::Q3_K] {
        let (shape, chunks) = ([4, 1024, 768], &[1, 50, 80, 110, 140, 175, 205, 240, 600]);
        add(format!("large/experts_by_count/{format}"), Layer { shape, chunks, ..Layer::of(format) });
    }
    let (formats, shared) = ([Format::Q2_0, Format::IQ3_S, Format::Q2_0], Some((Format::Q4_0, 96, true)));
    let layer = Layer { formats, shared, shape: [3, 768, 640], chunks: &[210], ..Layer::of(Format::Q2_0) };
    add("experts/whole_steps/mixed_formats".into(), layer);
    let (shape, shared) = ([3, 320, 192], Some((Format::Q2_0, 64, true)));
    add(
        "experts/whole_steps/no_norm".into(),
        Layer { shape, shared, normed: false, chunks: &[3, 140], ..Layer::of(Format::Q2_0) },
    );
    // Q2_0's own kernel copies one or two steps of a row at once, and its blocks take tile after tile.
    let unnormed = |shape, chosen, chunks| Layer { shape, chosen, chunks, normed: false, ..Layer::of(Format::Q2_0) };
    add("experts/whole_steps/long_spans".into(), unnormed([3, 512, 384], 2, &[3, 140]));
    add("experts/whole_steps/short_spans".into(), unnormed([3, 384, 256], 2, &[3, 140]));
    add("large/experts_in_many_tiles".into(), unnormed([48, 512, 384], 4, &[1100]));
    let formats = [Format::IQ2_S, Format::IQ3_XXS, Format::IQ4_NL];
    add("experts/whole_steps/two_tables".into(), Layer { formats, shape: [3, 512, 384], ..Layer::of(Format::IQ2_S) });
    for format in KINDS {
        let layer = || Layer::of(format);
        let mut add = |name: &str, layer| add(format!("experts/{name}/{format}"), layer);
        add("interleaved", Layer { interleaved: true, normed: false, kind: Some(OutputKind::Add), ..layer() });
        add("in_place", Layer { kind: None, chosen: 3, router: Format::F16, ..layer() });
        add("shared", Layer { shared: Some((format, 64, false)), chosen: 1, kind: None, ..layer() });
        let gated = Some((format, 160, true));
        add("shared_gated", Layer { shared: gated, router: Format::BF16, kind: Some(OutputKind::Inject), ..layer() });
        add("tiles", Layer { shape: [3, 64, 96], chunks: &[1, 130, 300], ..layer() });
        add("many", Layer { shape: [512, 64, 32], chosen: 10, router: Format::BF16, chunks: &[130], ..layer() });
        add("all_chosen", Layer { shape: [4, 64, 64], chosen: 4, ..layer() });
    }
    let small = || Layer { shape: [40, 64, 32], chosen: 8, ..Layer::of(Format::F16) };
    add("experts/routing/ties".into(), Layer { distinct_rows: 7, ..small() });
    add("experts/routing/all_tied".into(), Layer { distinct_rows: 1, chunks: &[130], ..small() });
    // Closer than 16-bit or int8 activations could tell apart.
    for router in [Format::F32, Format::BF16, Format::Q8_0] {
        add(
            format!("experts/routing/close_calls/{router}"),
            Layer { router, margin: 5e-5..3e-4, chosen: 2, ..small() },
        );
    }
    for router in [Format::F32, Format::BF16] {
        let (shared, margin) = (Some((Format::F16, 32, true)), 5e-5..3e-3);
        let layer = Layer { router, shared, margin, shape: [40, 96, 32], chosen: 2, chunks: &[LONG], ..small() };
        add(format!("experts/routing/long/{router}"), layer);
        add(
            format!("experts/routing/split/{router}"),
            Layer { router, margin: 5e-5..3e-4, shape: [40, 384, 32], chosen: 2, ..small() },
        );
    }
    let (formats, shared) = ([Format::IQ2_S, Format::IQ3_XXS, Format::IQ4_NL], Some((Format::Q5_0, 96, true)));
    add("experts/mixed_formats".into(), Layer { formats, shared, shape: [6, 256, 160], ..Layer::of(Format::IQ2_S) });
    for (name, formats) in [("Q2_0", [Format::Q2_0; 3]), ("IQ3_S", [Format::IQ3_S, Format::IQ3_S, Format::IQ4_NL])] {
        let (shared, kind) = (Some((Format::Q4_0, 640, true)), Some(OutputKind::Inject));
        let (shape, router) = ([16, 2560, 640], Format::BF16);
        let layer = Layer { formats, router, shape, chosen: 10, shared, kind, chunks: &[70], ..Layer::of(formats[0]) };
        add(format!("large/experts/{name}"), layer);
    }
    add_f16_route(cases);
    add_layers(cases);
    for (name, count, normed) in [("normed", 32, true), ("plain", 40, false)] {
        let layer = Layer { shape: [count, 64, 32], chosen: 3, normed, kind: None, ..Layer::of(Format::F16) };
        cases.add(format!("experts/after_projection/{name}"), move |builder| after_projection(builder, &layer));
    }
    let layer = Layer { shape: [32, 1024, 32], chosen: 8, kind: None, ..Layer::of(Format::F16) };
    cases.add("large/experts/after_projection", move |builder| after_projection(builder, &layer));
}

/// Layers whose experts differ in size, and long and short chunks between steps: what an expert cache must follow.
fn add_layers(cases: &mut Cases) {
    for format in KINDS {
        cases.add(format!("experts/layers/{format}"), move |builder| {
            let layer = |hidden, kind| Layer { shape: [40, 64, hidden], chosen: 3, kind, ..Layer::of(format) };
            let layers = [
                layer(32, Some(OutputKind::Store)),
                Layer { interleaved: true, ..layer(64, None) },
                Layer { shared: Some((format, 32, true)), normed: false, ..layer(64, Some(OutputKind::Inject)) },
                layer(32, Some(OutputKind::Add)),
            ];
            let script = Script::new().prefill_path(PrefillPath { fused_experts: true, ..PrefillPath::default() });
            let script =
                script.prompt(0, &[40, 12, 3]).decodes().prefill_path(PrefillPath::default()).prompt(0, &[33, 300, 60]);
            independent_layers(builder, &layers, script.decode(&[0]).decode(&[0, 0]))
        });
    }
}

/// A prompt whose time is nearly all in the fused experts: 16 of Flash-Next's width, with 128 tokens each.
pub fn workload(builder: Builder, format: Format) -> Trial {
    fused_prompt(builder, &Layer { shape: [16, 2560, 768], chosen: 4, ..Layer::of(format) }, 512)
}

/// A prompt whose arithmetic is half in 64 experts of Flash-Next's size and format, and half in dense matrices.
pub fn layer_workload(builder: Builder, tokens: usize) -> Trial {
    let (shape, shared, margin) = ([64, 2560, 640], Some((Format::IQ4_XS, 2560, false)), 0.0..f32::INFINITY);
    let layer =
        Layer { shape, chosen: 4, shared, margin, normed: false, router: Format::BF16, ..Layer::of(Format::Q2_0) };
    fused_prompt(builder, &layer, tokens)
}

fn fused_prompt(builder: Builder, layer: &Layer, tokens: usize) -> Trial {
    let prefill_path = PrefillPath { fused_experts: true, ..PrefillPath::default() };
    experts(builder, layer, Script::new().prefill_path(prefill_path).prompt(0, &[tokens]))
}

fn add_f16_route(cases: &mut Cases) {
    for format in KINDS {
        for (way, fused_experts) in [("plain", false), ("fused", true)] {
            let script =
                move || Script::new().prefill_path(PrefillPath { fused_experts, ..F16_PATH }).prompt(0, &[3, 41]);
            cases.add(format!("experts/f16_route/{format}/{way}"), move |builder| {
                let layer = Layer { margin: 5e-5..3e-4, ..Layer::of(format) };
                experts(builder, &layer, script()).with_rerun(Rerun::DefaultPathDiffers)
            });
            cases.add(format!("experts/stays_finite/{format}/{way}"), move |builder| {
                let layer = Layer { normed: false, shared: Some((format, 64, true)), ..Layer::of(format) };
                let mut trial = experts(builder, &layer, script().decode(&[0]));
                let input = trial.network.body[0].reads()[0];
                trial.edit(input, |_, _, row| row.iter_mut().for_each(|value| *value *= 1e6));
                trial.only_finite().with_rerun(Rerun::DefaultPathDiffers)
            });
        }
    }
}

fn experts(builder: Builder, layer: &Layer, script: Script) -> Trial {
    independent_layers(builder, std::slice::from_ref(layer), script)
}

/// A back end may join the router to the matmul that adds to its input.
fn after_projection(mut builder: Builder, layer: &Layer) -> Trial {
    let (op, input) = (operation(&mut builder, layer), builder.input(32, false));
    let (matrix, mut rng) = (builder.matrix(Format::F32, op.router.columns, 32), builder.rng.fork());
    let (source, weights, router) = (input.buffer, values(&matrix), values(&op.router));
    let matmuls = vec![(matrix, Output::Add { buffer: op.input.buffer, scale: 1.0 })];
    let body = vec![Op::Project(Project { input, matmuls }), Op::Experts(op.clone())];
    let mut trial = builder.trial(body, Script::new().decodes().decode(&[0]), tolerance::gated(layer.formats[0]));
    let mut results: VecDeque<Vec<f32>> = VecDeque::new();
    trial.edit(source, |_, _, row| results.push_back(weights.chunks(32).map(|weights| dot(weights, row)).collect()));
    trial.edit(op.input.buffer, |_, _, row| {
        let result = results.pop_front().expect("both buffers have the same rows");
        while !layer.margin.contains(&margin(&op, &router, row.iter().zip(&result).map(|(a, b)| a + b).collect())) {
            fill_normal(&mut rng, row, 1.0);
        }
    });
    trial
}

fn values(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows * matrix.columns];
    matrix.format.decode(&matrix.bytes, &mut values);
    values
}

fn independent_layers(mut builder: Builder, layers: &[Layer], script: Script) -> Trial {
    let ops: Vec<_> = layers.iter().map(|layer| operation(&mut builder, layer)).collect();
    let (mut rng, body) = (builder.rng.fork(), ops.iter().cloned().map(Op::Experts).collect());
    let mut trial = builder.trial(body, script, tolerance::gated(layers[0].formats[0]));
    // Inputs are drawn again until their routing has the wanted margin.
    for (op, layer) in ops.iter().zip(layers) {
        let router = values(&op.router);
        trial.edit(op.input.buffer, |_, _, row| {
            while !layer.margin.contains(&margin(op, &router, row.to_vec())) {
                fill_normal(&mut rng, row, 1.0);
            }
        });
    }
    trial
}

fn operation(builder: &mut Builder, layer: &Layer) -> Experts {
    let [count, width, _] = layer.shape;
    let buffer = if layer.kind.is_some() { builder.fed(width) } else { builder.result(width) };
    let rows = builder.matrix(layer.router, layer.distinct_rows.min(count), width);
    let bytes: Vec<u8> = rows.bytes.iter().copied().cycle().take(count * rows.row_bytes()).collect();
    Experts {
        input: Input { buffer, norm: layer.normed.then(|| builder.norm(width)) },
        router: Matrix { bytes: bytes.into(), rows: count, ..rows },
        chosen: layer.chosen,
        routed: builder.stacks(layer.formats, layer.shape, layer.interleaved),
        shared: layer.shared.map(|(format, hidden, gated)| SharedExpert {
            weights: builder.gated([format; 3], width, hidden),
            gate: gated.then(|| builder.matrix(layer.router, 1, width)),
        }),
        output: layer.kind.map_or(Output::Add { buffer, scale: 1.5 }, |kind| builder.output(kind, width)),
    }
}

fn margin(op: &Experts, router: &[f32], mut input: Vec<f32>) -> f32 {
    if let Some(norm) = &op.input.norm {
        normalise(&mut input, &norm.weight, norm.epsilon);
    }
    let mut logits: Vec<f32> = router.chunks(input.len()).map(|row| dot(row, &input)).collect();
    let cut = *logits.select_nth_unstable_by(op.chosen - 1, |a, b| b.total_cmp(a)).1;
    logits.into_iter().filter(|&logit| logit != cut).map(|logit| (logit - cut).abs()).fold(f32::MAX, f32::min)
}
