//! A started program, with its output.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::ENGINE_ROLE;
use super::group::{Group, Members};
use crate::plan::{Kind, Launcher};

/// The rest of a longer line is dropped.
const MAX_LINE_BYTES: u64 = 16 << 10;

/// If one start prints more than this, only the tail is kept.
const MAX_OUTPUT_BYTES: usize = 2 << 20;

const TAIL_LINES: usize = 20;

/// Takes each line of a program's output, on a thread of its own.
pub type Lines = Box<dyn FnMut(&str) + Send>;

/// Dropping it ends the program and all that it started.
pub struct Process {
    group: Group,
    output: Output,
}

struct Output {
    tail: Arc<Mutex<VecDeque<String>>>,
    /// Disconnects when the last line has been passed on.
    ended: Receiver<()>,
}

impl Process {
    /// Standard output and error reach `lines` in the order in which they were written.
    pub fn start(launcher: &Launcher, port: u16, mark: &str, lines: Lines) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let mut command = command(launcher, port)?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let program = command.get_program().display().to_string();
        let group = Group::spawn(command, mark).with_context(|| format!("starting {program}"))?;

        let (ending, ended) = mpsc::channel();
        let tail = Arc::default();
        let output = Output { tail: Arc::clone(&tail), ended };
        std::thread::spawn(move || forward(reader, lines, &tail, ending));
        Ok(Self { group, output })
    }

    pub fn members(&self) -> &Members {
        self.group.members()
    }

    /// How it ended, if it does so within `patience`.
    pub async fn exit_status(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        loop {
            let status = self.group.exit_status();
            if status.is_some() || Instant::now() >= deadline {
                return status;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Ends the process, and returns its last lines.
    pub fn stop(self) -> String {
        let Self { group, output } = self;
        drop(group);
        let _ = output.ended.recv_timeout(Duration::from_secs(10));
        output.tail.lock().unwrap_or_else(PoisonError::into_inner).make_contiguous().join("\n")
    }
}

pub fn command(launcher: &Launcher, port: u16) -> Result<Command> {
    let fill = |text: &String| text.replace("{port}", &port.to_string());
    let mut words: Vec<String> = launcher.words.iter().map(fill).collect();
    let mut command = if launcher.kind == Kind::Shell {
        if words.len() > 1 {
            words[0] += r#" "$@""#;
            words.insert(1, "sh".into());
        }
        words.insert(0, "-c".into());
        Command::new("sh")
    } else {
        Command::new(launcher.program.as_ref().context("the arm has no program to start")?)
    };
    command.args((launcher.kind == Kind::OwnEngine).then_some(ENGINE_ROLE)).args(words).current_dir(&launcher.folder);
    for (name, _) in Launcher::inherited() {
        command.env_remove(name);
    }
    command.env("PYTHONUNBUFFERED", "1").envs(launcher.env.iter().map(|(name, value)| (name, fill(value))));
    Ok(command)
}

fn forward(reader: PipeReader, mut lines: Lines, tail: &Mutex<VecDeque<String>>, _ending: Sender<()>) {
    let (mut reader, mut bytes) = (BufReader::new(reader), Vec::new());
    let (mut passed, mut held) = (0, 0);
    while (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|read| read > 0) {
        if bytes.last() != Some(&b'\n') {
            let _ = reader.skip_until(b'\n');
        }
        // Of a line that a progress bar redraws, the last state is kept.
        let text = String::from_utf8_lossy(&bytes);
        let line = console::strip_ansi_codes(text.trim_end().rsplit('\r').next().unwrap_or_default()).into_owned();
        bytes.clear();
        if passed < MAX_OUTPUT_BYTES {
            passed += line.len() + 1;
            lines(&line);
        } else {
            held += 1;
        }
        let mut tail = tail.lock().unwrap_or_else(PoisonError::into_inner);
        if tail.len() == TAIL_LINES {
            tail.pop_front();
        }
        tail.push_back(line);
    }
    if held > TAIL_LINES {
        lines(&format!("[{} lines are left out beyond {} MiB]", held - TAIL_LINES, MAX_OUTPUT_BYTES >> 20));
    }
    let tail = tail.lock().unwrap_or_else(PoisonError::into_inner);
    tail.iter().skip(tail.len().saturating_sub(held)).for_each(|line| lines(line));
}
