//! The scrubber of one run, which knows the secrets and the folders that the run was given.

use anyhow::Result;

use crate::launch::Cards;
use crate::plan::{Kind, Setup, refuse};
use crate::scrub::{Collector, Scrubber, names_secret};

/// `words` is the harness's own command line, which only the first sitting records. All that a server can see comes
/// from `setup` and the environment, so a resumed run finds it again.
pub fn scrubber(setup: &Setup, words: &[String], cards: &Cards) -> Result<Scrubber> {
    let plan = &setup.plan;
    let mut found = Collector::default();
    for (name, value) in std::env::vars_os() {
        found.variable(&name.to_string_lossy(), &value.to_string_lossy());
    }
    found.work_in(&std::env::current_dir()?);
    found.words(words);
    cards.serial_numbers().iter().chain(&setup.api_key).for_each(|key| found.key(key));

    let mut scrubber = Scrubber::for_this_machine();
    for (arm, launcher) in plan.arms.iter().zip(&setup.launchers) {
        found.work_in(&launcher.folder);
        found.words(&launcher.words);
        launcher.env.iter().for_each(|(name, value)| found.variable(name, value));
        arm.config.iter().for_each(|config| found.config("", config));
        for (label, file) in [("program", &launcher.program), ("model", &launcher.model_file)] {
            file.iter().for_each(|file| found.variable(label, &file.to_string_lossy()));
        }
        launcher.found_files.iter().for_each(|file| found.variable("model", &file.to_string_lossy()));
        if let Kind::Url(url) = &launcher.kind {
            found.variable("url", url);
            scrubber = scrubber.with_host(reqwest::Url::parse(url)?.host_str().unwrap_or_default());
        }
        found.keep(&arm.name);
    }
    plan.cells.iter().map(|cell| &cell.name).chain([&plan.suite]).for_each(|name| found.keep(name));
    let named = setup
        .launchers
        .iter()
        .filter_map(|launcher| launcher.own_model())
        .chain([&plan.model, &setup.named_model].into_iter().flatten().map(String::as_str));
    for model in named.map(std::path::Path::new) {
        // Of a hub's `org/model` both parts are public, and of a path only the last.
        let is_hub_id = !model.exists()
            && model.is_relative()
            && model.components().count() == 2
            && !model.parent().is_some_and(|folder| folder.exists());
        found
            .keep(&if is_hub_id { model.as_os_str() } else { model.file_name().unwrap_or_default() }.to_string_lossy());
    }

    let scrubber = scrubber.with_values(found)?;
    // An arm's name is in the names of its files, where no placeholder can stand for it.
    for (arm, number) in plan.arms.iter().zip(1..) {
        let swept = plan.swept_flag.as_ref().zip(arm.swept_value.as_ref());
        if scrubber.text(&arm.name) != arm.name || swept.is_some_and(|(flag, value)| names_secret(flag, value)) {
            refuse!(
                "the name of arm {number} holds a key, which would be published: name the arms with --arm 'NAME=WORDS'"
            );
        }
    }
    Ok(scrubber)
}
