//! `attention/`, with the sparse cases under `attention/sparse/`.

use std::collections::HashMap;

use super::{Cases, F16_PATH};
use crate::backend::{KvType, RopePositions};
use crate::conformance::builder::{Builder, fill_normal};
use crate::conformance::script::{self, Call, Script};
use crate::conformance::tolerance;
use crate::conformance::trial::Trial;
use crate::network::{Attention, Buffer, Indexer, Op, Output, Pairing, Project, Rope};
use crate::quant::Format;
use crate::reference::{dot, norm_and_turn};

#[derive(Clone, Copy)]
pub struct Layer {
    /// Query heads, KV heads, and their width.
    pub heads: [usize; 3],
    /// Values that the rope turns.
    pub turned: usize,
    pub pairing: Pairing,
    pub normed: bool,
    pub gated: bool,
    /// The indexer's heads, width, tokens in a block and blocks in the budget.
    pub indexer: Option<[usize; 4]>,
}

impl Layer {
    pub const fn llama(heads: [usize; 3]) -> Layer {
        Layer { heads, turned: heads[2], pairing: Pairing::Neighbours, normed: false, gated: false, indexer: None }
    }

    pub const fn qwen(heads: [usize; 3]) -> Layer {
        Layer { heads, turned: heads[2] / 4, pairing: Pairing::Halves, normed: true, gated: true, indexer: None }
    }

    pub const fn sparse(heads: [usize; 3], indexer: [usize; 4]) -> Layer {
        Layer { indexer: Some(indexer), ..Layer::qwen(heads) }
    }

    /// `buffer` makes each input, and `output` is given.
    pub fn op(self, builder: &mut Builder, buffer: fn(&mut Builder, usize) -> Buffer, output: Buffer) -> Attention {
        let Layer { heads: [heads, kv_heads, head_width], gated, .. } = self;
        let frequencies = (0..self.turned / 2).map(|pair| 1e4_f32.powf(-2.0 * pair as f32 / self.turned as f32));
        let magnitude = if self.normed { 1.125 } else { 1.0 };
        Attention {
            query: buffer(builder, heads * head_width * (1 + usize::from(gated))),
            key: buffer(builder, kv_heads * head_width),
            value: buffer(builder, kv_heads * head_width),
            output,
            heads,
            kv_heads,
            head_width,
            // Scores of size 2 let a few tokens dominate, so that a wrong one shows.
            scale: 1.75 / (head_width as f32).sqrt(),
            gated,
            query_norm: self.normed.then(|| builder.norm(head_width)),
            key_norm: self.normed.then(|| builder.norm(head_width)),
            rope: Rope { pairing: self.pairing, frequencies: frequencies.collect(), magnitude },
            indexer: self.indexer.map(|[heads, width, block_tokens, budget_blocks]| Indexer {
                query: buffer(builder, heads * width),
                key: buffer(builder, width),
                heads,
                width,
                block_tokens,
                budget_blocks,
                query_norm: builder.norm(width),
                key_norm: builder.norm(width),
            }),
        }
    }
}

