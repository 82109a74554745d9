//! Checks every relation that the operations' docs state, so that back ends can index without checking again.

use super::*;
use crate::quant::Format;
use crate::{Error, Result};

/// The complaint, which [`Network::validate`] prefixes with the operation's place.
type Check = std::result::Result<(), String>;

macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($complaint)*));
        }
    };
}

impl Network {
    /// Reads no matrix.
    pub fn validate(&self) -> Result<()> {
        self.check_buffers().map_err(Error::Shape)?;
        for (part, ops) in [("body", &self.body[..]), ("head", &self.head), ("draft block", self.draft_tail())] {
            for (index, op) in ops.iter().enumerate() {
                let place = |complaint| format!("operation {index} of the {part} ({}): {complaint}", op.name());
                self.check_op(op).map_err(|complaint| Error::Shape(place(complaint)))?;
            }
        }
        let of_encoder = |complaint| Error::Shape(format!("the vision encoder: {complaint}"));
        self.encoder.iter().try_for_each(|encoder| self.check_encoder(encoder)).map_err(of_encoder)?;
        self.check_head().and_then(|()| self.check_draft()).map_err(Error::Shape)
    }

    fn check_buffers(&self) -> Check {
        require!(!self.widths.contains(&0), "a buffer has no width: the widths are {:?}", self.widths);
        let used = self.ops().flat_map(|op| [op.reads(), op.writes()].concat());
        for Buffer(index) in used.chain([self.residual, self.logits]) {
            require!(index < self.widths.len(), "buffer {index} is used, but there are only {}", self.widths.len());
        }
        Ok(())
    }

    fn check_head(&self) -> Check {
        let touches_logits = |op: &Op| op.reads().contains(&self.logits) || op.writes().contains(&self.logits);
        require!(!self.body.iter().any(touches_logits), "the body uses the logits, which are the head's");
        let mut written = Vec::new();
        for op in &self.head {
            require!(!op.needs_sequence(), "the head holds {}, which belongs in the body", op.name());
            for buffer in op.reads() {
                let known = buffer == self.residual || written.contains(&buffer);
                require!(known, "the head reads buffer {}, which it has not written", buffer.0);
            }
            written.extend(op.writes());
        }
        require!(!written.contains(&self.residual), "the head changes the residual");
        let ends_well = written.contains(&self.logits) || (!self.has_head() && self.draft.is_none());
        require!(ends_well, "the head does not write the logits");
        Ok(())
    }

    fn check_draft(&self) -> Check {
        let Some(DraftBlock { first, tail }) = &self.draft else { return Ok(()) };
        let starts = self.join().is_some() && matches!(self.body[*first], Op::Embed(_));
        require!(starts, "the draft block does not begin with an embedding and a join");
        for op in &self.body[first + 2..] {
            let allowed = matches!(op, Op::HyperConnection(_) | Op::Project(_) | Op::Attention(_));
            require!(allowed, "the draft block's part of the body holds {}", op.name());
        }
        require!(!tail.iter().any(Op::needs_sequence), "the draft block's tail holds what belongs in the body");
        let written: Vec<Buffer> = self.body[*first..].iter().chain(tail).flat_map(Op::writes).collect();
        require!(!written.contains(&self.residual), "the draft block changes the residual");
        require!(written.contains(&self.logits), "the draft block does not write the logits");
        Ok(())
    }

    fn check_encoder(&self, encoder: &Encoder) -> Check {
        let &Encoder { ref embedding, ref merger, heads, .. } = encoder;
        let (width, outputs, inputs) = (encoder.width(), encoder.output_width(), embedding.matrix.columns);
        require!(
            self.embedding().is_some_and(|it| it.table.columns == outputs),
            "its rows of {outputs} are no embeddings"
        );
        require!(width.is_multiple_of(32), "its width of {width} is no multiple of 32");
        require!(inputs.is_multiple_of(3 * 32), "a patch of {inputs} levels has no multiple of 32 pixels");
        linear("the embedding", embedding, width, inputs)?;
        let splits = heads > 0 && width.is_multiple_of(4 * heads) && width / heads <= 128;
        require!(splits, "a width of {width} is not {heads} heads of a multiple of 4 values, up to 128");
        length("the frequencies", encoder.frequencies.len(), &[encoder.head_width() / 4])?;
        length("the positions", encoder.positions.len(), &[encoder.side().max(1), encoder.side().max(1), width])?;
        let layer_norm = |it: &LayerNorm| {
            norm("a norm", &Norm { weight: it.weight.clone(), epsilon: it.epsilon }, width)?;
            length("a norm's bias", it.bias.len(), &[width])
        };
        let perceptron = |Perceptron { norm, up, down, .. }: &Perceptron, inputs, outputs| {
            layer_norm(norm)?;
            linear("up", up, up.matrix.rows, inputs)?;
            linear("down", down, outputs, up.matrix.rows)
        };
        for block in &encoder.blocks {
            layer_norm(&block.norm)?;
            linear("qkv", &block.qkv, 3 * width, width)?;
            linear("attention's output", &block.output, width, width)?;
            perceptron(&block.feed_forward, width, width)?;
        }
        perceptron(merger, GROUP_PATCHES * width, outputs)
    }

