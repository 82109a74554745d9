use std::path::Path;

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
    ("--api-key one,two --port 1", "--api-key <key> --port 1"),
    ("--api-key <key>,two", "--api-key <key>"),
    ("--api-key $7up --hf-token *star --password %41b", "--api-key <key> --hf-token <key> --password <key>"),
    ("Authorization: Token abcdef", "Authorization: Token <key>"),
    ("STRATA_AUTH=abc", "STRATA_AUTH=<key>"),
    ("api_keys=['abc', 'def']", "api_keys=['<key>']"),
    ("/srv/alice/Tax Returns/q8.gguf", "<path>/q8.gguf"),
    ("engine 192.168.0.7, engine 8.8.8.8:80", "engine <address>, engine <address>:80"),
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
    "--api-key ${KEY} --password %PASS% --token $1 api_key: ****, api_key=%s, STRATA_AUTH=1 STRATA_EOS_TOKEN=x",
    "high_tokens=500, api_tokens: 12, password: *hidden*",
    "0.1.44.1 then project 1.0.44.1; **Engine:** `2.1.0.3`, Authorization: required",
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
    let scrubber = Scrubber::default().with_name("max", "<user>").with_host("tower.example.org");
    let scrubber = scrubber.with_values(collected("--api-key s3cr3t!", Path::new("/"))).unwrap();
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
    assert_eq!(
        leaks_in_json(value.clone()),
        [(".argv[1]".into(), Private::Key), (".env.HF_TOKEN".into(), Private::Key)]
    );
    Scrubber::default().json(&mut value);
    let expected =
        json!({"argv": ["--api-key", "<key>", "--port", "1"], "env": {"HF_TOKEN": "<key>"}, "api_key": null});
    assert_eq!(value, expected);
    assert_eq!(leaks_in_json(value), []);
    let versions = json!({"gpu_driver": "31.0.21.5", "engine": "1.2.3.4", "peer": "31.0.21.5"});
    assert_eq!(leaks_in_json(versions), [(".peer".into(), Private::Address)]);
    let lists = json!({"api_keys": ["a", "b"], "server.password": 123456, "/home/alice/x": {"api_key": "c"}});
    let places: Vec<String> = leaks_in_json(lists).into_iter().map(|(place, _)| place).collect();
    assert_eq!(places, [".api_keys[0]", ".api_keys[1]", ".server.password", "", ".<path>/x.api_key"]);
}

fn collected(line: &str, folder: &Path) -> Collector {
    let mut found = Collector::default();
    found.variable("GIVEN", "t0p-secret-value");
    found.work_in(folder);
    found.words(&shlex::split(line).unwrap());
    found
}

fn scrubber_of(line: &str, folder: &Path) -> Scrubber {
    Scrubber::default().with_values(collected(line, folder)).unwrap()
}

