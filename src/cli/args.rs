//! The commands, their flags and their help. `-h` fits on one screen, and `--help` has everything.
//!
//! clap wraps all text to the terminal. Examples are broken here, where a shell can join them again.

use clap::{Arg, ArgAction, Command};
use clap_complete::Shell;

use crate::config::setting::Group::{
    self, Cutover, Delivery, Events, Health, Json, Notification, Postgres, Redis, Request, Setup,
    Shape, Stream,
};
use crate::config::setting::{SETTINGS, Setting, ValueKind};

const ABOUT: &str = "Delivers a PostgreSQL database's committed transactions, in commit order.";

const LONG_ABOUT: &str = "\
Delivers every transaction that a PostgreSQL database commits, in commit order, to ntfy, a \
webhook, a program, a file, Redis or another Postgres.";

const OVERVIEW: &str = "\
Examples:
  walstep demo
  walstep init --source postgres://app@db/shop --table purchases
  walstep run  --source postgres://app@db/shop --sink file:events.jsonl

Exit codes: 0 done or stopped; 1 needs a person; 2 bad usage or settings; 75 run it again.";

const SETTINGS_NOTE: &str = "\
Each setting is also a variable (--retry-for is WALSTEP_RETRY_FOR) and a line of the --config \
file. A flag beats a variable, which beats the file.";

/// The settings that `-h` shows, for each command that uses them.
const COMMON: [&str; 6] = ["source", "sink", "when", "pause", "switch", "resume"];

/// An example's line, with the backslash that continues it, fits on a terminal of 80 columns.
const EXAMPLE_WIDTH: usize = 76;

pub fn command() -> Command {
    let demo = Command::new("demo").about("Show walstep at work on a throwaway Postgres");
    Command::new("walstep")
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .long_about(LONG_ABOUT)
        .after_long_help(OVERVIEW)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(demo.after_help("It needs no settings, and touches no database of yours."))
        .subcommands([init(), tail(), run(), backfill(), snapshot(), replay(), verify(), cutover()])
        .subcommands([status(), doctor(), reload(), stop(), drop()])
        .subcommands([cron(), systemd(), completions(), man()])
}

fn cron() -> Command {
    supervisor("cron", "--config walstep.env")
        .about("Print a crontab line that keeps `run` going")
        .arg(switch("make", "Start it with `make run`, in a checkout of walstep"))
}

fn systemd() -> Command {
    supervisor("systemd", "| sudo tee /etc/systemd/system/walstep.service")
        .about("Print a systemd unit that keeps `run` going")
}

fn supervisor(name: &'static str, flags: &str) -> Command {
    let note = "`run` will start in this folder, and have no settings but the config file's.";
    let help = "`run`'s settings [default: WALSTEP_CONFIG, walstep.env, then walstep.toml]";
    Command::new(name)
        .after_help(format!("Examples:\n{}\n\n{note}", example(name, flags)))
        .arg(Arg::new("config").long("config").value_name("FILE").help(help))
}

fn completions() -> Command {
    let shell = Arg::new("shell").value_name("SHELL").value_parser(clap::value_parser!(Shell));
    Command::new("completions")
        .about("Print a shell's completions")
        .after_help("Examples:\n  source <(walstep completions bash)")
        .arg(shell.required(true))
}

fn man() -> Command {
    Command::new("man")
        .about("Print the man page")
        .after_help("Examples:\n  walstep man run | man -l -")
        .arg(Arg::new("command").value_name("COMMAND").help("That command's own page"))
}

fn init() -> Command {
    let examples = [
        "--source postgres://app@db/shop --table purchases --table shop.orders",
        "--config walstep.env --table '\"Audit Log\"' --insert-only",
        "--config walstep.env --all-tables --identity-full",
    ];
    let choices = ["table", "schema", "remove-table"];
    configured("init", &[Setup], &examples)
        .about("Create the publication and the slot; safe to repeat")
        .arg(repeated("table", "TABLE", "Publish this table, named as in SQL; may repeat"))
        .arg(repeated("schema", "SCHEMA", "Publish this schema's tables; may repeat"))
        .arg(switch("all-tables", "Publish every table").conflicts_with_all(choices))
        .arg(repeated("remove-table", "TABLE", "Stop following this table; may repeat"))
        .arg(switch("identity-full", "Set REPLICA IDENTITY FULL on tables with no key"))
        .arg(
            switch("insert-only", "Publish inserts alone, which needs no key")
                .conflicts_with("identity-full"),
        )
}

