//! The scheduler on tiny models and the reference back end, whose results depend neither on chunks nor on batches.
//! So whatever the cache, a batch or a draft does, replies must be equal.

mod disk;

use serde_json::json;

use super::*;
use crate::chat::{Conversation, Guide, Message, ReplyParser, Role, Tokenizer};
use crate::synth;

struct Rig {
    engine: Engine,
    worker: Worker,
}

#[derive(Debug, Default)]
struct Reply {
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    progress: Vec<Progress>,
    summary: Option<Summary>,
}

impl Reply {
    fn collect(&mut self, events: &mut UnboundedReceiver<Event>) {
        while let Ok(event) = events.try_recv() {
            match event {
                Event::Token(token) | Event::Scored(token) => {
                    self.tokens.push(token.id);
                    self.logprobs.extend(token.logprobs.map(|logprobs| logprobs.chosen));
                }
                Event::Progress(progress) => self.progress.push(progress),
                Event::Logits(rows) => self.logprobs.extend(rows),
                Event::Done(summary) => self.summary = Some(summary),
                Event::Failed(cause) => panic!("{cause}"),
            }
        }
    }

    fn summary(&self) -> &Summary {
        self.summary.as_ref().unwrap()
    }

    #[track_caller]
    fn assert_equals(&self, other: &Reply) {
        assert_eq!((&self.tokens, &self.logprobs), (&other.tokens, &other.logprobs));
    }
}

impl Rig {
    fn new(architecture: &str, flags: &[&str]) -> Self {
        let usual = ["--backend=reference", "--max-context=1024", "--prefill=128", "--cache-mib=0", "--spec=1"];
        let settings = Settings::parse(&[&usual, flags].concat()).unwrap();
        let (engine, worker) = Engine::with_weights(&synth::tiny(architecture).unwrap(), settings, 2).unwrap();
        Self { engine, worker }
    }

    fn submit(&self, prompt: &[u32], generation: Generation) -> UnboundedReceiver<Event> {
        self.engine
            .submit(Job { images: Vec::new(), prompt: prompt.into(), task: Task::Generate(generation.into()) })
            .unwrap()
    }

    fn finish(&mut self, mut events: UnboundedReceiver<Event>) -> Reply {
        let mut reply = Reply::default();
        reply.collect(&mut events);
        while reply.summary.is_none() {
            self.worker.turn().unwrap();
            reply.collect(&mut events);
        }
        reply
    }

    fn ask(&mut self, prompt: &[u32], generation: Generation) -> Reply {
        self.finish(self.submit(prompt, generation))
    }

    fn parser(&self, stops: &[&str]) -> ReplyParser {
        ReplyParser::plain(self.engine.chat.tokenizer().clone())
            .stopping_at(stops.iter().map(|&stop| stop.into()).collect())
    }

    fn text(&self, reply: &Reply, stops: &[&str]) -> String {
        let mut parser = self.parser(stops);
        String::from_iter(reply.tokens.iter().map(|&token| parser.push(token).content)) + &parser.finish().content
    }
}

fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..256)).collect()
}

fn generation(max_tokens: usize) -> Generation {
    let sampling = SamplingOptions { min_tokens: usize::MAX, seed: 1, ..Default::default() };
    Generation { max_tokens, logprobs: Some(0), ..Generation::new(sampling) }
}

fn cold(generation: Generation) -> Generation {
    Generation { reuse_cache: false, ..generation }
}

#[test]
fn a_turn_reads_only_what_it_adds_even_after_a_side_request() {
    for architecture in ["granitemoe", "qwen4exp"] {
        let mut rig = Rig::new(architecture, &[]);
        let first = rig.ask(&prompt(1, 300), generation(6));
        assert_eq!(first.summary().chunks, [128, 128, 44]);
        rig.ask(&[prompt(1, 40), prompt(2, 30)].concat(), generation(3));
        let next = [prompt(1, 300), first.tokens, prompt(3, 20)].concat();
        let second = rig.ask(&next, generation(6));
        assert_eq!((second.summary().cached_tokens, &second.summary().chunks[..]), (305, &[21][..]));
        second.assert_equals(&rig.ask(&next, cold(generation(6))));
    }
}

#[test]
fn a_branch_leaves_the_conversation_that_it_came_from_intact() {
    let mut rig = Rig::new("llama", &[]);
    let trunk = rig.ask(&prompt(1, 400), generation(4));
    let branch = [prompt(1, 300), vec![256; 50]].concat();
    let reused = rig.ask(&branch, generation(4));
    let again = rig.ask(&prompt(1, 400), generation(4));
    assert_eq!([reused.summary().cached_tokens, again.summary().cached_tokens], [300, 399]);
    again.assert_equals(&trunk);
    reused.assert_equals(&rig.ask(&branch, cold(generation(4))));
}

