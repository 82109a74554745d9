//! One run of `strata bench --kernel --json`, which prints its device and then a line for each timing.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Deserialize;

use super::agenda::Pending;
use super::server::with_tail;
use super::{Run, boot};
use crate::launch::Process;
use crate::record::{Event, KernelTiming, Outcome, Recorder, Server};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Device(Box<Server>),
    Timing(KernelTiming),
}

pub async fn run(run: &Run, recorder: &Arc<Recorder>, pending: &Pending) -> Result<()> {
    let mut log = boot::open(run, recorder, pending)?;
    let (sender, lines) = mpsc::channel();
    let sort = move |line: &str| match serde_json::from_str::<Line>(line) {
        Ok(line) => _ = sender.send(line),
        Err(_) => log(line),
    };
    let mut process = Process::start(&run.setup.launchers[pending.arm], 0, &run.mark, Box::new(sort))?;
    let sampler = boot::sampler(run, recorder, pending, Some(process.members().clone()));

    let mut ready = false;
    let mut record = |line| {
        let event = match line {
            Line::Device(server) => Event::Ready { load_s: None, server },
            Line::Timing(timing) => Event::Kernel(timing),
        };
        ready = true;
        run.progress.show(&event);
        recorder.record(Some(pending.number), event)
    };
    let mut heard = Instant::now();
    let error = loop {
        for line in lines.try_iter() {
            record(line)?;
            heard = Instant::now();
        }
        match process.exit_status(Duration::from_millis(100)).await {
            Some(status) => break (!status.success()).then(|| format!("the engine ended ({status})")),
            None if heard.elapsed().as_secs_f64() < run.setup.ready_timeout_s => {}
            None => break Some(format!("no timing in {} s (--ready-timeout)", run.setup.ready_timeout_s)),
        }
    };
    drop(sampler);
    let tail = Some(process.stop());
    lines.try_iter().try_for_each(record)?;
    if !ready {
        let reason = error.unwrap_or("the engine printed no timing".into());
        bail!("arm {} cannot time kernels: {}", run.arm_name(pending.arm), with_tail(&reason, tail.as_deref()));
    }
    let outcome = if error.is_some() { Outcome::Crashed } else { Outcome::Completed };
    boot::close(run, recorder, pending, outcome, error, tail)
}
