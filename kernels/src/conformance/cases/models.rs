//! `model/`: whole layers, for what a back end does between operations, and for the head and refused calls.
//! Every token chooses all experts and all blocks, since nothing keeps rounding from flipping a choice here.

use super::attention::Layer;
use super::{Cases, F16_PATH, KINDS, streams};
use crate::backend::{Adjustment, Checkpoint, ImageSpan, KvType, PrefillPath, Sampling};
use crate::conformance::builder::{Builder, VOCABULARY};
use crate::conformance::script::{self, CHECKPOINTS, Call, Script};
use crate::conformance::tolerance;
use crate::conformance::trial::{Rerun, Trial};
use crate::network::{
    Activation, Buffer, DraftBlock, Embed, Experts, FeedForward, Input, Op, Output, Project, SharedExpert, TokenGrid,
};
use crate::quant::Format;

const WIDTH: usize = 64;
const STREAMS: usize = 4;

/// Branches add less than the residual holds, so that the errors of all layers together stay within one block's.
const BRANCH_GAIN: f32 = 0.3;

type Architecture = fn(Model, Script) -> Trial;

pub fn add(cases: &mut Cases) {
    let greedy = |rows| vec![Sampling::GREEDY; rows];
    let turn = |prefill_path| {
        let script =
            Script::new().prefill_path(prefill_path).prompt(0, &[3, 67]).head(66, greedy(1)).head(0, greedy(8));
        script.head(5, greedy(3)).decodes().prompt(0, &[1]).head(0, greedy(1))
    };
    let fused = PrefillPath { fused_experts: true, ..PrefillPath::default() };
    for (architecture, build) in [("granite", granite as Architecture), ("flash_next", flash_next)] {
        for format in KINDS {
            let scripts = [
                ("turn", turn(PrefillPath::default()), None),
                ("batches", script::batches(), None),
                ("checkpoints", script::checkpoints(), None),
                ("repeats", turn(fused), Some(Rerun::Equal)),
                ("f16_route", turn(F16_PATH), Some(Rerun::DefaultPathDiffers)),
                ("restarts/fused", restarts(fused, KvType::F16), None),
                ("restarts/f16_route_int8_kv", restarts(F16_PATH, KvType::Int8), None),
            ];
            for (name, script, rerun) in scripts {
                cases.add(format!("model/{architecture}/{format}/{name}"), move |builder| Trial {
                    rerun,
                    ..build(Model::new(builder, format), script.clone())
                });
            }
        }
    }
    for format in KINDS {
        cases.add(format!("model/flash_next/{format}/drafts"), move |builder| {
            drafting(Model::new(builder, format), drafts())
        });
    }
    cases.add("model/flash_next/Q8_0/images", |mut builder| {
        builder.encoder = Some(super::images::encoder(&mut builder, Format::F16, [32, 2, 40, 1], WIDTH));
        builder.embedding_width = Some(WIDTH);
        let before = Script::new().prompt(2, &[30]).encode([2, 4]).decode(&[2]).encode([5, 4]);
        flash_next(Model::new(builder, Format::Q8_0), script::images(before))
    });
    cases.add("model/granite/refusals", |builder| granite(Model::new(builder, Format::F16), refusals(Script::new())));
    cases.add("model/flash_next/refusals", |builder| {
        let rewind = Call::prompt(1, 2, 1);
        flash_next(Model::new(builder, Format::F16), refusals(Script::new().prompt(1, &[3]).refuse(rewind)))
    });
}

/// A sequence starts over twice in the pages that it has filled: with a shorter chunk, and with decode steps alone.
fn restarts(prefill_path: PrefillPath, kv: KvType) -> Script {
    let head = |script: Script, row| script.head(row, vec![Sampling::GREEDY]);
    let script = head(Script::new().prefill_path(prefill_path).kv(kv).prompt(0, &[23]), 22);
    head(script.rewind(0, 0).prompt(0, &[11]), 10).rewind(0, 0).decode(&[0]).decode(&[0, 0])
}

/// Chains of drafts after each kind of call, alone and in a batch. They must leave no trace in what follows.
fn drafts() -> Script {
    let draft = |rows: &[_]| Call::Draft { rows: rows.to_vec(), samplings: vec![Sampling::GREEDY; rows.len()] };
    let script = Script::new().prompt(0, &[3, 18]).drafts(&[&[0][..]; 8]).refuse(draft(&[(0, 29)])).decode(&[0; 8]);
    let script = script.reject(0, 5).prompt(2, &[6]).drafts(&[&[2, 0], &[0, 2], &[2]]);
    let script = script.refuse(Call::Rewind { sequence: 0, count: 1 }).decode(&[0, 0, 0, 2, 2, 2, 2]).reject(2, 3);
    let script = script.refuse(draft(&[(2, 7), (2, 8)])).refuse(draft(&[(2, 8)])).refuse(draft(&[(1, 0)]));
    let script = script.drafts(&[&[0, 2]]).copy_state(0, CHECKPOINTS[0]).prompt(0, &[5]).drafts(&[&[0]]);
    let script = script.copy_state(CHECKPOINTS[0], 0).drafts(&[&[0], &[0]]).decode(&[0, 2]);
    let script = script.chunk(2, 11, Some(Checkpoint { slot: CHECKPOINTS[1], tail: 8 })).drafts(&[&[2]]);
    let script = script.copy_state(CHECKPOINTS[1], 2).drafts(&[&[2]]).decode(&[2]);
    let script = script.limit_drafts(37).drafts(&[&[2], &[2]]).decode(&[2, 2]).limit_drafts(8).drafts(&[&[2]]);
    script.decode(&[2]).limit_drafts(101).drafts(&[&[2]])
}

