//! The differences between two looks at a table that are known to change no row without an event.
//!
//! Every field of a definition is named here, so a new field does not compile until it has been judged.

use std::collections::HashSet;

use crate::model::definition::{Definition, Partition};

/// Why rows may have changed with no event.
type Doubt = &'static str;

/// Passes if all that differs is harmless. Whether the columns can be followed in place is asked later.
pub fn check(old: &Definition, new: &Definition) -> Result<(), Doubt> {
    let Definition {
        oid,
        membership,
        row_filter,
        unlisted,
        generated,
        columns,
        hidden,
        // These are judged below.
        file: _,
        toast: _,
        last_number: _,
        primary_key: _,
        primary_key_deferrable: _,
        identity: _,
        identity_full: _,
        partition_identity: _,
        partitions: _,
        parts: _,
        // These say nothing of the rows.
        name: _,
        stored: _,
        fed_by: _,
        access: _,
    } = old;
    require(*oid == new.oid, "another table has its name")?;
    // A record of an earlier release has no `unlisted`.
    let has_stayed = unlisted.is_none() || *unlisted == new.unlisted;
    require(
        (membership, row_filter) == (&new.membership, &new.row_filter) && has_stayed,
        "it is published in another way, or was not for a while",
    )?;
    require(
        hidden.iter().all(|old| new.numbered(old.number).is_none()),
        "a column of it is left out no longer",
    )?;
    check_file(old, new)?;
    // Rows in the backlog may have it, as a column that we have never seen published.
    require(
        generated.iter().all(|number| new.generated.contains(number)),
        "a generated column was dropped, or is generated no longer",
    )?;
    let mut with_composites = columns.iter().filter(|column| column.composites.is_some());
    require(
        with_composites
            .all(|old| new.numbered(old.number).is_none_or(|it| it.composites == old.composites)),
        "a composite type in it was altered",
    )?;
    require(has_same_keys(old, new), "its key has changed")?;
    check_partitions(old, new)
}

fn require(holds: bool, otherwise: Doubt) -> Result<(), Doubt> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// A new file is harmless if it can only have come from TRUNCATE, VACUUM FULL or CLUSTER.
fn check_file(old: &Definition, new: &Definition) -> Result<(), Doubt> {
    if old.file == new.file {
        return Ok(());
    }
    // ALTER … TYPE … USING can keep the type, but always leaves a new version of the column.
    require(!old.is_altered_in(new), "it was altered and rewritten")?;
    // SET UNLOGGED replaces the TOAST table, and Postgres refuses it for a listed table.
    let has_stayed_logged = new.unlisted.is_none() || (old.toast != 0 && old.toast == new.toast);
    require(has_stayed_logged, "it was rewritten, and may have been unlogged for a while")
}

/// Whatever their columns are called now.
fn has_same_keys(old: &Definition, new: &Definition) -> bool {
    let identity =
        |table: &Definition| table.identity_columns().map(|it| it.number).collect::<HashSet<_>>();
    let [before, after] = [old, new].map(identity);
    old.key_numbers() == new.key_numbers()
        && old.primary_key_deferrable == new.primary_key_deferrable
        && (before == after || before.is_empty() || new.identity_full)
}

/// Only a new partition that cannot have brought rows is harmless.
fn check_partitions(old: &Definition, new: &Definition) -> Result<(), Doubt> {
    if old.partitions == new.partitions {
        return Ok(());
    }
    let identity = |part: &Partition| (part.oid, part.file, part.attachment.clone());
    let [before, after] =
        [old, new].map(|it| it.parts.iter().map(identity).collect::<HashSet<_>>());
    let added: Vec<_> = new.parts.iter().filter(|part| !before.contains(&identity(part))).collect();
    // A table's first file is named after its OID, and a partitioned table has none.
    let has_first_file = |part: &&Partition| part.file == part.oid || part.file == 0;
    require(
        old.last_number > 0 && before.is_subset(&after) && added.iter().all(has_first_file),
        "a partition was detached, dropped, truncated or rewritten",
    )?;
    // A table that is attached may also bring its own idea of a new column's default.
    let are_blank = !old.is_altered_in(new) && added.iter().all(|part| part.blank);
    require(
        are_blank || added.iter().all(|part| part.never_attached),
        "a table was attached as a partition, and may have brought rows",
    )
}
