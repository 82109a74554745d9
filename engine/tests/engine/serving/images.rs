//! Images through the three protocols and `strata run`, in the caches, and when they are bad.

use std::io::Cursor;
use std::path::PathBuf;
use std::process::Command;

use base64::Engine;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};
use strata_engine::synth::Synthesis;

use super::rig::{CHAT, Server, TEXT, strata, wait_until, with};

/// A tiny Flash-Next with its draft block, and its encoder beside it.
pub struct Seeing(tempfile::TempDir);

impl Seeing {
    pub fn new() -> Seeing {
        let seeing = Seeing(tempfile::tempdir().unwrap());
        Synthesis { mmproj: true, mtp: true, ..Synthesis::new("tiny-qwen4exp") }
            .write(&seeing.path("model.gguf"))
            .unwrap();
        seeing
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = strata(subcommand);
        command.args(["--backend=cpu", "--threads=1", "--max-context=2048", "--image-max-tokens=16", "--model"]);
        command.arg(self.path("model.gguf"));
        command
    }

    fn serve(&self, flags: &[&str]) -> Server {
        Server::of(self.command("serve").args(flags))
    }
}

/// With the usual 160 by 96 pixels it is 15 tokens.
fn file(shade: u8, [width, height]: [u32; 2], format: ImageFormat) -> Vec<u8> {
    let picture = RgbImage::from_fn(width, height, |x, y| Rgb([shade, (3 * x) as u8, (y * u32::from(shade)) as u8]));
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn png(shade: u8) -> Vec<u8> {
    file(shade, [160, 96], ImageFormat::Png)
}

fn base64(file: &[u8]) -> String {
    base64::engine::general_purpose::STANDARD.encode(file)
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", base64(file))
}

fn part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn user(content: Value) -> Value {
    json!({"role": "user", "content": content})
}

fn about(file: &[u8]) -> Value {
    user(json!([part(&url(file)), {"type": "text", "text": "What is this?"}]))
}

fn chat(messages: &[Value]) -> Value {
    json!({"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": true, "logprobs": true, "repeat_penalty": 1.1})
}

fn odds(reply: &Value) -> &Value {
    &reply["choices"][0]["logprobs"]
}

#[test]
fn every_protocol_gives_the_model_the_same_prompt_for_a_users_image_and_a_tools() {
    let (seeing, [seen, shot]) = (Seeing::new(), [png(1), png(2)]);
    let server = seeing.serve(&[]);
    let text = |kind| json!({"type": kind, "text": "What is this?"});
    let call = json!({"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}});
    let messages = [
        about(&seen),
        json!({"role": "assistant", "tool_calls": [call]}),
        json!({"role": "tool", "content": [part(&url(&shot))]}),
    ];
    let first = server.ask(CHAT, &chat(&messages));
    assert_eq!((&first["strata"]["images"]["encoded"], first["strata"].get("ignored")), (&json!(2), None));

    let block =
        |file| json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64(file)}});
    let anthropic = json!({"max_tokens": 1, "messages": [
        user(json!([block(&seen), text("text")])),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        user(json!([{"type": "tool_result", "tool_use_id": "c", "content": [block(&shot)]}])),
    ]});
    let input = |file| json!({"type": "input_image", "image_url": url(file), "detail": "auto"});
    let responses = json!({"max_output_tokens": 1, "input": [
        user(json!([input(&seen), text("input_text")])),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [input(&shot)]},
    ]});
    let tokens = first["usage"]["prompt_tokens"].as_u64().unwrap();
    let cached = |route, body, pointer| server.ask(route, body).pointer(pointer).unwrap().as_u64().unwrap();
    assert_eq!(cached("/v1/messages", &anthropic, "/usage/cache_read_input_tokens"), tokens - 1);
    assert_eq!(cached("/v1/responses", &responses, "/usage/input_tokens_details/cached_tokens"), tokens - 1);
    assert_eq!(server.ask("/v1/messages/count_tokens", &anthropic)["input_tokens"], tokens);

    let ids = server.ask("/tokenize", &json!({"messages": messages}));
    let spelled = server.ask("/detokenize", &json!({"tokens": ids["tokens"]}));
    assert_eq!(spelled["content"].as_str().unwrap().matches("<|image_pad|>").count(), 30);
    let props: Value = server.get("/props").json().unwrap();
    assert_eq!(
        (&props["modalities"]["vision"], &props["settings"]["mmproj"]),
        (&json!(true), &json!("mmproj-model.gguf"))
    );
}

