//! Files that this machine has already: in other entries of the cache, and in Hugging Face's own.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Hub;
use super::id::HubId;

pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The folder in which Hugging Face's libraries keep a repository's main branch.
fn snapshot(hub: &Hub, id: &HubId) -> Option<PathBuf> {
    let repository = hub.shared_cache.as_ref()?.join(format!("models--{}--{}", id.owner, id.repository));
    let revision = fs::read_to_string(repository.join("refs/main")).ok()?;
    Some(repository.join("snapshots").join(revision.trim()))
}

pub fn in_snapshot(hub: &Hub, id: &HubId, path: &str) -> Option<PathBuf> {
    Some(snapshot(hub, id)?.join(path)).filter(|file| file.is_file())
}

/// Each file's path in the repository, its size, and the name of what it links to. For a large file that is its SHA-256.
pub fn snapshot_files(hub: &Hub, id: &HubId) -> Option<Vec<(String, u64, String)>> {
    let root = snapshot(hub, id)?;
    let describe = |file: PathBuf| {
        let path = file.strip_prefix(&root).ok()?.to_str()?.replace('\\', "/");
        let blob = file.canonicalize().ok()?.file_name()?.to_str()?.into();
        Some((path, file.metadata().ok().filter(fs::Metadata::is_file)?.len(), blob))
    };
    // Published models lie at most one folder down.
    let files = children(&root).flat_map(|child| children(&child).chain([child]));
    Some(Vec::from_iter(files.filter_map(describe))).filter(|files| !files.is_empty())
}

/// Files that may be the repository's `path`, whose SHA-256 is `sum`. Only their sizes and contents can tell.
pub fn candidates(hub: &Hub, id: &HubId, path: &str, sum: &str) -> Vec<PathBuf> {
    let own = children(&hub.cache.join("models")).flat_map(|entry| children(&entry));
    let blobs =
        hub.shared_cache.iter().flat_map(|cache| children(cache)).map(|repository| repository.join("blobs").join(sum));
    blobs.chain(in_snapshot(hub, id, path)).chain(own).collect()
}

/// A hard link outlasts the removal of either name. Across disks there is none, and Windows lets few make symbolic ones.
pub fn link(copy: &Path, target: &Path) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;
    let (copy, _) = (copy.canonicalize()?, fs::remove_file(target));
    fs::hard_link(&copy, target).or_else(|_| symlink(&copy, target)).or_else(|_| fs::copy(&copy, target).map(drop))
}
