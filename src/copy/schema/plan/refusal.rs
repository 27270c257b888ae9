//! Answers a copy that has refused a row which the source took.
//!
//! Its schema is then not the one that the source had at that commit. The other parts of the plan
//! have had their turn, so what is left is to drop the rule that refused the row, or else to resync.
//! A row that is missing, or a key that is taken, gets no answer: someone else has written to the
//! copy, and a person should know.

use super::{Alteration, PlanInput, Step};
use crate::copy::record::types::TypeKind;
use crate::error::{Error, SqlState};
use crate::model::table::Name;

pub struct RefusedRow {
    pub table: Name,
    pub error: Error,
    /// The row may be older than a migration which the table has been through.
    pub amid_migration: bool,
    /// The statement that drops the NOT NULL, check or unique index that refused the row.
    pub drop_rule: Option<String>,
}

impl RefusedRow {
    /// Whether an enum lacks the row's label.
    pub fn is_for_a_label(&self) -> bool {
        self.error.object().file.as_deref() == Some("enum.c")
    }
}

pub fn plan(input: &PlanInput<'_>) -> Vec<Step> {
    let Some(row) = input.refused_row else { return Vec::new() };
    let may_drop = |script: &&String| is_our_rule(input, row) && input.refusal_of(script).is_none();
    if let Some(script) = row.drop_rule.as_ref().filter(may_drop) {
        let told = format!("a rule of the copy refused a row that the source took, so: {script}");
        let alteration = Alteration {
            on_success: Some((log::Level::Info, told)),
            ..Alteration::of_script(script.clone())
        };
        return vec![Step::Now(vec![alteration])];
    }
    let reason = format!("the copy has refused a row: {}", row.error.cause());
    let resync = input.resync(&row.table, reason).filter(|_| calls_for_resync(input, row));
    Vec::from_iter(Step::resync(resync))
}

/// Outside a mirror, the only rules that are ours to drop are those of the domains that we made.
fn is_our_rule(input: &PlanInput<'_>, row: &RefusedRow) -> bool {
    let about = row.error.object();
    let domain = about.schema.as_ref().zip(about.datatype.as_ref());
    input.target.facts.is_mirror
        || input
            .record
            .types
            .values()
            .any(|it| it.created && domain == Some((&it.schema, &it.name)))
}

/// A row that cannot be told from another is not guessed at. A row that is older than the table's
/// keys and constraints need not fit them.
fn calls_for_resync(input: &PlanInput<'_>, row: &RefusedRow) -> bool {
    let oid = input.record.following(&row.table).map(|table| table.oid);
    let enums = input.look.types.iter().filter(|it| it.record.kind == TypeKind::Enum);
    let has_enum = enums.flat_map(|it| &it.tables).any(|table| Some(*table) == oid);
    let is_mirror = input.target.facts.is_mirror;
    match row.error.sqlstate() {
        Some(&SqlState::TOO_MANY_ROWS) => true,
        None | Some(&SqlState::UNIQUE_VIOLATION) => row.amid_migration,
        Some(&SqlState::NOT_NULL_VIOLATION) => row.amid_migration || is_mirror,
        Some(_) => is_mirror || (has_enum && row.is_for_a_label()),
    }
}
