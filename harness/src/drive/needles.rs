//! Buries a code in a long prompt, and asks for it.

use anyhow::Result;
use strata_suites::{Length, script};

use super::lenient::one_line;
use super::prompts::Gauge;
use super::stream::Reply;
use super::texts::{Key, from_user};
use super::{Session, Work};
use crate::plan::PROBE_REPLY_TOKENS;
use crate::record::{Event, Needle, Request};

impl Session<'_> {
    pub async fn needle(&mut self, tokens: u32, depth_pct: u32, all_on_card: bool) -> Result<()> {
        let work = Work::new(tokens, PROBE_REPLY_TOKENS);
        self.observer.step(&format!("needle at {depth_pct}% of {}", Length(tokens)), work);
        let key = Key::new(self.prompts.seed, &format!("needle {tokens} {depth_pct}"));
        let code = (100_000 + Key::new(key.0, "code").0 % 900_000).to_string();
        let frame =
            |text: &str| key.opening(&format!("{}\n\n{}", bury(text, &code, depth_pct), script().needle_question));

        let mut reply = Reply::new(Request { max_tokens: PROBE_REPLY_TOKENS, ..Request::default() }, false);
        let asked = async {
            let message = Gauge { think: false, ..self.gauge() }.message(key.0, tokens, frame).await?;
            let mut body = self.profile.body(from_user(&message), PROBE_REPLY_TOKENS, false);
            body.as_object_mut().map(|body| body.remove("ignore_eos"));
            self.client.chat(&self.profile.place_experts(body, all_on_card), work, &mut reply).await
        };
        let fault = asked.await.err();
        let answer = fault.is_none().then_some(&reply.content);
        self.observer.event(Event::Needle(Needle {
            tokens,
            depth_pct,
            found: answer.map(|answer| answer.contains(&code)),
            answer: answer.map(|answer| one_line(answer)),
            error: fault.as_ref().map(|fault| fault.message.clone()),
            code,
        }))?;
        self.observer.outcome(fault.as_ref())
    }
}

/// Puts the code's sentence at the last line break before the depth.
fn bury(text: &str, code: &str, depth_pct: u32) -> String {
    let depth = text.floor_char_boundary(text.len() * depth_pct as usize / 100);
    let (before, after) = text.split_at(text[..depth].rfind("\n\n").unwrap_or(0));
    format!("{before}\n\n{}\n{after}", script().needle.replace("{code}", code))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_code_lies_at_its_depth() {
        let text = strata_suites::notes(1, 50_000);
        for depth in [0, 10, 60, 100] {
            let percent = 100 * super::bury(&text, "493817", depth).find("493817").unwrap() / text.len();
            assert!(percent.abs_diff(depth as usize) <= 2, "{percent}% for {depth}%");
        }
    }
}
