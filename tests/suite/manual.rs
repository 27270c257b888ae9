//! The guarantees page names tests, and a name that has gone would promise what nothing holds.

use std::fs;
use std::path::Path;

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap_or_default(),
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let tests = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"));
    let quoted = include_str!("../../docs/guarantees.md").split('`').skip(1).step_by(2);
    let names: Vec<_> = quoted.filter(|text| text.matches('_').count() > 3).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(tests.contains(&format!("#[test]\nfn {name}()")), "there is no test {name}");
    }
}
