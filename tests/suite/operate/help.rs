//! `-h` and `--help`, as a terminal of 80 columns and a pipe get them.

use crate::support::Rig;

fn widest(text: &str) -> usize {
    text.lines().map(|line| line.chars().count()).max().unwrap()
}

#[test]
fn help_wraps_and_its_short_form_fits_on_one_screen() {
    let piped = Rig::bare();
    let narrow = Rig::bare().with_env("COLUMNS", "80");
    let overview = narrow.ok(&["-h"]).stdout;
    assert!(widest(&overview) <= 80 && overview.lines().count() <= 30, "{overview}");
    let commands = overview.split("Commands:\n").nth(1).unwrap().lines();
    let commands = commands.map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let short = narrow.ok(&[command, "-h"]).stdout;
        assert!(widest(&short) <= 80 && short.lines().count() <= 30, "{short}");
        let long = narrow.ok(&[command, "--help"]).stdout;
        assert!(widest(&long) <= 80, "{long}");
        assert!(widest(&piped.ok(&[command, "--help"]).stdout) <= 100);
        // An example that is wrapped must still be one command.
        let examples = long.split("Examples:\n").nth(1).unwrap_or_default();
        let examples = examples.split("\n\n").next().unwrap().replace("\\\n", "");
        assert!(examples.lines().all(|line| line.contains("walstep ")), "{examples}");
    }
    narrow.ok(&["run", "-h"]).prints(&["--once", "--sink", "run --help"]).hides(&["--max-body"]);
    narrow.ok(&["run", "--help"]).prints(&["Webhook:", "--max-body", "Health:"]);
    narrow.ok(&["man", "run"]).prints(&["Split a larger transaction"]);
}