    fn check_op(&self, op: &Op) -> Check {
        match op {
            Op::Embed(Embed { table, output, .. }) => {
                matrix("the table", table, table.rows, table.columns)?;
                let (width, columns) = (self.width(*output), table.columns);
                require!(width.is_multiple_of(columns), "rows of {columns} values cannot fill an output of {width}");
                Ok(())
            }
            &Op::Unpack(Unpack { packed, format, output }) => {
                let shape = [1, self.width(output)];
                matrix_bytes("the output", format, shape, shape)?;
                self.buffer("the packed input", packed, &[Unpack::packed_width(format, shape[1])])?;
                distinct(&[packed, output])
            }
            Op::Project(Project { input, matmuls }) => {
                require!(!matmuls.is_empty(), "it has no matmul");
                let width = self.input(input)?;
                for (index, (weights, output)) in matmuls.iter().enumerate() {
                    matrix(&format!("matrix {index}"), weights, weights.rows, width)?;
                    self.output(output, weights.rows)?;
                }
                let mut weights = matmuls.iter().filter_map(|(_, output)| output.stream_weights());
                let written = op.writes();
                require!(weights.all(|buffer| !written.contains(&buffer)), "it writes its stream weights");
                distinct(&[vec![input.buffer], written].concat())
            }
            Op::FeedForward(FeedForward { input, weights, output }) => {
                gated("", weights, self.input(input)?, weights.down.rows)?;
                self.branch_output(input, output, weights.down.rows)
            }
            Op::Experts(experts) => self.experts(experts),
            Op::Attention(attention) => {
                self.attention(attention)?;
                distinct(&[op.reads(), op.writes()].concat())
            }
            Op::HyperConnection(connection) => {
                self.hyper_connection(connection)?;
                distinct(&[op.reads(), op.writes()].concat())
            }
            Op::DeltaNet(net) => {
                self.delta_net(net)?;
                distinct(&[op.reads(), op.writes()].concat())
            }
            Op::Ngram(ngram) => {
                self.ngram(ngram)?;
                distinct(&op.reads())
            }
            Op::Join(join) => {
                self.check_join(join)?;
                distinct(&[op.reads(), op.writes()].concat())
            }
        }
    }

    fn buffer(&self, name: &str, buffer: Buffer, shape: &[usize]) -> Check {
        length(name, self.width(buffer), shape)
    }

    /// The input's width.
    fn input(&self, input: &Input) -> std::result::Result<usize, String> {
        let width = self.width(input.buffer);
        input.norm.iter().try_for_each(|weights| norm("the input's norm", weights, width))?;
        Ok(width)
    }

    fn output(&self, output: &Output, width: usize) -> Check {
        match output.stream_weights() {
            Some(weights) => self.buffer("the output's streams", output.buffer(), &[self.width(weights), width]),
            None => self.buffer("the output", output.buffer(), &[width]),
        }
    }

    /// The output of a feed-forward block, which may add to its own input.
    fn branch_output(&self, input: &Input, output: &Output, width: usize) -> Check {
        self.output(output, width)?;
        match *output {
            Output::Add { .. } => Ok(()),
            Output::Store { buffer, .. } => distinct(&[input.buffer, buffer]),
            Output::Inject { streams, weights } => distinct(&[input.buffer, streams, weights]),
        }
    }

