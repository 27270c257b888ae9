//! What `--limit` and `--exclude-column` store stays readable.

use std::path::Path;

use walstep::state::columns::Columns;
use walstep::state::position::Position;
use walstep::state::record;

#[test]
fn the_stored_counts_of_a_limit_and_names_of_an_excluded_column_open_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v2/content");
    let position: Position = record::read(&folder).unwrap().unwrap();
    let held = position.tally.period.unwrap().held.unwrap();
    assert_eq!((held.count, held.events.to_string()), (2, "users: 2 inserts".into()));

    let columns: Columns = record::read(&folder).unwrap().unwrap();
    let mut users = columns.family("users.hash")[0].clone();
    assert_eq!(users.find(&["id", "name", "secret"], "hash"), [false, false, true]);
}
