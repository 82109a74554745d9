//! Runs the scheduler's work on the model, and gives each sequence what came of it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use strata_kernels::backend::{Chunk, MAX_DECODE_ROWS, Row, Sampling, Traffic};

use super::block_manager::Transfer;
use super::costs::Timing;
use super::drafts::draft_vocabulary;
use super::job::{Event, Finish, Logprobs, Token};
use super::scheduler::{Decode, FirstToken, PlannedChunk, Prefill};
use super::sequence::{Output, Sequence};
use crate::chat::Tokenizer;
use crate::load::{Model, NotEncoded, NotFinite, tokens_of};
use crate::profile::Phase;

pub(super) struct Runner {
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
}

impl Runner {
    pub fn transfer(&mut self, transfers: Vec<Transfer>) -> Result<()> {
        transfers.into_iter().try_for_each(|transfer| match transfer {
            Transfer::CopyPages(copies) => self.model.copy_pages(&copies),
            Transfer::CopyState { from, to } => self.model.copy_state(from, to),
            Transfer::MapPages { slot, pages } => self.model.map_pages(slot, &pages),
        })
    }

    pub fn prefill(&mut self, Prefill { transfers, sequence, chunk }: Prefill) -> Result<()> {
        let before = self.model.traffic();
        self.model.keep_all_on_card(sequence.all_on_card());
        self.transfer(transfers)?;
        sequence.images.take().map_or(Ok(()), |images| self.model.place_images(sequence.slot, images))?;
        self.start_recording([&mut *sequence]);
        if sequence.is_answered() {
            // The chunk is not read, so the checkpoints that were planned for it must not be kept.
            sequence.read = 0;
            return Ok(());
        }
        let outcome = match chunk {
            Some(chunk) => self.read_chunk(sequence, chunk),
            None => self.score_step(sequence),
        };
        match outcome {
            Err(error) if error.is::<NotFinite>() => sequence.spoil(),
            Err(error) if error.is::<NotEncoded>() => {
                sequence.fail(error.to_string());
                sequence.read = 0;
            }
            outcome => outcome?,
        }
        let (encoded, all) = (self.model.take_encoded(), &mut sequence.summary.encoded);
        (all.images, all.time) = (all.images + encoded.images, all.time + encoded.time);
        sequence.summary.count_experts(self.traffic_since(before));
        self.stop_recording(Phase::Prompt, [sequence])
    }

