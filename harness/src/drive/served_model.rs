//! Which of the models that a server lists is the one to measure.

use serde_json::Value;

use super::Fault;
use super::lenient::one_line;
use crate::plan::WantedModel;

/// Its entry in the answer of `/v1/models`, or null if nothing is listed. Never a guess among several.
pub fn choose<'a>(models: &'a Value, wanted: &WantedModel) -> Result<&'a Value, Fault> {
    let listed: Vec<&Value> =
        models["data"].as_array().into_iter().flatten().filter(|model| model["id"].is_string()).collect();
    let named = wanted.names.iter().find_map(|name| {
        let has = |key: &str| listed.iter().copied().find(|model| model[key] == name.as_str());
        let alike: Vec<_> = listed.iter().filter(|model| model["id"].as_str().map(stem) == Some(stem(name))).collect();
        // vLLM lists the path that it was given as `root`.
        has("id").or(has("root")).or(if let [only] = alike[..] { Some(*only) } else { None })
    });
    let ids = || one_line(&listed.iter().filter_map(|model| model["id"].as_str()).collect::<Vec<_>>().join(", "));
    match (named, &listed[..], wanted.names.first()) {
        (Some(model), ..) => Ok(model),
        (None, [], _) => Ok(&Value::Null),
        (None, _, Some(name)) if wanted.is_required => {
            Err(Fault::other(format!("the server has no model `{name}`: --model takes one of {}", ids())))
        }
        (None, [only], _) => Ok(only),
        (None, ..) => Err(Fault::other(format!("the server has several models, so name one with --model: {}", ids()))),
    }
}

/// A model's name without the folder, owner, ending or default tag that servers add or drop.
fn stem(name: &str) -> String {
    let name = name.trim_end_matches(['/', '\\']).rsplit(['/', '\\']).next().unwrap_or(name).to_lowercase();
    name.trim_end_matches(".gguf").trim_end_matches(":latest").into()
}
