//! Parity probes: the same prompts in every arm, against the baseline's stored answers.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::odds::{Continuation, NOT_FINITE};
use super::{Fault, FaultKind, Path, ProbePrompt, Session, ask_path, divergence};
use crate::record::{Coverage, Event, Forced, Greedy, Probe, short_hash};

/// One boot's answer to one prompt.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Answer {
    prompt_hash: String,
    path: Option<Path>,
    failure: Option<String>,
    /// The failure is that the server found its own odds not finite.
    #[serde(default)]
    not_finite: bool,
    continuation: Option<Continuation>,
    /// How many of the rows, the last ones, are from decode steps.
    #[serde(default)]
    decoded: usize,
    /// Whole rows of log-probabilities, kept in a file of their own.
    #[serde(skip)]
    rows: Vec<u8>,
}

impl Answer {
    fn row_bytes(&self, prompt: &ProbePrompt) -> usize {
        (self.rows.len() / (prompt.forced + 1 + self.decoded)).max(1)
    }

    fn is_finite(&self, prompt: &ProbePrompt) -> bool {
        let width = self.row_bytes(prompt);
        // Rows of a broken length are a fault of another kind.
        let rows = !width.is_multiple_of(4) || self.rows.chunks(width).all(|row| divergence::is_finite(&floats(row)));
        rows && !self.not_finite && self.continuation.as_ref().is_none_or(|continuation| !continuation.not_finite)
    }

    fn has_odds(&self) -> bool {
        !self.rows.is_empty() || self.continuation.as_ref().is_some_and(|continuation| continuation.defect().is_none())
    }
}

fn floats(row: &[u8]) -> Vec<f32> {
    row.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// The baseline's answers, which are too large for a result folder.
#[derive(Clone, Debug)]
pub struct Reference {
    pub folder: PathBuf,
    pub boot: usize,
    /// See [`Probe::all_on_card`]. The baseline has a set of answers for each way in which an arm is probed.
    pub all_on_card: bool,
}

/// What a boot does with its answers.
#[derive(Clone, Debug)]
pub enum Answers {
    Store(Reference),
    Compare(Reference),
}

impl Reference {
    fn file(&self, prompt: &ProbePrompt, extension: &str) -> PathBuf {
        let way = if self.all_on_card { "-on-card" } else { "" };
        self.folder.join(format!("probe-{}-{}{way}.{extension}", self.boot, prompt.number))
    }

    fn store(&self, prompt: &ProbePrompt, answer: &Answer) -> Result<()> {
        for (extension, bytes) in [("f32", &answer.rows), ("json", &serde_json::to_vec(answer)?)] {
            let path = self.file(prompt, extension);
            let write =
                |mut file: std::fs::File| std::io::Write::write_all(&mut file, bytes).and_then(|()| file.sync_data());
            std::fs::File::create(&path).and_then(write).with_context(|| path.display().to_string())?;
        }
        Ok(())
    }

    fn load(&self, prompt: &ProbePrompt) -> Option<Answer> {
        let answer = serde_json::from_slice(&std::fs::read(self.file(prompt, "json")).ok()?).ok()?;
        Some(Answer { rows: std::fs::read(self.file(prompt, "f32")).ok()?, ..answer })
    }
}

impl Session<'_> {
    pub async fn probe(&mut self, prompt: &ProbePrompt, whole: bool, answers: &Answers) -> Result<()> {
        self.observer.step(&format!("parity probe of {}", prompt.subject()), prompt.work(whole));
        let path = if prompt.has_picture() { None } else { ask_path(self.client, prompt.tokens).await };
        let mut answer = Answer { prompt_hash: short_hash(&prompt.text), path, ..Answer::default() };
        let (Answers::Store(Reference { all_on_card, .. }) | Answers::Compare(Reference { all_on_card, .. })) =
            *answers;
        let fault = self.fill(&mut answer, prompt, whole, all_on_card).await.err();
        answer.failure = fault.as_ref().map(|fault| fault.message.clone());
        answer.not_finite = fault.as_ref().is_some_and(Fault::is_not_finite);
        // Another server may simply have no logprobs to give.
        let is_failure = |fault: &&Fault| whole || !matches!(fault.kind, FaultKind::NoRoute | FaultKind::Rejected);
        let failure = fault.as_ref().filter(is_failure).map(|fault| fault.message.as_str());
        let failure = if answer.is_finite(prompt) { failure } else { Some(NOT_FINITE) };
        if let Some(error) = failure {
            let error = format!("at {}: {error}", prompt.subject());
            self.observer.event(Event::Failure { place: Probe::PLACE.into(), error })?;
        }
        match answers {
            Answers::Store(reference) => reference.store(prompt, &answer)?,
            Answers::Compare(reference) => {
                let probe = compare(prompt, reference.load(prompt).as_ref(), &answer);
                self.observer.event(Event::Probe(Probe {
                    reference_boot: reference.boot,
                    all_on_card,
                    failed: failure.is_some(),
                    ..probe
                }))?;
            }
        }
        self.observer.outcome(fault.as_ref())
    }

    async fn fill(
        &self,
        answer: &mut Answer,
        prompt: &ProbePrompt,
        whole: bool,
        all_on_card: bool,
    ) -> Result<(), Fault> {
        let work = prompt.work(whole);
        let Some(ids) = prompt.ids.as_ref().filter(|_| whole) else {
            answer.continuation = Some(match &prompt.picture {
                Some(shown) => self.chat_continuation(shown.conversation(), work, all_on_card).await?,
                None => self.continuation(&prompt.text.as_str().into(), work, all_on_card).await?,
            });
            return Ok(());
        };
        let rows = |sequel| self.whole_rows(ids, prompt.forced + 1, sequel, prompt.picture.as_ref(), all_on_card);
        (answer.rows, answer.decoded) = match rows(&prompt.sequel).await {
            // An older build has no decode steps to offer, and is compared on its prompts.
            Err(fault) if fault.kind == FaultKind::Rejected => (rows(&[]).await?, 0),
            rows => (rows?, prompt.sequel.len()),
        };
        if prompt.is_greedy() {
            answer.continuation = Some(self.continuation(&ids.clone().into(), work, all_on_card).await?);
        }
        Ok(())
    }
}

