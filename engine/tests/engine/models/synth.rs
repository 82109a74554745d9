//! Synthetic models have the real ones' sizes, and behave well enough to measure with.

use std::collections::HashSet;
use std::process::Command;

use strata_engine::models::Architecture;
use strata_engine::synth::{self, Synthesis};
use strata_engine::weights::{NGRAM_TABLE, Recipe};
use strata_kernels::backend::{Row, Sampling};

use super::{assert_refused, load, open};

fn recipes(shape: &str, mix: Option<&str>) -> (Vec<Recipe>, Vec<Recipe>) {
    let synthesis = Synthesis { mix: mix.map(String::from), table_divisor: 1, ..Synthesis::new(shape) };
    synthesis.recipes().unwrap().1.into_iter().partition(|recipe| recipe.name != NGRAM_TABLE)
}

#[test]
fn shapes_have_the_published_parameter_counts() {
    for (shape, parameters) in
        [("flash-next", 125_743_653_760), ("qwen3.6-35b-a3b", 34_660_610_688), ("Qwen/Qwen3-30B-A3B", 30_532_122_624)]
    {
        let count: usize = recipes(shape, None).0.iter().map(|recipe| recipe.dims.iter().product::<usize>()).sum();
        assert_eq!(count, parameters, "{shape}");
    }
    assert_refused(Synthesis::new("gpt2").make(), "gpt2", "choose from granite");
}

#[test]
fn flash_next_mixes_are_within_a_percent_of_the_published_sizes() {
    let table_bytes = 28_800_138_240;
    for (mix, published) in [
        ("Q2_0", 37_623_740_192),
        ("IQ3_XXS", 47_039_860_096),
        ("IQ3_S", 54_817_524_224),
        ("UD-Q4_K_XL", 111_334_654_784 - table_bytes),
    ] {
        let (tensors, table) = recipes("flash-next", Some(mix));
        assert_eq!((tensors.len(), table[0].byte_count()), (1223, table_bytes));
        let bytes: usize = tensors.iter().map(Recipe::byte_count).sum();
        assert!(bytes.abs_diff(published) < published / 100, "{mix}: {bytes}");
    }
}

#[test]
fn greedy_text_does_not_loop() {
    for architecture in Architecture::names() {
        let mut model = load(&synth::tiny(architecture).unwrap(), "cpu").unwrap();
        model.map_all_pages().unwrap();
        let mut tokens = vec![1000];
        for position in 0..200 {
            tokens.extend(
                model.decode(&[Row { sequence: 0, position, token: tokens[position] }], &[Sampling::GREEDY]).unwrap(),
            );
        }
        let distinct = tokens.iter().collect::<HashSet<_>>().len();
        assert!(distinct > 120, "{architecture}: {distinct} distinct tokens");
    }
}

#[test]
fn the_commands_write_the_same_file_twice_and_time_it() {
    let scratch = tempfile::tempdir().unwrap();
    let strata = |words: &str| {
        let done = Command::new(env!("CARGO_BIN_EXE_strata"))
            .args(words.split(' '))
            .current_dir(scratch.path())
            .output()
            .unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        done.stdout
    };
    let [first, second] = ["a.gguf", "b.gguf"].map(|name| {
        strata(&format!("synth --model tiny-qwen4exp --type Q4_0 --merged -o {name}"));
        std::fs::read(scratch.path().join(name)).unwrap()
    });
    assert!(first == second);
    strata("convert --model a.gguf --type F16");
    assert!(open(&scratch.path().join("a-F16.gguf")).unwrap().is_synthetic());

    let report = strata("bench --model a.gguf --backend cpu --prompts 5,100 --prefill 64 --decode 3 --runs 2 --json");
    let report: serde_json::Value = serde_json::from_slice(&report).unwrap();
    let row = &report["rows"][1];
    assert_eq!((&report["synthetic"], &row["chunks"]), (&true.into(), &vec![64, 36].into()));
    let rate = |run: usize| row["runs"][run]["decode_tps"].as_f64().unwrap();
    assert_eq!(row["decode_tps"], (rate(0) + rate(1)) / 2.0);
}
