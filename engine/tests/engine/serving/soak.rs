//! Many clients at once, some of them rude. The reference back end rounds alike in any batch, so each request has one
//! right answer.

use std::time::Duration;

use serde_json::{Value, json};
use sysinfo::{Pid, ProcessesToUpdate, System};

use super::rig::{Server, TEXT, chunks, joined, with};

const CLIENTS: usize = 16;

struct Soak {
    server: Server,
    /// Requests that branch from a common start, and their answers.
    cases: Vec<(Value, Value)>,
}

impl Soak {
    fn new(case_count: usize) -> Self {
        // So few pages that conversations keep evicting each other.
        let server = Server::start(&["--batch=4", "--cache-mib=0", "--prefill=32", "--queue=1000"]);
        let mut random = fastrand::Rng::with_seed(1);
        let trunk: Vec<u32> = (0..280).map(|_| random.u32(..256)).collect();
        let case = |seed| {
            let mut prompt = trunk[..[0, 20, 250, 280][seed % 4]].to_vec();
            prompt.extend((0..random.usize(1..20)).map(|_| random.u32(..256)));
            let request = json!({"prompt": prompt, "seed": seed, "max_tokens": random.usize(1..12)});
            let answer = server.ask(TEXT, &with(&request, json!({"cache_prompt": false})))["choices"][0]["text"].take();
            (request, answer)
        };
        Self { cases: (0..case_count).map(case).collect(), server }
    }

    fn request(&self, random: &mut fastrand::Rng) {
        let (server, (request, answer)) = (&self.server, &self.cases[random.usize(..self.cases.len())]);
        let streamed = with(request, json!({"stream": true}));
        match random.u8(..10) {
            0 => assert_eq!(server.post(TEXT, &with(request, json!({"top_p": 7}))).status(), 400),
            1 => {
                let _socket = server.open(TEXT, &with(request, json!({"max_tokens": 200, "stream": random.bool()})));
                std::thread::sleep(Duration::from_millis(random.u64(..50)));
            }
            2 => {
                let unread = server.post(TEXT, &streamed);
                std::thread::sleep(Duration::from_millis(100));
                assert_eq!(joined(&chunks(&unread.text().unwrap()), "/choices/0/text"), *answer);
            }
            3..6 => assert_eq!(joined(&server.stream(TEXT, request), "/choices/0/text"), *answer),
            _ => assert_eq!(server.ask(TEXT, request)["choices"][0]["text"], *answer),
        }
    }

    /// Returns the server's resident bytes afterwards.
    fn round(&self, seed: usize, requests_each: usize) -> u64 {
        std::thread::scope(|scope| {
            for client in 0..CLIENTS {
                let mut random = fastrand::Rng::with_seed((seed * CLIENTS + client) as u64);
                scope.spawn(move || (0..requests_each).for_each(|_| self.request(&mut random)));
            }
        });
        self.server.wait_for("requests_waiting", 0.0);
        self.server.wait_for("requests_running", 0.0);
        let (mut system, pid) = (System::new().unwrap(), Pid::from_u32(self.server.process.id()));
        system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid).unwrap().memory()
    }
}

#[test]
fn sixteen_clients_each_get_their_own_answers() {
    Soak::new(12).round(0, 8);
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_requests_leave_memory_flat() {
    let soak = Soak::new(100);
    let resident: Vec<u64> = (0..5).map(|round| soak.round(round, 125) >> 10).collect();
    println!("resident KiB after each 2,000 requests: {resident:?}");
    assert!(resident[4] < resident[0] + 4096);
}