fn compare(prompt: &ProbePrompt, reference: Option<&Answer>, answer: &Answer) -> Probe {
    let counted = answer.continuation.as_ref().and_then(|continuation| continuation.prompt_tokens);
    let mut probe = Probe {
        prompt: prompt.number,
        prompt_tokens: counted.or(prompt.ids.as_ref().filter(|_| !prompt.has_picture()).map(|ids| ids.len() as u32)),
        cell: prompt.cell.clone(),
        picture: prompt.has_picture(),
        ..Probe::default()
    };
    let Some(reference) = reference.filter(|reference| reference.prompt_hash == answer.prompt_hash) else {
        return Probe { left_out: Some("the baseline was not given this prompt".into()), ..probe };
    };
    probe.path_differs = reference.path.as_ref().zip(answer.path.as_ref()).map(|(theirs, ours)| theirs != ours);
    let continuations = reference.continuation.as_ref().zip(answer.continuation.as_ref());
    probe.greedy = continuations.filter(|_| prompt.is_greedy()).map(|(theirs, ours)| greedy(theirs, ours));
    let [theirs_finite, ours_finite] = [reference, answer].map(|answer| answer.is_finite(prompt));
    probe.not_finite = !ours_finite && theirs_finite && reference.has_odds();
    let compared = match (answer.failure.as_ref().or(reference.failure.as_ref()), continuations) {
        _ if !theirs_finite => Err("the baseline's odds are not finite"),
        _ if !ours_finite => Err(NOT_FINITE),
        (Some(failure), _) => Err(failure.as_str()),
        (None, Some((theirs, ours))) if answer.rows.is_empty() => compare_tops(theirs, ours, &mut probe),
        (None, _) => compare_rows(prompt, reference, answer, &mut probe),
    };
    Probe { left_out: compared.err().map(String::from), ..probe }
}

fn compare_rows(prompt: &ProbePrompt, theirs: &Answer, ours: &Answer, probe: &mut Probe) -> Result<(), &'static str> {
    let width = ours.row_bytes(prompt);
    let fits = |answer: &Answer| answer.rows.len() == width * (prompt.forced + 1 + answer.decoded);
    if !width.is_multiple_of(4) || !fits(theirs) || !fits(ours) {
        return Err("the vocabularies differ");
    }
    let row = |(theirs, ours)| {
        let (p, q) = (floats(theirs), floats(ours));
        Some((divergence::whole(&p, &q)?, divergence::most_likely(&p) == divergence::most_likely(&q)))
    };
    let rows: Option<Vec<_>> = theirs.rows.chunks(width).zip(ours.rows.chunks(width)).map(row).collect();
    let rows = rows.ok_or(NOT_FINITE)?;
    let (forced, (kl, same), decoded) = (&rows[..prompt.forced], rows[prompt.forced], &rows[prompt.forced + 1..]);
    (probe.coverage, probe.first_token_kl, probe.same_first_token) = (Some(Coverage::Vocabulary), Some(kl), Some(same));
    let gather = |rows: &[(f64, bool)]| Forced {
        kl: rows.iter().map(|(kl, _)| *kl).collect(),
        same_top: rows.iter().filter(|(_, same)| *same).count() as u32,
    };
    (probe.forced, probe.decoded) = (Some(gather(forced)), (!decoded.is_empty()).then(|| gather(decoded)));
    Ok(())
}

