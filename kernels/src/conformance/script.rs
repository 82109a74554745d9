//! The calls that a case makes.

use crate::backend::{Checkpoint, Chunk, Embeddings, ImageSpan, KvType, Limits, PAGE_TOKENS, PrefillPath, Sampling};
use crate::network::TokenGrid;

const SEQUENCES: usize = 8;

/// The state slots after those of the sequences.
pub const CHECKPOINTS: [usize; 2] = [SEQUENCES, SEQUENCES + 1];

#[derive(Clone, Debug)]
pub enum Call {
    MapPages {
        sequence: usize,
        pages: Vec<u32>,
    },
    PlaceImages {
        sequence: usize,
        images: Vec<ImageSpan>,
    },
    Encode(TokenGrid),
    Prompt {
        sequence: usize,
        start: usize,
        count: usize,
        prefill_path: PrefillPath,
        checkpoint: Option<Checkpoint>,
    },
    Head {
        first_row: usize,
        samplings: Vec<Sampling>,
    },
    /// Each row is a sequence and a position.
    Decode {
        rows: Vec<(usize, usize)>,
        samplings: Vec<Sampling>,
    },
    Rewind {
        sequence: usize,
        count: usize,
    },
    Draft {
        rows: Vec<(usize, usize)>,
        samplings: Vec<Sampling>,
    },
    LimitDrafts {
        vocabulary: usize,
    },
    CopyPage {
        from: u32,
        to: u32,
    },
    CopyState {
        from: usize,
        to: usize,
    },
    /// It must fail and change nothing.
    Refused(Box<Call>),
}

impl Call {
    pub fn prompt(sequence: usize, start: usize, count: usize) -> Call {
        Call::Prompt { sequence, start, count, prefill_path: PrefillPath::default(), checkpoint: None }
    }

    pub fn chunk<'a>(&self, tokens: &'a [u32], embeddings: &'a [Embeddings]) -> Option<Chunk<'a>> {
        let &Call::Prompt { sequence, start, prefill_path, checkpoint, .. } = self else { return None };
        Some(Chunk { sequence, start, tokens, prefill_path, checkpoint, embeddings })
    }

    /// The sequence and position of each row that the body runs on.
    pub fn rows(&self) -> Vec<(usize, usize)> {
        match self {
            &Call::Prompt { sequence, start, count, .. } => (start..start + count).map(|at| (sequence, at)).collect(),
            Call::Decode { rows, .. } | Call::Draft { rows, .. } => rows.clone(),
            Call::Refused(call) => call.rows(),
            _ => Vec::new(),
        }
    }
}

/// Writes calls as an engine would make them: it counts positions, and maps pages as they are needed.
#[derive(Clone, Default)]
pub struct Script {
    calls: Vec<Call>,
    prefill_path: PrefillPath,
    kv: KvType,
    /// The next position of each state slot.
    positions: [usize; SEQUENCES + CHECKPOINTS.len()],
    tables: [Vec<u32>; SEQUENCES],
    pages: u32,
}

impl Script {
    pub fn new() -> Script {
        Script::default()
    }

    /// For the prompts from here on.
    pub fn prefill_path(self, prefill_path: PrefillPath) -> Script {
        Script { prefill_path, ..self }
    }

    pub fn kv(self, kv: KvType) -> Script {
        Script { kv, ..self }
    }

    pub fn prompt(self, sequence: usize, chunks: &[usize]) -> Script {
        chunks.iter().fold(self, |script, &count| script.chunk(sequence, count, None))
    }

    pub fn chunk(mut self, sequence: usize, count: usize, checkpoint: Option<Checkpoint>) -> Script {
        let (start, prefill_path) = (self.advance(sequence, count), self.prefill_path);
        if let Some(Checkpoint { slot, tail }) = checkpoint {
            self.positions[slot] = start + count - tail;
        }
        self.call(Call::Prompt { sequence, start, count, prefill_path, checkpoint })
    }

    /// Each is its first position, its rows and its columns. They must all have been read before the sequence decodes.
    pub fn place_images(self, sequence: usize, images: &[[usize; 3]]) -> Script {
        let span = |&[start, rows, columns]: &[usize; 3]| ImageSpan { start, grid: TokenGrid { rows, columns } };
        self.call(Call::PlaceImages { sequence, images: images.iter().map(span).collect() })
    }

