//! Puts together the text that a kernel is compiled from.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use super::{Cap, grids};
use crate::backend::PAGE_TOKENS;
use crate::gpu::Tier;
use crate::gpu::abi::Definitions;
use crate::gpu::lower::{FAMILIES, has_table};
use crate::quant::Format;

/// One `.cu` file with the headers that it needs.
pub struct Family {
    pub name: &'static str,
    /// File names with their text, in order.
    pub files: &'static [(&'static str, &'static str)],
    pub entries: &'static [Entry],
}

/// A kernel and the struct that it takes.
pub struct Entry {
    pub name: &'static str,
    pub arguments: &'static str,
    pub define: fn(&mut Definitions),
}

/// A family with values for its constants: one unit of compilation.
#[derive(Clone)]
pub struct Variant {
    pub family: &'static Family,
    pub constants: Vec<(&'static str, usize)>,
}

impl PartialEq for Variant {
    fn eq(&self, other: &Variant) -> bool {
        std::ptr::eq(self.family, other.family) && self.constants == other.constants
    }
}

impl Eq for Variant {}

impl Hash for Variant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.family.name.hash(state);
        self.constants.iter().for_each(|(_, value)| value.hash(state));
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.family.name)?;
        self.constants.iter().try_for_each(|(name, value)| write!(formatter, " {name}={value}"))
    }
}

impl Variant {
    /// The weights' format, if this multiplies a prompt's tokens by their experts.
    pub fn expert_format(&self) -> Option<Format> {
        let constant = |wanted| self.constants.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
        let format = constant("FORMAT").filter(|_| constant("GROUPED") == Some(1))?;
        Format::ALL.iter().copied().find(|&known| known as usize == format)
    }

    pub fn source(&self, platform: &str, tier: Tier, cap: Cap) -> String {
        let macros = [
            ("MATRIX_UNITS", tier.has_mma().into()),
            ("MATRIX_TIER", tier.includes_matrix().into()),
            ("BULK_COPIES", (tier == Tier::Warpgroup).into()),
            ("WMMA", tier.wmma()),
            ("CAPPED", (cap == Cap::Capped).into()),
        ];
        let mut source = macros.map(|(name, value)| format!("#define {name} {value}\n")).concat();
        source.extend([platform, &STRUCTS]);
        for (name, value) in [("PAGE_TOKENS", PAGE_TOKENS)].iter().chain(&self.constants) {
            let _ = writeln!(source, "constexpr int {name} = {value};");
        }
        for (name, text) in self.family.files {
            let generated = if *name == "formats.cuh" { &FORMATS } else { "" };
            let _ = write!(source, "{generated}#line 1 \"{name}\"\n{text}");
        }
        source
    }
}

static STRUCTS: LazyLock<String> = LazyLock::new(|| {
    let mut definitions = Definitions::default();
    FAMILIES.iter().flat_map(|family| family.entries).for_each(|entry| (entry.define)(&mut definitions));
    definitions.text
});

/// What `formats.cuh` expects. A format's number is its place in `Format`.
static FORMATS: LazyLock<String> = LazyLock::new(|| {
    let names: Vec<&str> = Format::ALL.iter().map(|format| format.name()).collect();
    let by_format = |name: &str, value: fn(Format) -> usize| {
        let cases: String =
            Format::ALL.iter().map(|&format| format!("format == {format} ? {} : ", value(format))).collect();
        format!("DEVICE constexpr int {name}(int format) {{ return {cases}0; }}\n")
    };
    let words: String =
        Format::ALL.iter().flat_map(|&format| grids::words(format)).map(|word| format!("{word:#x},")).collect();
    [
        format!("enum Format {{ {} }};\n", names.join(", ")),
        by_format("block_values", Format::block_values),
        by_format("block_bytes", Format::block_bytes),
        by_format("grid_words", |format| grids::words(format).len()),
        by_format("has_table", |format| has_table(format).into()),
        format!("static __device__ const u32 GRIDS[] = {{{words}}};\n"),
    ]
    .concat()
});
