//! Puts together the files that a kernel is compiled from.
//!
//! A family's `.cu` file defines `struct Kernels`, whose template parameters are a variant's constants. The main file
//! is generated: it includes the family's, instantiates that struct, and gives each kernel an entry point.

use std::borrow::Cow;
use std::collections::{BTreeMap, btree_map};
use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Cap, formats, headers};
use crate::backend::PAGE_TOKENS;
use crate::gpu::Tier;
use crate::gpu::abi::Definitions;
use crate::quant::Format;
use crate::{Error, Result};

/// One `.cu` file.
pub struct Family {
    /// Its path in `cuda/`, without `.cu`.
    pub name: &'static str,
    pub text: &'static str,
    pub entries: &'static [Entry],
}

/// Declares a [`Family`]: its file in `cuda/`, and its kernels with the structs that they take.
macro_rules! family {
    ($family:ident = $path:literal, { $($entry:ident($arguments:ident)),* $(,)? }) => {
        pub static $family: $crate::gpu::jit::Family = $crate::gpu::jit::Family {
            name: $path.split_at($path.len() - ".cu".len()).0,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $path)),
            entries: &[$($crate::gpu::jit::Entry {
                name: stringify!($entry),
                arguments: stringify!($arguments),
                define: <$arguments as $crate::gpu::abi::DeviceType>::define,
            }),*],
        };
    };
}

pub(in crate::gpu) use family;

/// A kernel and the struct that it takes.
pub struct Entry {
    pub name: &'static str,
    pub arguments: &'static str,
    pub define: fn(&mut Definitions),
}

/// A family with values for its template parameters, by name: one unit of compilation.
#[derive(Clone)]
pub struct Variant {
    pub family: &'static Family,
    pub constants: Vec<(&'static str, usize)>,
}

/// What a variant is compiled for.
#[derive(Clone, Copy)]
pub struct Target {
    /// The path of the compiler's header in `cuda/platform/`.
    pub platform: &'static str,
    pub tier: Tier,
    pub cap: Cap,
    pub timed: bool,
}

/// All that a compiler reads for one variant. As text, it is what the caches' keys cover.
#[derive(Clone)]
pub struct Source {
    pub main: String,
    /// What `main` includes, directly or not, by the path that `#include` gives.
    pub headers: BTreeMap<String, Cow<'static, str>>,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.main)?;
        self.headers.iter().try_for_each(|(path, text)| write!(formatter, "// {path}\n{text}"))
    }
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
    fn constant(&self, wanted: &str) -> Option<usize> {
        self.constants.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value)
    }

    /// The weights' format, if this multiplies a prompt's tokens by their experts.
    pub fn expert_format(&self) -> Option<Format> {
        let format = self.constant("FORMAT").filter(|_| self.constant("GROUPED") == Some(1))?;
        Format::ALL.iter().copied().find(|&known| known as usize == format)
    }

    pub fn source(&self, target: Target) -> Result<Source> {
        let (main, mut headers) = (self.main_file(target.timed)?, BTreeMap::new());
        let mut wanted = includes(&main);
        while let Some(path) = wanted.pop() {
            if let btree_map::Entry::Vacant(place) = headers.entry(path) {
                let text = self.header(place.key(), target)?;
                wanted.extend(includes(place.insert(text)));
            }
        }
        Ok(Source { main, headers })
    }

    fn main_file(&self, timed: bool) -> Result<String> {
        let Family { name: family, entries, .. } = self.family;
        let timing = if timed { "#include \"common/timing.cuh\"\n" } else { "" };
        let entry_points = entries.iter().map(|Entry { name, arguments, .. }| {
            let (parameter, body) = if timed {
                let body = format!("stamp_start(args.stamps); Instance::{name}(args.args); stamp_end(args.stamps);");
                (format!("Timed<{arguments}>"), body)
            } else {
                (arguments.to_string(), format!("Instance::{name}(args);"))
            };
            format!("ENTRY({name}, {parameter}, Instance::{name}_bounds) {{ {body} }}\n")
        });
        let (instance, entry_points) = (self.instance()?, entry_points.collect::<String>());
        Ok(format!("#include \"{family}.cu\"\n{timing}using Instance = {instance};\n{entry_points}"))
    }

    /// `Kernels`, with each of its template parameters given the constant of that name.
    fn instance(&self) -> Result<String> {
        let refuse = |why: String| Error::Device(format!("{self}: {why}"));
        let (before, _) =
            self.family.text.split_once("struct Kernels").ok_or_else(|| refuse("there is no struct Kernels".into()))?;
        let Some((_, parameters)) = before.trim_end().strip_suffix('>').and_then(|head| head.rsplit_once('<')) else {
            return Ok("Kernels".into());
        };
        let values = parameters.split(',').map(|parameter| {
            let name = parameter.split_whitespace().last().unwrap_or_default();
            let value = self.constant(name).ok_or_else(|| refuse(format!("the launcher gives no {name}")))?;
            Ok(if parameter.trim_start().starts_with("bool ") { (value != 0).to_string() } else { value.to_string() })
        });
        Ok(format!("Kernels<{}>", values.collect::<Result<Vec<_>>>()?.join(", ")))
    }

    fn header(&self, path: &str, target: Target) -> Result<Cow<'static, str>> {
        let unknown = || Error::Device(format!("{self} includes {path}, which jit/headers.rs does not list"));
        Ok(match path {
            "generated/target.cuh" => target.header().into(),
            "generated/arguments.cuh" => self.family.arguments_header().into(),
            "generated/formats.cuh" => formats::HEADER.as_str().into(),
            _ if path.strip_suffix(".cu") == Some(self.family.name) => self.family.text.into(),
            _ => headers::find(path).ok_or_else(unknown)?.into(),
        })
    }
}