#[test]
fn a_recurrent_model_goes_on_from_before_a_rewritten_reply() {
    // The tail lies within a chunk, across two, and in the last one alone.
    for (length, chunks) in [(128, &[128][..]), (130, &[128, 2]), (132, &[128, 4])] {
        let mut rig = Rig::new("qwen4exp", &[]);
        let rewriting = || Generation { rewritten_tail: 4, ..generation(6) };
        let first = rig.ask(&prompt(1, length), rewriting());
        assert_eq!((first.summary().checkpoint_tail, &first.summary().chunks[..]), (4, chunks));
        let again = rig.ask(&prompt(1, length), rewriting());
        let next = [prompt(1, length - 4), vec![256; 30]].concat();
        let second = rig.ask(&next, rewriting());
        assert_eq!([again.summary().cached_tokens, second.summary().cached_tokens], [length - 4; 2]);
        again.assert_equals(&first);
        first.assert_equals(&rig.ask(&prompt(1, length), cold(generation(6))));
        second.assert_equals(&rig.ask(&next, cold(generation(6))));
    }
}

/// The CPU rounds a chunk and a decode pass differently, so only equal steps give equal bits.
#[test]
fn a_request_that_is_sent_again_gets_the_same_bits_from_the_cache() {
    for (architecture, tail) in [("granitemoe", 0), ("qwen4exp", 0), ("qwen4exp", 4), ("qwen4exp", 8)] {
        let mut rig = Rig::new(architecture, &["--backend=cpu", "--threads=1", "--spec=8"]);
        for (seed, length) in (0..).zip([1, 5, 40, 128, 129, 131, 300]) {
            let ask = || Generation { rewritten_tail: tail, ..generation(6) };
            let [first, again] = [(); 2].map(|()| rig.ask(&prompt(seed, length), ask()));
            again.assert_equals(&first);
            assert_eq!(again.summary().cached_tokens, length.saturating_sub(tail.max(1)), "{architecture}");
        }
    }
}

#[test]
fn a_batched_request_gives_what_it_gives_alone() {
    for architecture in ["granitemoe", "qwen4exp"] {
        let (mut alone, mut batched) =
            (Rig::new(architecture, &[]), Rig::new(architecture, &["--batch=3", "--spec=8"]));
        let prompts = [prompt(1, 140), prompt(2, 5), prompt(3, 40), prompt(2, 60), prompt(4, 1)];
        let pending: Vec<_> = prompts.iter().map(|prompt| batched.submit(prompt, generation(12))).collect();
        let one_more = Job { images: Vec::new(), prompt: vec![1], task: Task::Generate(generation(1).into()) };
        assert_eq!(batched.engine.submit(one_more).err(), Some(Refusal::QueueFull));
        for (prompt, events) in prompts.iter().zip(pending) {
            batched.finish(events).assert_equals(&alone.ask(prompt, cold(generation(12))));
        }
    }
}

#[test]
fn replies_are_the_same_while_pages_change_places() {
    let folder = tempfile::tempdir().unwrap();
    let mtp = mtp_flag(&folder);
    for (architecture, flag) in [("granitemoe", "--spec=8"), ("qwen4exp", &mtp)] {
        let rig = || Rig::new(architecture, &["--batch=2", "--spec=8", "--cache-mib=64", flag]);
        let (mut plain, mut spilling) = (rig(), rig());
        spilling.worker.spill_beyond(2);
        // The second starts in RAM, and moves while it replies, since the third needs fewer pages than the first.
        let mut chats = [prompt(1, 300), prompt(2, 320), prompt(3, 20), prompt(1, 270)];
        for turn in 0..2 {
            let [expected, replies] = [&mut plain, &mut spilling].map(|rig| {
                let submit = |(chat, tokens): (&Vec<u32>, usize)| rig.submit(chat, generation(tokens));
                let pending: Vec<_> = chats.iter().zip([6, 20, 3, 8]).map(submit).collect();
                pending.into_iter().map(|events| rig.finish(events)).collect::<Vec<_>>()
            });
            for ((chat, reply), expected) in chats.iter_mut().zip(replies).zip(expected) {
                reply.assert_equals(&expected);
                assert!(turn == 0 || reply.summary().cached_tokens == chat.len() - 6);
                chat.extend(reply.tokens.into_iter().chain(prompt(4, 5)));
            }
        }
    }
}

