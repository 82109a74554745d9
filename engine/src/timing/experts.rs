//! One layer of routed experts.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use sha2::{Digest, Sha256};
use strata_kernels::backend::{Backend, Device, PrefillPath};
use strata_kernels::conformance::tolerance;
use strata_kernels::network::{Experts, Gated, Op, Stack};
use strata_kernels::quant::Format;

use super::operation::{INPUT, OUTPUT, Operation, random_matrix};

#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub width: usize,
    pub hidden: usize,
    pub experts: usize,
    pub chosen: usize,
}

impl LayerShape {
    pub const FLASH_NEXT: Self = Self { width: 2560, hidden: 640, experts: 512, chosen: 10 };
}

/// Written as `IQ3_S/IQ4_NL`.
#[derive(Clone, Copy, Debug)]
pub struct FormatPair {
    gate_and_up: Format,
    down: Format,
}

impl FormatPair {
    /// The pairs in Flash-Next's published files.
    pub const PUBLISHED: &str = "IQ2_XXS/Q2_0,IQ3_XXS/IQ4_NL,IQ3_S/IQ4_NL,IQ4_XS/Q2_0,IQ2_S/Q2_0,IQ2_XS/IQ4_NL";
}

impl FromStr for FormatPair {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (gate_and_up, down) = text.split_once('/').ok_or("expected two formats, such as IQ3_S/IQ4_NL")?;
        let format = |name: &str, columns: usize| match Format::from_name(&name.trim().to_ascii_uppercase()) {
            Some(format) if columns.is_multiple_of(format.block_values()) => Ok(format),
            Some(format) => Err(format!("blocks of {format} do not divide a row of {columns} values")),
            None => Err(format!("unknown format `{name}`")),
        };
        let LayerShape { width, hidden, .. } = LayerShape::FLASH_NEXT;
        Ok(Self { gate_and_up: format(gate_and_up, width)?, down: format(down, hidden)? })
    }
}

impl fmt::Display for FormatPair {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.gate_and_up, self.down)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct LayerTiming {
    pub formats: String,
    pub tokens: usize,
    pub ms: Vec<f64>,
    /// The first 16 hex digits of the SHA-256 of the output's f32 values.
    pub output_hash: Option<String>,
    pub relative_error: Option<f64>,
    /// Why it did not run, or why its output is wrong.
    pub error: Option<String>,
}

/// The same weights and inputs in every build, so that equal hashes mean equal bits.
pub struct ExpertLayer {
    formats: FormatPair,
    operation: Operation,
    backend: Result<Box<dyn Backend>>,
}

impl ExpertLayer {
    pub fn load(device: &dyn Device, shape: LayerShape, formats: FormatPair, most_tokens: usize) -> Self {
        let LayerShape { width, hidden, experts: count, chosen } = shape;
        let stack = |format: Format, rows, columns, seed| {
            let bytes = random_matrix(format, count * rows, columns, seed).bytes;
            Stack { bytes, format, rows, columns, count, stride: rows * format.row_bytes(columns) }
        };
        let routed = Gated {
            gate: stack(formats.gate_and_up, hidden, width, 2),
            up: stack(formats.gate_and_up, hidden, width, 3),
            down: stack(formats.down, width, hidden, 4),
        };
        let router = random_matrix(Format::F32, count, width, 5);
        let experts = Experts { input: INPUT, router, chosen, routed, shared: None, output: OUTPUT };
        let operation = Operation::new(Op::Experts(experts), width, width);
        Self { formats, backend: operation.load(device, most_tokens), operation }
    }

    pub fn time(&mut self, tokens: usize, prefill_path: PrefillPath) -> LayerTiming {
        let blank = LayerTiming { formats: self.formats.to_string(), tokens, ..LayerTiming::default() };
        let timed = match &mut self.backend {
            Ok(backend) => self.operation.time(&mut **backend, tokens, prefill_path, Duration::from_secs(2)),
            Err(error) => Err(anyhow::anyhow!("{error:#}")),
        };
        match timed {
            Ok(timed) => {
                let digest = Sha256::digest(bytemuck::cast_slice::<f32, u8>(&timed.output));
                let allowed = tolerance::gated(self.formats.gate_and_up).max(tolerance::gated(self.formats.down));
                LayerTiming {
                    output_hash: Some(digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()),
                    relative_error: Some(timed.relative_error),
                    error: timed.fault(allowed),
                    ms: timed.ms,
                    ..blank
                }
            }
            Err(error) => LayerTiming { error: Some(format!("{error:#}")), ..blank },
        }
    }
}

#[cfg(test)]
mod tests {
    use strata_kernels::cpu::Cpu;

    use super::*;

    #[test]
    fn every_published_pair_matches_the_reference_and_repeats_its_hash() {
        let shape = LayerShape { width: 256, hidden: 128, experts: 8, chosen: 3 };
        for pair in FormatPair::PUBLISHED.split(',') {
            let time = |threads| {
                ExpertLayer::load(&Cpu::new(Some(threads)), shape, pair.parse().unwrap(), 40)
                    .time(37, PrefillPath::default())
            };
            let timing = time(1);
            assert_eq!((timing.formats.as_str(), &timing.error), (pair, &None));
            assert!(timing.ms.len() >= 3 && timing.relative_error.unwrap() > 0.0);
            assert_eq!(timing.output_hash, time(2).output_hash);
        }
    }

    #[test]
    fn formats_that_do_not_fit_the_layer_are_refused() {
        assert!("iq3_s/q2_0".parse::<FormatPair>().is_ok());
        assert!("IQ3_S/IQ3_S".parse::<FormatPair>().unwrap_err().contains("640"));
        assert!("IQ9/Q2_0".parse::<FormatPair>().unwrap_err().contains("IQ9"));
    }
}