    pub fn encode(self, [rows, columns]: [usize; 2]) -> Script {
        self.call(Call::Encode(TokenGrid { rows, columns }))
    }

    pub fn head(self, first_row: usize, samplings: Vec<Sampling>) -> Script {
        self.call(Call::Head { first_row, samplings })
    }

    /// One step, with a row for each mention of a sequence.
    pub fn decode(self, sequences: &[usize]) -> Script {
        self.sample(sequences, vec![Sampling::GREEDY; sequences.len()])
    }

    pub fn sample(mut self, sequences: &[usize], samplings: Vec<Sampling>) -> Script {
        let rows = sequences.iter().map(|&sequence| (sequence, self.advance(sequence, 1))).collect();
        self.call(Call::Decode { rows, samplings })
    }

    /// Steps of 1, 2, 3, 5 and 8 rows of sequence 0, then 1 again, which replays what a back end may have captured.
    pub fn decodes(self) -> Script {
        [1, 2, 3, 5, 8, 1].into_iter().fold(self, |script, rows| script.decode(&vec![0; rows]))
    }

    pub fn copy_state(mut self, from: usize, to: usize) -> Script {
        self.positions[to] = self.positions[from];
        self.call(Call::CopyState { from, to })
    }

    /// Takes back rows of the sequence's last decode step.
    pub fn reject(mut self, sequence: usize, count: usize) -> Script {
        self.positions[sequence] -= count;
        self.call(Call::Rewind { sequence, count })
    }

    /// Draft steps in a row, each with its sequences.
    pub fn drafts(mut self, steps: &[&[usize]]) -> Script {
        let positions = self.positions;
        for sequences in steps {
            let rows = sequences.iter().map(|&sequence| (sequence, self.advance(sequence, 1))).collect();
            self.calls.push(Call::Draft { rows, samplings: vec![Sampling::GREEDY; sequences.len()] });
        }
        Script { positions, ..self }
    }

    pub fn rewind(mut self, sequence: usize, position: usize) -> Script {
        self.positions[sequence] = position;
        self
    }

    /// `to` goes on from where `from` is, which is inside its last page. It copies that and shares the others.
    pub fn fork(mut self, from: usize, to: usize) -> Script {
        let mut pages = self.tables[from].clone();
        let open = pages.last_mut().expect("the sequence has begun");
        self.calls.push(Call::CopyPage { from: std::mem::replace(open, self.pages), to: self.pages });
        self.pages += 1;
        self.tables[to].clone_from(&pages);
        self.copy_state(from, to).call(Call::MapPages { sequence: to, pages })
    }

    pub fn limit_drafts(self, vocabulary: usize) -> Script {
        self.call(Call::LimitDrafts { vocabulary })
    }

    pub fn refuse(self, call: Call) -> Script {
        self.call(Call::Refused(Box::new(call)))
    }

    /// The calls, with their pages shuffled, and the least limits that allow them.
    pub fn finish(mut self, rng: &mut fastrand::Rng) -> (Vec<Call>, Limits) {
        let mut shuffled: Vec<u32> = (0..self.pages + 2).collect();
        rng.shuffle(&mut shuffled);
        let (mut context, mut chunk) = (1, 1);
        for call in &mut self.calls {
            match call {
                Call::MapPages { pages, .. } => pages.iter_mut().for_each(|page| *page = shuffled[*page as usize]),
                Call::CopyPage { from, to } => (*from, *to) = (shuffled[*from as usize], shuffled[*to as usize]),
                Call::Prompt { count, .. } => chunk = chunk.max(*count),
                Call::Refused(_) => continue,
                _ => {}
            }
            context = call.rows().into_iter().fold(context, |context, (_, position)| context.max(position + 1));
        }
        let (checkpoints, pages) = (CHECKPOINTS.len(), shuffled.len());
        (
            self.calls,
            Limits {
                context,
                chunk,
                sequences: SEQUENCES,
                checkpoints,
                pages,
                kv: self.kv,
                resident_pages: None,
                spilled_checkpoints: 0,
                offload: None,
            },
        )
    }

    fn call(mut self, call: Call) -> Script {
        self.calls.push(call);
        self
    }

