//! What an operation uses, whatever its kind.

use super::{Buffer, Bytes, Gated, Network, Op, Output};

impl Network {
    /// Whether a sequence has state outside its KV pages, so that it cannot simply go back to an earlier position.
    pub fn has_recurrent_state(&self) -> bool {
        self.body.iter().any(|op| match op {
            Op::Attention(attention) => attention.indexer.is_some(),
            _ => matches!(op, Op::DeltaNet(_) | Op::Ngram(_) | Op::Join(_)),
        })
    }

    /// The bytes of all matrices. Views that overlap, as tied or interleaved ones do, count once.
    pub fn matrix_bytes(&self) -> usize {
        let mut views: Vec<_> = self.ops().flat_map(Op::matrices).map(Bytes::identity).collect();
        views.sort_unstable();
        let (mut total, mut counted_to) = (0, 0);
        for (start, length) in views {
            total += (start + length).saturating_sub(start.max(counted_to));
            counted_to = counted_to.max(start + length);
        }
        total
    }
}

impl Output {
    /// The buffer that changes.
    pub fn buffer(&self) -> Buffer {
        let (Output::Store { buffer, .. } | Output::Add { buffer, .. } | Output::Inject { streams: buffer, .. }) = self;
        *buffer
    }

    pub fn stream_weights(&self) -> Option<Buffer> {
        if let Output::Inject { weights, .. } = self { Some(*weights) } else { None }
    }

    fn reads(&self) -> Vec<Buffer> {
        match *self {
            Output::Store { .. } => vec![],
            Output::Add { buffer, .. } => vec![buffer],
            Output::Inject { streams, weights } => vec![streams, weights],
        }
    }
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed(_) => "an embedding",
            Op::Unpack(_) => "an unpacking",
            Op::Project(_) => "a projection",
            Op::Attention(_) => "attention",
            Op::FeedForward(_) => "a feed-forward block",
            Op::Experts(_) => "experts",
            Op::HyperConnection(_) => "a hyper-connection",
            Op::DeltaNet(_) => "a delta net",
            Op::Ngram(_) => "an n-gram embedding",
            Op::Join(_) => "a join",
        }
    }

    /// Whether it looks at a row's token, position or sequence.
    pub fn needs_sequence(&self) -> bool {
        !matches!(self, Op::Unpack(_) | Op::Project(_) | Op::FeedForward(_) | Op::Experts(_) | Op::HyperConnection(_))
    }

    /// The buffers whose values the results depend on, with those that it adds to.
    pub fn reads(&self) -> Vec<Buffer> {
        match self {
            Op::Embed(_) => vec![],
            Op::Unpack(op) => vec![op.packed],
            Op::Project(op) => {
                [op.input.buffer].into_iter().chain(op.matmuls.iter().flat_map(|(_, output)| output.reads())).collect()
            }
            Op::Attention(op) => {
                let indexer = op.indexer.iter().flat_map(|indexer| [indexer.query, indexer.key]);
                [op.query, op.key, op.value].into_iter().chain(indexer).collect()
            }
            Op::FeedForward(op) => [vec![op.input.buffer], op.output.reads()].concat(),
            Op::Experts(op) => [vec![op.input.buffer], op.output.reads()].concat(),
            Op::HyperConnection(op) => vec![op.streams],
            Op::DeltaNet(op) => vec![op.qkv, op.gate, op.alpha, op.beta],
            Op::Ngram(op) => vec![op.streams, op.key, op.value],
            Op::Join(op) => vec![op.source, op.embedding],
        }
    }

    /// The buffers that hold its results; not the inputs that it may overwrite.
    pub fn writes(&self) -> Vec<Buffer> {
        match self {
            Op::Embed(op) => vec![op.output],
            Op::Unpack(op) => vec![op.output],
            Op::Project(op) => op.matmuls.iter().map(|(_, output)| output.buffer()).collect(),
            Op::Attention(op) => vec![op.output],
            Op::FeedForward(op) => vec![op.output.buffer()],
            Op::Experts(op) => vec![op.output.buffer()],
            Op::HyperConnection(op) => {
                [op.output].into_iter().chain(op.inject.iter().map(|(_, weights)| *weights)).collect()
            }
            Op::DeltaNet(op) => vec![op.output],
            Op::Ngram(op) => vec![op.streams],
            Op::Join(op) => vec![op.streams],
        }
    }

    pub fn uses(&self, buffer: Buffer) -> bool {
        self.reads().contains(&buffer) || self.writes().contains(&buffer)
    }

    /// The bytes of its matrices and stacks.
    pub fn matrices(&self) -> Vec<&Bytes> {
        fn three<Weights>(weights: &Gated<Weights>) -> [&Weights; 3] {
            [&weights.gate, &weights.up, &weights.down]
        }
        let mut stacks = Vec::new();
        let matrices = match self {
            Op::Embed(op) => vec![&op.table],
            Op::Project(op) => op.matmuls.iter().map(|(matrix, _)| matrix).collect(),
            Op::FeedForward(op) => three(&op.weights).to_vec(),
            Op::Experts(op) => {
                stacks.extend(three(&op.routed).map(|stack| &stack.bytes));
                let shared = op.shared.iter().flat_map(|shared| three(&shared.weights).into_iter().chain(&shared.gate));
                shared.chain([&op.router]).collect()
            }
            Op::HyperConnection(op) => op.inject.iter().map(|(matrix, _)| matrix).chain([&op.down, &op.up]).collect(),
            Op::Join(op) => vec![&op.matrix],
            Op::Unpack(_) | Op::Attention(_) | Op::DeltaNet(_) | Op::Ngram(_) => vec![],
        };
        matrices.into_iter().map(|matrix| &matrix.bytes).chain(stacks).collect()
    }
}
