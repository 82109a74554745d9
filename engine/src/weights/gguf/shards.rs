//! Opens a GGUF model, which may be split into shards named `NAME-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use strata_kernels::network::Bytes;

use super::MAGIC;
use super::read::{self, Contents};
use crate::weights::mapping::Mapping;
use crate::weights::metadata::Metadata;
use crate::weights::{ARCHITECTURE_KEY, SYNTHETIC_KEY, Store, Weights};

/// A file name, taken apart. A file that is not split is shard 1 of 1.
#[derive(Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    pub stem: &'a str,
    pub number: usize,
    pub count: usize,
}

impl ShardName<'_> {
    pub fn parse(file_name: &str) -> ShardName<'_> {
        let stem = file_name.strip_suffix(".gguf").unwrap_or(file_name);
        let split = || {
            let (rest, count) = stem.rsplit_once("-of-")?;
            let (stem, number) = rest.rsplit_once('-')?;
            let digits = |text: &str| text.parse().ok().filter(|_| text.len() == 5);
            Some(ShardName { stem, number: digits(number)?, count: digits(count)? })
        };
        split().unwrap_or(ShardName { stem, number: 1, count: 1 })
    }

    fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}

/// What a shard's header says about its set.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Split {
    number: usize,
    count: usize,
    tensors: Option<usize>,
}

impl Split {
    fn read(metadata: &Metadata) -> Result<Split> {
        Ok(Split {
            number: metadata.get::<u32>("split.no")?.unwrap_or(0) as usize + 1,
            count: metadata.get("split.count")?.unwrap_or(1).max(1),
            tensors: metadata.get("split.tensors.count")?,
        })
    }
}

/// Opens the whole set that `path` belongs to.
pub fn open(path: &Path) -> Result<Weights> {
    let (first, metadata, store) = read_set(path)?;
    Ok(Weights::new(
        ShardName::parse(&path.file_name().unwrap_or_default().to_string_lossy()).stem,
        &first,
        metadata,
        store,
    ))
}

/// The set's first shard, with its metadata, and all the tensors.
fn read_set(path: &Path) -> Result<(PathBuf, Metadata, Store)> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = ShardName::parse(&file_name);
    let mut store = Store::default();
    let (given, split) = read_shard(path, &mut store)?;
    let paths: Vec<PathBuf> = if split.count == 1 {
        vec![path.into()]
    } else {
        ensure!(
            (name.number, name.count) == (split.number, split.count) && split.number <= split.count,
            "{}: this is shard {} of {}, so its name must end in -{:05}-of-{:05}.gguf for the others to be found",
            path.display(),
            split.number,
            split.count,
            split.number,
            split.count
        );
        (1..=split.count).map(|number| path.with_file_name(name.sibling(number))).collect()
    };

    let mut given = Some(given);
    let mut model: Option<Metadata> = None;
    for (index, shard) in paths.iter().enumerate() {
        let foreign = |how: &str| anyhow!("{}: it {how}; the shards are of different models", shard.display());
        let contents = match given.take_if(|_| shard == path) {
            Some(contents) => contents,
            None => {
                ensure!(shard.exists(), "{}: shard {} of {} is missing", shard.display(), index + 1, split.count);
                let (contents, its_split) = read_shard(shard, &mut store)?;
                if its_split != (Split { number: index + 1, ..split }) {
                    return Err(foreign(&format!("disagrees with {file_name} on the number of shards or tensors")));
                }
                contents
            }
        };
        if model.as_ref().is_some_and(|first| names_another_model(first, &contents.metadata)) {
            return Err(foreign("names another model than the first shard does"));
        }
        for (tensor_name, tensor) in contents.tensors {
            let repeated = store.tensors.contains_key(&tensor_name);
            ensure!(!repeated || split.count > 1, "{}: tensor {tensor_name} appears twice", shard.display());
            if repeated {
                return Err(foreign(&format!("repeats the tensor {tensor_name}")));
            }
            store.tensors.insert(tensor_name, tensor);
        }
        model.get_or_insert(contents.metadata);
    }
    if let Some(expected) = split.tensors.filter(|_| split.count > 1) {
        let (first, found) = (paths[0].display(), store.tensors.len());
        ensure!(
            found == expected,
            "{first}: its set has {found} tensors, not {expected}; the shards are of different models"
        );
    }
    Ok((paths[0].clone(), model.unwrap_or_default(), store))
}

/// Whether this is a GGUF file that does not say that its weights are random.
pub fn is_real(path: &Path) -> bool {
    let Ok(mapping) = Mapping::open(path) else { return false };
    let file = Bytes::new(mapping);
    let is_synthetic = |contents: Contents| matches!(contents.metadata.get(SYNTHETIC_KEY), Ok(Some(true)));
    file.starts_with(MAGIC) && !read::parse(&file).is_ok_and(is_synthetic)
}

fn read_shard(path: &Path, store: &mut Store) -> Result<(Contents, Split)> {
    let mut read = || {
        let mapping = store.map(path)?;
        let contents = read::parse(&Bytes::new(mapping))?;
        let split = Split::read(&contents.metadata)?;
        anyhow::Ok((contents, split))
    };
    let outcome = read().with_context(|| path.display().to_string());
    store.watch().vouch_for(outcome)
}

/// Later shards seldom name their model, but where they do it must be the first one's.
fn names_another_model(first: &Metadata, later: &Metadata) -> bool {
    [ARCHITECTURE_KEY, "general.name"].into_iter().any(|key| {
        matches!((first.get::<&str>(key), later.get::<&str>(key)), (Ok(Some(ours)), Ok(Some(theirs))) if ours != theirs)
    })
}
