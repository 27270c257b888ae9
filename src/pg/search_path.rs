//! Our sessions have an empty `search_path`, but the bodies of the user's functions may rely on the
//! role's own. Even a plain SELECT needs it: planning expands the functions of the table's indexes.

/// Gives the open transaction the path that any other client of this role has.
pub const OWN: &str = "SET LOCAL search_path TO DEFAULT;";

/// A condition that is true, and empties the path after planning and before the first row. A
/// `regclass` value then prints with its schema, as it does in the stream.
pub const EMPTY_FOR_ROWS: &str =
    "(SELECT pg_catalog.set_config('search_path', '', true) IS NOT NULL)";