#[test]
fn a_long_prompt_stalls_a_reply_for_one_chunk_and_a_hang_up_ends_it() {
    let mut rig = Rig::new("llama", &["--batch=2", "--prefill=16"]);
    let (mut short, mut reply) = (rig.submit(&prompt(1, 5), generation(100)), Reply::default());
    rig.worker.turn().unwrap();
    let long = rig.submit(&prompt(2, 900), generation(1));
    (0..5).for_each(|_| rig.worker.turn().unwrap());
    reply.collect(&mut short);
    // The seventh token goes out as the next turn begins.
    assert_eq!((reply.tokens.len(), rig.engine.occupancy()), (6, (2, 0)));
    drop(long);
    rig.worker.turn().unwrap();
    assert_eq!((rig.engine.occupancy(), rig.engine.totals().cancelled), ((1, 0), 1));
    // What it had read serves its retry.
    assert_eq!(rig.ask(&prompt(2, 100), generation(1)).summary().cached_tokens, 80);
}

/// At first 7, and more and more often 8, so that many drafts are right and some are wrong.
fn repetitive(seed: u64, max_tokens: usize) -> Generation {
    let generation = generation(max_tokens);
    let logit_bias = vec![(7, 58.0), (8, 50.0)];
    let sampling = SamplingOptions { seed, frequency_penalty: 0.6, logit_bias, ..generation.sampling };
    Generation { sampling, ..generation }
}

/// The file holds the same model as `synth::tiny`, and a draft block.
fn mtp_flag(folder: &tempfile::TempDir) -> String {
    let path = folder.path().join("mtp.gguf");
    synth::Synthesis { mtp: true, ..synth::Synthesis::new("tiny-qwen4exp") }.write(&path).unwrap();
    format!("--mtp={}", path.display())
}

/// Equal replies for every seed are equal distributions.
#[test]
fn drafts_change_no_pick_for_any_seed() {
    let folder = tempfile::tempdir().unwrap();
    let mtp = mtp_flag(&folder);
    for (architecture, flag) in [("granitemoe", "--spec=8"), ("qwen4exp", "--spec=8"), ("qwen4exp", &mtp)] {
        let (mut plain, mut drafting) = (Rig::new(architecture, &[]), Rig::new(architecture, &["--spec=8", flag]));
        let (mut drafted, mut accepted) = (0, 0);
        for seed in 0..20 {
            let reply = drafting.ask(&[7; 250], repetitive(seed, 30));
            reply.assert_equals(&plain.ask(&[7; 250], repetitive(seed, 30)));
            drafted += reply.summary().drafted;
            accepted += reply.summary().drafts_accepted;
        }
        assert!(accepted > 100 && drafted > accepted + 20, "{architecture} {flag}: {accepted} of {drafted}");
    }
}

fn guide_for(chat: &Chat, format: serde_json::Value) -> Option<Guide> {
    let conversation =
        Conversation { messages: vec![Message::new(Role::User, "Hi")], format: Some(format), ..Default::default() };
    chat.prompt(&conversation, &jiff::ZonedDateTime::now()).unwrap().guide
}

/// A list of 40 sevens and eights, mostly sevens. The end token and token 7, which the request favours, are forbidden.
fn guided(rig: &Rig, seed: u64) -> Generation {
    let guide = guide_for(
        &rig.engine.chat,
        json!({"type": "array", "items": {"enum": [7, 8]}, "minItems": 40, "maxItems": 40}),
    );
    let token = |text| rig.engine.chat.tokenizer().encode(text, false)[0];
    let logit_bias = vec![(7, 50.0), (token(","), 50.0), (token("]"), 40.0), (token("7"), 33.0), (token("8"), 30.0)];
    Generation { guide, sampling: SamplingOptions { seed, logit_bias, ..generation(1).sampling }, ..generation(200) }
}

#[test]
fn a_guided_reply_fits_its_schema_and_is_the_same_with_drafts_in_a_batch() {
    let folder = tempfile::tempdir().unwrap();
    let mtp = mtp_flag(&folder);
    for (architecture, flag) in [("granitemoe", "--spec=8"), ("qwen4exp", &mtp)] {
        let (mut plain, mut drafting) =
            (Rig::new(architecture, &[]), Rig::new(architecture, &["--spec=8", "--batch=2", flag]));
        let pending = [0, 1, 2, 3].map(|seed| (seed, drafting.submit(&prompt(seed, 9), guided(&drafting, seed))));
        let (mut drafted, mut accepted) = (0, 0);
        for (seed, events) in pending {
            let reply = drafting.finish(events);
            reply.assert_equals(&plain.ask(&prompt(seed, 9), guided(&plain, seed)));
            let list: Vec<u8> = serde_json::from_str(&plain.text(&reply, &[])).unwrap();
            assert!(list.len() == 40 && list.iter().all(|item| [7, 8].contains(item)), "{list:?}");
            assert_eq!(reply.summary().finish, Finish::Stop);
            drafted += reply.summary().drafted;
            accepted += reply.summary().drafts_accepted;
        }
        assert!(accepted > 20 && drafted > accepted, "{architecture}: {accepted} of {drafted}");
    }
}

