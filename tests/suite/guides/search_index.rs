//! `docs/guides/search-index.md`, against a real Meilisearch.

use serde_json::Value;

use super::Reader;
use crate::support::{self, Pg, Program, json_lines};

const MEILISEARCH: Program = Program {
    name: "meilisearch",
    arguments: &["--no-analytics", "--config-file-path"],
    ready: "starting in Actix runtime",
};
const KEY: &str = "a-key-of-sixteen-bytes-or-more";

/// What the index should hold.
const EXPECTED: &str = "
    SELECT to_jsonb(p) || jsonb_build_object('category', c.name)
    FROM products p LEFT JOIN categories c ON c.id = category_id WHERE published ORDER BY p.id";

/// The index `products`, in the order of the ids.
fn documents(url: &str) -> Vec<Value> {
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let request = agent.get(format!("{url}/indexes/products/documents?limit=1000"));
    let mut answer = request.header("Authorization", format!("Bearer {KEY}")).call().unwrap();
    let answer: Value = answer.body_mut().read_to_string().unwrap().parse().unwrap();
    let mut documents = answer["results"].as_array().unwrap().clone();
    documents.sort_by_key(|document| document["id"].to_string());
    documents
}

#[test]
fn the_search_index_ends_equal_to_the_matching_rows_with_their_parents_names() {
    let Some(path) = support::path_with(&["python3"]) else { return };
    let config = |port| format!("http_addr = '127.0.0.1:{port}'\nmaster_key = '{KEY}'\n");
    let Some(mut meili) = support::server(MEILISEARCH, |_, port| Ok(config(port))) else { return };
    let url = format!("http://127.0.0.1:{}", meili.port());
    let source = Pg::start();
    let mut reader = Reader::new(&source, "search-index.md", &path);
    reader.rig.set_env("MEILI_URL", &url);
    reader.rig.set_env("MEILI_KEY", KEY);

    reader.follow("Set it up", &["to_meili.py", "search.toml"]);
    for heading in ["Fill the index", "Keep it in step"] {
        reader.follow(heading, &[]);
        assert_eq!(documents(&url), json_lines(&reader.block(heading, "json")), "{heading}");
    }

    let run = reader.block("Keep it in step", "sh").trim_end().to_owned();
    let ends_equal = || {
        reader.shell(&run).exits(0);
        assert_eq!(documents(&url), json_lines(&source.rows(EXPECTED).join("\n")));
    };
    source.each(&[
        "INSERT INTO products SELECT 'jug', 'Jug', string_agg(md5(n::text), ' '), false, NULL
         FROM generate_series(1, 300) n",
        // The description is stored out of line, so Postgres does not send it again.
        "UPDATE products SET published = true, id = 'ewer' WHERE id = 'jug'",
        "INSERT INTO categories VALUES (2, 'Garden')",
        "UPDATE products SET id = 'can', category_id = 2 WHERE id = 'pot'",
        "DELETE FROM products WHERE id = 'urn'",
    ]);
    meili.kill();
    reader.shell(&format!("{run} --retry-for 1ms")).exits(75);
    meili.restart().unwrap();
    ends_equal();
    source.sql("TRUNCATE products; INSERT INTO products VALUES ('hoe', 'Hoe', NULL, true, 2)");
    ends_equal();

    // Meilisearch answers 202, and then discards the batch.
    source.sql(
        "INSERT INTO products VALUES ('no spaces', 'Rake', NULL, true, 2);
         DELETE FROM products WHERE id = 'hoe'",
    );
    reader.shell(&run).exits(1).says(&["invalid_document_id"]);
    source.sql("UPDATE products SET id = 'rake' WHERE id = 'no spaces'");
    reader.shell(&format!("{run} --dead-letter dead")).exits(0);
    ends_equal();
}
