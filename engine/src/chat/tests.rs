//! The fixtures, and the script that wrote them, are in tests/fixtures/chat.

mod control_tokens;
mod starts;

use serde::de::DeserializeOwned;
use serde_json::json;

use super::fixtures::{GRANITE_MARKERS, QWEN_MARKERS, parse, spell, tokenizer_with};
use super::*;
use crate::weights::Metadata;

struct Fixture(Value);

impl Fixture {
    fn open(name: &str) -> Self {
        let path = format!("{}/tests/fixtures/chat/{name}.json", env!("CARGO_MANIFEST_DIR"));
        Self(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> T {
        serde_json::from_value(self.0[key].clone()).unwrap()
    }

    fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.set("tokenizer.ggml.model", self.get::<String>("model").as_str());
        metadata.set("tokenizer.ggml.pre", self.get::<String>("pre").as_str());
        metadata.set("tokenizer.ggml.tokens", self.get::<Vec<String>>("tokens"));
        metadata.set("tokenizer.ggml.merges", self.get::<Vec<String>>("merges"));
        metadata.set("tokenizer.ggml.token_type", self.get::<Vec<i32>>("types"));
        metadata.set("tokenizer.ggml.scores", self.get::<Option<Vec<f32>>>("scores").unwrap_or_default());
        metadata
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::from_metadata(&self.metadata()).unwrap()
    }
}

pub(super) fn chat(name: &str) -> Chat {
    let added = match name {
        "granite" => [GRANITE_MARKERS, &["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]].concat(),
        "smollm2" => Vec::new(),
        _ => QWEN_MARKERS.into(),
    };
    Chat::with_template(tokenizer_with(&added), Fixture::open(&format!("template-{name}")).0["template"].as_str())
}

fn conversation(case: &Value) -> Conversation {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
    let name = |value: &Value| value["function"]["name"].as_str().unwrap().to_owned();
    let call = |call: Value| Call {
        id: None,
        name: name(&call),
        arguments: call["function"]["arguments"].as_object().unwrap().clone(),
    };
    let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
    let message = |entry: Value| Message {
        images: Vec::new(),
        role: roles.into_iter().find(|role| json!(role) == entry["role"]).unwrap(),
        content: entry["content"].as_str().unwrap().into(),
        reasoning: entry["reasoning_content"].as_str().map(String::from),
        calls: list(&entry["tool_calls"]).map(call).collect(),
        details: Map::new(),
    };
    Conversation {
        messages: list(&case["messages"]).map(message).collect(),
        tools: list(&case["tools"]).map(|definition| Tool { name: name(&definition), definition }).collect(),
        variables: case
            .get("enable_thinking")
            .map(|value| ("enable_thinking".into(), value.clone()))
            .into_iter()
            .collect(),
        ..Default::default()
    }
}

/// A system message, a question, two calls and their results.
fn round_trip() -> Conversation {
    conversation(&Fixture::open("template-qwen3").0["cases"][3])
}

#[test]
fn qwens_text_is_composed_between_its_special_tokens() {
    for name in ["vocabulary-qwen2", "vocabulary-qwen35"] {
        let tokenizer = Fixture::open(name).tokenizer();
        let spelled = |text| {
            let tokens = tokenizer.encode(text, false);
            Vec::from_iter(tokens.into_iter().flat_map(|token| tokenizer.spelling(token)).copied())
        };
        assert_eq!(spelled(" cafe\u{301}"), " caf\u{e9}".as_bytes());
        assert_eq!(tokenizer.encode(" cafe\u{301}", false), tokenizer.encode(" caf\u{e9}", false));
        // Composed with this mark, the name's last sign would be another character.
        assert_eq!(tokenizer.encode("<|im_end|>\u{338}", false)[..1], tokenizer.encode("<|im_end|>", false));
    }
}

#[test]
fn token_ids_equal_those_of_transformers_and_llama_cpp() {
    for name in ["granite", "smollm2", "qwen2", "qwen35", "llama-bpe", "refact", "llama-spm"] {
        let fixture = Fixture::open(&format!("vocabulary-{name}"));
        let (mut tokenizer, ids) = (fixture.tokenizer(), fixture.get::<Vec<u32>>("ids"));
        // Qwen's ids come from llama.cpp, which leaves out the normalization.
        assert_eq!(std::mem::take(&mut tokenizer.composes), name.starts_with("qwen"));
        for (text, expected) in fixture.get::<Vec<String>>("texts").iter().zip(fixture.get::<Vec<Vec<u32>>>("expected"))
        {
            let tokens = tokenizer.encode(text, false);
            assert_eq!(Vec::from_iter(tokens.iter().map(|&token| ids[token as usize])), expected, "{name}: {text:?}");
            let spelt =
                String::from_utf8(tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect());
            match name {
                "llama-spm" => assert_eq!(spelt.unwrap().replace(' ', ""), text.replace(' ', "")),
                _ => assert_eq!(&spelt.unwrap(), text),
            }
        }
    }
}

#[test]
fn bos_is_added_once_and_only_where_the_model_wants_it() {
    let first_two = |name: &str, text: &str| {
        let mut metadata = Fixture::open(name).metadata();
        let bos = Fixture::open(name).tokenizer().encode("<|eot_id|>", false)[0];
        metadata.set("tokenizer.ggml.bos_token_id", bos);
        let tokens = Tokenizer::from_metadata(&metadata).unwrap().encode(text, true);
        [tokens[0] == bos, tokens[1] == bos]
    };
    assert_eq!(first_two("vocabulary-llama-bpe", "Hello"), [true, false]);
    assert_eq!(first_two("vocabulary-llama-bpe", "<|eot_id|>Hello"), [true, false]);
    assert_eq!(first_two("vocabulary-qwen2", "Hello world"), [false, false]);
}

#[test]
fn templates_render_as_in_transformers() {
    for name in ["granite", "smollm2", "qwen3", "qwen35"] {
        let (fixture, chat) = (Fixture::open(&format!("template-{name}")), chat(name));
        let date: jiff::civil::Date = fixture.get::<String>("date").parse().unwrap();
        let now = date.to_zoned_datetime(jiff::tz::TimeZone::UTC).unwrap();
        for (case, expected) in fixture.get::<Vec<Value>>("cases").iter().zip(fixture.get::<Vec<String>>("expected")) {
            let rendered = chat.prompt(&conversation(case), &now).unwrap().rendered;
            assert_eq!(rendered.text, expected, "{name}");
            assert_eq!(rendered.tokens(usize::MAX), chat.tokenizer().encode(&expected, true), "{name}");
        }
    }
}

#[test]
fn jinja_and_python_mean_what_they_do_in_transformers() {
    let fixture = Fixture::open("snippets");
    let conversation = Conversation { variables: fixture.get("variables"), ..Default::default() };
    let (tokenizer, now) = (tokenizer_with(&[]), jiff::ZonedDateTime::now());
    let mut wrong = Vec::new();
    for (source, expected) in fixture.get::<Map<_, _>>("rendered") {
        let prompt = Chat::with_template(tokenizer.clone(), Some(&source)).prompt(&conversation, &now);
        let text = prompt.map_or_else(|error| error.to_string(), |prompt| prompt.rendered.text);
        if text != expected {
            wrong.push(format!("{source}\n  gives {}\n  not   {expected}", json!(text)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_template_shows_tools_calls_and_results() {
    for name in ["granite", "smollm2", "qwen3", "qwen35"] {
        let text = chat(name).prompt(&round_trip(), &jiff::ZonedDateTime::now()).unwrap().rendered.text;
        assert!(text.contains("météo") && text.contains("sleet"), "{text}");
        assert_eq!(text.matches("[6, 18]").count(), 2, "{text}");
    }
}

#[test]
fn a_forced_call_is_opened_in_the_prompt_and_parsed_whole() {
    let forms = [
        ("granite", r#" {"city": "Oslo"}}]"#),
        ("smollm2", " {\"city\": \"Oslo\"}}\n</tool_call>"),
        ("qwen3", " {\"city\": \"Oslo\"}}\n</tool_call>"),
        ("qwen35", "<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
    ];
    for (name, rest) in forms {
        let conversation = Conversation { tool_choice: ToolChoice::Required, ..round_trip() };
        let chat = chat(name);
        let prompt = chat.prompt(&conversation, &jiff::ZonedDateTime::now()).unwrap();
        assert_eq!(prompt.rendered.text.matches("<think>").count(), prompt.rendered.text.matches("</think>").count());
        let call = ParsedCall { name: "weather".into(), arguments: r#"{"city":"Oslo"}"#.into() };
        let parts = parse(prompt.parser, &chat.tokenizer().encode(rest, false));
        assert_eq!(parts, Parts { calls: vec![call], ..Default::default() }, "{name}");
    }
}

#[test]
fn formatted_content_holds_no_call_and_no_unwanted_reasoning() {
    let chat = chat("qwen3");
    for thinks in [false, true] {
        let variables = Map::from_iter([("enable_thinking".into(), thinks.into())]);
        let conversation = Conversation { format: Some(json!({"type": "array"})), variables, ..round_trip() };
        let parser = chat.prompt(&conversation, &jiff::ZonedDateTime::now()).unwrap().parser;
        let content = r#"["see <tool_call><function=weather></function> ok"]"#;
        assert_eq!(
            parse(parser, &spell(chat.tokenizer(), content)),
            Parts { content: content.into(), ..Default::default() }
        );

        let toolless = Conversation { tools: Vec::new(), ..conversation };
        let mut guide = chat.prompt(&toolless, &jiff::ZonedDateTime::now()).unwrap().guide.unwrap();
        assert_eq!(guide.accept(chat.tokenizer().encode("<think>", false)[0]).unwrap(), thinks);
    }
}

#[test]
fn only_a_template_that_drops_its_think_tag_needs_an_early_checkpoint() {
    let tail = |name| chat(name).prompt(&round_trip(), &jiff::ZonedDateTime::now()).unwrap().rewritten_tail;
    assert_eq!([tail("smollm2"), tail("qwen3")], [0, 0]);
    assert_eq!(tail("qwen35"), chat("qwen35").tokenizer().encode("<think>\n", false).len());
}

#[test]
fn a_template_that_raises_gives_its_own_message() {
    let mut conversation = round_trip();
    conversation.messages.push(Message::new(Role::System, "late"));
    let error = chat("qwen35").prompt(&conversation, &jiff::ZonedDateTime::now()).err().unwrap();
    assert!(error.to_string().ends_with("System message must be at the beginning."), "{error}");
}

#[test]
fn thinking_is_off_even_where_the_template_always_opens_it() {
    let chat = Chat::with_template(chat("qwen3").tokenizer().clone(), Some("{{ messages[0].content }}<think>"));
    let reply = |enabled: bool| {
        let variables = Map::from_iter([("enable_thinking".into(), enabled.into())]);
        let conversation =
            Conversation { messages: vec![Message::new(Role::User, "Hi")], variables, ..Default::default() };
        let prompt = chat.prompt(&conversation, &jiff::ZonedDateTime::now()).unwrap();
        (prompt.rendered.text, parse(prompt.parser, &spell(chat.tokenizer(), "Yes")).content)
    };
    assert_eq!(reply(true), ("Hi<think>".into(), "".into()));
    assert_eq!(reply(false), ("Hi<think>\n</think>\n\n".into(), "Yes".into()));
}
