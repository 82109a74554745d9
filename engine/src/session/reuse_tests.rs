//! How many tokens the scheduler has read again at Flash-Next's sizes. No model runs: the device is a stand-in whose
//! state slots hold a hash of the tokens that they have read, and which refuses to go on from a wrong one.

use std::sync::Arc;

use strata_kernels::backend::{KvType, Limits, PAGE_TOKENS};
use tokio::sync::Semaphore;

use super::block_manager::Transfer;
use super::costs::Costs;
use super::job::Ticket;
use super::scheduler::{Config, Prefill, Scheduler};
use super::{Finish, Generation, Job, SamplingOptions, Task};
use crate::chat::Tokenizer;
use crate::load::interval_count;
use crate::models::Facts;
use crate::settings::Settings;

/// Of the reply's opening, the template drops this many tokens from the history, as Qwen's do.
const REWRITTEN: usize = 2;

struct Rig {
    scheduler: Scheduler,
    tokenizer: Arc<Tokenizer>,
    states: Vec<u64>,
    random: fastrand::Rng,
}

fn hash(state: u64, tokens: &[u32]) -> u64 {
    tokens.iter().fold(state, |state, &token| state.wrapping_mul(0x0100_0000_01B3) ^ u64::from(token + 1))
}

impl Rig {
    /// With the fewest checkpoints that the default plan gives states of 146 MiB: those of a resident model, which are
    /// four, three in half of 1,024 MiB, and the intervals'. It has pages for `contexts` whole contexts.
    fn new(context: usize, chunk: usize, contexts: usize) -> Self {
        let limits = Limits {
            context,
            chunk,
            sequences: 1,
            checkpoints: 4 + 3 + interval_count(context),
            pages: contexts * context / PAGE_TOKENS,
            kv: KvType::F16,
            resident_pages: None,
            spilled_checkpoints: 0,
            offload: None,
        };
        let tokenizer = Arc::new(Tokenizer::new(&crate::synth::tiny("qwen4exp").unwrap()).unwrap());
        let scheduler = Scheduler::new(Config {
            settings: Settings::parse(&["--spec=1"]).unwrap(),
            facts: Facts { recurrent: true, ..Facts::default() },
            limits,
            tokenizer: tokenizer.clone(),
            assumed_costs: Costs::linear(0.3, 0.1),
        });
        Self { scheduler, tokenizer, states: vec![0; limits.state_slots()], random: fastrand::Rng::with_seed(1) }
    }

    fn text(&mut self, tokens: usize) -> Vec<u32> {
        (0..tokens).map(|_| self.random.u32(..256)).collect()
    }

    fn message(&self, role: &str, content: &[u32]) -> Vec<u32> {
        let encode = |text: &str| self.tokenizer.encode(text, false);
        [&encode(&format!("<|im_start|>{role}\n")), content, &encode("<|im_end|>\n")].concat()
    }

    fn random_message(&mut self, role: &str, tokens: usize) -> Vec<u32> {
        let content = self.text(tokens);
        self.message(role, &content)
    }

    /// A system prompt, then a user's and an assistant's message for each turn but the last, which has no reply yet.
    fn chat(&mut self, system: usize, turns: usize, most_tokens: usize) -> Vec<Vec<u32>> {
        let mut messages = vec![self.random_message("system", system)];
        for role in ["user", "assistant"].into_iter().cycle().take(2 * turns - 1) {
            let tokens = self.random.usize(1..most_tokens);
            messages.push(self.random_message(role, tokens));
        }
        messages
    }

    fn transfer(states: &mut [u64], transfers: Vec<Transfer>) {
        for transfer in transfers {
            if let Transfer::CopyState { from, to } = transfer {
                states[to] = states[from];
            }
        }
    }

    /// Answers `messages`, and returns how many tokens were cached.
    fn ask(&mut self, messages: &[Vec<u32>]) -> usize {
        let opening = self.tokenizer.encode("<|im_start|>assistant\n", false);
        let prompt = [messages.concat(), opening, vec![7; REWRITTEN]].concat();
        let generation = Generation::new(SamplingOptions::default());
        let generation = Generation { rewritten_tail: REWRITTEN, answers_user: true, repeats: false, ..generation };
        let job = Job { images: Vec::new(), prompt: prompt.clone(), task: Task::Generate(generation.into()) };
        let (events, _receiver) = tokio::sync::mpsc::unbounded_channel();
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let Self { scheduler, states, .. } = self;
        scheduler.add([Ticket { job, events, permit, told_ahead: 0 }]);
        states[0] = 0;
        Self::transfer(states, scheduler.admit(0, std::time::Instant::now()));
        let cached = scheduler.running[0].read;
        assert_eq!(states[0], hash(0, &prompt[..cached]), "it goes on from another conversation's state");
        while let Some(Prefill { transfers, sequence, chunk: Some(chunk) }) = scheduler.schedule_prefill() {
            Self::transfer(states, transfers);
            let tokens = &prompt[chunk.positions.clone()];
            if let Some(checkpoint) = chunk.checkpoint {
                states[checkpoint.slot] = hash(states[0], &tokens[..tokens.len() - checkpoint.tail]);
            }
            (states[0], sequence.read) = (hash(states[0], tokens), chunk.positions.end);
            if let Some(pass) = chunk.first_token {
                pass.checkpoint_before.into_iter().for_each(|slot| states[slot] = states[0]);
                states[0] = hash(states[0], &prompt[sequence.read..]);
                (sequence.read, sequence.summary.finish) = (prompt.len(), Finish::Length);
            }
        }
        let (index, transfers) = scheduler.next_ended().unwrap();
        Self::transfer(states, transfers);
        scheduler.retire(index);
        cached
    }

