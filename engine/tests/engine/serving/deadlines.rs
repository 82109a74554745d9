//! Clients that stall are cut off, and slow ones are not.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;

use super::rig::{Server, TEXT};

pub const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// The head of a request to `/tokenize`.
pub fn upload_of(bytes: usize) -> String {
    format!("POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {bytes}\r\n\r\n")
}

pub fn connect(server: &Server, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket.write_all(text.as_bytes()).unwrap();
    socket
}

/// Reads one whole reply that has a length.
pub fn status(socket: &TcpStream) -> u16 {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
    assert_eq!(std::io::copy(&mut reader.take(length), &mut std::io::sink()).unwrap(), length);
    head[0].split(' ').nth(1).unwrap().parse().unwrap()
}

/// All that comes before the server hangs up.
#[track_caller]
fn rest(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let outcome = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(_) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn every_wait_for_a_client_has_an_end() {
    let server = Server::start(&["--client-timeout=1", "--max-context=32768", "--batch=2"]);
    let endless = json!({"prompt": [1], "ignore_eos": true, "logprobs": 20, "stream": true});
    let unread_stream = server.open(TEXT, &endless);
    let unread_rows = server.open("/logprobs", &json!({"prompt": vec![1; 400], "positions": Vec::from_iter(0..400)}));
    let [silent, half_a_head, idle, stalled] =
        ["", &HEALTH[..20], HEALTH, &upload_of(9)].map(|text| connect(&server, text));
    scope(|scope| {
        for start in ["GET /health HTTP/1.1\r\nName: ".into(), upload_of(100_000)] {
            let mut socket = connect(&server, &start);
            let mut drip = move |_| {
                sleep(Duration::from_millis(200));
                socket.write_all(b"a").is_err()
            };
            scope.spawn(move || assert!((0..600).any(&mut drip), "a trickle went on for ever"));
        }
    });
    assert_eq!([rest(silent), rest(half_a_head)], ["", ""]);
    assert!(rest(idle).starts_with("HTTP/1.1 200") && rest(stalled).starts_with("HTTP/1.1 408"));
    server.wait_for("requests_cancelled_total", 1.0);
    server.wait_for("requests_memory_bytes", 0.0);
    assert!(!rest(unread_stream).contains("[DONE]"));
    drop(unread_rows);
}

#[test]
fn a_slow_upload_a_pause_between_requests_and_a_long_wait_for_the_engine_are_no_stalls() {
    let server = Server::start(&["--client-timeout=2", "--max-context=32768"]);
    let blocker = server.open(TEXT, &json!({"prompt": [1], "ignore_eos": true}));
    server.wait_for("requests_running", 1.0);
    let queued = server.open(TEXT, &json!({"prompt": [1], "max_tokens": 1}));

    let body = format!("{:30000}", json!({"content": "Hi"}).to_string());
    let mut socket = connect(&server, &upload_of(body.len()));
    for part in body.as_bytes().chunks(1000) {
        socket.write_all(part).unwrap();
        sleep(Duration::from_millis(200));
    }
    assert_eq!(status(&socket), 200);
    sleep(Duration::from_secs(3));
    socket.write_all(HEALTH.as_bytes()).unwrap();
    assert_eq!(status(&socket), 200);

    assert_eq!(server.metric("requests_running"), 1.0);
    drop(blocker);
    assert_eq!(status(&queued), 200);
}
