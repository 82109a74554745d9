//! Puts together the text that a kernel is compiled from.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use super::Cap;
use crate::backend::PAGE_TOKENS;
use crate::gpu::Tier;
use crate::gpu::abi::Definitions;
use crate::gpu::lower::FAMILIES;
use crate::quant::{Format, grids};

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
        let (matrix, wmma, capped) = (u8::from(tier.has_mma()), tier.wmma(), u8::from(cap == Cap::Capped));
        let mut source = format!("#define MATRIX_TIER {matrix}\n#define WMMA {wmma}\n#define CAPPED {capped}\n");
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
    fn table<T: fmt::LowerHex>(name: &str, points: &[T]) -> String {
        let values: String = points.iter().map(|point| format!("{point:#x},")).collect();
        format!("static __device__ const u{} GRID_{name}[] = {{{values}}};\n", 8 * size_of::<T>())
    }
    [
        format!("enum Format {{ {} }};\n", names.join(", ")),
        by_format("block_values", Format::block_values),
        by_format("block_bytes", Format::block_bytes),
        table("IQ1_S", &grids::IQ1_S),
        table("IQ2_XXS", &grids::IQ2_XXS),
        table("IQ2_XS", &grids::IQ2_XS),
        table("IQ2_S", &grids::IQ2_S),
        table("IQ3_XXS", &grids::IQ3_XXS),
        table("IQ3_S", &grids::IQ3_S),
    ]
    .concat()
});
