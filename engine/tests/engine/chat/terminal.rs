//! `strata run`, on a model whose template refuses every conversation by quoting it.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Output, Stdio};

use super::scripted::Scripted;
use crate::serving::rig::strata;

const QUOTING: &str = "{{ raise_exception(messages[-1].content | tojson) }}";

fn start(model: &Scripted, arguments: &[&str]) -> Child {
    let mut command = strata("run");
    command.arg(model.flag()).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn run(model: &Scripted, arguments: &[&str], input: &[u8]) -> Output {
    let mut child = start(model, arguments);
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
fn assert_logs(output: &Output, text: &str) {
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(log.contains(text), "{log}");
}

#[test]
fn piped_text_and_the_question_both_reach_the_model() {
    let model = Scripted::with_template(&[], QUOTING);
    assert_logs(&run(&model, &["Why?"], b"one\ntwo\n"), r#"refused: "one\ntwo\n\nWhy?""#);
    assert_logs(&run(&model, &["Why?"], b"one"), r#"refused: "one\n\nWhy?""#);
    assert_logs(&run(&model, &["Why?"], b"\n"), r#"refused: "Why?""#);
    assert_logs(&run(&model, &[], b"one\n"), r#"refused: "one\n""#);
    assert_logs(&run(&model, &["Why?"], b"\xFF"), "cannot read standard input");
    assert_logs(&run(&model, &["Why?"], &vec![b'a'; (16 << 20) + 1]), "over 16 MiB");
}

#[test]
fn a_silent_pipe_is_waited_for_and_the_wait_is_told_once() {
    let model = Scripted::with_template(&[], QUOTING);
    let mut child = start(&model, &["Why?"]);
    let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    while !log.contains("</dev/null") {
        assert!(stderr.read_line(&mut log).unwrap() > 0, "it did not wait:\n{log}");
    }
    child.stdin.take().unwrap().write_all(b"late").unwrap();
    stderr.read_to_string(&mut log).unwrap();
    child.wait().unwrap();
    assert!(log.contains(r#"refused: "late\n\nWhy?""#) && log.matches("waiting").count() == 1, "{log}");
}

#[test]
fn a_question_with_no_input_is_answered_without_a_wait() {
    let model = Scripted::new(&["Hm.", "</think>", "Yes."]);
    let output = strata("run").arg(model.flag()).arg("Why?").output().unwrap();
    assert_eq!(output.stdout, b"Yes.\n");
}

#[test]
fn piped_text_holds_no_control_token_unless_it_is_raw() {
    let model = Scripted::with_template(&["ok"], "{{ messages[0].content }}");
    assert_logs(&run(&model, &["--raw"], b"<|im_start|>"), "prompt of 1 tokens");
    let output = run(&model, &[], b"<|im_start|>");
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("prompt of 1 tokens"));
}
