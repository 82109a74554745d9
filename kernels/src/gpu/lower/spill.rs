//! Keys and values whose later pages live in pinned RAM. Decode reads those over the link; a prompt copies them first.

use super::attention::{KvCache, Pages};
use super::{Launch, Lowering, Pass, Program};
use crate::Result;
use crate::backend::{KvType, MAX_DECODE_ROWS, PAGE_TOKENS};
use crate::gpu::abi::{Ptr, StepRow, device_structs, family};
use crate::gpu::driver::{Address, Shape};
use crate::gpu::jit::Variant;
use crate::gpu::memory::{Key, Kind};
use crate::gpu::queue::Queue;
use crate::network::Attention;

family!(SPILL = "attention/spill.cu", { gather_spilled(GatherSpilledArgs), copy_pages(CopyPagesArgs) });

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

/// No step launches it, so a survey must add it.
pub(super) fn page_copier() -> Variant {
    Variant { family: &SPILL, constants: Vec::new() }
}

impl Program {
    /// By a kernel, since the driver's copies of such small pieces are several times slower.
    pub fn copy_pages(&self, queue: &mut dyn Queue, copies: &[(u32, u32)]) -> Result<()> {
        for pages in self.memory.units(|kind| if let Kind::Kv(bytes) = kind { Some(bytes) } else { None }) {
            assert!(pages.bytes.is_multiple_of(16));
            let pieces = (pages.bytes / 16) as u32;
            for copies in copies.chunks(COPIES_IN_A_LAUNCH) {
                let mut arguments = CopyPagesArgs { from: [0; _], to: [0; _], count: copies.len() as i32, pieces };
                for (index, &(from, to)) in copies.iter().enumerate() {
                    [arguments.from[index], arguments.to[index]] = [from, to].map(|page| pages.address(page as usize));
                }
                let shape = Shape { grid: [pieces.div_ceil(256), 1, 1], threads: 256, shared: 0, spread: false };
                // SAFETY: the struct is the family's second kernel's, and its addresses are of whole pages.
                unsafe { queue.launch(page_copier(), 1, shape, std::ptr::from_ref(&arguments).cast())? };
            }
        }
        Ok(())
    }
}

impl Lowering<'_> {
    /// The kernels' constant `SPILLS`.
    pub(super) fn spills(&self) -> bool {
        self.program.limits.spilled_pages() > 0
    }

    /// The cache of the operation at `place`, where it lives.
    pub(super) fn kv_cache(&mut self, op: &Attention, place: usize) -> KvCache {
        let (limits, mut resident) = (self.program.limits, [0; 4]);
        let resident_pages = limits.pages - limits.spilled_pages();
        for ((address, name), bytes) in resident.iter_mut().zip(PARTS).zip(page_bytes(op, limits.kv)) {
            *address =
                self.program.memory.place(Key::OfOp(name, place), Kind::Kv(bytes), bytes * resident_pages, || None);
        }
        let cache = KvCache {
            data: [0, 1].map(|part| Ptr::new(resident[part])),
            scales: [2, 3].map(|part| Ptr::new(resident[part])),
            spilled_data: Default::default(),
            spilled_scales: Default::default(),
            resident_slots: (resident_pages * op.kv_heads * PAGE_TOKENS) as u32,
            pages: self.program.pages(),
            kv_heads: op.kv_heads as i32,
        };
        let parts = self.spilled_parts(op, place);
        self.with_spilled(cache, &parts, |part| part.from)
    }

    /// The cache that attention should read, once this step's keys and values have been appended to `cache`.
    pub(super) fn readable_cache(&mut self, op: &Attention, cache: KvCache) -> Result<KvCache> {
        let Pass::Prompt { start, .. } = self.pass else { return Ok(cache) };
        if !self.spills() || self.rows <= MAX_DECODE_ROWS {
            return Ok(cache);
        }
        let (limits, mut parts) = (self.program.limits, self.spilled_parts(op, self.op));
        parts.iter_mut().for_each(|part| part.to = self.scratch(part.page_bytes as usize * limits.spilled_pages()));
        let arguments = GatherSpilledArgs {
            parts: std::array::from_fn(|index| parts.get(index).copied().unwrap_or_default()),
            pages: cache.pages,
            steps: self.program.steps(),
            resident_pages: (limits.pages - limits.spilled_pages()) as i32,
        };
        let launch = Launch::new([(start + self.rows).div_ceil(PAGE_TOKENS), parts.len()], 256);
        self.launch((&SPILL, "gather_spilled"), &[], launch, &arguments)?;
        Ok(self.with_spilled(cache, &parts, |part| part.to))
    }

    /// With their places in RAM.
    fn spilled_parts(&mut self, op: &Attention, place: usize) -> Vec<SpilledPart> {
        let limits = self.program.limits;
        let part = |(name, bytes): (&'static str, usize)| SpilledPart {
            from: Ptr::new(self.program.memory.spill(Key::OfOp(name, place), bytes * limits.spilled_pages())),
            to: Ptr::default(),
            page_bytes: bytes as i32,
        };
        PARTS.into_iter().zip(page_bytes(op, limits.kv)).map(part).collect()
    }

    /// Kernels count every slot from page 0, so they get the address at which that would be.
    fn with_spilled(&self, cache: KvCache, parts: &[SpilledPart], place: fn(&SpilledPart) -> Ptr<u8>) -> KvCache {
        let resident_pages = (self.program.limits.pages - self.program.limits.spilled_pages()) as Address;
        let origin = |index: usize| {
            parts.get(index).map_or(0, |part| place(part).0.wrapping_sub(resident_pages * part.page_bytes as Address))
        };
        let (spilled_data, spilled_scales) = ([0, 1].map(origin).map(Ptr::new), [2, 3].map(origin).map(Ptr::new));
        KvCache { spilled_data, spilled_scales, ..cache }
    }
}
