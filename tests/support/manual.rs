//! Takes recipes from the manual, so that what is printed there is what the tests run.

use std::path::Path;

/// The language and code of each block, in the section with this heading on a page of `docs/`.
#[track_caller]
pub fn all_blocks(page: &str, heading: &str) -> Vec<(String, String)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = std::fs::read_to_string(path).unwrap();
    let Some((_, rest)) = text.split_once(&format!("# {heading}\n")) else {
        panic!("{page} has no heading {heading:?}")
    };
    let section = rest.split("\n## ").next().unwrap();
    let blocks = section.split("```").skip(1).step_by(2).map(|it| it.split_once('\n').unwrap());
    blocks.map(|(language, code)| (language.to_owned(), code.to_owned())).collect()
}

/// The code of those in `language`.
#[track_caller]
pub fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let blocks = all_blocks(page, heading).into_iter().filter(|(its, _)| its == language);
    let blocks: Vec<_> = blocks.map(|(_, code)| code).collect();
    assert!(!blocks.is_empty(), "{heading:?} in {page} has no {language}");
    blocks
}
