//! The recipes, run as `docs/guides/alerts.md` has them.

use serde_json::Value;

use crate::support::{Pg, Receiver, Rig, binary, manual};

/// Runs a recipe's `sql` and `sh` blocks, with the receiver for its sink and its `run` last. Gives
/// its `text` block, which says what arrives.
fn cook(source: &Pg, title: &str, receiver: &Receiver) -> String {
    let rig = Rig::new(source);
    std::os::unix::fs::symlink(binary(), rig.path("walstep")).unwrap();
    let path = format!("{}:/usr/bin:/bin", rig.path("").display());
    let rig = rig.with_env("PATH", path).with_env("SLACK_URL", receiver.url());
    let rig = rig.with_env("DISCORD_URL", receiver.url() + "/api/webhooks/1/token");
    let shell = |script: &str| rig.start_program("sh", &["-ec", script], |_| {}).wait().exits(0);
    let mut run = String::new();
    let mut expected = String::new();
    for (language, code) in manual::all_blocks("guides/alerts.md", title) {
        match (language.as_str(), code.as_str()) {
            ("sql", script) => source.each(&script.split_inclusive(";\n").collect::<Vec<_>>()),
            ("sh", script) => {
                let (init, flags) = script.split_once("walstep run").unwrap();
                shell(init);
                run = format!("walstep run --once{flags}");
            }
            (_, text) => expected = text.trim_end().to_owned(),
        }
    }
    shell(&run.replace("https://ntfy.example.com", &receiver.url())).hides(&["WARN"]);
    expected
}

#[test]
fn the_recipes_for_notifications_send_what_they_say() {
    let source = Pg::start();
    for title in ["A low-stock alert", "One notification for an order"] {
        let ntfy = Receiver::ok();
        let expected = cook(&source, title, &ntfy);
        let [only] = &ntfy.requests()[..] else { panic!("{title}: {:?}", ntfy.messages()) };
        let title = only.json()["title"].as_str().unwrap().to_owned();
        assert_eq!(format!("{title}\n{}", only.message().trim_end()), expected);
    }
    for title in ["Slack", "Discord"] {
        let chat = Receiver::ok();
        let expected = cook(&source, title, &chat);
        let expected = expected.lines().map(|it| it.parse().unwrap());
        let bodies: Vec<_> = chat.requests().iter().map(|request| request.json()).collect();
        assert_eq!(bodies, expected.collect::<Vec<Value>>(), "{title}");
    }
}
