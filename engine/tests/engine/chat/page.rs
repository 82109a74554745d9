//! The page at `/`.

use std::process::Command;

use reqwest::Method;

use super::scripted::Scripted;
use crate::serving::rig::{CHAT, Server, question};

#[test]
fn the_page_needs_no_key_but_all_that_it_shows_does() {
    let server = Server::start(&["--api-key=secret", "--allow-host=llm.test"]);
    let page = server.get("/");
    assert_eq!(page.status(), 200);
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    assert_eq!(
        ["/page/main.js", "/status", "/props", "/page/other"].map(|path| server.get(path).status()),
        [200, 401, 401, 401]
    );
    assert_eq!(server.request(Method::GET, "/").header("host", "other.test").send().unwrap().status(), 403);
}

#[test]
fn the_servers_own_origin_is_allowed_unless_a_stranger_could_have_named_it() {
    let status = |server: &Server, host: &str, origin: &str| {
        let request = server.request(Method::POST, CHAT).header("host", host).header("origin", origin);
        request.bearer_auth("secret").json(&question("Hi")).send().unwrap().status()
    };
    let any_name = Server::start(&["--allow-host=*,llm.test"]);
    assert_eq!(status(&any_name, "localhost:8080", "http://localhost:8080"), 200);
    assert_eq!(status(&any_name, "llm.test", "https://llm.test"), 200);
    assert_eq!(status(&any_name, "localhost:8080", "http://localhost:3000"), 403);
    assert_eq!(status(&any_name, "localhost:8080", "null"), 403);
    assert_eq!(status(&any_name, "rebound.test:8080", "http://rebound.test:8080"), 403);
    assert_eq!(status(&Server::start(&["--api-key=secret"]), "pc.test:8080", "http://pc.test:8080"), 200);
}

/// `PYTHON` names an interpreter that has `playwright`. The screenshots go to target/tmp/page.
#[test]
#[ignore = "needs Chromium and Playwright"]
fn the_page_works_in_a_browser() {
    let reply = [
        "The user wants a list. <script>window.attacked = 1</script>",
        "</think>",
        "## Layers\n\nA **bold** claim, *softly* made, with `a < b` and snake_case_names.\n\n",
        "1. Sandstone\n   - coarse\n   - fine\n2. Shale, see [the survey](https://survey.test/shale)\n\n",
        "```html\n<script>window.attacked = 2</script>\n```\n\n",
        "| Layer | Depth |\n|---|--:|\n| Sandstone | 12 m |\n| Shale | 40 m |\n\n",
        "> <script>window.attacked = 3</script> <img src=x onerror=\"window.attacked = 4\">\n\n",
        "[Click](javascript:window.attacked=5) ![pixel](https://tracker.test/pixel.png)",
    ];
    let (scripted, endless) = (
        Scripted::new(&reply),
        Scripted::endless(&["on ", "and on "], "{{ messages | map(attribute='content') | join }}"),
    );
    let locked = Server::start(&[
        &scripted.flag(),
        "--backend=cpu",
        "--max-context=4096",
        "--temperature=0",
        "--api-key=sésame",
    ]);
    let slow = Server::start(&[&endless.flag(), "--max-context=100000", "--prefill=64", "--temperature=0"]);
    let seeing = crate::serving::images::Seeing::new();
    let seeing = Server::of(seeing.command("serve").arg("--max-context=256"));
    let mut browser = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    browser.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/engine/chat/page.py"));
    browser.args([&locked.address, &slow.address, &seeing.address, concat!(env!("CARGO_TARGET_TMPDIR"), "/page")]);
    assert!(browser.status().unwrap().success());
}
