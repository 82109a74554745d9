//! Measures the limits that a profile holds each kernel against.

use std::time::Duration;

use anyhow::Result;
use strata_kernels::backend::{Device, PrefillPath, Work};
use strata_kernels::cpu::Cpu;
use strata_kernels::quant::Format;

use super::operation::{Operation, random_matrix, repeat};
use crate::profile::Peaks;

/// It needs some hundred MiB of the device's memory, so it comes before a model is loaded. `threads` are the CPU's.
pub fn measure_peaks(device: &dyn Device, threads: Option<usize>) -> Result<Peaks> {
    let (memory_bytes_per_s, link_bytes_per_s) = match device.bandwidths()? {
        Some(card) => (card.vram, Some(card.link)),
        None => (Cpu::new(threads).ram_bandwidth()?, None),
    };
    let matmul_operations_per_s = matmul_rate(device, Format::F16)?.max(matmul_rate(device, Format::Q8_0)?);
    Ok(Peaks { memory_bytes_per_s, matmul_operations_per_s, link_bytes_per_s })
}

/// Operations a second in the fastest run of a matmul that is large enough to keep the whole device busy.
fn matmul_rate(device: &dyn Device, format: Format) -> Result<f64> {
    let (tokens, inputs, outputs) = match device.description().backend {
        "reference" => (16, 1024, 1024),
        "cpu" => (256, 2048, 4096),
        _ => (4096, 4096, 16_384),
    };
    let operation = Operation::matmul(random_matrix(format, outputs, inputs, 2));
    let mut backend = operation.load(device, tokens)?;
    operation.write_inputs(&mut *backend, tokens)?;
    let prefill_path = PrefillPath { f16_products: true, ..PrefillPath::default() };
    let ms = repeat(&mut *backend, tokens, prefill_path, Duration::from_millis(300), |_| Ok(()))?;
    Ok(Work::matmul(format, outputs, inputs, tokens).operations * 1e3 / ms.into_iter().fold(f64::INFINITY, f64::min))
}
