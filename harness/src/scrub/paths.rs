//! Tells which of a run's words are paths, and which names in them are private.

use std::path::{Component, Path, PathBuf};

use super::labels;
use super::rules::is_system_path;
use super::values::Labelled;

/// Last words of labels whose value is a folder, even if it is not there yet.
const FOLDER_WORDS: [&str; 4] = ["dir", "directory", "folder", "home"];
/// Last words of labels whose value is a path if it has a slash. Without one it may be a setting: `--log info`.
const PATH_WORDS: [&str; 5] = ["out", "output", "path", "file", "log"];

#[derive(Default)]
pub struct Paths {
    /// What relative paths start from.
    pub base: Option<PathBuf>,
    /// The names of the folders in all paths so far.
    pub folders: Labelled,
}

impl Paths {
    /// `None` for a relative path while there is no folder to start from.
    pub fn resolved(&self, text: &str) -> Option<PathBuf> {
        match ["~/", "$HOME/", "${HOME}/"].iter().find_map(|home| text.strip_prefix(home)) {
            Some(rest) => Some(dirs::home_dir()?.join(rest)),
            None if Path::new(text).has_root() => Some(text.into()),
            None => Some(self.base.as_ref()?.join(text)),
        }
    }

    pub fn exists(&self, text: &str) -> bool {
        self.resolved(text).is_some_and(|path| path.exists())
    }

    /// Notes the folders of `text`, which stands after `label`, if it is a path or a list of paths.
    pub fn note(&mut self, label: &str, text: &str) {
        let Some(path) = self.resolved(text).filter(|_| !text.contains('\n') && !text.contains("://")) else { return };
        let said = labels::words(label);
        let last_word = said.rsplit(' ').next().unwrap_or_default();
        let names_folder = label == "--out" || FOLDER_WORDS.contains(&last_word);
        let names_path = names_folder || (PATH_WORDS.contains(&last_word) && text.contains(std::path::is_separator));
        if !path.exists() {
            let items: Vec<PathBuf> = std::env::split_paths(text).collect();
            if items.len() > 1 && items.iter().any(|item| item.has_root()) {
                return items.iter().for_each(|item| self.note("", &item.to_string_lossy()));
            }
            if !names_path && !self.looks_like_path(text) {
                return;
            }
        }
        // A file's name says what was run, and stays. So does the name of a model's folder or of a result's.
        let is_model = last_word == "model" || said == "m" || path.join("config.json").exists();
        let hides_name = (path.is_dir() || names_folder) && !is_model && label != "--compare";
        for spelled in [path.canonicalize().unwrap_or_default(), path] {
            let folders = if hides_name { Some(spelled.as_path()) } else { spelled.parent() };
            let private = folders.filter(|_| !is_system_path(&spelled.to_string_lossy()));
            let names =
                private.into_iter().flat_map(Path::components).filter(|part| matches!(part, Component::Normal(_)));
            self.folders.values.extend(names.map(|name| name.as_os_str().to_string_lossy().into_owned()));
        }
        if hides_name && names_folder {
            self.folders.labels.insert(label.into());
        }
    }

    /// For text that names nothing on the disk. A hub's `org/model` has a slash too, and so may a whole command.
    fn looks_like_path(&self, text: &str) -> bool {
        let path = Path::new(text);
        let first = path.components().next().map(|first| first.as_os_str().to_string_lossy()).unwrap_or_default();
        let starts_in_folder = self.resolved(&first).is_some_and(|first| first.is_dir());
        let has_ending =
            path.extension().is_some_and(|ending| ending.as_encoded_bytes().iter().all(u8::is_ascii_lowercase));
        let program = text.split(' ').next().and_then(|program| self.resolved(program));
        let is_command =
            text.contains(" --") || text.contains(" {") || program.is_some_and(|program| program.is_file());
        let is_file_elsewhere =
            has_ending && text.contains('/') && !text.contains(['=', ':', '"', '\'']) && !text.starts_with('-');
        !is_command && (starts_in_folder || is_file_elsewhere)
    }
}
