//! Scores an arm: its answers to the tasks, and its surprise at a text.

use anyhow::Result;
use serde_json::{Value, json};

use super::odds::NOT_FINITE;
use super::probe_prompts::Tokenized;
use super::stream::Reply;
use super::{Fault, FaultKind, Session, Work};
use crate::plan::{Task, WINDOW_TOKENS};
use crate::record::{Answer, Event, Request, Window, short_hash};

/// A longer text is scored only this far.
const MOST_WINDOWS: usize = 200;

/// The work of a task, for the time left: most replies end long before their limits.
pub fn work_of_task(task: &Task) -> Work {
    Work::new(task.conversation.to_string().len() as u32 / 4, task.max_tokens / 4)
}

impl Session<'_> {
    /// Asks greedily, from a cold cache, and with every expert on the card, so that the same arm gives the same reply.
    pub async fn answer(&mut self, item: u32, task: &Task) -> Result<()> {
        let work = work_of_task(task);
        self.observer.step(&format!("task {}", item + 1), work);
        let mut body = self.profile.body(task.conversation.clone(), task.max_tokens, self.think);
        body.as_object_mut().map(|body| body.remove("ignore_eos"));
        let mut reply = Reply::new(Request { max_tokens: task.max_tokens, ..Request::default() }, false);
        let most = Work { read: 2 * work.read, written: task.max_tokens.into() };
        let fault = self.client.chat(&self.profile.place_experts(body, true), most, &mut reply).await.err();
        let calls = reply.calls.iter().map(|(name, arguments)| format!("\n{name}({arguments})"));
        self.observer.event(Event::Answer(Answer {
            item,
            reply: (reply.content.clone() + &calls.collect::<String>()).trim().into(),
            passed: fault.is_none() && task.is_passed_by(&reply.content, &reply.calls),
            error: fault.as_ref().map(|fault| fault.message.clone()),
            refused: fault.as_ref().is_some_and(|fault| fault.kind == FaultKind::Rejected),
        }))?;
        self.observer.outcome(fault.as_ref())
    }

    /// Records each window's loss, until one fails.
    pub async fn score(&mut self, text: &str) -> Result<()> {
        let windows: Vec<_> = match Tokenized::of(self.client, text).await {
            Ok(text) => text.windows(WINDOW_TOKENS as usize).take(MOST_WINDOWS).collect(),
            Err(fault) => return self.fail_to_score(&fault),
        };
        if windows.is_empty() {
            return self.fail_to_score(&Fault::other(format!("the text has fewer than {WINDOW_TOKENS} tokens")));
        }
        for (ids, number) in windows.iter().zip(1..) {
            self.observer.step(&format!("perplexity, window {number}"), Work::new(WINDOW_TOKENS, 0));
            match self.loss(ids).await {
                Ok(loss) => self
                    .observer
                    .event(Event::Window(Window { ids_hash: short_hash(&json!(ids).to_string()), loss }))?,
                Err(fault) => return self.fail_to_score(&fault),
            }
        }
        Ok(())
    }

    fn fail_to_score(&mut self, fault: &Fault) -> Result<()> {
        self.observer.event(Event::Failure { place: "perplexity".into(), error: fault.message.clone() })?;
        self.observer.outcome(Some(fault))
    }

    /// The mean negative log-probability of the tokens after the window's middle one.
    async fn loss(&self, ids: &[Value]) -> Result<f64, Fault> {
        let scored = &ids[ids.len() / 2 + 1..];
        let rows = self.whole_rows(&ids[..ids.len() - 1], scored.len(), &[], None, true).await?;
        let logprob =
            |(row, id): (&[u8], &Value)| Some(f32::from_le_bytes(*row.as_chunks().0.get(id.as_u64()? as usize)?));
        let logprobs: Option<Vec<f32>> =
            rows.chunks((rows.len() / scored.len()).max(1)).zip(scored).map(logprob).collect();
        let logprobs =
            logprobs.filter(|all| all.len() == scored.len()).ok_or(Fault::other("/logprobs gave too few values"))?;
        let loss = -logprobs.into_iter().map(f64::from).sum::<f64>() / scored.len() as f64;
        if loss.is_finite() { Ok(loss) } else { Err(Fault::other(NOT_FINITE)) }
    }
}
