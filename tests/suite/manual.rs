//! What the manual points to must exist: tests, pages, headings and messages.

use std::fs;
use std::path::{Path, PathBuf};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn sources(folder: &str) -> String {
    files(&in_project(folder)).iter().map(|it| fs::read_to_string(it).unwrap_or_default()).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a line, if that is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    let title = title.replace(' ', "-");
    Some(title.chars().filter(|it| it.is_alphanumeric() || matches!(it, '-' | '_')).collect())
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) };
    let has_heading = || prose(&target).lines().filter_map(anchor).any(|it| it == heading);
    target.exists() && (heading.is_empty() || has_heading())
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let tests = sources("tests");
    let quoted = include_str!("../../docs/internals/guarantees.md").split('`').skip(1).step_by(2);
    let names: Vec<_> = quoted.filter(|text| text.matches('_').count() > 3).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(tests.contains(&format!("#[test]\nfn {name}()")), "there is no test {name}");
    }
}

#[test]
fn every_link_of_the_manual_leads_somewhere() {
    let mut pages = files(&in_project("docs"));
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.push(in_project("README.md"));
    let mut broken = Vec::new();
    for page in &pages {
        let text = prose(page);
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            if !link.contains("://") && !leads_somewhere(page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(pages.len() > 1 && broken.is_empty(), "{broken:#?}");
}

/// A message stands in a row's first cell, with `…` for a part that varies.
#[test]
fn every_message_of_the_troubleshooting_page_is_in_the_code() {
    let code = sources("src") + sources("sql").as_str();
    let page = include_str!("../../docs/running/troubleshooting.md");
    let cells = page.lines().filter_map(|line| line.strip_prefix('|')?.split('|').next());
    let messages = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let parts: Vec<_> = messages.flat_map(|message| message.split('…')).collect();
    assert!(!parts.is_empty());
    for part in parts {
        assert!(code.contains(part), "no message says {part:?}");
    }
}
