//! The enums, domains and collations of a copy that is no mirror.

use super::Pair;

const ITEMS: &str = r#"
    CREATE SCHEMA kinds;
    CREATE TYPE kinds.mood AS ENUM ('new', 'it''s sold');
    CREATE COLLATION kinds.plain (locale = 'C');
    CREATE DOMAIN code AS varchar(5) COLLATE kinds.plain CONSTRAINT short CHECK (length(VALUE) < 3);
    CREATE DOMAIN moods AS kinds.mood[];
    CREATE TABLE items (id int PRIMARY KEY, mood kinds.mood, past moods, code code, name text COLLATE kinds.plain);
    INSERT INTO items VALUES (1, 'new', '{new}', 'a', 'b'), (2, 'it''s sold', NULL, NULL, NULL)"#;

#[test]
fn a_copy_gets_the_types_of_its_columns_and_follows_their_labels() {
    let mut pair = Pair::new(ITEMS, "TABLE items");
    pair.rig.unset_env("WALSTEP_MIRROR");
    let follows = |statements: &[&str]| {
        pair.source.each(statements);
        let done = pair.catch_up();
        pair.assert_same_rows();
        let labels = "SELECT enumtypid::regtype, enumlabel FROM pg_enum ORDER BY 1, enumsortorder";
        assert_eq!(pair.target.rows(labels), pair.source.rows(labels));
        done
    };
    follows(&[]);
    let collations =
        "SELECT pg_collation_for(code), pg_collation_for(name) FROM items WHERE id = 1";
    assert_eq!(pair.target.value(collations), "kinds.plain|kinds.plain");
    assert!(pair.target.session().try_rows("SELECT 'long'::code").is_err());

    pair.without_resync(&["items"], || {
        follows(&[
            "ALTER TYPE kinds.mood ADD VALUE 'draft' BEFORE 'new'",
            "INSERT INTO items VALUES (3, 'new', '{draft,new}')",
            "ALTER TYPE kinds.mood RENAME VALUE 'new' TO 'fresh'",
            "INSERT INTO items VALUES (4, 'fresh')",
            "ALTER DOMAIN code DROP CONSTRAINT short; UPDATE items SET code = 'long' WHERE id = 2",
        ]);
        follows(&["ALTER TYPE kinds.mood RENAME VALUE 'draft' TO 'idea'; ALTER TYPE kinds.mood RENAME TO state"]);
    });

    // The copy has both texts, so no row is refused, and each would get the other's meaning.
    follows(&[
        "ALTER TYPE kinds.state RENAME VALUE 'idea' TO 'x'; ALTER TYPE kinds.state RENAME VALUE 'fresh' TO 'idea';
         ALTER TYPE kinds.state RENAME VALUE 'x' TO 'fresh'",
        "INSERT INTO items VALUES (5, 'idea')",
    ])
    .says(&["may have changed their meaning"]);
    follows(&["ALTER DOMAIN code RENAME TO former; CREATE DOMAIN code AS varchar(9);
         ALTER TABLE items ALTER code TYPE code; UPDATE items SET code = 'very long'"]);
    // The catalog never shows this label's first text.
    follows(&[
        "ALTER TYPE kinds.state ADD VALUE 'typo'",
        "INSERT INTO items VALUES (6, 'typo')",
        "ALTER TYPE kinds.state RENAME VALUE 'typo' TO 'mended'",
    ]);
}