    /// Records the passes that follow, if any of `sequences` asked for that. If that cannot be done, only they fail.
    fn start_recording<'a>(&mut self, sequences: impl IntoIterator<Item = &'a mut Sequence>) {
        let mut asking = sequences.into_iter().filter(|sequence| sequence.summary.profile.is_some()).peekable();
        if asking.peek().is_some()
            && let Err(error) = self.model.start_recording()
        {
            asking.for_each(|sequence| sequence.fail(format!("the request cannot be profiled: {error:#}")));
        }
    }

    fn stop_recording<'a>(
        &mut self,
        phase: Phase,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
    ) -> Result<()> {
        if let Some(recording) = self.model.stop_recording()? {
            let profiles = sequences.into_iter().filter_map(|sequence| sequence.summary.profile.as_mut());
            profiles.for_each(|profile| profile.add(phase, &recording));
        }
        Ok(())
    }

    fn traffic_since(&self, before: Option<Traffic>) -> Option<Traffic> {
        Some(self.model.traffic()? - before?)
    }

    fn read_chunk(&mut self, sequence: &mut Sequence, chunk: PlannedChunk) -> Result<()> {
        let PlannedChunk { size, positions: Range { start, end }, checkpoint, first_token } = chunk;
        if start < end {
            let (tokens, prefill_path) = (&sequence.tokens[start..end], sequence.summary.prefill_path);
            let next = &sequence.tokens[end..][..sequence.layout.chunks.front().copied().unwrap_or(0)];
            let chunk = Chunk { sequence: sequence.slot, prefill_path, checkpoint, ..Chunk::new(start, tokens) };
            self.model.prompt_before(&chunk, next)?;
            self.score_prompt(sequence, start..end)?;
        }
        sequence.read = end;
        sequence.summary.chunks.push(size);
        sequence.summary.prompt_time = sequence.started.elapsed();
        match (&sequence.output, first_token) {
            (Output::Logits(scoring), _) => {
                self.send_logits(sequence, &scoring.positions, start..end)?;
                if end == sequence.summary.prompt_tokens {
                    sequence.summary.finish = Finish::Stop;
                }
            }
            (Output::Reply(reply), Some(pass)) => {
                let sampling = reply.sampler.sampling(&sequence.tokens);
                self.pick_first_token(sequence, pass, end - start, sampling)?;
            }
            (Output::Reply(_), None) => sequence.send_progress(),
        }
        Ok(())
    }

    fn send_logits(&mut self, sequence: &Sequence, positions: &[usize], chunk: Range<usize>) -> Result<()> {
        let [first, end] = [chunk.start, chunk.end].map(|edge| positions.partition_point(|&position| position < edge));
        for rows in positions[first..end].chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(MAX_DECODE_ROWS)) {
            self.model.head(rows[0] - chunk.start, &vec![Sampling::GREEDY; rows.len()])?;
            sequence.send(Event::Logits(self.model.logits(0..rows.len())?));
        }
        Ok(())
    }

    /// Sends the log-probability of the prompt's token after each position of `chunk`, if the reply asked for those.
    fn score_prompt(&mut self, sequence: &Sequence, chunk: Range<usize>) -> Result<()> {
        let Output::Reply(reply) = &sequence.output else { return Ok(()) };
        let Some(count) = reply.logprobs.filter(|_| reply.scores_prompt) else { return Ok(()) };
        let send = |id, logprobs| sequence.send(Event::Scored(Token { id, is_last: false, logprobs }));
        if chunk.start == 0 {
            send(sequence.tokens[0], None);
        }
        let following = &sequence.tokens[chunk.start + 1..(chunk.end + 1).min(sequence.tokens.len())];
        for (pass, tokens) in following.chunks(MAX_DECODE_ROWS).enumerate().take_while(|_| !sequence.is_over()) {
            self.model.head(pass * MAX_DECODE_ROWS, &vec![Sampling::GREEDY; tokens.len()])?;
            let logits = self.model.logits(0..tokens.len())?;
            for (&id, row) in tokens.iter().zip(logits.chunks(logits.len() / tokens.len())) {
                send(id, Some(Logprobs::new(row, id, count)));
            }
        }
        Ok(())
    }

    /// Reads one of the tokens that are scored in decode. It has the pass to itself, so that its bits repeat.
    fn score_step(&mut self, sequence: &mut Sequence) -> Result<()> {
        let Output::Logits(scoring) = &sequence.output else { return Ok(()) };
        let position = sequence.read;
        let row = Row { sequence: sequence.slot, position, token: sequence.tokens[position] };
        self.model.decode(&[row], &[Sampling::GREEDY])?;
        if scoring.positions.binary_search(&position).is_ok() {
            sequence.send(Event::Logits(self.model.logits(0..1)?));
        }
        sequence.read += 1;
        if sequence.read == sequence.tokens.len() {
            sequence.summary.finish = Finish::Stop;
        }
        Ok(())
    }

    /// What no chunk has read of the prompt runs as one decode pass, which costs far less than one more chunk.
    fn pick_first_token(
        &mut self,
        sequence: &mut Sequence,
        pass: FirstToken,
        chunk_rows: usize,
        sampling: Sampling,
    ) -> Result<()> {
        let row = |position| Row { sequence: sequence.slot, position, token: sequence.tokens[position] };
        let unread: Vec<Row> = (sequence.read..sequence.tokens.len()).map(row).collect();
        pass.checkpoint_before.map_or(Ok(()), |slot| self.model.copy_state(sequence.slot, slot))?;
        let goes_on = matches!(&sequence.output, Output::Reply(reply) if reply.max_tokens > 1);
        let refill = |model: &mut Model| if goes_on { model.refill_experts() } else { Ok(()) };
        let mut picks = if unread.is_empty() {
            let picks = self.model.head(chunk_rows - 1, &[sampling])?;
            refill(&mut self.model)?;
            picks
        } else {
            refill(&mut self.model)?;
            let mut samplings = vec![Sampling::GREEDY; unread.len() - 1];
            samplings.push(sampling);
            self.model.decode(&unread, &samplings)?
        };
        let row = picks.len() - 1;
        let logits = sequence.wants_logprobs().then(|| self.model.logits(row..row + 1)).transpose()?;
        sequence.read = sequence.tokens.len();
        sequence.steer(sequence.read - 1, &mut picks[row..], |_| self.model.logits(row..row + 1))?;
        sequence.emit(picks[row], logits.as_deref(), &self.tokenizer);
        pass.checkpoint_after.map_or(Ok(()), |slot| self.model.copy_state(sequence.slot, slot))
    }

    pub fn decode(&mut self, Decode { transfers, mut sequences }: Decode) -> Result<Timing> {
        self.model.keep_all_on_card(sequences.iter().any(|(sequence, _)| sequence.all_on_card()));
        self.transfer(transfers)?;
        self.start_recording(sequences.iter_mut().map(|(sequence, _)| &mut **sequence));
        let start = Instant::now();
        let draft_steps = self.draft(&mut sequences)?;
        let drafted = Instant::now();
        let rows = self.decode_pass(sequences.iter_mut().map(|(sequence, _)| &mut **sequence).collect())?;
        let timing = Timing { rows, pass: drafted.elapsed(), draft_steps, drafting: drafted - start };
        self.stop_recording(Phase::Decode, sequences.into_iter().map(|(sequence, _)| sequence))?;
        Ok(timing)
    }

    /// Runs each sequence's last token and its drafts, and keeps the drafts that were right. Returns the pass's rows.
    fn decode_pass(&mut self, mut decoding: Vec<&mut Sequence>) -> Result<usize> {
        decoding.retain(|sequence| !sequence.is_answered());
        if decoding.is_empty() {
            return Ok(0);
        }
        let (rows, samplings): (Vec<_>, Vec<_>) = decoding
            .iter()
            .flat_map(|sequence| (sequence.read..sequence.tokens.len()).map(|position| sequence.step_at(position)))
            .unzip();
        let before = self.model.traffic();
        let send_tokens = || decoding.iter_mut().for_each(|sequence| sequence.send_tokens());
        let picks = self.model.decode_during(&rows, &samplings, send_tokens)?;
        let mut first = 0;
        for sequence in decoding {
            sequence.summary.count_experts(self.traffic_since(before));
            let end = sequence.tokens.len();
            let own = first..first + end - sequence.read;
            first = own.end;
            let Ok(mut picks) = tokens_of(&picks[own.clone()]) else {
                sequence.spoil();
                continue;
            };
            let logits = sequence.wants_logprobs().then(|| self.model.logits(own.clone())).transpose()?;
            let row_logits = |row| self.model.logits(own.start + row..own.start + row + 1);
            sequence.steer(sequence.read, &mut picks, row_logits)?;
            sequence.verify(&picks, logits.as_deref(), &self.tokenizer);
            if sequence.read < end {
                self.model.rewind(sequence.slot, end - sequence.read)?;
            }
        }
        Ok(rows.len())
    }

    /// Has the draft block bring each sequence's tokens to the length beside it. The block draws with the very seed that
    /// the model will, so the two agree more often than independent draws would. Returns the block's steps.
    fn draft(&mut self, sequences: &mut [(&mut Sequence, usize)]) -> Result<usize> {
        let mut drafting: Vec<_> = sequences.iter_mut().collect();
        let mut steps = 0;
        loop {
            drafting.retain(|(sequence, end)| sequence.tokens.len() < *end && !sequence.is_answered());
            if drafting.is_empty() {
                return Ok(steps);
            }
            if steps == 0 {
                let all = self.model.facts().vocabulary;
                let needed = drafting.iter().map(|(sequence, _)| draft_vocabulary(&sequence.tokens, all));
                self.model.limit_drafts(needed.max().unwrap_or(all));
            }
            steps += 1;
            drafting.iter_mut().for_each(|(sequence, _)| sequence.send_tokens());
            let (rows, samplings): (Vec<_>, Vec<_>) =
                drafting.iter().map(|(sequence, _)| sequence.step_at(sequence.tokens.len() - 1)).unzip();
            let picks = self.model.draft(&rows, &samplings)?;
            for ((sequence, _), pick) in drafting.iter_mut().zip(picks) {
                match pick {
                    Some(token) => sequence.tokens.push(token),
                    None => sequence.spoil(),
                }
            }
        }
    }
}