#[test]
fn a_grammar_that_gives_up_fails_its_own_reply_and_no_other() {
    let mut rig = Rig::new("qwen4exp", &["--batch=2"]);
    let alone = rig.ask(&prompt(1, 9), cold(generation(100)));
    // A vocabulary that can open an object, and not go on.
    let mut metadata = crate::weights::Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", vec![String::from("{")]);
    let chat = Chat::with_template(Tokenizer::from_metadata(&metadata).unwrap().into(), Some("{"));
    let guide = guide_for(&chat, json!({"type": "object"}));
    let mut failing = rig.submit(&prompt(2, 9), Generation { guide, ..generation(100) });
    rig.ask(&prompt(1, 9), cold(generation(100))).assert_equals(&alone);
    let ending = std::iter::from_fn(|| failing.try_recv().ok()).find(|event| !matches!(event, Event::Token(_)));
    assert!(matches!(ending, Some(Event::Failed(cause)) if cause.contains("could not be held to its schema")));
    assert_eq!(rig.ask(&prompt(0, 9), guided(&rig, 0)).summary().finish, Finish::Stop);
}

#[test]
fn the_draft_block_serves_a_batch_and_leaves_conversations_that_can_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let (mut plain, mut drafting) =
        (Rig::new("qwen4exp", &[]), Rig::new("qwen4exp", &["--spec=8", "--batch=2", &mtp_flag(&folder)]));
    // Three tokens are too few for a lookup, so every draft is the block's.
    let prompts = [prompt(1, 254), prompt(2, 9)];
    let pending = prompts.each_ref().map(|prompt| drafting.submit(prompt, repetitive(1, 3)));
    let replies = pending.map(|events| drafting.finish(events));
    for (prompt, reply) in prompts.iter().zip(replies) {
        assert_eq!(reply.summary().drafted, 1);
        reply.assert_equals(&plain.ask(prompt, cold(repetitive(1, 3))));
        let next = [&prompt[..], &reply.tokens, &[1, 2]].concat();
        let second = drafting.ask(&next, generation(12));
        assert_eq!(second.summary().cached_tokens, prompt.len() + 2);
        assert!(second.summary().drafted > second.summary().drafts_accepted);
        second.assert_equals(&plain.ask(&next, cold(generation(12))));
    }
}

#[test]
fn a_reply_ends_at_an_end_token_a_stop_string_or_the_context() {
    let mut rig = Rig::new("llama", &["--max-context=40"]);
    let full = rig.ask(&prompt(1, 10), generation(usize::MAX));
    assert_eq!((full.tokens.len(), full.summary().finish), (30, Finish::Length));

    let text = rig.text(&full, &[]);
    let stop: String = text.chars().skip(8).take(3).collect();
    let stopped = rig.ask(&prompt(1, 10), Generation { until: Some(rig.parser(&[&stop])), ..generation(30) });
    assert_eq!(rig.text(&stopped, &[&stop]), text.split(&stop).next().unwrap());
    assert!(stopped.tokens.len() < 30 && stopped.summary().finish == Finish::Stop);

    let end = rig.engine.chat.tokenizer().end_tokens()[0];
    let eager = SamplingOptions { min_tokens: 2, logit_bias: vec![(end, 100.0)], ..Default::default() };
    let ended = rig.ask(&prompt(1, 10), Generation::new(eager));
    assert_eq!((&ended.tokens[2..], ended.summary().finish), (&[end][..], Finish::Stop));
}