pub fn add(cases: &mut Cases) {
    let short = || Script::new().prompt(0, &[1, 3, 41]).decodes();
    let medium = || Script::new().prompt(0, &[67, 1, 130]).decodes();
    // A chunk, and then a step, cross into a new page.
    let pages = || Script::new().prompt(0, &[130, 300, 76]).decodes().prompt(0, &[3]);
    let rewinds = Script::new().prompt(0, &[270]).rewind(0, 250).decodes().rewind(0, 33).prompt(0, &[9]).decode(&[0]);
    let long = || Script::new().prompt(0, &[1000, 1100, 333]).decodes().prompt(1, &[9]).decode(&[1, 0, 0]);
    let longest = Script::new().prompt(0, &[4000, 4000, 300]).decodes();
    let (small, sparse) = (Layer::qwen([2, 1, 32]), Layer::sparse([2, 1, 32], [4, 32, 4, 6]));
    let layers = [
        ("attention/width32", Layer::llama([4, 4, 32]), medium()),
        ("attention/width64", Layer::llama([4, 2, 64]), medium()),
        ("attention/width64_group3", Layer::llama([9, 3, 64]), short()),
        ("attention/width96", Layer { turned: 0, gated: false, ..Layer::qwen([2, 1, 96]) }, short()),
        ("attention/width128", Layer { turned: 128, gated: false, ..Layer::qwen([16, 2, 128]) }, short()),
        ("attention/width256", Layer::qwen([2, 1, 256]), medium()),
        ("attention/width256_group12", Layer::qwen([24, 2, 256]), short()),
        ("attention/pages", Layer::llama([2, 1, 32]), pages()),
        ("attention/batches", Layer::qwen([6, 2, 64]), script::batches()),
        ("attention/rewinds", small, rewinds),
        ("attention/forked", small, script::forked()),
        ("attention/images", Layer::llama([2, 1, 64]), script::images(Script::new())),
        ("attention/sparse/images", Layer { turned: 32, ..sparse }, script::images(Script::new())),
        ("attention/sparse/small", sparse, medium()),
        ("attention/sparse/group12", Layer::sparse([12, 1, 256], [4, 128, 4, 5]), short()),
        ("attention/sparse/blocks_of_16", Layer::sparse([3, 1, 64], [2, 64, 16, 3]), medium()),
        ("attention/sparse/group18", Layer::sparse([36, 2, 96], [2, 32, 2, 4]), short()),
        ("attention/sparse/pages", Layer::sparse([2, 1, 32], [4, 32, 4, 40]), pages()),
        ("attention/sparse/batches", sparse, script::batches()),
        ("attention/sparse/checkpoints", sparse, script::checkpoints()),
        ("attention/sparse/rejections", Layer::sparse([2, 2, 32], [4, 32, 4, 20]), script::rejections()),
        ("attention/sparse/forked", Layer::sparse([2, 2, 32], [4, 32, 4, 20]), script::forked()),
        ("large/attention/long_lists", Layer::sparse([24, 2, 256], [4, 64, 4, 18]), pages()),
        ("large/attention/many_blocks", Layer::sparse([1, 1, 32], [1, 32, 1, 3]), longest),
        ("large/attention/dense", Layer::llama([4, 2, 64]), long()),
        // More splits than a warp joins at once.
        ("large/attention/many_splits", Layer::llama([1, 1, 32]), Script::new().prompt(0, &[2500, 2500]).decodes()),
        ("large/attention/wide_pages", Layer::sparse([3, 1, 256], [4, 128, 4, 40]), pages()),
        ("large/attention/sparse", Layer::sparse([3, 1, 64], [4, 128, 4, 512]), long()),
    ];
    for (name, layer, script) in layers {
        for (kind, kv) in [("f16", KvType::F16), ("int8", KvType::Int8)] {
            let script = script.clone().kv(kv);
            cases.add(format!("{name}/{kind}"), move |builder| {
                let mut trial = attention(builder, layer, script.clone());
                make_selection_clear(&mut trial);
                trial
            });
        }
    }
    add_projected(cases);
    cases.add("attention/sparse/all_tied", move |builder| {
        let mut trial = attention(builder, sparse, medium());
        let (indexer, _) = indexer(&trial).expect("the layer is sparse");
        trial.edit(indexer.query, |_, _, query| query.fill(0.0));
        trial
    });
    cases.add("attention/stays_finite", move |builder| {
        let mut trial = attention(builder, Layer::llama([2, 1, 64]), medium());
        let query = trial.network.body[0].reads()[0];
        trial.edit(query, |_, _, query| query.iter_mut().for_each(|value| *value *= 1e3));
        trial.only_finite()
    });
    // Scores whose f32 step is wider than the range of `exp`. The inputs are exact in f16, so the same key wins.
    cases.add("attention/coarse_scores", move |builder| {
        let mut trial = attention(builder, Layer { turned: 0, ..Layer::llama([2, 1, 64]) }, medium());
        let coarse = |value: f32| (value * 2e3).round().clamp(-2e3, 2e3) * 32.0;
        for input in trial.network.body[0].reads().into_iter().take(2) {
            trial.edit(input, |_, _, row| row.iter_mut().for_each(|value| *value = coarse(*value)));
        }
        trial
    });
}

/// A back end may join attention to the projection before it.
fn add_projected(cases: &mut Cases) {
    let turns = || Script::new().prompt(0, &[131, 1]).prompt(1, &[3]).prompt(0, &[140]).decode(&[0, 1]);
    let whole = |heads: [usize; 3]| Layer { turned: heads[2], gated: false, ..Layer::qwen(heads) };
    let layers = [
        ("width64", Layer::llama([5, 1, 64]), turns()),
        ("width96", Layer { turned: 0, ..Layer::qwen([2, 2, 96]) }, turns()),
        ("width128", whole([2, 1, 128]), turns()),
        ("width256", Layer::sparse([2, 1, 256], [2, 64, 4, 128]), turns()),
        ("images", Layer::qwen([2, 1, 128]), script::images(Script::new())),
        ("f16_route", Layer::qwen([2, 2, 128]), Script::new().prefill_path(F16_PATH).prompt(0, &[3, 67])),
    ];
    for (name, layer, script) in layers {
        cases.add(format!("attention/projected/{name}"), move |mut builder| {
            let output = builder.result(layer.heads[0] * layer.heads[2]);
            let op = Op::Attention(layer.op(&mut builder, Builder::buffer, output));
            let input = builder.input(64, layer.normed);
            let matmul =
                |buffer| (builder.matrix(Format::F16, builder.width(buffer), 64), Output::Store { buffer, scale: 1.0 });
            let project = Op::Project(Project { input, matmuls: op.reads().into_iter().map(matmul).collect() });
            builder.trial(vec![project, op], script.clone(), tolerance::matmul(Format::F16))
        });
    }
}

