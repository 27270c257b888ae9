//! What must hold of each parser for any input at all. The property tests and the fuzzer both
//! feed these functions, which panic if it does not.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::json;
use walstep::config::{env_file, faulty_file, toml_file};
use walstep::content::exclusions::{ColumnName, Family, RowLayout, RowPattern, Verdict};
use walstep::copy::script;
use walstep::error::Kind;
use walstep::format::debezium::{self, Decimals};
use walstep::format::decode::{Decoder, Line};
use walstep::format::{json, value};
use walstep::model::comparison::Exception;
use walstep::model::id::Tag;
use walstep::model::table::{BaseType, Column, Name, ValueType};
use walstep::model::{Cell, Event};
use walstep::net::http::discord::Discord;
use walstep::pg::conninfo::ConnInfo;
use walstep::protocol::frame::{self, Frames, Report};
use walstep::protocol::pgoutput::{Attribute, Message};
use walstep::protocol::replication::{self, Replication};
use walstep::protocol::tuple::Tuple;
use walstep::protocol::{Cursor, copy_text};
use walstep::runtime::digest::digest;
use walstep::runtime::env::Env;
use walstep::sink::file::EventFileRecord;
use walstep::sink::file::tail::{self, Tail};
use walstep::sink::handler::program;
use walstep::source::followed::Followed;
use walstep::source::publication::restriction::Restriction;
use walstep::source::xid_snapshot::XidSnapshot;
use walstep::state::backfill::BackfillCursor;
use walstep::state::columns::Columns;
use walstep::state::columns::suspects::Suspects;
use walstep::state::comparisons::Comparisons;
use walstep::state::cutover::Journal;
use walstep::state::note::Note;
use walstep::state::paths::Paths;
use walstep::state::position::Position;
use walstep::state::record::{self, Record};
use walstep::state::requests::{Answer, Ask};
use walstep::template::{Context, Scope, Template};

pub type Parser = fn(&[u8]);

pub const PARSERS: [(&str, Parser); 22] = [
    ("frames", frames),
    ("pgoutput", pgoutput),
    ("values", values),
    ("debezium", debezium_values),
    ("conninfo", conninfo),
    ("config", config),
    ("toml", toml),
    ("position", position),
    ("events", events),
    ("faulty_config", faulty_config),
    ("names", names),
    ("xid_snapshot", xid_snapshot),
    ("audit_values", audit_values),
    ("layouts", layouts),
    ("template", template),
    ("printf", printf),
    ("dump", dump),
    ("comment", comment),
    ("records", records),
    ("event_file", event_file),
    ("command", command),
    ("discord", discord),
];

/// The frames in a stream that arrives in pieces of this size, and whether it ended in an error.
pub fn read_frames(stream: &[u8], piece: usize) -> (Vec<(u8, Vec<u8>)>, bool) {
    let (mut frames, mut found) = (Frames::new(|_, _| true), Vec::new());
    for piece in stream.chunks(piece) {
        frames.room()[..piece.len()].copy_from_slice(piece);
        frames.filled(piece.len());
        loop {
            match frames.pop() {
                Ok(Some(frame)) => found.push((frame.tag, frame.body.to_vec())),
                Ok(None) => break,
                Err(_) => return (found, true),
            }
        }
        frames.release();
    }
    (found, false)
}

/// How the bytes are cut into reads changes nothing.
fn frames(input: &[u8]) {
    let whole = read_frames(input, 1 << 16);
    assert_eq!(read_frames(input, 1 + input.len() % 7), whole);
    for (_, body) in &whole.0 {
        let _ = (Report::parse(body), frame::data_row(body), Replication::parse(body));
        let _ = replication::ancestors(&String::from_utf8_lossy(body));
    }
}

/// A row that parses has all its cells, and survives the spill file and COPY's text.
fn pgoutput(input: &[u8]) {
    let Ok(Message::Insert { new: row, .. } | Message::Update { new: row, .. }) =
        Message::parse(input)
    else {
        return;
    };
    assert_eq!(row.cells().count(), row.width());
    let (width, cells) = row.encoded();
    assert_eq!(Tuple::parse(&mut Cursor(&[&width, cells].concat())).unwrap(), row);

    let (mut line, mut tuple, mut again) = (Vec::new(), Vec::new(), Vec::new());
    copy_text::write_line(row.cells(), &mut line);
    copy_text::to_tuple(&line, row.width() as u16, &mut tuple);
    copy_text::write_line(Tuple::parse(&mut Cursor(&tuple)).unwrap().cells(), &mut again);
    assert_eq!(again, line);
}

