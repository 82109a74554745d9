//! What the kernels know of the block formats.

use std::sync::LazyLock;

use super::grids;
use crate::quant::Format;

/// Whether `gemm/hopper_table_groups.cuh` looks its values up.
pub fn has_table(format: Format) -> bool {
    use Format::*;
    matches!(format, IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS | MXFP4)
}

/// The text of `generated/formats.cuh`. A format's number is its place in `Format`.
pub static HEADER: LazyLock<String> = LazyLock::new(|| {
    let names: Vec<&str> = Format::ALL.iter().map(|format| format.name()).collect();
    let by_format = |name: &str, value: fn(Format) -> usize| {
        let cases: String =
            Format::ALL.iter().map(|&format| format!("format == {format} ? {} : ", value(format))).collect();
        format!("DEVICE constexpr int {name}(int format) {{ return {cases}0; }}\n")
    };
    let words: String =
        Format::ALL.iter().flat_map(|&format| grids::words(format)).map(|word| format!("{word:#x},")).collect();
    [
        "#pragma once\n#include \"generated/target.cuh\"\n".into(),
        format!("enum Format {{ {} }};\n", names.join(", ")),
        by_format("block_values", Format::block_values),
        by_format("block_bytes", Format::block_bytes),
        by_format("grid_words", |format| grids::words(format).len()),
        by_format("has_table", |format| has_table(format).into()),
        format!("static __device__ const u32 GRIDS[] = {{{words}}};\n"),
    ]
    .concat()
});
