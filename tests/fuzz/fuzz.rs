//! Feeds libFuzzer's input to the parser that `PARSER` names, after seeding the folder `CORPUS`.
//! Without `PARSER`, prints the names of all parsers.

#![no_main]

#[path = "../properties/parsers.rs"]
mod parsers;
#[path = "../properties/samples.rs"]
mod samples;

use std::sync::OnceLock;
use std::{env, fs, process};

static PARSER: OnceLock<parsers::Parser> = OnceLock::new();

fn prepare() {
    let Ok(name) = env::var("PARSER") else {
        println!("{}", parsers::PARSERS.map(|parser| parser.0).join(" "));
        process::exit(0);
    };
    let corpus = env::var("CORPUS").unwrap();
    for (index, sample) in samples::of(&name).iter().enumerate() {
        fs::write(format!("{corpus}/seed-{index}"), sample).unwrap();
    }
    PARSER.set(parsers::PARSERS.iter().find(|parser| parser.0 == name).unwrap().1).unwrap();
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| PARSER.get().unwrap()(input));
