//! The commands, their flags and their `--help`.

use clap::{Arg, ArgAction, Command};

use super::setting::{Group, SETTINGS, Setting};

const ABOUT: &str = "Delivers every transaction that a PostgreSQL database commits, in commit order, to ntfy, a\n\
    webhook, a file or another Postgres.";

const OVERVIEW: &str = "\
Examples:
  walstep demo
  walstep init --source postgres://app@db/shop --table purchases
  walstep run  --source postgres://app@db/shop --sink ntfy+https://ntfy.example.com/sales

Exit codes: 0 done or stopped; 1 needs a person; 2 bad usage or settings; 75 run it again.";

const SETTINGS_NOTE: &str = "\
Each setting is also a variable (--retry-for is WALSTEP_RETRY_FOR) and a line of the --config file.
A flag beats a variable, which beats the file.";

const DELIVERING: &[Group] = &[Group::Stream, Group::Delivery, Group::Notification, Group::Request];
const EVERYTHING: &[Group] =
    &[Group::Stream, Group::Delivery, Group::Notification, Group::Request, Group::Health];

pub fn command() -> Command {
    let switch = |name: &'static str, help: &'static str| {
        Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
    };
    let table = |help: &'static str| {
        Arg::new("table")
            .long("table")
            .value_name("TABLE")
            .num_args(1..)
            .action(ArgAction::Append)
            .help(help)
    };
    let commands = [
        Command::new("demo").about("Show walstep at work on a throwaway Postgres; needs no settings"),
        configured("init", "Create the publication and the slot; safe to repeat", &[Group::Stream, Group::Setup], &[
            "--source postgres://app@db/shop --table purchases --table shop.orders",
            "--config walstep.env --table '\"Audit Log\"' --insert-only",
        ])
        .arg(table("Publish this table, named as in SQL; may repeat"))
        .arg(switch("insert-only", "Publish inserts alone, which needs no key")),
        configured("run", "Deliver changes until stopped", EVERYTHING, &[
            "--config walstep.env",
            "--once --sink file:events.jsonl",
            "--sink ntfy+https://ntfy.example.com/shop --when 'after.stock < 5' --message '{{ after.name }} is low'",
            "--sink https://example.com/hook --secret whsec_…",
            "--sink postgres://app@db2/shop_copy",
        ])
        .arg(switch("once", "Deliver what is committed now, then exit")),
        configured("snapshot", "Deliver the rows that exist now, in their place in the stream", DELIVERING, &[
            "--sink file:events.jsonl",
            "--config walstep.env --table products",
        ])
        .arg(table("Only this table; in a copy, its rows are replaced [default: all published]")),
        configured("verify", "Compare a Postgres copy with its source, exactly, under live writes", &[Group::Stream, Group::Delivery], &[
            "--sink postgres://app@db2/shop_copy",
        ]),
        configured("status", "Say whether it runs, how far behind it is, and what is wrong", &[Group::Stream, Group::Health], &[
            "--config walstep.env --json",
        ])
        .arg(switch("json", "Print one JSON object")),
        configured("doctor", "Check the source, the sink and the state folder, and print fixes", EVERYTHING, &["--config walstep.env"]),
        configured("stop", "Stop the running instance cleanly, and wait for it", &[Group::Stream], &["--config walstep.env"]),
        configured("drop", "Remove the slot, the saved position, and a publication that init made", &[Group::Stream], &[
            "--config walstep.env --yes",
        ])
        .arg(switch("yes", "Confirm that undelivered changes may be lost")),
    ];
    Command::new("walstep")
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .after_help(OVERVIEW)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(commands)
}

/// A command that reads settings.
fn configured(
    name: &'static str,
    about: &'static str,
    shown: &[Group],
    examples: &[&str],
) -> Command {
    let examples: String =
        examples.iter().map(|flags| format!("  walstep {name} {flags}\n")).collect();
    Command::new(name)
        .about(about)
        .after_help(format!("Examples:\n{examples}\n{SETTINGS_NOTE}"))
        .args_override_self(true)
        .arg(
            Arg::new("config")
                .long("config")
                .value_name("FILE")
                .help("Read settings from this file"),
        )
        .args(SETTINGS.iter().map(|setting| flag(setting).hide(!shown.contains(&setting.group))))
}

fn flag(setting: &Setting) -> Arg {
    let flag = Arg::new(setting.name)
        .long(setting.name)
        .value_name(setting.value_name)
        .help(setting.help)
        .action(if setting.repeats() { ArgAction::Append } else { ArgAction::Set });
    match setting.group {
        Group::Setup => flag.num_args(0..=1).default_missing_value("true"),
        group => flag.help_heading(group.heading()),
    }
}