    fn experts(&self, Experts { input, router, chosen, routed, shared, output }: &Experts) -> Check {
        let (width, hidden, outputs, count) =
            (self.input(input)?, routed.gate.rows, routed.down.rows, routed.gate.count);
        require!((1..=count).contains(chosen), "it chooses {chosen} of {count} experts");
        matrix("the router", router, count, width)?;
        stack("the experts' gate", &routed.gate, count, hidden, width)?;
        stack("the experts' up", &routed.up, count, hidden, width)?;
        stack("the experts' down", &routed.down, count, outputs, hidden)?;
        if let Some(SharedExpert { weights, gate }) = shared {
            gated("the shared expert's ", weights, width, outputs)?;
            gate.iter().try_for_each(|gate| matrix("the shared expert's weight", gate, 1, width))?;
        }
        self.branch_output(input, output, outputs)
    }

    fn attention(&self, op: &Attention) -> Check {
        let &Attention { heads, kv_heads, head_width: width, .. } = op;
        head_width(width, 256)?;
        require!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} KV heads");
        self.buffer("the query", op.query, &[heads, 1 + usize::from(op.gated), width])?;
        self.buffer("the key", op.key, &[kv_heads, width])?;
        self.buffer("the value", op.value, &[kv_heads, width])?;
        self.buffer("the output", op.output, &[heads, width])?;
        op.query_norm.iter().try_for_each(|weights| norm("the query's norm", weights, width))?;
        op.key_norm.iter().try_for_each(|weights| norm("the key's norm", weights, width))?;
        let turned = 2 * op.rope.frequencies.len();
        require!(turned <= width, "the rope turns {turned} values of a head of {width}");

        let Some(indexer) = &op.indexer else { return Ok(()) };
        let &Indexer { heads, width, block_tokens, budget_blocks, .. } = indexer;
        require!(turned <= width, "the rope turns {turned} values of an indexer head of {width}");
        require!(
            PAGE_TOKENS.is_multiple_of(block_tokens),
            "blocks of {block_tokens} do not fill a page of {PAGE_TOKENS}"
        );
        require!(budget_blocks > 0, "the indexer selects no block");
        self.buffer("the indexer's query", indexer.query, &[heads, width])?;
        self.buffer("the indexer's key", indexer.key, &[width])?;
        norm("the indexer's query norm", &indexer.query_norm, width)?;
        norm("the indexer's key norm", &indexer.key_norm, width)
    }

    fn hyper_connection(&self, op: &HyperConnection) -> Check {
        let (wide, rank) = (self.width(op.streams), op.down.rows);
        self.buffer("the streams", op.streams, &[op.count, self.width(op.output)])?;
        stream_width(self.width(op.output))?;
        norm("the norm", &op.norm, wide)?;
        matrix("down", &op.down, rank, wide)?;
        matrix("up", &op.up, wide, rank)?;
        let Some((inject, weights)) = &op.inject else { return Ok(()) };
        matrix("inject", inject, op.count, wide)?;
        self.buffer("the stream weights", *weights, &[op.count])
    }

    fn delta_net(&self, op: &DeltaNet) -> Check {
        let &DeltaNet { key_heads, value_heads, head_width: width, .. } = op;
        head_width(width, 128)?;
        require!(value_heads.is_multiple_of(key_heads), "{value_heads} value heads cannot share {key_heads} key heads");
        self.buffer("qkv", op.qkv, &[key_heads.saturating_mul(2).saturating_add(value_heads), width])?;
        self.buffer("the gate", op.gate, &[value_heads, width])?;
        self.buffer("alpha", op.alpha, &[value_heads])?;
        self.buffer("beta", op.beta, &[value_heads])?;
        self.buffer("the output", op.output, &[value_heads, width])?;
        convolution(&op.convolution, self.width(op.qkv))?;
        length("the decay", op.decay.len(), &[value_heads])?;
        for decay in op.decay.iter() {
            require!(*decay <= 0.0, "a decay is {decay}, where it must not be positive");
        }
        length("alpha's bias", op.alpha_bias.len(), &[value_heads])?;
        norm("the norm", &op.norm, width)
    }

    fn check_join(&self, op: &Join) -> Check {
        let width = self.width(op.embedding);
        stream_width(width)?;
        self.buffer("the source", op.source, &[op.count, width])?;
        self.buffer("the streams", op.streams, &[op.count, width])?;
        norm("the norm", &op.norm, self.width(op.source))?;
        norm("the embedding's norm", &op.embedding_norm, width)?;
        matrix("the matrix", &op.matrix, width, 2 * width)
    }

    fn ngram(&self, op: &Ngram) -> Check {
        let (wide, shape) = (self.width(op.streams), [op.count, self.width(op.value)]);
        self.buffer("the streams", op.streams, &shape)?;
        stream_width(shape[1])?;
        self.buffer("the key", op.key, &shape)?;
        norm("the key's norm", &op.key_norm, wide)?;
        norm("the query's norm", &op.query_norm, wide)?;
        norm("the convolution's norm", &op.convolution_norm, wide)?;
        convolution(&op.convolution, wide)
    }
}