    /// Changes the end of a message, and checks how much of what precedes the change is read again.
    #[track_caller]
    fn edit(&mut self, messages: &[Vec<u32>], index: usize) {
        let mut edited = messages[..=index].to_vec();
        let kept = edited[index].len() - 2;
        edited[index].splice(kept..kept, self.text(4));
        let before = messages[..index].concat().len() + kept;
        let again = before.saturating_sub(self.ask(&edited));
        assert!(again <= (before / 10).max(4096), "{again} of {before} tokens before message {index}");
    }
}

#[test]
fn new_chats_read_none_of_a_shared_system_prompt_whatever_comes_between() {
    for chunk in [1024, 16_896] {
        let mut rig = Rig::new(32_768, chunk, 1);
        let system = rig.random_message("system", 10_000);
        for round in 0..40 {
            let mut chat = rig.chat(0, 1 + round % 5, 400);
            chat[0].clone_from(&system);
            assert_eq!(rig.ask(&chat[..2]), if round == 0 { 0 } else { system.len() - 1 });
            (4..=chat.len()).step_by(2).for_each(|count| assert!(rig.ask(&chat[..count]) > system.len()));
            let title = rig.chat(200, 1, 300);
            rig.ask(&title);
        }
    }
}

#[test]
fn an_edit_at_any_of_300_turns_reads_an_interval_again_at_most() {
    for (context, most_tokens, chunk) in [(32_768, 80, 16_896), (32_768, 80, 1024), (65_536, 180, 16_896)] {
        for turn_by_turn in [true, false] {
            let mut rig = Rig::new(context, chunk, 1);
            // Earlier conversations have taken every checkpoint.
            for _ in 0..40 {
                let earlier = rig.chat(300, 2, 600);
                rig.ask(&earlier);
            }
            let chat = rig.chat(1000, 300, most_tokens);
            assert!(chat.concat().len() > context * 3 / 4);
            let first = if turn_by_turn { 2 } else { chat.len() };
            (first..=chat.len()).step_by(2).for_each(|count| _ = rig.ask(&chat[..count]));
            (1..chat.len()).rev().step_by(2).for_each(|index| rig.edit(&chat, index));
        }
    }
}

#[test]
fn edits_in_any_order_leave_the_conversation_its_intervals() {
    for ascending in [true, false] {
        let mut rig = Rig::new(32_768, 16_896, 4);
        let chat = rig.chat(1000, 300, 80);
        (2..=chat.len()).step_by(2).for_each(|count| _ = rig.ask(&chat[..count]));
        let mut edits = Vec::from_iter((1..chat.len()).step_by(2));
        if !ascending {
            rig.random.shuffle(&mut edits);
        }
        edits.into_iter().for_each(|index| rig.edit(&chat, index));
    }
}

#[test]
fn an_edit_of_the_last_question_but_one_reads_only_the_reply_before_it() {
    let mut rig = Rig::new(32_768, 16_896, 1);
    let mut chat = rig.chat(7000, 100, 150);
    (2..=chat.len()).step_by(2).for_each(|count| _ = rig.ask(&chat[..count]));
    chat.truncate(chat.len() - 3);
    let before_the_reply = chat[..chat.len() - 1].concat().len();
    chat.push(rig.random_message("user", 20));
    assert!(rig.ask(&chat) > before_the_reply);
}

#[test]
fn a_second_question_reads_at_most_512_tokens_of_its_document() {
    for (chunk, length) in [1024, 16_896].into_iter().flat_map(|chunk| [520, 900, 8000, 30_000].map(|at| (chunk, at))) {
        for form in 0..4 {
            let mut rig = Rig::new(32_768, chunk, 1);
            let (document, system) = (rig.text(length), rig.random_message("system", 30));
            let mut ask = |tokens| {
                let question = rig.text(tokens);
                let apart = rig.message("user", &question);
                rig.ask(&match form {
                    0 => vec![rig.message("user", &[&document[..], &question].concat())],
                    1 => vec![system.clone(), rig.message("user", &[&document[..], &question].concat())],
                    2 => vec![rig.message("system", &document), apart],
                    _ => vec![rig.message("user", &document), rig.message("assistant", &[1, 2]), apart],
                })
            };
            let cached = [20, 300, 5].map(&mut ask);
            assert!(cached[1..].iter().all(|cached| cached + 512 >= length), "{cached:?} of {length} in form {form}");
        }
    }
}

#[test]
fn a_third_request_goes_on_from_where_two_have_parted() {
    let mut rig = Rig::new(32_768, 16_896, 1);
    let common = rig.text(6000);
    let cached = [(); 3].map(|()| {
        let own = rig.text(2000);
        rig.ask(&[rig.message("user", &[&common[..], &own].concat())])
    });
    assert!(cached[2] > 6000 - 64, "{cached:?}");
}