fn compare_tops(theirs: &Continuation, ours: &Continuation, probe: &mut Probe) -> Result<(), &'static str> {
    if let Some(defect) = ours.defect().or(theirs.defect()) {
        return Err(defect);
    }
    probe.same_first_token = Some(theirs.top[0].0 == ours.top[0].0);
    let bound = divergence::top(&theirs.top, &ours.top).ok_or("the two top lists share no token")?;
    probe.coverage = Some(Coverage::TopK { tokens: bound.shared_tokens, mass: bound.mass });
    probe.first_token_kl = Some(bound.kl);
    Ok(())
}

fn greedy(theirs: &Continuation, ours: &Continuation) -> Greedy {
    let tokens = theirs.tokens.as_ref().zip(ours.tokens.as_ref()).filter(|_| theirs.text != ours.text);
    Greedy {
        tokens: ours.tokens.as_ref().map(|tokens| tokens.len() as u32),
        hash: short_hash(&ours.text),
        reference_hash: short_hash(&theirs.text),
        first_difference: tokens
            .map(|(theirs, ours)| theirs.iter().zip(ours).take_while(|(a, b)| a == b).count() as u32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compared(reference: Answer, answer: Answer) -> Probe {
        let (text, sequel) = Default::default();
        let prompt =
            ProbePrompt { number: 0, tokens: 9, cell: None, forced: 1, text, ids: None, sequel, picture: None };
        compare(&prompt, Some(&reference), &answer)
    }

    /// Two rows over a vocabulary of two.
    fn rows(values: [f32; 4]) -> Answer {
        Answer { rows: values.into_iter().flat_map(f32::to_le_bytes).collect(), ..Answer::default() }
    }

    #[test]
    fn odds_that_are_not_finite_count_against_the_side_that_gave_them() {
        let (sound, never) = ([-1.0, -2.0, -1.0, -2.0], f32::NEG_INFINITY);
        for broken in [[f32::NAN, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, f32::INFINITY], [0.0, 0.0, never, never]] {
            let blamed = |theirs, ours| {
                let probe = compared(rows(theirs), rows(ours));
                assert!(probe.left_out.is_some() && probe.first_token_kl.is_none(), "{probe:?}");
                probe.not_finite
            };
            assert_eq!([blamed(sound, broken), blamed(broken, sound), blamed(broken, broken)], [true, false, false]);
        }
        let ruled_out = compared(rows(sound), rows([0.0, never, 0.0, never]));
        assert!(!ruled_out.not_finite && ruled_out.first_token_kl > Some(1.0), "{ruled_out:?}");
    }

    #[test]
    fn decode_steps_are_compared_apart_and_only_if_both_sides_have_them() {
        let prompt_only = || rows([-1.0, -2.0, -1.0, -2.0]);
        let with_step = |row: [f32; 2]| Answer {
            rows: prompt_only().rows.into_iter().chain(row.into_iter().flat_map(f32::to_le_bytes)).collect(),
            decoded: 1,
            ..Answer::default()
        };
        let [likely, unlikely] = [0.75_f32.ln(), 0.25_f32.ln()];
        let probe = compared(with_step([likely, unlikely]), with_step([unlikely, likely]));
        assert_eq!((probe.first_token_kl, probe.forced.unwrap().kl), (Some(0.0), vec![0.0]));
        let Forced { kl, same_top } = probe.decoded.unwrap();
        assert!(kl.len() == 1 && (kl[0] - 0.5 * 3_f64.ln()).abs() < 1e-6 && same_top == 0, "{kl:?}");
        assert!(compared(with_step([likely, unlikely]), with_step([f32::NAN; 2])).not_finite);
        for probe in [compared(prompt_only(), with_step([0.0; 2])), compared(with_step([0.0; 2]), prompt_only())] {
            assert_eq!((probe.first_token_kl, probe.decoded, probe.left_out), (Some(0.0), None, None));
        }
    }

    #[test]
    fn greedy_texts_are_hashed_and_part_at_their_first_differing_token() {
        let writing = |text: &str| {
            let tokens = Some(text.split(' ').map(Into::into).collect());
            let continuation = Continuation { text: text.into(), tokens, ..Continuation::default() };
            Answer { continuation: Some(continuation), ..Answer::default() }
        };
        for (text, first_difference) in [("a b c", None), ("x b c", Some(0)), ("a b x", Some(2)), ("a", Some(1))] {
            let greedy = compared(writing("a b c"), writing(text)).greedy.unwrap();
            assert_eq!((greedy.hash, greedy.reference_hash), (short_hash(text), short_hash("a b c")));
            assert_eq!(greedy.first_difference, first_difference, "{text}");
        }
    }
}
