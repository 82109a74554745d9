//! Attention over the paged KV cache.

mod args;
mod flash;
mod indexer;
mod kv_cache;
mod sparse;
mod tuning;

pub use args::AppendArgs;
pub use kv_cache::{page_copier, page_copies};

use args::{AttentionArgs, Rotation, Selection};
use sparse::UnionTiling;
use tuning::{MASKED_BUDGETS, Tuning};

use super::builder::{Builder, Lifetime, Pass, moving};
use super::step::Grid;
use crate::Result;
use crate::backend::{KvType, Work};
use crate::gpu::abi::{Ptr, Rows};
use crate::gpu::jit::family;
use crate::network::{Attention, Pairing};

family!(APPEND = "attention/append.cu", { append(AppendArgs) });

/// `appended` is what the projection before it has done of norming, turning and appending the heads, if anything.
pub fn attention(builder: &mut Builder, op: &Attention, appended: Option<AppendArgs>) -> Result<()> {
    let kv = builder.resources.limits.kv;
    // Decode can then copy its first keys while the projection still runs, unless an indexer has yet to choose them.
    let flash_appends = !builder.is_prompt() && op.indexer.is_none() && kv == KvType::F16;
    let append = appended.unwrap_or_else(|| append_arguments(builder, op, builder.op, Lifetime::Op));
    if appended.is_none() && !flash_appends {
        launch_append(builder, op, &append)?;
    }
    let arguments = AttentionArgs {
        append,
        cache: kv_cache::readable(builder, op, append.cache)?,
        selection: Selection::default(),
        gates: if op.gated { append.query } else { Rows::default() },
        // The next matmul would round it anyway.
        output: builder.resources.written(op.output, builder.is_prompt()),
        steps: append.steps,
        queries: append.queries,
        partials: Ptr::default(),
        splits: 1,
        heads: append.heads,
        first_row: 0,
        end_row: builder.rows as i32,
        scale: op.scale,
    };

    let tuning = Tuning::of(builder.target.tier);
    let unions = UnionTiling::new(op, tuning, kv, builder.rows);
    let runs = match &op.indexer {
        None => vec![(0..builder.rows, Selection::default())],
        Some(indexer) => {
            let masked_budgets = if unions.is_some() { tuning.masked_budgets } else { MASKED_BUDGETS };
            indexer::select(builder, indexer, append.rope, masked_budgets)?
        }
    };
    let mut halves = (kv == KvType::F16).then_some(arguments.cache);
    for (rows, selection) in runs {
        let arguments =
            AttentionArgs { selection, first_row: rows.start as i32, end_row: rows.end as i32, ..arguments };
        let Pass::Prompt { start, .. } = builder.pass else {
            return flash::decode(builder, op, arguments, flash_appends);
        };
        // Keys that a mask hides are no useful work, but each key up to the run's end is read.
        let (per_key, most_keys) = (Work::attention_per_key(op, kv, rows.len()), selection.most_keys());
        let seen = (start + (rows.start + rows.end) / 2).min(most_keys);
        let read = Work::attention_per_key(op, kv, 0) * (start + rows.end - seen) as f64;
        let work = per_key * seen as f64 + read + moving(2 * rows.len(), &[arguments.output]);
        match unions.as_ref().filter(|_| selection.blocks.0 != 0) {
            Some(tiling) => {
                let cache =
                    halves.map_or_else(|| kv_cache::widened(builder, op, arguments.cache, start + builder.rows), Ok)?;
                halves = Some(cache);
                tiling.launch(builder, op, AttentionArgs { cache, ..arguments }, work)?;
            }
            None => flash::prompt(builder, op, arguments, tuning, work)?,
        }
    }
    Ok(())
}

/// For a GEMM that appends the heads of the attention after it. Its matmuls must have claimed their outputs.
pub fn appended_by_gemm(builder: &mut Builder, op: &Attention) -> AppendArgs {
    append_arguments(builder, op, builder.op + 1, Lifetime::Results)
}

/// For the attention at `place`. The queries are scratch of the operation at hand.
fn append_arguments(builder: &mut Builder, op: &Attention, place: usize, queries: Lifetime) -> AppendArgs {
    AppendArgs {
        query: builder.buffer(op.query),
        key: builder.buffer(op.key),
        value: builder.buffer(op.value),
        query_norm: builder.scaling(op.query_norm.as_ref()),
        key_norm: builder.scaling(op.key_norm.as_ref()),
        rope: Rotation {
            frequencies: builder.resources.vector(&op.rope.frequencies),
            pairs: op.rope.frequencies.len() as i32,
            magnitude: op.rope.magnitude,
            neighbours: op.rope.pairing == Pairing::Neighbours,
        },
        cache: kv_cache::place(builder, op, place),
        steps: builder.step_rows(),
        queries: builder.scratch_for(queries, builder.rows * op.heads * op.head_width),
        heads: op.heads as i32,
    }
}

fn launch_append(builder: &mut Builder, op: &Attention, arguments: &AppendArgs) -> Result<()> {
    // In a prompt, narrow heads share a warp's work on the position.
    let suits =
        |heads: &usize| builder.is_prompt() && heads * op.head_width <= 512 && op.kv_heads.is_multiple_of(*heads);
    let heads = [4, 2].into_iter().find(suits).unwrap_or(1);
    let all_heads = op.heads + 2 * op.kv_heads;
    let grid = Grid::new([builder.rows, all_heads.div_ceil(8 * heads)], 256);
    let constants = [&kv_cache::constants(builder, op)[..], &[("HEADS", heads)]].concat();
    let work =
        Work::moving(builder.rows * all_heads * op.head_width * (arguments.key.value_bytes() + size_of::<u16>()));
    builder.launch((&APPEND, "append"), &constants, grid, arguments, work)
}
