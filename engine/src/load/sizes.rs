//! Sizes of memory, as messages give them.

use strata_kernels::backend::Footprint;

pub(super) fn mib(bytes: usize) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

/// Lists what a footprint is made of, such as "weights 900 MiB, KV cache 64 MiB".
pub(super) fn parts(footprint: &Footprint) -> String {
    let Footprint { weights, kv, state, scratch, cache, .. } = *footprint;
    let parts = [
        (if cache.is_some() { "dense weights" } else { "weights" }, weights),
        ("KV cache", kv),
        ("recurrent state", state),
        ("scratch", scratch),
        ("expert cache", cache.map_or(0, |cache| cache.pool_bytes)),
    ];
    let present = parts.into_iter().filter(|(_, bytes)| *bytes > 0);
    present.map(|(what, bytes)| format!("{what} {}", mib(bytes))).collect::<Vec<_>>().join(", ")
}