fn tail() -> Command {
    let examples = [
        "--config walstep.toml",
        "--once --sink ntfy+https://ntfy.example.com/shop --message '{{ after.buyer }} paid'",
        "--once | jq .after",
    ];
    configured("tail", &[Delivery, Events, Json, Notification, Request, Redis], &examples)
        .about("Show what would be sent, rendered, and deliver nothing")
        .arg(switch("once", "Show what is waiting now, then exit"))
        .arg(route("Only this route"))
}

fn run() -> Command {
    let examples = [
        "--config walstep.env",
        "--once --sink file:events.jsonl",
        "--sink ntfy+https://ntfy.example.com/shop --when 'after.stock < 5' --title 'Low stock'",
        "--sink https://example.com/hook --secret whsec_…",
        "--sink postgres://app@db2/shop_copy",
    ];
    let groups = [Delivery, Events, Json, Shape, Notification, Request, Redis, Postgres, Health];
    configured("run", &groups, &examples)
        .about("Deliver changes until stopped")
        .arg(switch("once", "Deliver what is committed now, then exit"))
}

fn backfill() -> Command {
    let examples = [
        "--config walstep.toml --route search --wait",
        "--config walstep.env --table purchases --where \"created_at >= '2026-01-01'\"",
    ];
    let condition = Arg::new("where").long("where").value_name("SQL").requires("table");
    let cancel = switch("cancel", "Give up the route's unfinished backfills");
    configured("backfill", &[], &examples)
        .about("Have `run` deliver the existing rows, in parts beside the stream")
        .arg(repeated("table", "TABLE", "Only this table; may repeat [default: all published]"))
        .arg(condition.help("Only the rows for which this holds"))
        .arg(route("The route that gets them; needed if there are several"))
        .arg(switch("wait", "Follow it to its end; with no `run`, deliver the rows here"))
        .arg(cancel.conflicts_with_all(["table", "wait"]))
}

fn snapshot() -> Command {
    let examples = [
        "--sink file:events.jsonl",
        "--config walstep.env --table products",
        "--config walstep.env --table purchases --where \"created_at >= '2026-01-01'\"",
    ];
    let condition = Arg::new("where").long("where").value_name("SQL").requires("table");
    let groups = [Delivery, Events, Json, Shape, Notification, Request, Redis, Postgres];
    configured("snapshot", &groups, &examples)
        .about("Deliver the rows as of one point, in place of `run`")
        .arg(repeated(
            "table",
            "TABLE",
            "Only this table; a copy's is resynced [default: all published]",
        ))
        .arg(condition.help("Only the rows for which this holds; the backlog is not filtered"))
        .arg(route("The route that gets them; needed if there are several"))
        .arg(switch("cancel", "Give up a snapshot that was not finished").conflicts_with("table"))
}

fn replay() -> Command {
    let examples =
        ["dead.jsonl.1 --config walstep.env", "events.jsonl --sink https://example.com/hook"];
    let file = Arg::new("file").value_name("FILE").required(true);
    configured("replay", &[Delivery, Events, Json, Notification, Request, Redis], &examples)
        .about("Send the events of a dead-letter or event file again, in order")
        .arg(file.help("JSON lines as walstep writes them; - is stdin"))
        .arg(route("The route that gets them; needed if there are several"))
}

fn verify() -> Command {
    let examples = ["--config walstep.env", "--config walstep.env --repair --table purchases"];
    configured("verify", &[Delivery, Postgres], &examples)
        .about("Compare a Postgres copy with its source, beside a running stream")
        .arg(repeated("table", "TABLE", "Only this table; may repeat [default: all published]"))
        .arg(switch("repair", "Make the copy equal, by writing the rows that differ"))
        .arg(
            switch("yes", "Also take over tables whose rows walstep did not load")
                .requires("repair"),
        )
        .arg(route("The copy's route; needed if there are several copies"))
}

