//! The plain matmuls of a prompt.

use std::time::Duration;

use serde::Serialize;
use strata_kernels::backend::{Device, PrefillPath};
use strata_kernels::conformance::tolerance;
use strata_kernels::quant::Format;

use super::operation::{Operation, random_matrix};
use crate::models::Config;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shape {
    pub name: &'static str,
    pub inputs: usize,
    pub outputs: usize,
}

#[derive(Debug, Serialize)]
pub struct MatmulTiming {
    #[serde(flatten)]
    pub shape: Shape,
    pub tokens: usize,
    pub input_type: &'static str,
    pub output_type: &'static str,
    /// The median time of a run.
    pub ms: Option<f64>,
    pub relative_error: Option<f64>,
    pub error: Option<String>,
}

/// The shapes of a layer's matmuls in a model, or else in the default model.
pub fn prompt_shapes(config: Option<&Config>) -> [Shape; 3] {
    let (width, attention, hidden) = config.map_or((1024, 2048, 512), |config| {
        let heads = config.attention.heads + 2 * config.attention.kv_heads;
        (config.width, heads * config.attention.head_width, config.feed_forward_width.max(32))
    });
    [
        Shape { name: "query, key and value", inputs: width, outputs: attention },
        Shape { name: "gate and up", inputs: width, outputs: 2 * hidden },
        Shape { name: "down", inputs: hidden, outputs: width },
    ]
}

/// Times a matmul with f32 outputs, and then with f16 ones.
pub fn time_matmul(device: &dyn Device, shape: Shape, format: Format, tokens: usize) -> [MatmulTiming; 2] {
    let operation = Operation::matmul(random_matrix(format, shape.outputs, shape.inputs, 2));
    let mut backend = operation.load(device, tokens).map_err(|error| format!("{error:#}"));
    [("f32", false), ("f16", true)].map(|(output_type, f16_products)| {
        let prefill_path = PrefillPath { f16_products, ..PrefillPath::default() };
        let timed = backend.as_mut().map_err(|error| error.clone()).and_then(|backend| {
            operation
                .time(&mut **backend, tokens, prefill_path, Duration::from_millis(100))
                .map_err(|error| format!("{error:#}"))
        });
        MatmulTiming {
            shape,
            tokens,
            input_type: format.name(),
            output_type,
            ms: timed.as_ref().ok().map(|timed| timed.median_ms()),
            relative_error: timed.as_ref().ok().map(|timed| timed.relative_error),
            error: timed.map_or_else(Some, |timed| timed.fault(tolerance::matmul(format))),
        }
    })
}
