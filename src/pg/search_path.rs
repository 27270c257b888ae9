//! Switches between our empty `search_path` and the role's own, on which the bodies of the user's
//! functions may rely. Even a plain SELECT needs the role's path, since planning expands the
//! functions in the table's indexes.

/// Gives the open transaction the path that any other client of this role has.
pub const OWN: &str = "SET LOCAL search_path TO DEFAULT;";

/// A condition that is true, and empties the path after planning and before the first row. A
/// `regclass` value then prints with its schema, as it does in the stream.
pub const EMPTY_FOR_ROWS: &str =
    "(SELECT pg_catalog.set_config('search_path', '', true) IS NOT NULL)";

/// The rows of a query that needs the role's path as it runs. The server finds them all, and only then
/// empties the path and prints them.
pub fn emptied_after(rows: &str) -> String {
    format!(
        "WITH found AS MATERIALIZED ({rows}) SELECT * FROM found WHERE \
         (SELECT pg_catalog.set_config('search_path', '', true) IS NOT NULL \
          FROM (SELECT pg_catalog.count(*) FROM found) all_found)"
    )
}