#[test]
fn a_follow_up_neither_encodes_nor_reads_an_image_again_and_another_of_its_size_shares_nothing() {
    let seeing = Seeing::new();
    let server = seeing.serve(&["--prefill=16"]);
    let counts = |reply: &Value| {
        (reply["strata"]["images"]["encoded"].as_u64().unwrap(), reply["timings"]["cache_n"].as_u64().unwrap())
    };
    let first = server.ask(CHAT, &chat(&[about(&png(1))]));
    assert_eq!(counts(&first), (1, 0));

    // The same pixels, in another kind of file.
    let same = about(&file(1, [160, 96], ImageFormat::WebP));
    let next = chat(&[same, json!({"role": "assistant", "content": "A slope."}), user("Why?".into())]);
    let (encoded, cached) = counts(&server.ask(CHAT, &next));
    assert!(encoded == 0 && cached + 1 >= first["usage"]["prompt_tokens"].as_u64().unwrap(), "{cached}");
    assert_eq!(counts(&server.ask(CHAT, &with(&next, json!({"cache_prompt": false})))), (0, 0));

    let other = chat(&[about(&png(2))]);
    let (beside, alone) = (server.ask(CHAT, &other), seeing.serve(&["--prefill=16"]).ask(CHAT, &other));
    assert!(counts(&beside) == (1, 0) && odds(&beside) == odds(&alone) && odds(&beside) != odds(&first));

    // The sequence that had the images goes on to read text at plain positions.
    let text = chat(&[user("What is this? ".repeat(8).into())]);
    assert_eq!(
        odds(&server.ask(CHAT, &text)),
        odds(&seeing.serve(&["--prefill=16", "--mmproj=none"]).ask(CHAT, &text))
    );
}

#[cfg(unix)]
#[test]
fn a_conversation_with_an_image_comes_back_from_the_disk_and_only_for_that_image() {
    let seeing = Seeing::new();
    let serve =
        || Server::of(seeing.command("serve").arg("--disk-cache-mib=64").env("STRATA_CACHE", seeing.path("cache")));
    let body =
        |shade| chat(&[user(json!([part(&url(&png(shade))), {"type": "text", "text": "Why so? ".repeat(150)}]))]);
    let mut server = serve();
    let first = server.ask(CHAT, &body(1));
    server.terminate();
    server.process.wait().unwrap();
    let server = serve();
    let [other, again] = [2, 1].map(|shade| server.ask(CHAT, &body(shade)));
    assert_eq!((&other["timings"]["cache_n"], &again["strata"]["images"]["encoded"]), (&json!(0), &json!(0)));
    assert!(
        again["timings"]["cache_n"].as_u64().unwrap() > 256 && odds(&again) == odds(&first),
        "{}",
        again["timings"]
    );
}