fn length(name: &str, length: usize, shape: &[usize]) -> Check {
    let wanted = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
    require!(wanted == Some(length), "{length} values in {name} are not {shape:?}");
    Ok(())
}

fn distinct(buffers: &[Buffer]) -> Check {
    for (index, buffer) in buffers.iter().enumerate() {
        require!(!buffers[..index].contains(buffer), "buffer {} has two roles", buffer.0);
    }
    Ok(())
}

fn head_width(width: usize, most: usize) -> Check {
    let fits = (32..=most).contains(&width) && width.is_multiple_of(32);
    require!(fits, "heads are {width} wide, where they must be a multiple of 32 up to {most}");
    Ok(())
}

fn stream_width(width: usize) -> Check {
    require!(width.is_multiple_of(32), "streams are {width} wide, where they must be a multiple of 32");
    Ok(())
}

fn norm(name: &str, norm: &Norm, width: usize) -> Check {
    require!(norm.epsilon.is_finite() && norm.epsilon >= 0.0, "{name} has the epsilon {}", norm.epsilon);
    length(name, norm.weight.len(), &[width])
}

fn convolution(&Convolution { ref weights, taps, dilation }: &Convolution, channels: usize) -> Check {
    require!(taps > 0 && dilation > 0, "the convolution has {taps} taps, {dilation} tokens apart");
    length("the convolution", weights.len(), &[channels, taps])
}

/// The bytes of a matrix that has the wanted shape.
fn matrix_bytes(
    name: &str,
    format: Format,
    shape: [usize; 2],
    wanted: [usize; 2],
) -> std::result::Result<usize, String> {
    let ([rows, columns], step) = (shape, format.block_values().max(32));
    require!(shape == wanted, "{name} is {shape:?}, not {wanted:?}");
    require!(rows > 0 && columns > 0, "{name} is {shape:?}, which is empty");
    require!(columns.is_multiple_of(step), "{name} has rows of {columns} {format} values, not a multiple of {step}");
    Ok((columns / format.block_values()).saturating_mul(format.block_bytes()).saturating_mul(rows))
}

fn matrix(name: &str, matrix: &Matrix, rows: usize, columns: usize) -> Check {
    let (format, has) = (matrix.format, matrix.bytes.len());
    let needs = matrix_bytes(name, format, [matrix.rows, matrix.columns], [rows, columns])?;
    require!(has == needs, "{name} has {has} bytes, but [{rows}, {columns}] of {format} takes {needs}");
    Ok(())
}

fn linear(name: &str, Linear { matrix, bias }: &Linear, rows: usize, columns: usize) -> Check {
    let (shape, format) = ([matrix.rows, matrix.columns], matrix.format);
    require!(shape == [rows, columns] && rows > 0 && columns > 0, "{name} is {shape:?}, not [{rows}, {columns}]");
    require!(columns.is_multiple_of(format.block_values()), "{name} has rows that are not whole blocks of {format}");
    length(name, matrix.bytes.len(), &[rows, matrix.row_bytes()])?;
    length("a bias", bias.len(), &[rows])
}

fn stack(name: &str, stack: &Stack, count: usize, rows: usize, columns: usize) -> Check {
    let (stride, has) = (stack.stride, stack.bytes.len());
    require!(stack.count == count, "{name} has {} matrices, not {count}", stack.count);
    let each = matrix_bytes(name, stack.format, [stack.rows, stack.columns], [rows, columns])?;
    require!(stride >= each, "{name} has matrices of {each} bytes only {stride} bytes apart");
    let needs = stride.saturating_mul(count - 1).saturating_add(each);
    require!(has >= needs, "{name} has {has} bytes, but {count} of [{rows}, {columns}] take {needs}");
    Ok(())
}

fn gated(owner: &str, Gated { gate, up, down }: &Gated<Matrix>, width: usize, outputs: usize) -> Check {
    matrix(&format!("{owner}gate"), gate, gate.rows, width)?;
    matrix(&format!("{owner}up"), up, gate.rows, width)?;
    matrix(&format!("{owner}down"), down, outputs, gate.rows)
}

#[cfg(test)]
mod tests;
