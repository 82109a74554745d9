//! Where keys and values live. Later pages may be in pinned RAM: decode reads those over the link, and a prompt copies
//! them first.

use super::args::KvCache;
use crate::Result;
use crate::backend::{KvType, MAX_DECODE_ROWS, PAGE_TOKENS, Stage, Work};
use crate::gpu::abi::{Ptr, StepRow, device_structs};
use crate::gpu::driver::Address;
use crate::gpu::jit::Variant;
use crate::gpu::jit::family;
use crate::gpu::memory::{Key, Kind, Memory};
use crate::gpu::ops::builder::{Builder, Pass};
use crate::gpu::ops::inputs::{self, Pages};
use crate::gpu::ops::step::{Grid, Label, Launch};
use crate::network::Attention;

family!(SPILL = "attention/spill.cu", { gather_spilled(GatherSpilledArgs), copy_pages(CopyPagesArgs) });
family!(WIDEN = "attention/widen.cu", { widen_pages(WidenArgs) });

const COPIES_IN_A_LAUNCH: usize = 32;

device_structs! {
    #[derive(Default)]
    struct SpilledPart {
        from: Ptr<u8>,
        to: Ptr<u8>,
        page_bytes: i32,
    }

    struct GatherSpilledArgs {
        parts: [SpilledPart; 4],
        pages: Pages,
        steps: Ptr<StepRow>,
        resident_pages: i32,
    }

    struct WidenArgs {
        from: KvCache,
        to: KvCache,
        steps: Ptr<StepRow>,
    }

    struct CopyPagesArgs {
        from: [u64; COPIES_IN_A_LAUNCH],
        to: [u64; COPIES_IN_A_LAUNCH],
        count: i32,
        /// Of 16 bytes in a page.
        pieces: u32,
    }
}

const PARTS: [&str; 4] = ["keys", "values", "key scales", "value scales"];

/// A page's bytes in each of [`PARTS`] that this type has.
fn page_bytes(op: &Attention, kv: KvType) -> Vec<usize> {
    let values = op.kv_heads * PAGE_TOKENS * op.head_width;
    if kv == KvType::Int8 { vec![values, values, values / 16, values / 16] } else { vec![2 * values; 2] }
}

/// The variant of [`page_copies`], which no pass launches.
pub fn page_copier() -> Variant {
    Variant { family: &SPILL, constants: Vec::new() }
}

/// Copies pages in every layer, from and to. By a kernel, since the driver's copies of such small pieces are several
/// times slower.
pub fn page_copies(memory: &Memory, copies: &[(u32, u32)]) -> Vec<Launch> {
    let mut launches = Vec::new();
    for pages in memory.units(Kind::page_bytes) {
        assert!(pages.bytes.is_multiple_of(16));
        let pieces = pages.bytes / 16;
        for copies in copies.chunks(COPIES_IN_A_LAUNCH) {
            let mut arguments =
                CopyPagesArgs { from: [0; _], to: [0; _], count: copies.len() as i32, pieces: pieces as u32 };
            for (index, &(from, to)) in copies.iter().enumerate() {
                [arguments.from[index], arguments.to[index]] = [from, to].map(|page| pages.address(page as usize));
            }
            let label = Label::new(Stage::Attention, 0, Work::moving(2 * copies.len() * pages.bytes));
            launches.push(Launch::new(
                (&SPILL, "copy_pages"),
                &[],
                Grid::new([pieces.div_ceil(256)], 256),
                &arguments,
                label,
            ));
        }
    }
    launches
}

/// Whether any page is in RAM.
pub fn spills(builder: &Builder) -> bool {
    builder.resources.limits.spilled_pages() > 0
}

