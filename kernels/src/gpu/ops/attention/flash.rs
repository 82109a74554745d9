//! Flash attention: over shared tiles of keys in a prompt, and in splits of each token's keys in decode.

use super::args::{AttentionArgs, Selection};
use super::kv_cache;
use super::tuning::Tuning;
use crate::Result;
use crate::backend::Work;
use crate::gpu::jit::family;
use crate::gpu::ops::builder::Builder;
use crate::gpu::ops::step::{Grid, Label};
use crate::gpu::ops::target::OPERAND_ALIGNMENT;
use crate::network::Attention;

family!(FLASH = "attention/flash.cu", { attention(AttentionArgs), join_splits(AttentionArgs) });
family!(HOPPER_FLASH = "attention/hopper_flash.cu", { attention(AttentionArgs) });

/// More splits of a token's keys would take longer to join than they save.
const MOST_SPLITS: usize = 256;

/// The constants of the kernel that the launcher chooses.
struct Tiling {
    single: bool,
    appends: bool,
    few_heads: bool,
    masked: bool,
    warpgroups: bool,
    warps: usize,
    tiles: usize,
    keys: usize,
    has_async_copies: bool,
}

impl Tiling {
    /// A block is one warp with one token.
    fn single(width: usize, tuning: Tuning) -> Tiling {
        Tiling {
            single: true,
            appends: false,
            few_heads: false,
            masked: false,
            warpgroups: false,
            warps: 1,
            tiles: 1,
            keys: if width <= 64 { 64 } else { 32 },
            has_async_copies: tuning.roomy,
        }
    }

    /// As large as the registers and the tier's shared memory allow.
    fn shared_keys(width: usize, selection: Selection, tuning: Tuning) -> Tiling {
        let (masked, portable) = (selection.mask.0 != 0, !tuning.roomy);
        let shared = Tiling { single: false, masked, ..Tiling::single(width, tuning) };
        // A tile's blocks must fit one word of the mask.
        if tuning.wgmma && [64, 128, 256].contains(&width) && (!masked || selection.block_tokens > 1) {
            return Tiling { warpgroups: true, warps: 4, keys: 64, ..shared };
        }
        Tiling {
            warps: 4,
            tiles: if width <= if portable { 64 } else { 128 } { 2 } else { 1 },
            keys: if width <= 64 && !masked { 64 } else { 32 },
            ..shared
        }
    }

    fn queries(&self) -> usize {
        16 * self.tiles * self.warps
    }

    fn constants(&self, builder: &Builder, op: &Attention) -> Vec<(&'static str, usize)> {
        let own = [
            ("SINGLE", self.single.into()),
            ("APPENDS", self.appends.into()),
            ("FEW_HEADS", self.few_heads.into()),
            ("MASKED", self.masked.into()),
            ("WARPS", self.warps),
            ("TILES", self.tiles),
            ("KEYS", self.keys),
            ("SHARED_BYTES", self.grid([], op.head_width).shared),
        ];
        [&kv_cache::constants(builder, op)[..], &own].concat()
    }

    fn grid<const N: usize>(&self, blocks: [usize; N], width: usize) -> Grid {
        // As `ONE_TILE` in the kernel.
        let key_tiles = if self.has_async_copies || self.appends { 2 } else { 1 };
        let (rows, grid) = (self.queries() + key_tiles * self.keys, Grid::new(blocks, 32 * self.warps));
        if self.warpgroups {
            return grid.whole_sm(rows * width * size_of::<u16>() + OPERAND_ALIGNMENT);
        }
        grid.shared(rows * (width + 8) * size_of::<u16>())
    }
}

pub fn prompt(
    builder: &mut Builder,
    op: &Attention,
    arguments: AttentionArgs,
    tuning: Tuning,
    work: Work,
) -> Result<()> {
    let (width, group) = (op.head_width, op.heads / op.kv_heads);
    let rows = (arguments.end_row - arguments.first_row) as usize;
    let (tiling, grid);
    if arguments.selection.blocks.0 != 0 {
        tiling = Tiling::single(width, tuning);
        grid = tiling.grid([1, op.kv_heads * group.div_ceil(tiling.queries()), rows], width);
    } else {
        let usual = Tiling::shared_keys(width, arguments.selection, tuning);
        let fits = usual.warpgroups || usual.grid([], width).shared <= builder.target.shared_limit();
        tiling = if fits { usual } else { Tiling { warps: 2, ..usual } };
        grid = tiling.grid([op.kv_heads, (rows * group).div_ceil(tiling.queries())], width);
    }
    let family = if tiling.warpgroups { &HOPPER_FLASH } else { &FLASH };
    builder.launch((family, "attention"), &tiling.constants(builder, op), grid, &arguments, work)
}

/// The splits do not depend on the row count, so a row gives the same bits alone and in a batch. A second launch joins
/// them: within one, a block would wait for others that may not have started.
pub fn decode(builder: &mut Builder, op: &Attention, arguments: AttentionArgs, appends: bool) -> Result<()> {
    let (width, group, rows, limits) = (op.head_width, op.heads / op.kv_heads, builder.rows, builder.resources.limits);
    let tiling = Tiling { appends, few_heads: group <= 8, ..Tiling::single(width, Tuning::of(builder.target.tier)) };
    let most_keys = if arguments.selection.blocks.0 == 0 { limits.context } else { arguments.selection.most_keys() };
    let runs = op.kv_heads * group.div_ceil(tiling.queries());
    let splits = (8 * builder.target.sm_count / runs).min(most_keys.div_ceil(tiling.keys)).clamp(1, MOST_SPLITS);
    let (constants, words) = (tiling.constants(builder, op), rows * op.heads * splits * width / 2);
    let arguments = AttentionArgs { splits: splits as i32, partials: builder.scratch(words), ..arguments };
    let partials = Work::moving(words * size_of::<u64>());
    let label = Label { per_key: Work::attention_per_key(op, limits.kv, rows), most_keys, ..builder.label(partials) };
    builder.launch_labelled(
        (&FLASH, "attention"),
        &constants,
        tiling.grid([splits, runs, rows], width),
        &arguments,
        label,
    )?;
    builder.launch(
        (&FLASH, "join_splits"),
        &constants,
        Grid::new([width / 32, op.heads, rows], 128),
        &arguments,
        partials,
    )
}