fn refusals(script: Script) -> Script {
    let (prompt, prefill_path) = (Call::prompt, PrefillPath::default());
    let within = |slot, tail| Call::Prompt {
        sequence: 0,
        start: 9,
        count: 2,
        prefill_path,
        checkpoint: Some(Checkpoint { slot, tail }),
    };
    let head = |first_row, sampling| Call::Head { first_row, samplings: vec![sampling] };
    let decode = |rows: &[_]| Call::Decode { rows: rows.to_vec(), samplings: vec![Sampling::GREEDY; rows.len()] };
    let beyond = Adjustment { token: 1000, repeat_penalty: 1.0, offset: 0.0 };
    let calls = [
        prompt(99, 0, 1),
        prompt(0, 9, 0),
        prompt(0, 0, 10),
        prompt(0, 1 << 20, 1),
        prompt(5, 0, 1),
        within(1, 1),
        within(99, 1),
        within(CHECKPOINTS[0], 2),
        head(9, Sampling::GREEDY),
        head(0, Sampling { temperature: f32::NAN, ..Sampling::GREEDY }),
        head(0, Sampling { adjustments: vec![beyond], ..Sampling::GREEDY }),
        decode(&[]),
        decode(&[(0, 9), (0, 11)]),
        decode(&(9..18).map(|position| (0, position)).collect::<Vec<_>>()),
        Call::Rewind { sequence: 0, count: 1 },
        Call::Draft { rows: vec![(0, 9)], samplings: vec![Sampling::GREEDY] },
        Call::PlaceImages {
            sequence: 0,
            images: vec![ImageSpan { start: 1 << 20, grid: TokenGrid { rows: 1, columns: 1 } }],
        },
        Call::MapPages { sequence: 0, pages: vec![99] },
        Call::CopyPage { from: 0, to: 99 },
        Call::CopyState { from: 99, to: 0 },
    ];
    calls.into_iter().fold(script.prompt(0, &[9]), Script::refuse).head(8, vec![Sampling::GREEDY]).decodes()
}

struct Model {
    builder: Builder,
    format: Format,
    ops: Vec<Op>,
}

impl Model {
    fn new(builder: Builder, format: Format) -> Model {
        Model { builder, format, ops: Vec::new() }
    }

    fn embed(&mut self, copies: usize) -> Buffer {
        let output = self.builder.buffer(copies * WIDTH);
        let table = self.builder.matrix(self.format, VOCABULARY, WIDTH);
        self.ops.push(Op::Embed(Embed { table, scale: (WIDTH as f32).sqrt(), output }));
        output
    }

    fn normed(&mut self, buffer: Buffer) -> Input {
        Input { buffer, norm: Some(self.builder.norm(WIDTH)) }
    }

    fn project(&mut self, input: Input, buffers: &[Buffer]) {
        let matmul = |&buffer| {
            let matrix = self.builder.matrix(self.format, self.builder.width(buffer), WIDTH);
            (matrix, Output::Store { buffer, scale: 1.0 })
        };
        let matmuls = buffers.iter().map(matmul).collect();
        self.ops.push(Op::Project(Project { input, matmuls }));
    }

    /// Projects `input` to all that `op` reads, and its result to `output`.
    fn around(&mut self, input: Input, op: Op, output: Output) {
        self.project(input, &op.reads());
        let buffer = op.writes()[0];
        let matrix = self.builder.matrix_with_gain(self.format, WIDTH, self.builder.width(buffer), BRANCH_GAIN);
        let matmuls = vec![(matrix, output)];
        self.ops.extend([op, Op::Project(Project { input: Input { buffer, norm: None }, matmuls })]);
    }

    fn experts(&mut self, input: Input, shared: bool, output: Output) {
        let (builder, formats) = (&mut self.builder, [self.format; 3]);
        let shared = shared.then(|| SharedExpert {
            weights: builder.gated(formats, WIDTH, 32),
            gate: Some(builder.matrix(Format::BF16, 1, WIDTH)),
        });
        let (router, routed) = (builder.matrix(Format::BF16, 3, WIDTH), builder.stacks(formats, [3, WIDTH, 32], false));
        self.ops.push(Op::Experts(Experts { input, router, chosen: 3, routed, shared, output }));
    }

