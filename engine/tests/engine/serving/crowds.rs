//! Many stalled or heavy requests neither shut others out nor take more than the stated memory.
#![cfg(target_os = "linux")]

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::thread::scope;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Map, Value, json};
use strata_engine::synth::Synthesis;

use super::deadlines::{HEALTH, connect, status, upload_of};
use super::rig::{CHAT, Server, question, strata, with};

const STATED_MIB: usize = 512;

/// A figure of the process's memory: `VmRSS` is the present one, and `VmHWM` its peak.
fn mib(server: &Server, figure: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = text.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

#[track_caller]
fn within_the_bound(server: &Server, load: impl FnOnce()) {
    server.ask(CHAT, &question("Hi"));
    let before = mib(server, "VmRSS");
    load();
    let taken = mib(server, "VmHWM") - before;
    assert!(taken <= STATED_MIB, "requests took {taken} MiB");
}

/// Sets this process's limit on open files, which `choose` picks given the hard limit.
fn limit_files(choose: fn(libc::rlim_t) -> libc::rlim_t) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only use `limit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        let files = choose(limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: files, rlim_max: files });
    }
}

#[test]
fn two_thousand_idle_or_stalled_connections_leave_health_up() {
    limit_files(|most| most);
    let mut command = strata("serve");
    let lower_limit = || {
        limit_files(|_| 1024);
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    let server = Server::of(unsafe { command.pre_exec(lower_limit) });
    let stalled_upload = upload_of(16 << 20) + &" ".repeat(30_000);
    let kinds = ["", &HEALTH[..20], HEALTH, &stalled_upload];
    within_the_bound(&server, || {
        let mut crowd = Vec::new();
        for _ in 0..4 {
            crowd.extend(kinds.iter().cycle().take(500).map(|text| connect(&server, text)));
            let health = connect(&server, HEALTH);
            health.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            assert_eq!(status(&health), 200);
        }
        assert_eq!(status(&server.open(CHAT, &question("Hi"))), 200);
    });
}

#[test]
fn stalled_uploads_give_way_to_a_whole_one() {
    // No deadline helps here.
    let server = Server::start(&["--client-timeout=600"]);
    let body = json!({"content": "Hi", "user": "a".repeat(4 << 20)});
    let padding = vec![b' '; 15 << 20];
    let stall = || {
        let mut socket = connect(&server, &upload_of(16 << 20));
        let _ = socket.write_all(&padding);
        socket
    };
    within_the_bound(&server, || {
        let _crowd: Vec<TcpStream> = scope(|scope| {
            let threads: Vec<_> = (0..40).map(|_| scope.spawn(stall)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        server.ask(CHAT, &question("Hi"));
        let _more = [stall(), stall()];
        server.ask("/tokenize", &body);
    });
}

#[test]
fn unread_replies_give_way_to_one_that_is_read() {
    let scratch = tempfile::tempdir().unwrap();
    let model = scratch.path().join("wide.gguf");
    Synthesis { vocabulary: Some(1 << 17), layers: Some(1), ..Synthesis::new("tiny-llama") }.write(&model).unwrap();
    let server = Server::of(strata("serve").args(["--backend=cpu", "--client-timeout=600", "--model"]).arg(model));
    // 150 MiB each.
    let request = json!({"prompt": vec![1; 300], "positions": Vec::from_iter(0..300)});
    within_the_bound(&server, || {
        let unread = [(); 3].map(|()| server.open("/logprobs", &request));
        unread.iter().for_each(|socket| assert_eq!(socket.peek(&mut [0]).unwrap(), 1));
        server.ask(CHAT, &question("Hi"));
        assert_eq!(status(&server.open("/logprobs", &request)), 200);
    });
}

#[test]
fn a_body_of_too_many_values_is_refused_before_it_is_parsed() {
    let server = Server::start(&[]);
    let objects = format!("[{}0]", r#"{"a":0},"#.repeat(1 << 20));
    let call = json!({"function": {"name": "f", "arguments": format!(r#"{{"a":{objects}}}"#)}});
    let in_a_string = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    within_the_bound(&server, || {
        for body in [format!(r#"{{"messages":{objects}}}"#), in_a_string.to_string()] {
            let response = server.request(Method::POST, CHAT).body(body).send().unwrap();
            assert_eq!(response.status(), 413);
            assert!(response.text().unwrap().contains("too many values"));
        }
    });
    assert_eq!(server.post("/logprobs", &json!({"prompt": vec![1; 1 << 18]})).status(), 400);
}

#[test]
fn a_small_schema_that_expands_beyond_the_bound_is_refused_before_it_is_compiled() {
    let server = Server::start(&[]);
    let request = |choices: usize| {
        let branch = |choice, value| json!({"properties": {format!("p{choice}"): {"const": value}}});
        let parts = (0..choices).map(|choice| json!({"anyOf": [branch(choice, 0), branch(choice, 1)]}));
        let schema = json!({"allOf": parts.collect::<Value>()});
        with(&question("Hi"), json!({"response_format": {"type": "json_object", "schema": schema}}))
    };
    server.ask(CHAT, &request(3));
    let error = &server.post(CHAT, &request(12)).json::<Value>().unwrap()["error"];
    assert_eq!(error["message"], "response_format cannot be enforced: its grammar may take over 256 MiB");
}

#[test]
fn a_long_whole_reply_with_alternatives_takes_little_more_than_its_text() {
    let server = Server::start(&["--backend=cpu", "--threads=1", "--max-context=4096"]);
    let request = with(&question("Hi"), json!({"logprobs": true, "top_logprobs": 20}));
    server.ask(CHAT, &request);
    let before = mib(&server, "VmRSS");
    let reply = server.ask(CHAT, &with(&request, json!({"max_tokens": 2000})));
    assert_eq!(reply["choices"][0]["logprobs"]["content"].as_array().unwrap().len(), 2000);
    // The text is under 4 MiB, and its parsed form over 40.
    assert!(mib(&server, "VmHWM") - before < 20);
}

#[test]
fn small_chats_overtake_heavy_preparation() {
    let server = Server::start(&[]);
    let tool = |number: usize| {
        let properties: Map<_, _> = (0..4).map(|key| (format!("p{number}_{key}"), json!({"type": "string"}))).collect();
        let function = json!({"name": format!("f{number}"), "strict": true, "parameters": {"properties": properties}});
        json!({"type": "function", "function": function})
    };
    let heavy = with(&question("Hi"), json!({"tools": (0..512).map(tool).collect::<Value>()}));
    let small = [question("Hi"), with(&question("Hi"), json!({"response_format": {"type": "json_object"}}))];
    server.ask(CHAT, &small[1]);
    within_the_bound(&server, || {
        let heavy = [(); 8].map(|()| server.open("/tokenize", &heavy));
        let is_answered = |socket: &&TcpStream| {
            socket.set_nonblocking(true).unwrap();
            socket.peek(&mut [0]).map_err(|error| error.kind()) != Err(ErrorKind::WouldBlock)
        };
        while !heavy.iter().any(|socket| is_answered(&socket)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        small.iter().for_each(|request| drop(server.ask("/tokenize", request)));
        assert!(heavy.iter().filter(is_answered).count() <= 3);
    });
}