impl Family {
    /// The structs that its kernels take, and those within them.
    fn arguments_header(&self) -> String {
        let mut structs = Definitions::default();
        self.entries.iter().for_each(|entry| (entry.define)(&mut structs));
        let start = "#pragma once\n#include \"generated/target.cuh\"";
        format!("{start}\nconstexpr int PAGE_TOKENS = {PAGE_TOKENS};\n{}", structs.text)
    }
}

impl Target {
    /// `platform/cuda.cuh` says what the macros mean.
    fn header(self) -> String {
        let macros = [
            ("MATRIX_UNITS", self.tier.has_mma().into()),
            ("MATRIX_TIER", self.tier.includes_matrix().into()),
            ("BULK_COPIES", (self.tier == Tier::Warpgroup).into()),
            ("WMMA", self.tier.wmma()),
            ("CAPPED", (self.cap == Cap::Capped).into()),
        ];
        let macros = macros.map(|(name, value)| format!("#define {name} {value}\n")).concat();
        format!("#pragma once\n{macros}#include \"{}\"\n", self.platform)
    }
}

fn includes(text: &str) -> Vec<String> {
    text.lines().filter_map(|line| Some(line.strip_prefix("#include \"")?.split_once('"')?.0.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: Target = Target { platform: "platform/cuda.cuh", tier: Tier::Matrix, cap: Cap::Capped, timed: false };

    static TOY: Family = Family {
        name: "toy",
        text: "#include \"common/radix.cuh\"\ntemplate <int WIDTH,\n          bool GATED>\nstruct Kernels {};",
        entries: &[Entry { name: "toy", arguments: "ToyArgs", define: |_| {} }],
    };

    #[test]
    fn constants_go_to_the_template_parameters_of_their_names() {
        let source = |constants: &[_]| Variant { family: &TOY, constants: constants.to_vec() }.source(TARGET);
        assert!(source(&[("GATED", 1), ("WIDTH", 64)]).unwrap().main.contains("Kernels<64, true>"));
        assert_eq!(source(&[("GATED", 1)]).err().unwrap().to_string(), "toy GATED=1: the launcher gives no WIDTH");
    }

    #[test]
    fn a_source_has_only_what_it_includes_and_no_timing_unless_asked() {
        let variant = Variant { family: &TOY, constants: vec![("WIDTH", 64), ("GATED", 0)] };
        let source = variant.source(TARGET).unwrap();
        let paths = ["common/common.cuh", "common/radix.cuh", "generated/target.cuh", "platform/cuda.cuh", "toy.cu"];
        assert!(source.headers.keys().eq(paths));
        assert!(!source.to_string().contains("stamps"));
        assert!(variant.source(Target { timed: true, ..TARGET }).unwrap().main.contains("Timed<ToyArgs>"));
    }
}