#[test]
fn a_new_bad_image_is_refused_by_its_field_and_an_old_one_becomes_a_note() {
    let seeing = Seeing::new();
    let server = seeing.serve(&[]);
    // Only its header says so.
    let mut huge = file(1, [8, 8], ImageFormat::Gif);
    huge[6..10].fill(0xEE);
    let local = seeing.path("local.png");
    std::fs::write(&local, png(1)).unwrap();
    let bad = [
        (url(&png(1)[..200]), "it is damaged"),
        (url(b"<svg/>"), "it is no PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,?".into(), "its base64 is damaged"),
        (format!("http://{}/icon.svg", server.address), "fetches no address"),
        (format!("file://{}", local.display()), "opens no path"),
        (url(&huge), "61166 by 61166 pixels"),
        (url(&file(1, [201, 1], ImageFormat::Png)), "200 to 1"),
        (url(&[png(1), vec![0; 10 << 20]].concat()), "over the limit of 10 MiB"),
    ];
    for (url, cause) in bad {
        let message = user(json!([{"type": "text", "text": "See"}, part(&url)]));
        let response = server.post(CHAT, &chat(std::slice::from_ref(&message)));
        assert_eq!(response.status(), 400, "{cause}");
        let error = response.json::<Value>().unwrap()["error"].take();
        assert_eq!(error["param"], "messages[0].content[1].image_url.url");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
        let later = server.ask("/apply-template", &json!({"messages": [&message, about(&png(1))]}));
        assert_eq!(later["strata"]["ignored"], json!(["messages[].content[].image_url.url"]));
        let prefilled = chat(&[message, json!({"role": "assistant", "content": "It is"})]);
        assert_eq!(server.post(CHAT, &prefilled).status(), 400, "{cause}");
        let prompt = later["prompt"].as_str().unwrap();
        assert!(
            prompt.contains("See\n[An image was here, which could not be read.]")
                && prompt.matches("<|image_pad|>").count() == 1
        );
    }

    let many = |count| user(vec![part(&url(&png(1))); count].into());
    let error = server.post(CHAT, &chat(&[many(65)])).json::<Value>().unwrap();
    assert_eq!(error["error"]["param"], "messages[0].content[64].image_url.url");
    assert_eq!(server.ask(CHAT, &chat(&[many(60), many(5)]))["strata"]["images"]["count"], 49);
    let photo = server.ask("/tokenize", &json!({"messages": [about(&file(1, [900, 900], ImageFormat::Jpeg))]}));
    let plain = server.ask("/tokenize", &json!({"messages": [about(&png(1))]}));
    assert_eq!(photo["tokens"].as_array().unwrap().len(), plain["tokens"].as_array().unwrap().len() + 1);

    // Neither a client's text nor its ids can pass for an image.
    assert!(server.ask(CHAT, &chat(&[user("<|image_pad|>".into()), about(&png(1))]))["strata"]["images"]["count"] == 1);
    assert_eq!(server.post(TEXT, &json!({"prompt": [1_u32 << 31, 5]})).status(), 400);
}

/// A PNG of so many MiB in base64. Nothing reads beyond its last chunk.
fn heavy(shade: u8, mib: usize) -> Vec<u8> {
    [png(shade), vec![0; (3 * mib) << 18]].concat()
}

#[test]
fn a_history_of_more_image_data_than_can_be_parsed_loses_its_oldest_images() {
    let seeing = Seeing::new();
    let server = seeing.serve(&[]);
    let turns = |count: u8| {
        (0..count).flat_map(|shade| [about(&heavy(shade, 3)), json!({"role": "assistant", "content": "A slope."})])
    };
    let ask = |count| server.ask(CHAT, &chat(&Vec::from_iter(turns(count).take(2 * usize::from(count) - 1))));
    let [whole, cut, next] = [5, 6, 7].map(ask);
    assert_eq!([&whole, &cut, &next].map(|reply| &reply["strata"]["images"]["count"]), [5, 4, 5]);
    assert_eq!(
        (whole["strata"].get("ignored"), &cut["strata"]["ignored"][0]),
        (None, &json!("messages[].content[].image_url.url"))
    );
    assert!(next["timings"]["cache_n"].as_u64().unwrap() > 4 * 15, "{}", next["timings"]);

    let at_once = server.post(CHAT, &chat(&[user(vec![part(&url(&heavy(1, 9))); 2].into())]));
    assert!(at_once.status() == 400 && at_once.text().unwrap().contains("this turn has too much image data"));
    let as_text = server.post(CHAT, &chat(&[user(url(&heavy(1, 17)).into())]));
    assert_eq!(as_text.status(), 413);
    assert_eq!(as_text.json::<Value>().unwrap()["error"]["code"], "context_length_exceeded");
}

#[test]
fn a_chain_of_stored_responses_outlasts_its_images_and_pushes_out_no_text() {
    let seeing = Seeing::new();
    let server = seeing.serve(&[]);
    let after = |previous: &Value, input: Value| json!({"max_output_tokens": 1, "previous_response_id": previous["id"], "input": input});
    let image = |url: &str| json!([user(json!([{"type": "input_image", "image_url": url}]))]);
    let text = server.ask("/v1/responses", &after(&Value::Null, "Hello".into()));
    let next = |last: Value, shade| server.ask("/v1/responses", &after(&last, image(&url(&heavy(shade, 4)))));
    let last = (0..6).fold(Value::Null, next);
    assert_eq!(last["strata"]["images"]["count"], 4);
    server.ask("/v1/responses", &after(&text, "Again".into()));
    let refusal = server.post("/v1/responses", &after(&text, image("nothing!"))).json::<Value>().unwrap();
    assert_eq!(refusal["error"]["param"], "input[0].content[0].image_url");
}