#[test]
fn a_secret_is_found_however_it_was_given() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("a.toml", "[auth]\ntokens = 3\napi_keys = [\n  'x',\n  't0p-secret-value',\n]"),
        ("a.yaml", "api-key:\n  - \"t0p-secret-value\"  # ours\n"),
        ("a.json", r#"{"keys": {"t0p-secret-value": "ann"}}"#),
        ("b.json", r#"{"args": ["--threads", 2, "--hf-token", "t0p-secret-value"]}"#),
        ("a.ini", "[server]\npassword = t0p-secret-value\n"),
        (".env", "export MY_PASS='t0p-secret-value'\n"),
        ("start", "#!/bin/sh\nexec server --port $1 \\\n  --api-key t0p-secret-value\n"),
        ("a.jsonc", "// ours\n{\"port\": 1, \"apiKey\": \"t0p-secret-value\",}\n"),
        ("block.yaml", "api_key: |\n  t0p-secret-value\n"),
        ("flow.yaml", "server: {port: 1, token: t0p-secret-value}\n"),
        ("nested.yaml", "auth:\n  tokens: [first, t0p-secret-value]\n"),
        ("owners.yaml", "api_keys:\n  ann: t0p-secret-value\n"),
        ("a.xml", "<server><apiKey>t0p-secret-value</apiKey></server>"),
        ("no-ending", "api_key = t0p-secret-value\n"),
        ("arguments", "--port\n1\n--api-key\nt0p-secret-value\n"),
        ("keys.txt", "first\nt0p-secret-value\n"),
    ];
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let lines = [
        "--api-key first t0p-secret-value --port 1",
        "--api-key=first,t0p-secret-value",
        "--arm 'k=A=1 B_AUTH=t0p-secret-value --spec 1'",
        "--arm 'k=--api-key #t0p-secret-value,t0p-secret-value'",
        "--command 'serve --api-key \"$GIVEN\"; echo'",
        "--command 'serve --api-key $(cat keys.txt)'",
        "--command 'K=t0p-secret-value; serve --api-key ${K}'",
        "--set api-key=first,t0p-secret-value",
        "-H 'X-Api-Key: t0p-secret-value'",
        "--header='Cookie: a=1; id=t0p-secret-value'",
        "--env 'MY_PASS=two t0p-secret-value'",
        "--env API_KEY_2=t0p-secret-value",
        "--url http://ann:t0p%2Dsecret-value@host/v1",
        "--url 'http://host/v1?a=1&code=t0p-secret-value'",
        r#"--extra '{"accessToken": "t0p-secret-value"}'"#,
        "--api-key-file keys.txt",
        "@arguments",
        "--webhook https://hooks.example/t0p-secret-value",
        "--env-file no-ending",
        "-u ann:t0p-secret-value",
        "--user=ann:t0p-secret-value",
        "MYSQL_PWD=t0p-secret-value serve",
        "SSHPASS=t0p-secret-value serve",
        "GITLABTOKEN=t0p-secret-value serve",
    ];
    let configs = files[..files.len() - 1].iter().map(|(name, _)| format!("--config ./{name}"));
    for line in lines.map(String::from).into_iter().chain(configs) {
        assert_eq!(scrubber_of(&line, folder.path()).text("saw t0p-secret-value."), "saw <key>.", "{line}");
    }
}