fn attention(mut builder: Builder, layer: Layer, script: Script) -> Trial {
    let output = builder.result(layer.heads[0] * layer.heads[2]);
    let op = layer.op(&mut builder, Builder::fed, output);
    let trial = builder.trial(vec![Op::Attention(op)], script, tolerance::F16);
    if trial.limits.kv == KvType::Int8 { Trial { tolerance: Some(tolerance::INT8_KV), ..trial } } else { trial }
}

fn indexer(trial: &Trial) -> Option<(Indexer, Rope)> {
    let Op::Attention(op) = &trial.network.body[0] else { return None };
    Some((op.indexer.clone()?, op.rope.clone()))
}

/// Draws the indexer's queries again until rounding its keys to f16 cannot change which blocks they select.
fn make_selection_clear(trial: &mut Trial) {
    let Some((indexer, rope)) = indexer(trial) else { return };
    let mut raw_keys = Vec::new();
    trial.edit(indexer.key, |_, _, key| raw_keys.push(key.to_vec()));
    let mut raw_keys = raw_keys.into_iter();

    let images = trial.steps.iter().find_map(|step| match &step.call {
        Call::PlaceImages { sequence: 0, images } => Some(RopePositions::new(images)),
        _ => None,
    });
    let axes = |sequence, index| images.as_ref().filter(|_| sequence == 0).map_or([index; 3], |rope| rope.at(index));
    let mut rng = fastrand::Rng::with_seed(0);
    // For each sequence, the raw keys of its tokens and the pooled keys of its blocks.
    let mut histories: HashMap<usize, [Vec<Vec<f32>>; 2]> = HashMap::new();
    trial.edit(indexer.query, |sequence, position, query| {
        if position > 0 && !histories.contains_key(&sequence) {
            // It was forked from the first.
            histories.insert(sequence, histories[&0].clone());
        }
        let [tokens, blocks] = histories.entry(sequence).or_default();
        tokens.truncate(position);
        tokens.extend(raw_keys.next());
        blocks.truncate(position / indexer.block_tokens);
        if tokens.len().is_multiple_of(indexer.block_tokens) {
            let first = tokens.len() - indexer.block_tokens;
            let mean = |at: usize| tokens[first..].iter().map(|key| key[at]).sum::<f32>() / indexer.block_tokens as f32;
            let mut key: Vec<f32> = (0..indexer.width).map(mean).collect();
            norm_and_turn(&mut key, Some(&indexer.key_norm), &rope, axes(sequence, first));
            blocks.push(key);
        }
        while blocks.len() > indexer.budget_blocks
            && !selects_clearly(&indexer, &rope, query, axes(sequence, position), blocks)
        {
            fill_normal(&mut rng, query, 1.0);
        }
    });
}

fn selects_clearly(indexer: &Indexer, rope: &Rope, query: &[f32], axes: [usize; 3], blocks: &[Vec<f32>]) -> bool {
    let mut heads = query.to_vec();
    heads.chunks_mut(indexer.width).for_each(|head| norm_and_turn(head, Some(&indexer.query_norm), rope, axes));
    // A block whose heads are all clipped gets its highest matmul, to show how far it is from scoring.
    let score = |key: &Vec<f32>| {
        let matmuls = heads.chunks(indexer.width).map(|head| dot(head, key));
        matmuls.reduce(|a, b| if a > 0.0 && b > 0.0 { a + b } else { a.max(b) }).unwrap_or(0.0)
    };
    let mut scores: Vec<f32> = blocks.iter().map(score).collect();
    scores.sort_unstable_by(|a, b| b.total_cmp(a));
    // Ten times what f16 moves a score.
    let margin = 0.006 * (indexer.width as f32).sqrt();
    let (last_in, first_out) = (scores[indexer.budget_blocks - 1], scores[indexer.budget_blocks]);
    let ties_at_zero = last_in < 0.0 && scores.iter().all(|score| score.abs() > margin);
    ties_at_zero || last_in - first_out.max(0.0) > margin
}