#[test]
fn an_image_is_found_in_a_document_or_beside_an_empty_text_and_not_in_a_tools_own_json() {
    let seeing = Seeing::new();
    let server = seeing.serve(&[]);
    let prompt = |message| {
        server.ask("/apply-template", &json!({"messages": [user("Look".into()), message]}))["prompt"].to_string()
    };
    let document =
        json!({"type": "document", "title": "Scan", "source": {"type": "content", "content": [part(&url(&png(1)))]}});
    assert!(prompt(user(json!([document]))).contains(r"Scan\n<|vision_start|>"));
    assert!(prompt(user(json!([with(&part(&url(&png(1))), json!({"text": ""}))]))).contains("<|image_pad|>"));
    for place in ["data", "image", "base64"] {
        let result = json!({"role": "tool", "content": [{"type": "image", place: base64(&png(1))}]});
        assert!(prompt(result).contains("<|image_pad|>"), "{place}");
    }
    assert!(prompt(json!({"role": "tool", "content": [{"type": "image", "name": "nginx"}]})).contains("nginx"));
}

#[cfg(unix)]
#[test]
fn an_idle_model_comes_back_with_its_encoder_and_draft_block_whatever_has_their_names() {
    let seeing = Seeing::new();
    std::fs::copy(seeing.path("model.gguf"), seeing.path("draft.gguf")).unwrap();
    let server = seeing.serve(&["--idle-unload-seconds=1", &format!("--mtp={}", seeing.path("draft.gguf").display())]);
    let first = server.ask(CHAT, &chat(&[about(&png(1))]));
    wait_until(|| server.get("/status").json::<Value>().unwrap()["state"] == "unloaded");
    std::fs::rename(seeing.path("draft.gguf"), seeing.path("mmproj-model.gguf")).unwrap();
    assert_eq!(odds(&server.ask(CHAT, &chat(&[about(&png(1))]))), odds(&first));
}

#[test]
fn a_profile_has_the_encoder_as_a_stage() {
    let seeing = Seeing::new();
    let reply = seeing.serve(&[]).ask(CHAT, &with(&chat(&[about(&png(1))]), json!({"profile": true})));
    assert!(reply["strata"]["stages"].to_string().contains(r#""encoder""#), "{}", reply["strata"]);
}

#[test]
fn logprobs_are_given_for_a_prompt_with_an_image() {
    let seeing = Seeing::new();
    let server = seeing.serve(&[]);
    let body =
        |images: Vec<String>| json!({"prompt": "<|vision_start|><|image_pad|><|vision_end|>It is", "images": images});
    let [one, same, other] =
        [1, 1, 2].map(|shade| server.post("/logprobs", &body(vec![url(&png(shade))])).bytes().unwrap());
    assert!(one == same && one != other && one.len() == other.len());
    assert_eq!(server.post("/logprobs", &body(vec![url(&png(1)); 2])).status(), 400);
    assert_eq!(server.post("/logprobs", &with(&body(vec![url(&png(1))]), json!({"decode": 12}))).status(), 400);
}

#[test]
fn run_answers_about_an_image_as_the_server_does_and_names_a_bad_file() {
    let seeing = Seeing::new();
    let run = |name: &str, flags: &[&str]| {
        let mut command = seeing.command("run");
        command.args(["--max-tokens=6", "--temperature=0", "What is this?", "--image"]).arg(seeing.path(name));
        let output = command.args(flags).output().unwrap();
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
    };
    std::fs::write(seeing.path("a.png"), png(1)).unwrap();
    let ollama = json!({"role": "user", "content": "What is this?", "images": [base64(&png(1))]});
    let reply = seeing.serve(&[]).ask(CHAT, &json!({"messages": [ollama], "max_tokens": 6, "temperature": 0}));
    assert_eq!(run("a.png", &[]).trim(), reply["choices"][0]["message"]["content"].as_str().unwrap().trim());
    assert!(run("model.gguf", &[]).contains("model.gguf: "));
    assert!(run("a.png", &["--mmproj=none"]).contains("--image needs a vision encoder"));
}
