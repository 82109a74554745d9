//! How each arm's server is started.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arms::{Program, Variant, environment_and_words};
use super::options::MODEL_VARIABLE;
use super::{Options, Usage, refuse, users_files};
use crate::record::Arm;

/// Inherited variables that change an engine's speed are recorded, and a resumed run gets the same ones.
const TUNING_PREFIXES: [&str; 8] =
    ["STRATA_", "GGML_", "LLAMA_ARG_", "HSA_", "OMP_", "CUDA_VISIBLE_", "HIP_VISIBLE_", "ROCR_VISIBLE_"];

const SCRIPT_ENDINGS: [&str; 3] = [".py", ".sh", ".js"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// This program, as the engine.
    OwnEngine,
    /// Another `strata` build.
    Build,
    Command,
    /// A command that needs a shell, whose first word is the script.
    Shell,
    /// A server that runs already, at this address.
    Url(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launcher {
    pub kind: Kind,
    /// The file that runs, where it is known.
    pub program: Option<PathBuf>,
    /// Its arguments, with `{port}`.
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The working directory.
    pub folder: PathBuf,
    /// The fingerprint of the model file that the server is given.
    pub fingerprint: Option<String>,
    /// The file that the fingerprint is of.
    #[serde(default)]
    pub model_file: Option<PathBuf>,
    /// The draft block and the vision encoder that an engine finds for that model by itself.
    #[serde(default)]
    pub found_files: Vec<PathBuf>,
    /// Each of [`Launcher::scripts`] with its hash when the run began.
    #[serde(default)]
    pub script_hashes: Vec<(String, String)>,
}

impl Kind {
    pub fn is_engine(&self) -> bool {
        matches!(self, Kind::OwnEngine | Kind::Build)
    }
}

impl Launcher {
    /// A shell's command that is no server.
    pub fn shell(script: &str, folder: PathBuf) -> Self {
        let (words, env) = (vec![script.into()], Self::inherited().collect());
        let (program, fingerprint, model_file, found_files, script_hashes) = Default::default();
        Self { kind: Kind::Shell, program, words, env, folder, fingerprint, model_file, found_files, script_hashes }
    }

    pub fn takes_model(&self) -> bool {
        self.words.iter().any(|word| word.contains("{model}"))
    }

    /// The model that its own flags name.
    pub fn own_model(&self) -> Option<&str> {
        model_flag(&self.words)
    }

    /// Whether its own flags name another model than this. Another server's `-m` counts only if it names a file.
    pub fn overrides_model(&self, model: &str) -> bool {
        let is_model = |own: &str| self.kind.is_engine() || Path::new(own).is_file() && Path::new(model).is_file();
        !self.takes_model() && self.own_model().is_some_and(|own| own != model && is_model(own))
    }

    /// Its words, with a shell's script taken apart.
    pub fn split_words(&self) -> Vec<String> {
        let mut words = self.words.clone();
        if self.kind == Kind::Shell {
            words.splice(..1, shlex::split(&self.words[0]).unwrap_or_default());
        }
        words
    }

    /// The words that name a script or a configuration, and its libraries. Any other file in a command may be one that the server writes.
    pub fn scripts(&self) -> Vec<String> {
        let words = self.split_words();
        let scripts = words.iter().filter(|word| SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending)));
        scripts.cloned().chain(flag_value(&words, "--config").map(String::from)).chain(self.libraries()).collect()
    }

    /// The shared libraries beside another server's program, where llama.cpp's builds keep nearly all their code.
    fn libraries(&self) -> impl Iterator<Item = String> {
        let folder = self.program.as_deref().and_then(Path::parent).filter(|_| !self.kind.is_engine());
        let entries = folder.and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let paths = entries.filter_map(|entry| entry.path().into_os_string().into_string().ok());
        paths.filter(|path| path.ends_with(std::env::consts::DLL_SUFFIX))
    }

    /// This launcher with another subcommand in place of `serve` and its port.
    pub fn with_subcommand(&self, subcommand: &[&str]) -> Self {
        let flags = self.words.iter().skip(SERVE.len()).cloned();
        Self { words: subcommand.iter().map(|word| word.to_string()).chain(flags).collect(), ..self.clone() }
    }

    /// The inherited variables that a launcher's own `env` stands in for.
    pub fn inherited() -> impl Iterator<Item = (String, String)> {
        let variables = std::env::vars_os();
        let variables =
            variables.filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        variables.filter(|(name, _)| TUNING_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
    }
}

const SERVE: [&str; 3] = ["serve", "--port", "{port}"];

/// A server before an arm has set anything.
#[derive(Clone, Debug)]
pub struct Server {
    launcher: Launcher,
    /// What the records call the program.
    name: String,
    config: Option<Value>,
}

impl Server {
    fn new(kind: Kind, name: &str, program: Option<PathBuf>) -> Result<Self> {
        let folder = std::env::current_dir().context("the working directory")?;
        let launcher = Launcher {
            kind,
            program,
            words: Vec::new(),
            env: BTreeMap::new(),
            folder,
            fingerprint: None,
            model_file: None,
            found_files: Vec::new(),
            script_hashes: Vec::new(),
        };
        Ok(Self { launcher, name: name.into(), config: None })
    }

    pub fn of(program: &Program) -> Result<Self> {
        match program {
            Program::Binary(binary) => Self::engine(binary.as_deref()),
            Program::Command(command) => Self::command(command),
        }
    }

    /// A `strata` build, or this program's own engine.
    pub fn engine(binary: Option<&str>) -> Result<Self> {
        match binary {
            None => Self::new(Kind::OwnEngine, "strata", Some(std::env::current_exe()?)),
            Some(binary) => {
                // A build is a file, so `main` means `./main` before it means anything on the PATH.
                let program = find_program(&format!("./{binary}")).or_else(|_| find_program(binary))?;
                Self::new(Kind::Build, binary, Some(program))
            }
        }
    }

    pub fn command(text: &str) -> Result<Self> {
        let (env, words) = environment_and_words(text)?;
        let Some((name, words)) = words.split_first() else { refuse!("the server's command is empty") };
        let is_syntax = |word: &String| word.contains(['$', '`']) || word.starts_with(['~', '&', '|', '<', '>']);
        let is_syntax = |word: &String| is_syntax(word) || word.starts_with("2>") || word.ends_with(';');
        if cfg!(unix) && (is_syntax(name) || words.iter().chain(env.values()).any(is_syntax)) {
            let mut server = Self::new(Kind::Shell, "sh", find_program(name).ok())?;
            server.launcher.words = vec![text.into()];
            return Ok(server);
        }
        let mut server = Self::new(Kind::Command, name, Some(find_program(name)?))?;
        (server.launcher.env, server.launcher.words) = (env, words.to_vec());
        Ok(server)
    }

    /// The original Strata's server.
    pub fn original(file: &Path) -> Result<Self> {
        let place = || Usage(file.display().to_string());
        let config: Value = serde_json::from_str(&users_files::read_text(file, 1)?).with_context(place)?;
        let path = std::path::absolute(file)?;
        if !config.is_object() {
            refuse!("{}: not a JSON object", file.display());
        }
        let Some(folder) = path.ancestors().find(|folder| folder.join("serve/server.py").is_file()) else {
            refuse!("{}: there is no serve/server.py beside it, or in a folder above", file.display());
        };
        // Its set-up installs its packages there.
        let own_python = folder.join(if cfg!(windows) { ".venv/Scripts/python.exe" } else { ".venv/bin/python" });
        let python = if own_python.is_file() {
            own_python
        } else {
            find_program("python").or_else(|_| find_program("python3"))?
        };
        let mut server = Self::new(Kind::Command, "python", Some(python))?;
        let name = path.strip_prefix(folder)?.to_string_lossy();
        let words = ["serve/server.py", "--engine", "strata", "--config", &name, "--port", "{port}"];
        server.launcher.words = words.map(String::from).into();
        server.launcher.folder = folder.into();
        for (name, value) in config["env"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            server.launcher.env.insert(name.clone(), value.as_str().map_or_else(|| value.to_string(), String::from));
        }
        server.config = Some(config);
        Ok(server)
    }

    pub fn url(text: &str) -> Result<Self> {
        let full = if text.contains("://") { text.into() } else { format!("http://{text}") };
        match reqwest::Url::parse(&full) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => {
                let root = url.as_str().trim_end_matches('/').trim_end_matches("/chat/completions");
                Self::new(Kind::Url(root.trim_end_matches("/v1").into()), "", None)
            }
            _ => refuse!("--url `{text}` is not an address such as http://127.0.0.1:8080"),
        }
    }

    pub fn config(&self) -> Option<&Value> {
        self.config.as_ref()
    }

    /// The arm's record and its launcher, with `{model}` and `{context}` still in them.
    pub fn serving(&self, variant: &Variant, options: &Options) -> Result<(Arm, Launcher)> {
        let mut launcher = self.launcher.clone();
        // An engine always gets `--model`, which would override the arm's variable.
        let own_model = variant.env.get(MODEL_VARIABLE).filter(|_| launcher.kind.is_engine());
        let own_model: Vec<String> =
            own_model.into_iter().flat_map(|model| ["--model".into(), model.clone()]).collect();
        let flags = [&options.engine_flags[..], &own_model, &variant.flags].concat();
        let gpus = Vec::from_iter(options.gpu.iter().map(usize::to_string)).join(",");
        let gpu = ["--gpu".into(), gpus].into_iter().filter(|_| !options.gpu.is_empty());
        match &launcher.kind {
            Kind::Url(url) => {
                if !flags.is_empty() || !variant.env.is_empty() {
                    refuse!(
                        "--url starts nothing, so it cannot set flags or variables; to name the arm, use --arm NAME="
                    );
                }
                return Ok((Arm { name: variant.name.clone(), url: Some(url.clone()), ..Arm::default() }, launcher));
            }
            Kind::OwnEngine | Kind::Build => {
                if flag_value(&flags, "--port").is_some() {
                    refuse!("the engine's --port is the harness's to set: put --port before the --");
                }
                launcher.words = SERVE.map(String::from).into();
                if model_flag(&flags).is_none() {
                    launcher.words.extend(["--model".into(), "{model}".into()]);
                }
                if flag_value(&flags, "--max-context").is_none() {
                    launcher.words.extend(["--max-context".into(), "{context}".into()]);
                }
                launcher.words.extend(gpu);
            }
            Kind::Command | Kind::Shell => {
                let mut texts = launcher.words.iter().chain(launcher.env.values()).chain(&flags);
                if options.port.is_none() && !texts.any(|text| text.contains("{port}")) {
                    refuse!("the server's command has no {{port}}: add it, or name the server's port with --port");
                }
                launcher.words.extend(gpu.filter(|_| self.config.is_some()));
                if let Some(model) = options.named_model() {
                    launcher.env.entry(MODEL_VARIABLE.into()).or_insert(model);
                }
            }
        }
        launcher.words.extend(flags.iter().cloned());
        Ok(self.arm(Variant { flags, ..variant.clone() }, launcher))
    }

    pub fn timing_kernels(&self, variant: Variant, shared_flags: &[String]) -> (Arm, Launcher) {
        let flags = [shared_flags, &variant.flags].concat();
        let words = ["bench", "--kernel", "--json"].map(String::from).into_iter().chain(flags.clone()).collect();
        self.arm(Variant { flags, ..variant }, Launcher { words, ..self.launcher.clone() })
    }

    fn arm(&self, variant: Variant, mut launcher: Launcher) -> (Arm, Launcher) {
        let Variant { name, swept_value, env, flags, .. } = variant;
        let names_model = env.contains_key(MODEL_VARIABLE) || self.launcher.env.contains_key(MODEL_VARIABLE);
        launcher.env = Launcher::inherited().chain(launcher.env).chain(env).collect();
        let mut env = launcher.env.clone();
        env.retain(|name, _| names_model || name != MODEL_VARIABLE);
        let program = [self.name.clone()].into_iter().chain((launcher.kind == Kind::Shell).then(|| "-c".into()));
        let command = program.chain(launcher.words.iter().cloned()).collect();
        (Arm { name, swept_value, env, flags, command, url: None, config: self.config.clone(), build: None }, launcher)
    }
}

/// The last value that `words` give to a flag, as `--flag value` or `--flag=value`.
pub fn flag_value<'a>(words: &'a [String], flag: &str) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(index, word)| match word.strip_prefix(flag)? {
        "" => words.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

pub fn model_flag(words: &[String]) -> Option<&str> {
    flag_value(words, "--model").or(flag_value(words, "-m"))
}

fn find_program(name: &str) -> Result<PathBuf> {
    match which::which(name) {
        Ok(path) => Ok(std::path::absolute(path)?),
        Err(_) if Path::new(name).is_file() => refuse!("{name}: not an executable file"),
        Err(_) => refuse!("{name}: no such program"),
    }
}