    /// The position of the first of `count` more tokens.
    fn advance(&mut self, sequence: usize, count: usize) -> usize {
        let (start, table) = (self.positions[sequence], &mut self.tables[sequence]);
        self.positions[sequence] += count;
        let missing = (start + count).div_ceil(PAGE_TOKENS).saturating_sub(table.len()) as u32;
        if missing > 0 {
            table.extend(self.pages..self.pages + missing);
            self.pages += missing;
            self.calls.push(Call::MapPages { sequence, pages: table.clone() });
        }
        start
    }
}

/// Several sequences of different lengths in the same steps; four of them begin there.
pub fn batches() -> Script {
    let prompts = Script::new().prompt(0, &[37]).prompt(2, &[5]).prompt(1, &[66]).prompt(0, &[6]).prompt(7, &[1]);
    let steps: [&[usize]; 6] =
        [&[2, 0], &[1, 1, 7], &[7, 6, 5, 4, 3, 2, 1, 0], &[2, 2, 2, 2, 2, 0, 1, 1], &[1], &[0, 3, 3, 2, 5]];
    steps.into_iter().fold(prompts, Script::decode)
}

/// Goes back to checkpoints that were taken after a prompt, after a step and within chunks, and starts over.
pub fn checkpoints() -> Script {
    let [first, second] = CHECKPOINTS;
    let script = Script::new().prompt(0, &[41]).copy_state(0, first).prompt(0, &[9]).decode(&[0]).copy_state(0, second);
    let script = script.decode(&[0, 0, 0]).copy_state(second, 0).decode(&[0, 0]).prompt(0, &[30]);
    let script = script.copy_state(first, 0).prompt(0, &[14]).copy_state(first, 0).decode(&[0]).prompt(0, &[7]);
    let script = script.rewind(0, 0).prompt(0, &[2, 35]).rewind(0, 0).decode(&[0, 0]).decode(&[0]).rewind(0, 0);
    // Each tail is followed by one kind of call, and each checkpoint by the other.
    let within = |slot, tail| Some(Checkpoint { slot, tail });
    let script = script.chunk(0, 27, within(first, 8)).decode(&[0, 0]).chunk(0, 3, within(second, 2)).prompt(0, &[2]);
    let script = script.copy_state(second, 0).decode(&[0]).copy_state(first, 0).chunk(0, 3, within(first, 1));
    script
        .chunk(0, 2, within(second, 0))
        .decode(&[0])
        .copy_state(second, 0)
        .decode(&[0])
        .copy_state(first, 0)
        .decode(&[0])
}

/// Images that start and end inside blocks and chunks, one across a checkpoint, and then a batch with a sequence of text.
pub fn images(before: Script) -> Script {
    let script = before.place_images(0, &[[3, 5, 7], [41, 9, 2], [61, 1, 2]]).prompt(0, &[22, 1]);
    let script = script.chunk(0, 27, Some(Checkpoint { slot: CHECKPOINTS[0], tail: 5 })).prompt(0, &[14]);
    let script = script.prompt(1, &[5]).decode(&[0, 0, 0, 1]).decode(&[1, 0]).copy_state(CHECKPOINTS[0], 0);
    script.prompt(0, &[30]).decodes()
}

/// A second sequence parts from the first inside a page and inside a block, and both go on.
pub fn forked() -> Script {
    Script::new().prompt(0, &[PAGE_TOKENS + 42]).fork(0, 3).prompt(0, &[5]).prompt(3, &[9]).decode(&[3, 0, 0])
}

/// Takes back none, some and all but one of a step's rows, before each kind of call, across a page's end and in a batch.
pub fn rejections() -> Script {
    let script = Script::new().decode(&[1; 3]).reject(1, 1).prompt(0, &[PAGE_TOKENS - 5]).decode(&[0; 8]).reject(0, 7);
    let script = script.decode(&[0; 8]).reject(0, 2).reject(0, 1).decode(&[0]).decode(&[0; 8]).prompt(0, &[3]);
    let script =
        script.decode(&[1, 1, 1, 0, 0, 0, 0, 0]).reject(0, 2).reject(1, 2).decode(&[0, 0, 1, 1, 1]).reject(1, 1);
    let script = script.copy_state(1, CHECKPOINTS[0]).prompt(1, &[19]).decode(&[1; 4]).copy_state(CHECKPOINTS[0], 1);
    script.decode(&[1, 1]).reject(0, 1).decode(&[0, 1])
}