#[test]
fn a_secret_goes_in_every_spelling() {
    let scrubber = scrubber_of(r#"--api-key "a1'b2 \"c3\\d4/é&😀z" --url http://ann:sesame@host"#, Path::new("/"));
    let spellings = [
        r#"a1'\''b2 "c3\d4/é&😀z"#,
        r#"a1'b2 \"c3\\d4\/\u00e9\u0026\ud83d\ude00z"#,
        r#"a1\'b2\ \\\"c3\\\\d4/\xc3\xa9&\u{1f600}z"#,
        "a1%27b2+%22c3%5cd4%2F%C3%A9%2526%F0%9F%98%80z",
        r"A1&#39;B2 &quot;C3\D4/é&amp;😀Z",
        "YW5uOnNlc2FtZQ",
    ];
    for spelling in spellings {
        assert_eq!(scrubber.text(&format!("({spelling})")), "(<key>)", "{spelling}");
    }
    let long = "word ".repeat(58);
    assert_eq!(scrubber.text(&format!("{long}a1'b2 \"c")), format!("{long}<key>"));
}

#[test]
fn a_short_or_common_key_goes_only_where_it_is_one() {
    let line =
        "--api-key 1,model --hf-token completed --x-auth ab --secret swordfish --max-tokens 4096 --eos-token stop1234";
    let scrubber = scrubber_of(line, Path::new("/"));
    let mut record = json!({
        "outcome": "completed",
        "model": "1",
        "words": ["--x-auth", "ab", "--max-tokens", "4096", "k=--x-auth 'ab' --api-key 1 model --eos-token stop1234"],
        "error": "model 1 completed 4096, ab: swordfish, not swordfishes",
    });
    scrubber.json(&mut record);
    let expected = json!({
        "outcome": "completed",
        "model": "1",
        "words": ["--x-auth", "<key>", "--max-tokens", "4096", "k=--x-auth '<key>' --api-key <key> <key> --eos-token stop1234"],
        "error": "model 1 completed 4096, ab: <key>, not swordfishes",
    });
    assert_eq!(record, expected);
}

#[test]
fn a_table_of_keys_goes_whole_and_counts_of_tokens_stay() {
    let mut config =
        json!({"api_keys": {"ann": "ab1"}, "auth": {"tokens": ["cd2"], "tries": 3}, "high_tokens": "4096"});
    let mut found = collected("--token-budgets 1024,2048", Path::new("/"));
    found.config("", &config);
    let scrubber = Scrubber::default().with_values(found).unwrap();
    scrubber.json(&mut config);
    let expected =
        json!({"api_keys": {"ann": "<key>"}, "auth": {"tokens": ["<key>"], "tries": 3}, "high_tokens": "4096"});
    assert_eq!((config, scrubber.text("1024,2048")), (expected, "1024,2048".into()));
}

#[test]
fn the_settings_beside_a_key_in_a_file_stay() {
    let folder = tempfile::tempdir().unwrap();
    let yaml = "auth:\n  mode: strict\n  key: t0p-secret-value\nmodel: granite-3.1-1b\nquants:\n- IQ2_XXS-v2\n";
    std::fs::write(folder.path().join("a.yaml"), yaml).unwrap();
    let scrubber = scrubber_of("--config a.yaml -u 1000:1000 --rpc box.example:50052", folder.path());
    assert_eq!(scrubber.text(yaml), yaml.replace("t0p-secret-value", "<key>"));
    assert_eq!(scrubber.text("-u 1000:1000 --rpc box.example:50052 -t 2"), "-u 1000:1000 --rpc <host> -t 2");
}

#[test]
fn the_flags_beside_a_key_stay() {
    for words in ["k=--hf-token=t0p-secret-value --spec 4096", "MY_KEY=t0p-secret-value serve --port {port}"] {
        let scrubber = scrubber_of(&format!("--arm '{words}'"), Path::new("/"));
        assert_eq!(scrubber.text(words), words.replace("t0p-secret-value", "<key>"));
    }
}

#[test]
fn folders_go_in_any_path_and_the_names_of_files_stay() {
    let folder = tempfile::tempdir().unwrap();
    let client = folder.path().join("for acme (old)/bob");
    std::fs::create_dir_all(client.join("granite")).unwrap();
    std::fs::write(client.join("q8.gguf"), "").unwrap();
    let line = "-m 'for acme (old)/bob/q8.gguf' --model 'for acme (old)/bob/granite' --out runs --x org/repo \
        --lora 'not here/a.gguf' --log info";
    let scrubber = scrubber_of(line, folder.path());
    let texts = [
        ("-m 'for acme (old)/bob/q8.gguf' at 9 tok/s", "-m '<path>/q8.gguf' at 9 tok/s"),
        (&format!("open {}: no", client.join("q8.gguf").display()), "open <path>/q8.gguf: no"),
        (r"../for\ acme\ \(old\)/other/x.bin", "<path>/x.bin"),
        ("path=for%20acme%20%28old%29%2Fbob%2Fq8.gguf", "path=<path>/q8.gguf"),
        ("'for acme (old)'/bob/granite", "'<path>/granite"),
        (r"in bob\q8.gguf, for acme (old)/bob.", "in <path>/q8.gguf, <path>."),
        ("--out runs org/repo /v1/models bobs/x", "--out <path> org/repo /v1/models bobs/x"),
        ("3 runs in not here, --log info", "3 runs in <path>, --log info"),
    ];
    for (text, expected) in texts {
        assert_eq!(scrubber.text(text), expected);
    }
}