/// Any text, taken for any type or an array of it, gives one line of valid JSON.
fn values(input: &[u8]) {
    let array = |element, delimiter| ValueType::Array { element: Box::new(element), delimiter };
    for oid in [16, 22, 25, 114, 1184, 1700] {
        let format = ValueType::of_base_type(oid);
        let nested = array(array(format.clone(), b','), b';');
        for format in [array(format.clone(), b','), nested, format] {
            let mut json = Vec::new();
            value::write(&format, input, &mut json);
            let json = String::from_utf8(json).unwrap();
            assert!(!json.contains(['\n', '\r']), "{format:?}: {json}");
            let valid = serde_json::from_str::<serde::de::IgnoredAny>(&json);
            assert!(valid.is_ok(), "{format:?}: {json}");
        }
    }
}

/// The same in Debezium's format. The input names its type before a colon, as in `1700:19.90`.
fn debezium_values(input: &[u8]) {
    debezium::parse_head(input);
    let Some(colon) = input.iter().position(|&byte| byte == b':') else { return };
    let name = String::from_utf8_lossy(&input[..colon]).into_owned();
    let oid = name.parse().unwrap_or(0);
    let array = ValueType::Array { element: Box::new(ValueType::Text), delimiter: b',' };
    // The long modifiers are those of `numeric(10,2)` and `numeric(10,-2)`.
    let precise = [-1, 0x000a_0006, 0x000a_0802].map(|modifier| (modifier, Decimals::Precise));
    let settings = [&precise[..], &[(3, Decimals::String), (1, Decimals::Double)]].concat();
    for format in [ValueType::Text, array] {
        for &(type_modifier, decimals) in &settings {
            let attribute =
                Attribute { name: "a".into(), identity: false, type_oid: oid, type_modifier };
            let base = BaseType { oid, name: name.clone(), modifier: -1 };
            let column = Column::new(attribute, format.clone(), base);
            for cell in [Cell::Text(&input[colon + 1..]), Cell::Unchanged] {
                let mut json = Vec::new();
                debezium::value::write(&column, cell, decimals, &mut json);
                let json = String::from_utf8(json).unwrap();
                let valid = serde_json::from_str::<serde::de::IgnoredAny>(&json);
                assert!(valid.is_ok() && !json.contains(['\n', '\r']), "{column:?}: {json}");
            }
        }
    }
}

/// The URL that we print for a connection string leads to the same database.
fn conninfo(input: &[u8]) {
    let env: Env = [("USER", "me")].into_iter().collect();
    let Ok(info) = ConnInfo::parse(&String::from_utf8_lossy(input), &env) else { return };
    let again = ConnInfo::parse(&info.url(), &env).unwrap();
    assert_eq!((again.to_string(), again.user), (info.to_string(), info.user));
}

/// What was read, written back in quotes, reads the same. A problem names a line that exists.
fn config(input: &[u8]) {
    let pairs = |entries: Vec<env_file::Assignment>| -> Vec<_> {
        entries.into_iter().map(|entry| (entry.key, entry.value)).collect()
    };
    match env_file::parse(input).map(pairs) {
        Ok(read) => {
            let text: String = read.iter().map(|(key, text)| format!("{key}='{text}'\n")).collect();
            assert_eq!(env_file::parse(text.as_bytes()).map(pairs), Ok(read));
        }
        Err((line, _)) => assert!((1..=input.len()).contains(&line)),
    }
}

/// Each route's name is safe as a folder's. A problem names a line that exists.
fn toml(input: &[u8]) {
    match toml_file::parse(input, "") {
        Ok((_, routes)) => assert!(routes.iter().all(|(name, _)| !name.contains(['/', '.']))),
        Err((line, _)) => assert!((1..=input.len() + 1).contains(&line)),
    }
}

fn position(input: &[u8]) {
    stored::<Position>(input);
}

/// A record that is read can be written and read again. The input is also tried with the right
/// checksum put in front, or nothing would ever get past the checksum.
fn stored<T: Record>(input: &[u8]) {
    let sealed = [format!("{:016x}", digest(input)).as_bytes(), input].concat();
    for read in [input, &sealed].into_iter().flat_map(record::decode::<T>) {
        let written = record::encode(&read);
        assert_eq!(record::decode::<T>(&written).map(|again| record::encode(&again)), Ok(written));
    }
}

