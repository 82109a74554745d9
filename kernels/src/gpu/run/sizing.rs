//! What a program takes of a card, before anything is allocated.

use std::collections::HashSet;

use crate::Result;
use crate::backend::{Footprint, MAX_DECODE_ROWS};
use crate::gpu::jit::Variant;
use crate::gpu::offload::{Layout, Regions};
use crate::gpu::plan::Program;

/// The driver's page tables take 8 bytes of VRAM for every 4 KiB of pinned memory, at most.
const PINNED_PER_TABLE_BYTE: usize = 512;

/// Reserves all of a new program's memory in a dry run. Gives its size, and the kernels that it launches.
pub fn footprint(program: &mut Program) -> Result<(Footprint, HashSet<Variant>)> {
    let limits = *program.limits();
    if let Some(offload) = &limits.offload {
        Regions::place(&mut program.resources, offload);
    }
    let variants = program.dry_run()?;
    let (encoder_bytes, pinned_encoder) = program.encoder.as_ref().map_or((0, 0), |it| (it.bytes(), it.cargo_bytes));
    let mut footprint = Footprint { pinned_encoder, ..program.resources.memory.footprint() };
    if let Some(offload) = &limits.offload {
        let layout = Layout::new(&program.network, offload);
        let mut cache = layout.footprint(limits.chunk, program.most_borrowed_bytes);
        let for_image = layout.footprint(MAX_DECODE_ROWS, encoder_bytes).least_pool_bytes;
        cache.least_pool_bytes = cache.least_pool_bytes.max(for_image);
        // A bound that does not depend on the pool, whose size follows from this.
        let pinned = offload.host_bytes.min(cache.expert_bytes) + cache.least_host_bytes;
        footprint.scratch += pinned / PINNED_PER_TABLE_BYTE;
        footprint.cache = Some(cache);
    }
    footprint.scratch += (footprint.spilled_kv + footprint.spilled_state) / PINNED_PER_TABLE_BYTE;
    Ok((footprint, variants))
}
