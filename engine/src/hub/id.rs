//! The names of models on the hub: `org/repo`, and `org/repo:END`, with a quantization or any other end of a file's name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use crate::weights::gguf::shards::ShardName;
use crate::weights::gguf::{is_draft_file, is_model_file};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubId {
    pub owner: String,
    pub repository: String,
    pub quantization: Option<String>,
}

impl HubId {
    /// `None` for what looks like a path.
    pub fn parse(text: &str) -> Option<HubId> {
        let text =
            ["https://huggingface.co/", "hf.co/"].iter().find_map(|host| text.strip_prefix(host)).unwrap_or(text);
        let (name, quantization) = text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest)));
        let (owner, repository) = name.split_once('/')?;
        let quantization = quantization.map(|file| ShardName::parse(base_name(file)).stem);
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.len() <= 96
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_file = repository.ends_with(".gguf") || repository.ends_with(".safetensors");
        (is_name(owner) && is_name(repository) && quantization.is_none_or(is_name) && !is_file).then(|| HubId {
            owner: owner.into(),
            repository: repository.into(),
            quantization: quantization.map(String::from),
        })
    }

    /// The shards of the one model among `files` whose name ends in this id's quantization.
    pub(super) fn choose_ggufs<'a, T>(&self, files: &'a [T], path: impl Fn(&T) -> &str) -> Result<Vec<&'a T>> {
        let mut models: BTreeMap<String, Vec<&T>> = BTreeMap::new();
        for file in files.iter().filter(|file| is_model_file(base_name(path(file)))) {
            models.entry(ShardName::parse(path(file)).stem.to_ascii_uppercase()).or_default().push(file);
        }
        let offered: BTreeSet<_> = models.keys().map(|stem| quantization_of(stem).to_owned()).collect();
        if let Some(wanted) = self.quantization.as_ref().map(|wanted| wanted.to_ascii_uppercase()) {
            // `Q4_K_XL` also finds `UD-Q4_K_XL`, unless there is a file of exactly that name.
            let exact = offered.contains(&wanted);
            models
                .retain(|stem, _| if exact { quantization_of(stem) == wanted } else { ends_with_words(stem, &wanted) });
        }
        let list = |names: Vec<&str>| names.join(", ");
        match (models.len(), &self.quantization) {
            _ if offered.is_empty() => bail!(
                "the repository has no {}",
                if self.quantization.is_some() { "GGUF model" } else { "safetensors or GGUF model" }
            ),
            (1, _) => Ok(models.into_values().flatten().collect()),
            (0, _) | (_, None) => {
                bail!(
                    "name one of the repository's GGUF files after a colon: {}",
                    list(offered.iter().map(String::as_str).collect())
                )
            }
            _ => bail!(
                "several files match; name one after the colon: {}",
                list(models.keys().map(|stem| base_name(stem)).collect())
            ),
        }
    }

    /// The smallest draft block among `files` whose name ends as this id says.
    pub(super) fn choose_draft<'a, T>(
        &self,
        files: &'a [T],
        size_and_path: impl Fn(&T) -> (u64, &str),
    ) -> Result<&'a T> {
        let name = |file: &'a T| base_name(size_and_path(file).1);
        let drafts: Vec<_> = files.iter().filter(|file| is_draft_file(name(file))).collect();
        ensure!(!drafts.is_empty(), "the repository has no draft block, which would be a file mtp-*.gguf");
        let is_named = |file: &&'a T| {
            self.quantization.as_ref().is_none_or(|end| ends_with_words(ShardName::parse(name(file)).stem, end))
        };
        let names = || Vec::from_iter(drafts.iter().map(|file| name(file))).join(", ");
        let chosen = drafts.iter().copied().filter(is_named).min_by_key(|file| size_and_path(file).0);
        chosen.with_context(|| format!("name one of the repository's draft blocks after a colon: {}", names()))
    }
}

/// In upper or lower case, and from the start of a word.
pub(super) fn ends_with_words(name: &str, end: &str) -> bool {
    let (name, end) = (name.to_ascii_uppercase(), end.to_ascii_uppercase());
    name.strip_suffix(&end).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/', ':']))
}

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The last part of a name such as `Model-7B-Q4_K_M` or `Model-UD-Q4_K_XL`.
fn quantization_of(stem: &str) -> &str {
    let start = stem.rfind(['-', '.', '/']).map_or(0, |at| at + 1);
    &stem[stem[..start].strip_suffix("UD-").map_or(start, str::len)..]
}

impl fmt::Display for HubId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.owner, self.repository)?;
        self.quantization.iter().try_for_each(|quantization| write!(formatter, ":{quantization}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_ids() {
        for path in
            ["model.gguf", "models/model.gguf", "./models/granite", "../granite", "/models/granite", "a/b/c", "a/.."]
        {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
        assert_eq!(HubId::parse("hf.co/org/Repo-3.1:UD-Q4_K_XL").unwrap().to_string(), "org/Repo-3.1:UD-Q4_K_XL");
    }

    #[test]
    fn a_quantization_chooses_its_shards_alone() {
        let files = [
            "README.md",
            "M-BF16.gguf",
            "M-F16.gguf",
            "mmproj-F16.gguf",
            "MTP/mtp-M-Q8_0.gguf",
            "M.Q8_0.gguf",
            "M-Q2_K.gguf",
            "M-UD-Q2_K.gguf",
            "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf",
            "UD-Q4_K_XL/M-UD-Q4_K_XL-00002-of-00002.gguf",
        ];
        let choose = |id: &str| HubId::parse(id).unwrap().choose_ggufs(&files, |path| path);
        assert_eq!(choose("o/r:f16").unwrap(), [&files[2]]);
        assert_eq!(choose("o/r:Q8_0").unwrap(), [&files[5]]);
        assert_eq!(choose("o/r:Q2_K").unwrap(), [&files[6]]);
        for end in ["Q4_K_XL", "M-UD-Q4_K_XL.gguf", files[9]] {
            assert_eq!(choose(&format!("o/r:{end}")).unwrap(), [&files[8], &files[9]]);
        }
        for id in ["o/r", "o/r:Q5_K"] {
            assert!(choose(id).unwrap_err().to_string().ends_with("BF16, F16, Q2_K, Q8_0, UD-Q2_K, UD-Q4_K_XL"));
        }
    }
}
