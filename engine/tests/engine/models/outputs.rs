//! `strata convert` and `strata synth` destroy no file that their user did not mean to replace.

use std::fs;
use std::path::Path;

use super::{TinyFolder, assert_refused, strata};

fn run(folder: &Path, line: &str) -> anyhow::Result<()> {
    let output = strata(&line.split(' ').collect::<Vec<_>>()).current_dir(folder).output()?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?.trim_end());
    Ok(())
}

#[test]
fn only_a_named_output_is_replaced_and_never_the_input_or_a_real_model_by_a_random_one() {
    let scratch = tempfile::tempdir().unwrap();
    let (run, read) = (|line| run(scratch.path(), line), |name| fs::read(scratch.path().join(name)).unwrap());
    TinyFolder::of("llama").save(scratch.path());
    fs::write(scratch.path().join("checkpoint-Q8_0.gguf.part"), "a browser's download").unwrap();
    run("convert -m checkpoint").unwrap();
    run("convert -m checkpoint --layers 1 -o checkpoint-Q8_0.gguf").unwrap();

    for (line, file, cause) in [
        ("convert -m checkpoint", "checkpoint-Q8_0.gguf", "exists already; give --output"),
        ("convert -m checkpoint-Q8_0.gguf", "checkpoint-Q8_0.gguf", "exists already"),
        ("convert -m checkpoint -o checkpoint/config.json", "checkpoint/config.json", "the model itself"),
        ("convert -m checkpoint -o checkpoint/model.safetensors", "checkpoint/model.safetensors", "the model itself"),
        ("synth -m tiny-llama -o checkpoint-Q8_0.gguf", "checkpoint-Q8_0.gguf", "synth did not write"),
        ("synth -m tiny-llama -o checkpoint/model.safetensors", "checkpoint/model.safetensors", "synth did not write"),
    ] {
        let before = read(file);
        assert_refused(run(line), file, cause);
        assert!(read(file) == before, "{line}");
    }
    assert_eq!(read("checkpoint-Q8_0.gguf.part"), b"a browser's download");

    fs::write(scratch.path().join("random.gguf"), "").unwrap();
    run("synth -m tiny-llama -o random.gguf").unwrap();
    let first = read("random.gguf");
    run("synth -m tiny-llama --seed 2 -o random.gguf").unwrap();
    assert!(read("random.gguf") != first);
}