    /// Ends the network with the matmul that gives the logits; the operations from `head_start` on are the head.
    fn finish(mut self, head_start: usize, input: Input, residual: Buffer, script: Script) -> Trial {
        let logits = self.builder.buffer(101);
        self.project(input, &[logits]);
        let head = self.ops.split_off(head_start);
        let mut trial =
            self.builder.trial_with_head(self.ops, head, [residual, logits], script, tolerance::gated(self.format));
        trial.observed.push(residual);
        trial
    }
}

/// Two layers that share their buffers: one with a feed-forward block, and one with experts.
fn granite(mut model: Model, script: Script) -> Trial {
    let residual = model.embed(1);
    let output = Output::Add { buffer: residual, scale: BRANCH_GAIN };
    let attended = model.builder.buffer(128);
    let attention = Op::Attention(Layer::llama([4, 2, 32]).op(&mut model.builder, Builder::buffer, attended));
    for layer in 0..2 {
        let input = model.normed(residual);
        model.around(input, attention.clone(), Output::Add { buffer: residual, scale: 1.0 });
        let input = model.normed(residual);
        if layer == 0 {
            let weights = model.builder.gated([model.format; 3], WIDTH, 96);
            model.ops.push(Op::FeedForward(FeedForward { input, weights, output }));
        } else {
            model.experts(input, false, output);
        }
    }
    let (head_start, input) = (model.ops.len(), model.normed(residual));
    model.finish(head_start, input, residual, script)
}

/// The buffers around a block of a model with several streams.
#[derive(Clone, Copy)]
struct Branches {
    streams: Buffer,
    mixed: Buffer,
    weights: Buffer,
    attended: Buffer,
}

impl Branches {
    /// Adds a hyper-connection, and gives the two ends of the block that follows.
    fn mix(self, model: &mut Model, injects: bool) -> (Input, Output) {
        let Branches { streams, mixed, weights, .. } = self;
        let (formats, shape) = ([model.format; 3], [STREAMS, WIDTH, 32]);
        let op = streams::mix(&mut model.builder, formats, shape, [streams, mixed], injects.then_some(weights));
        model.ops.push(Op::HyperConnection(op));
        (Input { buffer: mixed, norm: None }, Output::Inject { streams, weights })
    }

    /// Sparse attention and experts. Returns the place after the attention.
    fn attention_layer(self, model: &mut Model) -> usize {
        let attention =
            Layer::sparse([2, 1, 32], [2, 32, 4, 64]).op(&mut model.builder, Builder::buffer, self.attended);
        let (input, output) = self.mix(model, true);
        model.around(input, Op::Attention(attention), output);
        let after = model.ops.len() - 1;
        let (input, output) = self.mix(model, true);
        model.experts(input, true, output);
        after
    }
}

/// Two delta nets with an n-gram embedding between them, and experts, then sparse attention and experts.
fn flash_next_body(model: &mut Model) -> Branches {
    let streams = model.embed(STREAMS);
    let [mixed, weights, attended] = [WIDTH, STREAMS, 64].map(|width| model.builder.buffer(width));
    let branches = Branches { streams, mixed, weights, attended };
    let delta_net = streams::delta_net(&mut model.builder, Builder::buffer, attended, [1, 2, 32], Activation::Sigmoid);
    for layer in 0..2 {
        if layer == 1 {
            // Its value is small, because the root in its gate magnifies errors near 0.
            let mut ngram = streams::ngram(&mut model.builder, Builder::fed, streams, [STREAMS, WIDTH]);
            ngram.value = model.builder.fed_with(WIDTH, 0.0, BRANCH_GAIN);
            model.ops.push(Op::Ngram(ngram));
        }
        let (input, output) = branches.mix(model, true);
        model.around(input, Op::DeltaNet(delta_net.clone()), output);
    }
    let (input, output) = branches.mix(model, true);
    model.experts(input, false, output);
    branches.attention_layer(model);
    branches
}

fn flash_next_head(mut model: Model, branches: Branches, script: Script) -> Trial {
    let (head_start, (input, _)) = (model.ops.len(), branches.mix(&mut model, false));
    model.finish(head_start, input, branches.streams, script)
}

fn flash_next(mut model: Model, script: Script) -> Trial {
    let branches = flash_next_body(&mut model);
    flash_next_head(model, branches, script)
}

/// With a draft block, which shares the head's matmul.
fn drafting(mut model: Model, script: Script) -> Trial {
    let body = flash_next_body(&mut model);
    let (first, embedding) = (model.ops.len(), model.embed(1));
    let draft = Branches { streams: model.builder.buffer(STREAMS * WIDTH), ..body };
    let join = streams::join(&mut model.builder, model.format, [body.streams, embedding, draft.streams]);
    model.ops.push(Op::Join(join));
    let tail_start = draft.attention_layer(&mut model);
    draft.mix(&mut model, false);
    let mut tail = model.ops.split_off(tail_start);
    let mut trial = flash_next_head(model, body, script);
    tail.extend(trial.network.head.last().cloned());
    trial.network.draft = Some(DraftBlock { first, tail });
    trial
}
