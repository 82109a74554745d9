//! The headers in `cuda/`, built into the program. A family's own `.cu` file is embedded by `family!`.

macro_rules! embed {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $path))),)*]
    };
}

static HEADERS: &[(&str, &str)] = embed![
    "attention/angle.cuh",
    "attention/flash.cuh",
    "attention/heads.cuh",
    "attention/kv_cache.cuh",
    "attention/matmuls.cuh",
    "attention/pages.cuh",
    "attention/rope.cuh",
    "attention/softmax.cuh",
    "attention/sparse.cuh",
    "attention/splits.cuh",
    "common/common.cuh",
    "common/convolution.cuh",
    "common/deliver.cuh",
    "common/epilogue.cuh",
    "common/formats.cuh",
    "common/history.cuh",
    "common/known_formats.cuh",
    "common/quantize.cuh",
    "common/radix.cuh",
    "common/rows.cuh",
    "common/timing.cuh",
    "delta/head.cuh",
    "delta/scan.cuh",
    "encoder/patches.cuh",
    "gemm/half_groups.cuh",
    "gemm/hopper_heads.cuh",
    "gemm/hopper_table_groups.cuh",
    "gemm/int8_cores.cuh",
    "gemm/int8_groups.cuh",
    "gemm/int8_tile.cuh",
    "gemm/mma_epilogue.cuh",
    "gemm/tile_queue.cuh",
    "gemm/tiling.cuh",
    "gemv/destination.cuh",
    "gemv/inputs.cuh",
    "gemv/rows.cuh",
    "gemv/source.cuh",
    "gemv/tiles.cuh",
    "moe/logit.cuh",
    "moe/router_parts.cuh",
    "moe/routing.cuh",
    "platform/cuda.cuh",
    "platform/emulator.h",
    "platform/hip.cuh",
    "platform/hopper.cuh",
];

pub fn find(path: &str) -> Option<&'static str> {
    HEADERS.iter().find(|(known, _)| *known == path).map(|(_, text)| *text)
}
