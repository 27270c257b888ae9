//! What each version of a stored format looks like, in `tests/fixtures`, and that we go on from it.
//!
//! Users have such files, so the fixtures never change. A new format gets a new folder.

use std::fs;
use std::path::{Path, PathBuf};

use walstep::model::definition::Definition;
use walstep::sink::file::EventFileRecord;
use walstep::state::lock::Note;
use walstep::state::record;
use walstep::state::selection::Selection;

use super::status;
use crate::support::{Pg, Receiver, Reply, Rig, SHOP, assert_mentions, json_lines, lsn, row_ids};

/// Of the cluster that the fixtures come from. Their positions lie in its WAL's fifth segment.
const SYSTEM_ID: u64 = 7_000_000_000_000_000_001;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name)
}

fn text(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

/// That cluster, with a slot behind the fixtures' positions and WAL beyond them. Purchase 99 lies
/// in between, and so counts as delivered. The state folder is the slot's fixture, if it has one.
fn resumed(slot: &str) -> (Pg, Rig) {
    let source = Pg::with_system_id(SYSTEM_ID);
    source.sql(&format!("{SHOP}; {}", text("publication.sql")));
    let rig = Rig::new(&source)
        .with_env("WALSTEP_SLOT", slot)
        .with_env("WALSTEP_PUBLICATION", "walstep")
        .with_env("WALSTEP_STATE_DIR", ".");
    rig.ok(&["init"]);
    source.buy(99..=99);
    while lsn(&source.flushed_lsn()) < lsn("0/6000000") {
        source.sql("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
    }
    fs::create_dir_all(rig.path(slot)).unwrap();
    for file in fs::read_dir(fixture(slot)).into_iter().flatten().flatten() {
        fs::copy(file.path(), rig.path(slot).join(file.file_name())).unwrap();
    }
    (source, rig)
}

#[test]
fn an_event_file_with_a_torn_tail_is_mended_and_continued_with_or_without_its_state() {
    for with_state in [true, false] {
        let (source, rig) = resumed("walstep");
        if !with_state {
            fs::remove_dir_all(rig.path("walstep")).unwrap();
        }
        rig.write("events", text("events.jsonl"));
        source.buy(7..=7);
        rig.ok(&["run", "--once", "--sink", "file:events"]).says(&["cutting"]);
        let events = json_lines(&rig.read("events"));
        assert_eq!(row_ids(&events), [1, 2, 3, 7]);
        let ids: Vec<_> = events.iter().map(|event| event["id"].as_str().unwrap()).collect();
        assert!(ids.is_sorted() && ids[0][..8] == ids[3][..8], "{ids:?}");
    }
}

#[test]
fn a_renamed_route_goes_on_in_the_remembered_file_by_the_record_beside_it() {
    use walstep::state::paths::Paths;
    let (source, rig) = resumed("walstep");
    rig.ok(&["drop", "--route", "default", "--yes"]);
    let mut paths: Paths = record::read(&fixture("../v3")).unwrap().unwrap();
    let home = fs::canonicalize(rig.path("")).unwrap();
    for path in [&mut paths.state_folder, &mut paths.files[0].absolute] {
        *path = home.join(path.strip_prefix("/srv/shop").unwrap());
    }
    rig.write("walstep/paths", record::encode(&paths));
    fs::create_dir(rig.path("logs")).unwrap();
    rig.write("logs/events", text("events.jsonl"));
    let mut beside: EventFileRecord = record::read(&fixture("../v3")).unwrap().unwrap();
    // This cluster never had the fixture's last commit, which would be a gap.
    assert!(beside.written.as_mut().unwrap().last_commit.take().is_some());
    rig.write("logs/.events.walstep", record::encode(&beside));
    rig.write("walstep.toml", "[[route]]\nname = 'audit'\nsink = 'file:events'");
    source.buy(7..=7);
    rig.ok(&["run", "--once", "--config", "walstep.toml"]);
    assert_eq!(row_ids(&rig.json_lines("logs/events")), [1, 2, 3, 7]);
}

#[test]
fn a_stored_last_commit_is_held_against_the_wal() {
    let (_source, rig) = resumed("hooks");
    // This record knows of no commit where purchase 99 lies.
    rig.write("hooks/position", text("../v3/position"));
    let selection = Selection::find(&fixture("../v3"), 775_037_265).unwrap();
    assert_eq!(selection.expect("the position's selection is stored").publication, "walstep");
    let refused = rig.run(&["run", "--once", "--sink", "stdout"]);
    refused.exits(1).says(&["is not the WAL that was delivered", "--accept-gap"]);

    let (_source, rig) = resumed("copy");
    let target = Pg::start();
    target.sql(&(text("copy.sql") + &text("../v3/copy.sql")));
    let refused = rig.run(&["run", "--once", "--sink", target.url()]);
    refused.exits(1).says(&["is not the WAL that was delivered", "--accept-gap"]);
}

#[test]
fn a_position_a_status_and_dead_letters_are_read_and_continued() {
    let (source, rig) = resumed("hooks");
    let before = status(&rig, &[]);
    assert!(before["sink"] == "webhook" && before["dead_lettered"] == 1, "{before}");
    assert!(before["last_delivery_at"].is_string() && before["lag_seconds"].is_number());
    assert_mentions(before["last_error"].as_str().unwrap(), &["503"]);
    rig.run(&["run", "--once"]).exits(2).says(&["webhook"]);

    rig.write("dead", text("dead-letters.jsonl"));
    source.buy(7..=7);
    let receiver = Receiver::start(|_| Reply::Status(422));
    rig.ok(&["run", "--once", "--sink", &receiver.url(), "--dead-letter", "dead"]);
    let letters = json_lines(&rig.read("dead"));
    assert_eq!(row_ids(&letters), [1, 7]);
    assert_eq!(letters[0]["id"].as_str().unwrap()[..8], letters[1]["id"].as_str().unwrap()[..8]);
    for field in letters[0].as_object().unwrap().keys() {
        assert!(letters[1].get(field).is_some(), "{field}");
    }
    assert_eq!(status(&rig, &[])["dead_lettered"], 2);
}

#[test]
fn the_fields_that_no_command_shows_are_read_too() {
    use walstep::state::position::Position;
    let position: Position = record::read(&fixture("hooks")).unwrap().unwrap();
    let partial = position.partial.unwrap();
    assert!(partial.seq == 1 && partial.lsn > position.delivered);
    let file: EventFileRecord = record::read(&fixture("walstep")).unwrap().unwrap();
    assert_mentions(&text("walstep/file"), &[&format!(r#""inode":{}}}"#, file.inode)]);
    assert_eq!(serde_json::from_str::<Note>(&text("walstep/lock")).unwrap().command, "run");
}

#[test]
fn a_copy_keeps_its_position_and_its_tables() {
    let (source, rig) = resumed("copy");
    let target = Pg::start();
    target.sql(&text("copy.sql"));
    let stored = target.value("SELECT definition FROM walstep.tables");
    assert_eq!(serde_json::from_str::<Definition>(&stored).unwrap().columns.len(), 6);
    let position = target.value("SELECT lsn FROM walstep.streams");

    // A dump of the copy must not hold up the stream, though it holds up the record's new column.
    let mut dump = target.session();
    dump.sql("BEGIN; LOCK walstep.streams IN ACCESS SHARE MODE");
    // Rows in a table that it did not know as its own would stop the run.
    source.buy(7..=7);
    rig.ok(&["run", "--once", "--sink", target.url()]).says(&[&format!("at {position}")]);
    dump.sql("COMMIT");
    source.buy(8..=8);
    rig.ok(&["run", "--once", "--sink", target.url()]);
    assert_eq!(target.value("SELECT last_commit IS NOT NULL FROM walstep.streams"), "t");
    assert_eq!(target.value("SELECT buyer FROM purchases WHERE id = 7"), "buyer 7");
    assert_eq!(target.value(&format!("SELECT lsn > '{position}' FROM walstep.streams")), "t");

    target.sql("UPDATE walstep.streams SET format = 1000");
    let done = rig.run(&["run", "--once", "--sink", target.url()]);
    done.exits(1).says(&["format 1000", "later walstep"]);
}

/// Restores a copy, and gives its record the OIDs and xids that `purchases` has in this source.
fn restored_copy(source: &Pg, dump: &str) -> Pg {
    let target = Pg::start();
    target.sql(dump);
    let [oid, version, membership] = [
        "SELECT 'purchases'::regclass::oid",
        "SELECT xmin FROM pg_attribute WHERE attrelid = 'purchases'::regclass AND attnum = 1",
        "SELECT concat_ws(' ', p.oid, p.xmin, r.oid) FROM pg_publication p, pg_publication_rel r",
    ]
    .map(|query| source.value(query));
    target.sql(&format!(
        r#"UPDATE walstep.tables
           SET definition = regexp_replace(definition::text, '"version": "\d+"', '"version": "{version}"', 'g')::jsonb
               || '{{"oid": {oid}, "file": {oid}, "membership": "{membership}"}}'"#
    ));
    target
}

#[test]
fn a_copy_of_format_1_goes_on_with_no_resync_and_then_follows_a_migration_in_place() {
    let (source, rig) = resumed("copy");
    let target = restored_copy(&source, &text("copy.sql"));
    let run = ["run", "--once", "--sink", target.url()];
    source.buy(7..=7);
    rig.ok(&run);
    source.sql("ALTER TABLE purchases ADD tax int DEFAULT 7");
    rig.ok(&run);
    // A resync would bring the source's 99, and take away the fixture's rows.
    assert_eq!(
        target.rows("SELECT id, tax FROM purchases ORDER BY 1"),
        ["1|7", "2|7", "3|7", "7|7"]
    );
    assert_eq!(target.value("SELECT format FROM walstep.streams"), "2");
}

/// Its table is hidden, was loaded at 0/7000000, and has had a column added in place.
#[test]
fn a_copy_of_format_2_keeps_its_hidden_table_and_that_tables_own_position() {
    let (source, rig) = resumed("copy");
    let target = restored_copy(&source, &text("../v2/copy.sql"));
    source.buy(7..=7);
    source.sql("SELECT pg_switch_wal()");
    source.buy(8..=8);
    rig.ok(&["run", "--once", "--sink", target.url()]);
    assert_eq!(target.rows("SELECT id FROM purchases ORDER BY 1"), ["1", "8"]);
    assert_eq!(target.value("SELECT count(*) FROM walstep.positions"), "0");
}

#[test]
fn drop_knows_a_publication_by_its_comment() {
    let (source, rig) = resumed("walstep");
    rig.ok(&["drop", "--yes"]);
    assert_eq!(source.number("SELECT count(*) FROM pg_publication"), 0);
}

#[test]
fn a_position_from_a_later_release_is_refused_and_left_alone() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Later {}
    impl record::Record for Later {
        const FILE: &'static str = "position";
        const FORMAT: u32 = 1000;
        const SIZE: usize = 512;
    }
    let rig = Rig::bare().with_env("WALSTEP_SOURCE", "host=/nowhere");
    fs::create_dir_all(rig.state("")).unwrap();
    fs::write(rig.state("position"), record::encode(&Later {})).unwrap();
    rig.run(&["run", "--once"]).exits(1).says(&["format 1000", "later walstep"]);
    assert_eq!(fs::read(rig.state("position")).unwrap(), record::encode(&Later {}));
}

fn two_routes(hook: &Receiver) -> String {
    format!(
        "[[route]]\nname = 'hook'\nsink = '{}'\nmax-body = 1\ndead-letter = 'dead'\noutbox = 'shop'\n\
         [[route]]\nname = 'script'\nsink = 'exec:cat >>seen'\nwhen = 'true'\n",
        hook.url()
    )
}

/// The route `hook` has dead-lettered one event, and then failed in the middle of a transaction.
#[test]
fn the_positions_and_the_status_of_routes_are_read_and_continued() {
    use walstep::state::position::Position;
    let (source, rig) = resumed("routes");
    let stored = fixture("../v2/routes");
    for file in ["status", "routes/hook/position", "routes/script/position"] {
        let copy = rig.path("routes").join(file);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(stored.join(file), copy).unwrap();
    }
    let position: Position = record::read(&stored.join("routes/hook")).unwrap().unwrap();
    let begun = position.begun.unwrap();
    assert!(begun.lsn == position.partial.unwrap().lsn && begun.outbox.unwrap() == "shop");

    let hook = Receiver::start(|_| Reply::Status(422));
    rig.write("walstep.toml", two_routes(&hook));
    let rig = rig.with_env("WALSTEP_CONFIG", "walstep.toml");
    let before = &status(&rig, &[])["routes"];
    assert!(before[0]["dead_lettered"] == 1 && before[1]["sink"] == "exec", "{before}");
    assert_mentions(before[0]["last_error"].as_str().unwrap(), &["401"]);

    rig.write("dead", fs::read(stored.join("dead-letters.jsonl")).unwrap());
    source.buy(7..=7);
    rig.ok(&["run", "--once"]);
    assert_eq!(row_ids(&rig.json_lines("seen")), [7]);
    let letters = rig.json_lines("dead");
    assert_eq!(row_ids(&letters), [1, 7]);
    assert_eq!(letters[0]["route"], letters[1]["route"]);
    assert_eq!(letters[0]["id"].as_str().unwrap()[..8], letters[1]["id"].as_str().unwrap()[..8]);
}
