//! Rows of blocks that become f32, in any kind of step.

use super::{Launch, Lowering};
use crate::Result;
use crate::gpu::abi::{Ptr, Rows, StepRow, device_structs, family};
use crate::network::{Embed, Unpack};
use crate::quant::Format;

family!(EMBED = "common/embed.cu", { embed(EmbedArgs) });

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

impl Lowering<'_> {
    pub(super) fn embed(&mut self, op: &Embed) -> Result<()> {
        let table = self.program.matrix(&op.table);
        let arguments = EmbedArgs {
            table: table.address,
            steps: self.program.steps(),
            output: self.program.written(op.output, false),
            row_bytes: table.format.row_bytes(table.columns) as i32,
            columns: table.columns as i32,
            scale: op.scale,
        };
        self.decode_rows(table.format, &arguments)
    }

    pub(super) fn unpack(&mut self, op: &Unpack) -> Result<()> {
        self.flush()?;
        let (packed, output) = (self.buffer(op.packed), self.program.written(op.output, false));
        let arguments = EmbedArgs {
            table: packed.data,
            steps: Ptr::default(),
            output,
            row_bytes: packed.width * size_of::<f32>() as i32,
            columns: output.width,
            scale: 1.0,
        };
        self.decode_rows(op.format, &arguments)
    }

    fn decode_rows(&mut self, format: Format, arguments: &EmbedArgs) -> Result<()> {
        self.launch((&EMBED, "embed"), &[("FORMAT", format as usize)], Launch::new([self.rows], 128), arguments)
    }
}