fn cutover() -> Command {
    let examples = [
        "--config walstep.env --check",
        "--config walstep.env --pause ./pause.sh --switch ./switch.sh --resume ./resume.sh",
        "--sink postgres://app@db2/shop --mirror",
    ];
    configured("cutover", &[Delivery, Postgres, Cutover], &examples)
        .about("Make a mirror replace its source, in a short pause of writes")
        .arg(switch("check", "Rehearse under live writes, and list what is in the way"))
        .arg(
            switch("finish", "Run the commands that a broken-off cutover left undone")
                .conflicts_with("check"),
        )
        .arg(route("The mirror's route; needed if there are several copies"))
}

fn status() -> Command {
    configured("status", &[Health], &["--config walstep.env --json"])
        .about("Say whether it runs, how far behind it is, and what is wrong")
        .arg(switch("json", "Print one JSON object"))
}

fn doctor() -> Command {
    configured("doctor", &[Delivery, Postgres, Health], &["--config walstep.env"])
        .about("Check the source, the sink and the state folder, and print fixes")
        .arg(switch("verbose", "List each check that passes"))
}

fn reload() -> Command {
    configured("reload", &[], &["--config walstep.env"])
        .about("Have the running instance check and take its changed settings")
}

fn stop() -> Command {
    configured("stop", &[], &["--config walstep.env"])
        .about("Stop the running instance cleanly, and wait for it")
}

fn drop() -> Command {
    configured("drop", &[], &["--config walstep.env --yes"])
        .about("Remove the slot, the position, and a publication that init made")
        .arg(switch("yes", "Confirm that undelivered changes may be lost"))
        .arg(
            switch("discard", "After a cutover, give up what the old server has taken since")
                .requires("yes"),
        )
        .arg(route("Only forget this route, so that the slot keeps no WAL for it"))
}

/// A command that reads settings. Its help shows the stream's settings, and those of `groups`.
fn configured(name: &'static str, groups: &[Group], examples: &[&str]) -> Command {
    let examples: Vec<_> = examples.iter().map(|flags| example(name, flags)).collect();
    let config = Arg::new("config").long("config").value_name("FILE");
    let hidden = |setting: &Setting| setting.group != Stream && !groups.contains(&setting.group);
    Command::new(name)
        .after_help(format!("`walstep {name} --help` has all its settings, and examples."))
        .after_long_help(format!("Examples:\n{}\n\n{SETTINGS_NOTE}", examples.join("\n")))
        .args_override_self(true)
        .arg(config.help("A file of settings [default: WALSTEP_CONFIG]"))
        .args(SETTINGS.iter().map(|setting| flag(setting).hide(hidden(setting))))
}

/// A command line, continued before any flag that would make its line too long.
fn example(name: &str, flags: &str) -> String {
    let mut lines = vec![format!("  walstep {name}")];
    for (index, flag) in flags.split(" --").enumerate() {
        let flag = if index == 0 { flag.to_owned() } else { format!("--{flag}") };
        match lines.last_mut().filter(|line| line.len() + flag.len() < EXAMPLE_WIDTH) {
            Some(line) => *line += &format!(" {flag}"),
            None => lines.push(format!("      {flag}")),
        }
    }
    lines.join(" \\\n")
}

fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

fn repeated(name: &'static str, value_name: &'static str, help: &'static str) -> Arg {
    let flag = Arg::new(name).long(name).value_name(value_name);
    flag.num_args(1..).action(ArgAction::Append).help(help)
}

fn flag(setting: &Setting) -> Arg {
    let flag = Arg::new(setting.name)
        .long(setting.name)
        .value_name(setting.value_name)
        .help(setting.help)
        // The man page takes only the long help of a flag that `-h` hides.
        .long_help(setting.help)
        .hide_short_help(!COMMON.contains(&setting.name))
        .allow_hyphen_values(setting.value_name == "TEXT")
        .action(if setting.repeats() { ArgAction::Append } else { ArgAction::Set });
    let flag = match setting.value_kind {
        ValueKind::Switch => flag.num_args(0..=1).default_missing_value("true"),
        _ => flag,
    };
    if setting.group == Setup { flag } else { flag.help_heading(setting.group.heading()) }
}

fn route(help: &'static str) -> Arg {
    Arg::new("route").long("route").value_name("NAME").help(help)
}