/// Those of every kernel that reads or writes the cache.
pub fn constants(builder: &Builder, op: &Attention) -> [(&'static str, usize); 3] {
    let int8 = builder.resources.limits.kv == KvType::Int8;
    [("WIDTH", op.head_width), ("KV_INT8", int8.into()), ("SPILLS", spills(builder).into())]
}

/// The cache of the operation at `place`, where it lives.
pub fn place(builder: &mut Builder, op: &Attention, place: usize) -> KvCache {
    let (limits, mut resident) = (builder.resources.limits, [0; 4]);
    let resident_pages = limits.pages - limits.spilled_pages();
    for ((address, name), bytes) in resident.iter_mut().zip(PARTS).zip(page_bytes(op, limits.kv)) {
        *address =
            builder.resources.memory.place(Key::OfOp(name, place), Kind::Kv(bytes), bytes * resident_pages, || None);
    }
    let cache = KvCache {
        data: [0, 1].map(|part| Ptr::new(resident[part])),
        scales: [2, 3].map(|part| Ptr::new(resident[part])),
        spilled_data: Default::default(),
        spilled_scales: Default::default(),
        resident_slots: (resident_pages * op.kv_heads * PAGE_TOKENS) as u32,
        pages: inputs::page_tables(builder.resources),
        kv_heads: op.kv_heads as i32,
    };
    let parts = spilled_parts(builder, op, place);
    with_spilled(builder, cache, &parts, |part| part.from)
}

/// The cache that attention should read, once this step's keys and values have been appended to `cache`.
pub fn readable(builder: &mut Builder, op: &Attention, cache: KvCache) -> Result<KvCache> {
    let Pass::Prompt { start, .. } = builder.pass else { return Ok(cache) };
    if !spills(builder) || builder.rows <= MAX_DECODE_ROWS {
        return Ok(cache);
    }
    let (limits, mut parts) = (builder.resources.limits, spilled_parts(builder, op, builder.op));
    parts.iter_mut().for_each(|part| part.to = builder.scratch(part.page_bytes as usize * limits.spilled_pages()));
    let arguments = GatherSpilledArgs {
        parts: std::array::from_fn(|index| parts.get(index).copied().unwrap_or_default()),
        pages: cache.pages,
        steps: builder.step_rows(),
        resident_pages: (limits.pages - limits.spilled_pages()) as i32,
    };
    let grid = Grid::new([(start + builder.rows).div_ceil(PAGE_TOKENS), parts.len()], 256);
    builder.launch_labelled(
        (&SPILL, "gather_spilled"),
        &[],
        grid,
        &arguments,
        Label::new(Stage::Link, builder.op, Work::default()),
    )?;
    Ok(with_spilled(builder, cache, &parts, |part| part.to))
}

/// An int8 cache's first `tokens` of the chunk's sequence, as an f16 cache in scratch.
pub fn widened(builder: &mut Builder, op: &Attention, from: KvCache, tokens: usize) -> Result<KvCache> {
    let (page_bytes, most_pages) =
        (page_bytes(op, KvType::F16)[0], builder.resources.limits.context.div_ceil(PAGE_TOKENS));
    let to = KvCache {
        data: [(); 2].map(|()| builder.scratch(most_pages * page_bytes)),
        resident_slots: u32::MAX,
        pages: Pages { table: builder.scratch(most_pages), per_sequence: 0 },
        kv_heads: from.kv_heads,
        ..KvCache::default()
    };
    let (pages, arguments) = (tokens.div_ceil(PAGE_TOKENS), WidenArgs { from, to, steps: builder.step_rows() });
    let constants = [("WIDTH", op.head_width), ("SPILLS", spills(builder).into())];
    let (grid, work) = (Grid::new([pages, op.kv_heads, 2], 256), Work::moving(3 * pages * page_bytes));
    builder.launch((&WIDEN, "widen_pages"), &constants, grid, &arguments, work).map(|()| to)
}

/// The parts of an operation's cache, with their places in RAM.
fn spilled_parts(builder: &mut Builder, op: &Attention, place: usize) -> Vec<SpilledPart> {
    let limits = builder.resources.limits;
    let part = |(name, bytes): (&'static str, usize)| SpilledPart {
        from: Ptr::new(builder.resources.memory.spill(Key::OfOp(name, place), bytes * limits.spilled_pages())),
        to: Ptr::default(),
        page_bytes: bytes as i32,
    };
    PARTS.into_iter().zip(page_bytes(op, limits.kv)).map(part).collect()
}

/// Kernels count every slot from page 0, so they get the address at which that would be.
fn with_spilled(
    builder: &Builder,
    cache: KvCache,
    parts: &[SpilledPart],
    place: fn(&SpilledPart) -> Ptr<u8>,
) -> KvCache {
    let resident_pages = (builder.resources.limits.pages - builder.resources.limits.spilled_pages()) as Address;
    let origin = |index: usize| {
        parts.get(index).map_or(0, |part| place(part).0.wrapping_sub(resident_pages * part.page_bytes as Address))
    };
    let (spilled_data, spilled_scales) = ([0, 1].map(origin).map(Ptr::new), [2, 3].map(origin).map(Ptr::new));
    KvCache { spilled_data, spilled_scales, ..cache }
}