#[test]
fn logits_at_chosen_positions_are_those_that_generation_saw() {
    let mut rig = Rig::new("qwen4exp", &["--prefill=16"]);
    let reply = rig.ask(&prompt(1, 10), generation(25));
    let positions: Vec<usize> = [9].into_iter().chain(12..34).collect();
    for (decoded, chunks) in [(0, &[16, 16, 3][..]), (1, &[16, 16, 2]), (25, &[10]), (34, &[1])] {
        let task = Task::Logits(Scoring {
            positions: positions.clone(),
            decoded,
            all_on_card: false,
            switches: Switches::default(),
        });
        let job = Job { images: Vec::new(), prompt: [&prompt(1, 10)[..], &reply.tokens].concat(), task };
        let scored = rig.finish(rig.engine.submit(job).unwrap());
        assert_eq!(scored.summary().chunks, chunks);
        assert_eq!(scored.logprobs.len(), positions.len() * rig.engine.facts.vocabulary);
        for (row, position) in scored.logprobs.chunks(rig.engine.facts.vocabulary).zip(&positions) {
            assert_eq!(log_softmax(row).nth(reply.tokens[position - 9] as usize), Some(reply.logprobs[position - 9]));
        }
    }
}

#[test]
fn the_route_follows_the_whole_prompt_even_when_little_of_it_is_read() {
    let mut rig = Rig::new("granitemoe", &["--switch-min-tokens=200", "--prompt-gemm=f16"]);
    let [short, long] = [199, 200].map(|length| rig.ask(&prompt(1, length), generation(1)).summary.unwrap());
    assert!(!short.prefill_path.f16_products && !short.prefill_path.fused_experts);
    assert!(long.prefill_path.f16_products && long.prefill_path.fused_experts && long.chunks == [1]);
}

#[test]
fn a_request_goes_on_from_a_conversation_that_is_still_running() {
    let folder = tempfile::tempdir().unwrap();
    let mtp = mtp_flag(&folder);
    for (architecture, flag) in [("granitemoe", "--spec=8"), ("qwen4exp", &mtp)] {
        let mut rig = Rig::new(architecture, &["--batch=2", "--spec=8", flag]);
        let first = rig.submit(&prompt(1, 300), generation(40));
        (0..4).for_each(|_| rig.worker.turn().unwrap());
        let next = [prompt(1, 300), vec![256; 20]].concat();
        let rewritten = if architecture == "qwen4exp" { 1 } else { 0 };
        let second = rig.ask(&next, generation(4));
        assert_eq!((second.summary().cached_tokens, rig.engine.occupancy()), (300 - rewritten, (1, 0)));
        rig.finish(first).assert_equals(&rig.ask(&prompt(1, 300), cold(generation(40))));
        second.assert_equals(&rig.ask(&next, cold(generation(4))));
    }
}

#[test]
fn a_failed_pass_ends_every_job_and_the_scheduler() {
    let mut rig = Rig::new("llama", &["--batch=2"]);
    let mut decoding = rig.submit(&prompt(1, 5), generation(100));
    rig.worker.turn().unwrap();
    Reply::default().collect(&mut decoding);
    // The back end refuses a token beyond the vocabulary.
    let [reading, mut waiting] = [u32::MAX, 1].map(|token| rig.submit(&[token], generation(1)));
    assert!(rig.worker.run().is_err());
    assert!(matches!(decoding.blocking_recv(), Some(Event::Token(_))), "its last token comes before the failure");
    for mut running in [decoding, reading] {
        assert!(matches!([running.blocking_recv(), running.blocking_recv()], [Some(Event::Failed(_)), None]));
    }
    assert!(matches!(waiting.blocking_recv(), Some(Event::Failed(cause)) if cause.contains("beyond the vocabulary")));
    let late = Job { images: Vec::new(), prompt: vec![1], task: Task::Generate(generation(1).into()) };
    assert_eq!(rig.engine.submit(late).err(), Some(Refusal::Stopped));
}

#[test]
fn a_job_that_asks_hears_of_its_place_in_the_queue_and_of_each_chunk() {
    let mut rig = Rig::new("llama", &[]);
    let silent = rig.submit(&prompt(1, 200), generation(3));
    let asking = rig.submit(&prompt(1, 500), Generation { reports_progress: true, ..generation(3) });
    rig.worker.turn().unwrap();
    assert_eq!(Vec::from_iter(rig.engine.status().running.iter().map(|job| job.prompt.processed)), [128]);
    assert_eq!(rig.finish(silent).progress, []);
    let heard = rig.finish(asking).progress.into_iter().map(|at| (at.ahead, at.cached, at.processed, at.total));
    assert_eq!(Vec::from_iter(heard), [(1, 0, 0, 500), (0, 200, 200, 500), (0, 200, 328, 500), (0, 200, 456, 500)]);
}

#[test]
fn a_reply_that_nobody_reads_holds_up_no_other() {
    let mut rig = Rig::new("llama", &[]);
    let unread = rig.submit(&prompt(1, 5), generation(1000));
    assert_eq!(rig.ask(&prompt(2, 5), generation(3)).tokens.len(), 3);
    assert_eq!(unread.len(), 1000 + 1);
}