/// A line that `replay` accepts is sent as one that it would send again unchanged.
fn events(input: &[u8]) {
    let rewrite = |text: &[u8]| {
        let line = Line::parse(text).ok()?;
        let mut decoder = Decoder::default();
        let change = decoder.change(&line).ok()?;
        let Line { id, replay_of, last, .. } = line;
        let commit = line.commit().ok()?;
        let event = Event { id, replay_of, last, commit, wal_record: line.wal_record(), change };
        let mut written = Vec::new();
        json::JsonEncoder::default().write(&event, &mut written);
        Some(written)
    };
    if let Some(written) = rewrite(input) {
        assert_eq!(rewrite(&written), Some(written));
    }
}

/// The lines that are kept of a faulty config file are lines of that file.
fn faulty_config(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let parses = |line: &str| env_file::parse(line.as_bytes()).is_ok();
    let (sound, _) = faulty_file::sound_lines(text.as_bytes(), parses);
    assert!(sound.lines().all(|line| parses(line) && text.contains(line)), "{sound}");
}

/// A column's name, as we print it, names the same column.
fn names(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(name) = ColumnName::parse(&text) {
        assert!(Exception::parse(&text).is_ok());
        assert_eq!(ColumnName::parse(&name.to_string()), Ok(name));
    }
}

/// A transaction that is listed as running is not visible.
fn xid_snapshot(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Ok(snapshot) = text.parse::<XidSnapshot>() else { return };
    for xid in text.split_terminator([':', ',']).skip(2) {
        let xid = xid.parse::<u64>().unwrap() as u32;
        assert!(!snapshot.may_see(xid));
        let _ = (snapshot.sees(xid), snapshot.is_between(7, xid));
    }
}

fn table(name: &str) -> Name {
    Name { schema: "public".into(), table: name.into() }
}

/// The words of a line, without repeats, since a table's columns have different names.
fn column_names(line: &str) -> Vec<&str> {
    let mut seen = BTreeSet::new();
    line.split_whitespace().filter(|name| *name == "-" || seen.insert(*name)).collect()
}

/// The catalog's answer for a table `users` with these columns, where `-` is a dropped column.
fn catalog<T: serde::de::DeserializeOwned>(columns: &[&str]) -> HashMap<u32, T> {
    let column = |name: &&str| {
        json!({"name": (*name != "-").then_some(name), "is_generated": name.starts_with('='),
            "is_key": *name == "id", "altered_by": name.len(), "may_be_in_backlog": false})
    };
    let layout = json!({"oid": 1, "name": table("users"), "is_in_family": true, "is_parent": false,
        "ancestors": [], "columns": Vec::from_iter(columns.iter().map(column))});
    HashMap::from([(1, serde_json::from_value(layout).unwrap())])
}

/// A value that is taken for an audited row has a sign that the SQL of `may_match` looks for.
fn audit_values(input: &[u8]) {
    let exclusion = ColumnName::parse("users.hash").unwrap();
    let mut family = Family::new(&exclusion, &[]);
    family.learn(&catalog(&["id", "name", "city", "hash"]));
    let pattern = RowPattern::of(&family);
    let row = Tuple::parse(&mut Cursor(b"\0\x01n")).unwrap();
    let text = String::from_utf8_lossy(input);
    for holder in ["log", "users_log"] {
        let has_a_sign = text.contains("\"hash") || text.contains('(');
        assert!(!pattern.matches(input, &table(holder), row, false) || has_a_sign);
    }
}

/// Whatever columns the catalog and the rows have shown, the excluded name is never sent. Each line
/// is a row of the stream, or after a `+`, the table as the catalog has it.
fn layouts(input: &[u8]) {
    let exclusion = ColumnName::parse("users.hash").unwrap();
    let mut family = Family::new(&exclusion, &[]);
    let mut present = HashMap::new();
    let mut width = 0;
    for line in String::from_utf8_lossy(input).lines() {
        let mut names = column_names(line.trim_start_matches('+'));
        if line.starts_with('+') {
            // Postgres keeps a dropped column's number.
            width = width.max(names.len());
            names.resize(width, "-");
            present = catalog(&names);
            family.learn(&present);
        } else if family.table(1).is_some() {
            names.retain(|name| *name != "-");
            let is_key = Vec::from_iter(names.iter().map(|name| *name == "id"));
            let row = RowLayout { oid: 1, names: &names, is_key: &is_key, xid: Some(4) };
            let is_dropped = line.starts_with(' ');
            let verdicts = family.judge_row(&row, present.get(&1).filter(|_| !is_dropped));
            assert_eq!(verdicts.len(), names.len());
            assert!(!names.iter().zip(verdicts).any(|it| it == (&"hash", Verdict::Shown)));
        }
    }
}

