//! Takes recipes from the manual, so that what is printed there is what the tests run.

use std::path::Path;

/// The code blocks in `language`, from the section with this heading on a page of `docs/`.
#[track_caller]
pub fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = std::fs::read_to_string(path).unwrap();
    let Some((_, rest)) = text.split_once(&format!("# {heading}\n")) else {
        panic!("{page} has no heading {heading:?}")
    };
    let section = rest.split("\n## ").next().unwrap();
    let fence = format!("```{language}\n");
    let blocks = section.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap());
    let blocks: Vec<_> = blocks.map(str::to_owned).collect();
    assert!(!blocks.is_empty(), "{heading:?} in {page} has no {language}");
    blocks
}
