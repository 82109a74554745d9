//! From tokenizer.json and its companions to GGUF's `tokenizer.*` keys.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::{read_json, read_optional_json, read_text, token_ids};
use crate::weights::metadata::Metadata;
use crate::weights::token_type;

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    /// Marks a vocabulary that came from SentencePiece.
    #[serde(default)]
    byte_fallback: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

/// `vocabulary` is the number of rows in the embedding, which is often padded beyond the tokenizer's size.
pub fn describe(folder: &Path, vocabulary: usize, metadata: &mut Metadata) -> Result<()> {
    let path = folder.join("tokenizer.json");
    if !path.exists() {
        metadata.set("tokenizer.ggml.model", "none");
        return Ok(());
    }
    let tokenizer: Tokenizer = read_json(&path)?;
    let settings = read_optional_json(&folder.join("tokenizer_config.json"))?;
    let begins_with_bos =
        steps(&tokenizer.post_processor).iter().any(|step| !step["single"][0]["SpecialToken"].is_null());
    metadata.set("tokenizer.ggml.add_bos_token", begins_with_bos || settings["add_bos_token"] == true);
    describe_vocabulary(tokenizer, vocabulary, metadata).with_context(|| path.display().to_string())?;
    describe_special_tokens(folder, &settings, metadata)?;
    if let Some(template) = chat_template(folder, &settings)? {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
    Ok(())
}

fn describe_vocabulary(tokenizer: Tokenizer, vocabulary: usize, metadata: &mut Metadata) -> Result<()> {
    let Tokenizer { model, added_tokens, normalizer, pre_tokenizer, .. } = tokenizer;
    let mut tokens: Vec<_> = (0..vocabulary).map(|id| format!("[PAD{id}]")).collect();
    let mut types = vec![token_type::UNUSED; vocabulary];
    let ordinary = model.vocab.into_iter().map(|(text, id)| {
        let is_byte = model.byte_fallback && text.len() == 6 && text.starts_with("<0x");
        (id, text, if is_byte { token_type::BYTE } else { token_type::NORMAL })
    });
    let added = added_tokens.into_iter().map(|token| {
        let is_control = token.special || (token.content.starts_with("<|") && token.content.ends_with("|>"));
        (token.id, token.content, if is_control { token_type::CONTROL } else { token_type::USER_DEFINED })
    });
    for (id, text, kind) in ordinary.chain(added) {
        ensure!(id < vocabulary, "token {id} is beyond the model's vocabulary of {vocabulary}");
        (tokens[id], types[id]) = (text, kind);
    }
    if model.byte_fallback {
        // SentencePiece numbers its pieces in the order of their merges.
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.scores", (0..vocabulary).map(|id| -(id as f32)).collect::<Vec<_>>());
        let prepends = |step: &Json| {
            step["type"] == "Prepend" || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        let prefixed = steps(&normalizer).iter().chain(steps(&pre_tokenizer)).any(prepends);
        metadata.set("tokenizer.ggml.add_space_prefix", prefixed);
    } else {
        let merges = model.merges.into_iter().map(|merge| match merge {
            Merge::Joined(text) => text,
            Merge::Pair(left, right) => format!("{left} {right}"),
        });
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", pre_tokenizer_name(&pre_tokenizer)?);
        metadata.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    }
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    Ok(())
}

/// A stage of tokenizer.json is one step or a `Sequence` of them.
fn steps(stage: &Json) -> &[Json] {
    let sequence = ["pretokenizers", "processors", "normalizers"].into_iter().find_map(|key| stage[key].as_array());
    sequence.map_or(std::slice::from_ref(stage), Vec::as_slice)
}

fn pre_tokenizer_name(stage: &Json) -> Result<&'static str> {
    let pattern = |letters: &str, digits: &str, symbols: &str| {
        let words = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+");
        format!(r"{words}|{digits}| ?[^\s{symbols}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    };
    let patterns = [
        ("qwen2", pattern(r"\p{L}", r"\p{N}", r"\p{L}")),
        ("qwen35", pattern(r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}")),
        ("llama-bpe", pattern(r"\p{L}", r"\p{N}{1,3}", r"\p{L}")),
    ];
    let bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel"
            && step["use_regex"].as_bool().unwrap_or(true) == splits
            && step["add_prefix_space"] != true
    };
    let known = match steps(stage) {
        [only] if bytes(only, true) => Some("gpt-2"),
        [first, last] if first["individual_digits"] == true && bytes(last, true) => Some("smollm"),
        [first, last] if bytes(last, false) => {
            patterns.into_iter().find(|(_, pattern)| first["pattern"]["Regex"] == **pattern).map(|(name, _)| name)
        }
        _ => None,
    };
    let Some(name) = known else { bail!("unknown pre-tokenizer {stage}") };
    Ok(name)
}

fn describe_special_tokens(folder: &Path, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    let config: Json = read_json(&folder.join("config.json"))?;
    let config = config.get("text_config").unwrap_or(&config);
    let generation = read_optional_json(&folder.join("generation_config.json"))?;
    let tokens: &[String] = metadata.require("tokenizer.ggml.tokens")?;
    let valid = |ids: &Json| token_ids(ids).into_iter().filter(|id| (*id as usize) < tokens.len());
    let id_of = |role: &str| {
        let token = &settings[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str());
        let named = text.and_then(|text| tokens.iter().position(|token| token == text));
        named.map(|id| id as u32).or_else(|| valid(&config[format!("{role}_token_id")]).next())
    };
    let other_stop = valid(&generation["eos_token_id"]).rfind(|id| Some(*id) != id_of("eos"));
    let ids = [id_of("bos"), id_of("eos"), other_stop, id_of("unk"), id_of("pad")];
    for (role, id) in ["bos", "eos", "eot", "unknown", "padding"].into_iter().zip(ids) {
        if let Some(id) = id {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    for (theirs, ours) in [("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p")] {
        if let Some(value) = generation[theirs].as_f64() {
            metadata.set(format!("general.sampling.{ours}"), value as f32);
        }
    }
    if let Some(top_k) = generation["top_k"].as_i64().and_then(|top_k| i32::try_from(top_k).ok()) {
        metadata.set("general.sampling.top_k", top_k);
    }
    Ok(())
}

fn chat_template(folder: &Path, settings: &Json) -> Result<Option<String>> {
    let own_file = folder.join("chat_template.jinja");
    if own_file.exists() {
        // Python reads a file with Windows line ends as one without.
        return Ok(Some(read_text(&own_file)?.replace("\r\n", "\n")));
    }
    let apart = read_optional_json(&folder.join("chat_template.json"))?;
    let given = settings.get("chat_template").unwrap_or(&apart["chat_template"]);
    let default = given.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
    Ok(default.map_or(given, |entry| &entry["template"]).as_str().map(String::from))
}