/// A template renders, or rejects the event.
fn render(template: &Template, text: &str) {
    let event =
        format!(r#"{{"after":{{"n":-2.675,"list":[1,0.5],"é":1,"text":{}}}}}"#, json!(text));
    if let Err(error) = template.render(&Context::from_json(&event)) {
        assert_eq!(error.kind(), Kind::Rejected, "{error}");
    }
}

fn template(input: &[u8]) {
    if let Ok(template) = Scope::default().text("--message", &String::from_utf8_lossy(input)) {
        render(&template, "é %s");
    }
}

/// A row's text may be the format of the `format` filter.
fn printf(input: &[u8]) {
    static TEMPLATES: LazyLock<[Template; 2]> = LazyLock::new(|| {
        ["{{ after.text | format(after.n, 1.5, 'é', 7) }}", "{{ after.text | format(after) }}"]
            .map(|source| Scope::default().text("--message", source).unwrap())
    });
    TEMPLATES.iter().for_each(|template| render(template, &String::from_utf8_lossy(input)));
}

/// Each statement of pg_dump's script ends in its semicolon, and any statement can be rewritten.
fn dump(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let statements =
        Vec::from_iter(script::entries(&text).into_iter().flat_map(|it| it.statements));
    assert!(statements.iter().all(|statement| statement.ends_with(';')));
    script::privileges(&statements);
    for statement in statements.into_iter().chain([&*text]) {
        let rewrites = [
            script::new_owner,
            script::move_extension,
            script::as_invoker,
            script::detach,
            script::undo_privilege,
        ];
        let _ = rewrites.map(|rewrite| rewrite(statement));
        script::enables_for_replicas(statement);
        script::without_internal_options(statement);
        script::with_first_items(statement, "a,");
        script::on_a_stand_in(statement, "pg_temp");
        script::split_definition(statement);
        script::roles(statement);
        assert!(script::unquoted(statement).len() <= statement.len());
    }
}

/// What a publication's comment says can be kept in the state folder, and printed as SQL.
fn comment(input: &[u8]) {
    let publication = json!({"oid": 1, "name": "p", "all_operations": true, "needs_identity": true,
        "all_tables": false, "schemas": [], "alterable": true,
        "comment": String::from_utf8_lossy(input)});
    let publication = serde_json::from_value(publication).unwrap();
    let no_folder = Path::new("/dev/null");
    let Ok(followed) = Followed::stored(&publication, no_folder) else { return };
    followed.is_saved(&publication, no_folder);
    for table in json!(followed)["tables"].as_array().unwrap() {
        serde_json::from_value::<Restriction>(table.clone()).unwrap().sql();
    }
    assert_eq!(record::decode(&record::encode(&followed)), Ok(followed));
}

/// The other files of the state folder, and the two parts of a request.
fn records(input: &[u8]) {
    let kinds = [
        stored::<BackfillCursor>,
        stored::<Columns>,
        stored::<Comparisons>,
        stored::<EventFileRecord>,
        stored::<Followed>,
        stored::<Journal>,
        stored::<Paths>,
        stored::<Suspects>,
    ];
    kinds.iter().for_each(|kind| kind(input));
    #[derive(serde::Deserialize)]
    struct Request {
        ask: Ask,
        answer: Answer,
    }
    if let Ok(Request { ask, answer }) = serde_json::from_slice(input) {
        serde_json::from_str::<(Ask, Answer)>(&json!([ask, answer]).to_string()).unwrap();
    }
    let _ = serde_json::from_slice::<Note>(input);
}

/// Only an event with the route's own tag is taken for the end of an event file.
fn event_file(input: &[u8]) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).unwrap();
    let Tail { whole, unfinished, kept, .. } = Tail::read(&file, &[Tag(10)]).unwrap();
    for id in [whole, unfinished, kept].into_iter().flatten() {
        assert_eq!(id.tag, Tag(10));
        tail::seqs_in_transaction(&file, id).unwrap();
    }
}

/// A shell can evaluate the word that names a handler's program without running anything.
fn command(input: &[u8]) {
    if let Some(word) = program::of(&String::from_utf8_lossy(input)) {
        assert!(!word.contains(['$', '`', ';', '&', '|', '<', '>', '(', '\\', '\n']), "{word}");
    }
}

/// A body that was adapted for Discord needs no further change.
fn discord(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert!(Discord::with_wait(&text).ends_with("wait=true"));
    if let Some(body) = Discord::Native.adapt(&text) {
        assert_eq!(Discord::Native.adapt(&body), Some(body));
    }
    Discord::SlackCompatible.adapt(&text);
}
