use serde_json::json;

use super::*;

const PRIVATE: &[(&str, &str)] = &[
    ("loading /home/alice/models/q8.gguf now", "loading <path>/q8.gguf now"),
    ("cd /home/alice", "cd <path>"),
    ("/home/dave smith/a/b.gguf", "<path>/b.gguf"),
    ("HOME=/var/home/alice", "HOME=<path>"),
    ("--model=/Users/Ana María/m/q8.gguf", "--model=<path>/q8.gguf"),
    (r"C:\Users\John Smith\My Models\q8.gguf loaded", "<path>/q8.gguf loaded"),
    (r"C:\\Users\\john\\q8.gguf", "<path>/q8.gguf"),
    (r"c:\users\john", "<path>"),
    ("C:/Users/john/q8.gguf", "<path>/q8.gguf"),
    ("/mnt/c/Users/john/q8.gguf", "<path>/q8.gguf"),
    ("/run/media/alice/disk/q8.gguf", "<path>/q8.gguf"),
    ("/root/models/q8.gguf", "<path>/q8.gguf"),
    ("--model /dev/shm/alice/q8.gguf", "--model <path>/q8.gguf"),
    ("../../home/alice/strata", "..<path>/strata"),
    ("file:///home/alice/q8.gguf", "file:<path>/q8.gguf"),
    (r"D:\Alice Smith\models\q8.gguf", "<path>/q8.gguf"),
    (r"\\nas\alice\q8.gguf", "<path>/q8.gguf"),
    ("PATH=/usr/bin:/srv/alice/bin", "PATH=/usr/bin:<path>/bin"),
    ("mail alice.b+x@example.co.uk.", "mail <email>."),
    ("alice@tower:~$ ls", "<user>:~$ ls"),
    ("ssh alice@10.0.0.7", "ssh <user>@<address>"),
    ("USER=alice HOSTNAME=tower", "USER=<user> HOSTNAME=<host>"),
    ("Linux tower 6.8.0-147-generic #1 SMP", "Linux <host> 6.8.0-147-generic #1 SMP"),
    ("http://tower:8080/v1/models", "http://<host>:8080/v1/models"),
    ("on tower.local today", "on <host> today"),
    ("https://bob:pw@example.com/a", "https://<key>@example.com/a"),
    ("from 192.168.1.20:5000 and 10.3.0.1.", "from <address>:5000 and <address>."),
    ("server 8.8.8.8", "server <address>"),
    ("[2001:db8::7]:80 fe80::1c2:3%eth0", "[<address>]:80 <address>%eth0"),
    ("ether 3c:7c:3f:1e:aa:01 up", "ether <address> up"),
    ("serve --api-key hunter2 --port 1", "serve --api-key <key> --port 1"),
    ("--api-key='two words'", "--api-key='<key>'"),
    ("['--api-key', 'abc']", "['--api-key', '<key>']"),
    (r#"{"api_key": "abc"}"#, r#"{"api_key": "<key>"}"#),
    ("HF_TOKEN=abc OPENAI_API_KEY=def", "HF_TOKEN=<key> OPENAI_API_KEY=<key>"),
    ("API key: abc, token=0a1b2c3d4e5f6a7b8c9d0e", "API key: <key>, token=<key>"),
    ("--host tower --host 0.0.0.0 --host localhost", "--host <host> --host 0.0.0.0 --host localhost"),
    ("Authorization: Bearer abc.def-123", "Authorization: Bearer <key>"),
    (concat!("using hf", "_abcdefghijklmnopqrstuvwx"), "using <key>"),
    ("card GPU-8a1b2c3d-1111-2222-3333-444455556666", "card <serial>"),
    ("Serial Number : 1324021012345", "Serial Number : <serial>"),
];

const PUBLIC: &[&str] = &[
    "gcc 10.3.0, Linux 6.8.0-147-generic, driver 32.0.101.6078, driver 31.0.21.5",
    "cuBLAS 12.4.5.8, libcublas.so.12.4.5.8, v1.2.3.4, Linux 5.15.167.4-microsoft-standard-WSL2",
    "listening on http://127.0.0.1:8080, 0.0.0.0, [::1]:80 and http://localhost:1",
    "POST /v1/chat/completions 200, GET /health, 12 tok/s, IQ3_S/IQ4_NL, 1/2/3",
    "https://huggingface.co/ibm-granite/granite-3.1-1b-a400m-instruct https://example.com/home/page",
    "#!/usr/bin/env bash ./main ~/models/q8.gguf /dev/nvme0n1 bench/results/x",
    "BOS token = 1, eos_token: 2, tail_role_token=-1, max_tokens=24, first_token_kl: 0.1",
    "12:34:56.789 0000:01:00.0 strata::server::add face::add 2026-10-19T10:11:12Z",
    "--api-key $KEY, api_key: null, serde@1.0.2, model@main",
];

#[test]
fn private_text_is_replaced_and_found() {
    for (text, expected) in PRIVATE {
        assert_eq!(Scrubber::default().text(text), *expected);
        assert!(!leaks(text).is_empty(), "{text}");
        assert_eq!(leaks(expected), [], "{expected}");
    }
}

#[test]
fn public_text_stays() {
    for text in PUBLIC {
        assert_eq!(Scrubber::default().text(text), *text);
    }
}

#[test]
fn scrubbed_text_has_no_leaks_however_it_was_joined() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces: Vec<&str> = PRIVATE.iter().map(|(text, _)| *text).chain(PUBLIC.iter().copied()).collect();
    for _ in 0..300 {
        let mut text = String::new();
        for _ in 0..3 {
            text += pieces[random.usize(..pieces.len())];
            text += [" ", "\n", ", ", "\" \""][random.usize(..4)];
        }
        let scrubbed = Scrubber::default().text(&text);
        assert_eq!(leaks(&scrubbed), [], "{text:?} became {scrubbed:?}");
        assert!(!scrubbed.contains("alice"), "{text:?} became {scrubbed:?}");
    }
}

#[test]
fn names_go_but_flags_and_keys_that_hold_them_stay() {
    let scrubber = Scrubber::default().with_name("max", "<user>").with_host("tower.example.org").with_secret("s3cr3t!");
    let text = scrubber.text("Max on TOWER ran --max-context 9 with s3cr3t!, max_tokens 2");
    assert_eq!(text, "<user> on <host> ran --max-context 9 with <key>, max_tokens 2");
    let mut value = json!({"max": "max", "kind": "max"});
    scrubber.json(&mut value);
    assert_eq!(value, json!({"max": "<user>", "kind": "max"}));
    assert_eq!(Scrubber::default().with_name("ubuntu", "<user>").text("Ubuntu 24.04"), "Ubuntu 24.04");
}

#[test]
fn json_values_are_private_by_their_place() {
    let mut value = json!({"argv": ["--api-key", "abc", "--port", "1"], "env": {"HF_TOKEN": "x"}, "api_key": null});
    assert_eq!(leaks_in_json(value.clone()), [Private::Key, Private::Key]);
    Scrubber::default().json(&mut value);
    let expected =
        json!({"argv": ["--api-key", "<key>", "--port", "1"], "env": {"HF_TOKEN": "<key>"}, "api_key": null});
    assert_eq!(value, expected);
    assert_eq!(leaks_in_json(value), []);
    assert_eq!(leaks_in_json(json!({"gpu_driver": "31.0.21.5", "peer": "31.0.21.5"})), [Private::Address]);
}
