//! Rows of blocks that become f32, in any kind of step.

use super::builder::{Builder, moving};
use super::step::Grid;
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, StepRow, device_structs};
use crate::gpu::jit::family;
use crate::network::{Embed, Unpack};
use crate::quant::Format;

family!(FAMILY = "common/embed.cu", { embed(EmbedArgs) });

device_structs! {
    struct EmbedArgs {
        table: Ptr<u8>,
        /// Their tokens pick the table's rows. Where null, the rows are taken in order.
        steps: Ptr<StepRow>,
        output: Rows,
        row_bytes: i32,
        columns: i32,
        scale: f32,
    }
}

pub fn embed(builder: &mut Builder, op: &Embed) -> Result<()> {
    let table = builder.resources.matrix(&op.table);
    let arguments = EmbedArgs {
        table: table.address,
        steps: builder.step_rows(),
        output: builder.resources.written(op.output, false),
        row_bytes: table.format.row_bytes(table.columns) as i32,
        columns: table.columns as i32,
        scale: op.scale,
    };
    decode_rows(builder, table.format, &arguments)
}

pub fn unpack(builder: &mut Builder, op: &Unpack) -> Result<()> {
    let (packed, output) = (builder.buffer(op.packed), builder.resources.written(op.output, false));
    let arguments = EmbedArgs {
        table: packed.data,
        steps: Ptr::default(),
        output,
        row_bytes: packed.width * size_of::<f32>() as i32,
        columns: output.width,
        scale: 1.0,
    };
    decode_rows(builder, op.format, &arguments)
}

fn decode_rows(builder: &mut Builder, format: Format, arguments: &EmbedArgs) -> Result<()> {
    let (grid, work) = (Grid::new([builder.rows], 128), moving(builder.rows, &[arguments.output]));
    builder.launch((&FAMILY, "embed"), &[("FORMAT", format as usize)], grid, arguments, work)
}
