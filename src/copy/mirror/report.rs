//! Puts the differences between two schemas into words. It is pure.

use std::collections::HashSet;

use super::plan::{Comparison, Difference};
use super::record::Record;
use super::schema::Schema;

pub struct Report {
    pub differences: Vec<String>,
    /// What differs, and is no obstacle to the application.
    pub notes: Vec<String>,
    /// The source's, each after those that it reads.
    pub materialized_views: Vec<String>,
    /// To be run when the mirror takes over.
    pub withheld: String,
}

impl Report {
    pub fn of(theirs: &Schema, ours: &Schema, record: &Record) -> Self {
        let comparison = Comparison::new(theirs, ours, record);
        let mut schemas: HashSet<_> =
            theirs.objects.iter().filter_map(|it| it.schema.as_deref()).collect();
        schemas.insert("public");
        let views = theirs.objects.iter().filter(|object| object.is(&["MATERIALIZED VIEW"]));
        let mut report = Report {
            differences: Vec::new(),
            notes: Vec::new(),
            withheld: theirs.withheld.clone(),
            materialized_views: views.map(|view| view.key.identity.clone()).collect(),
        };
        for difference in comparison.differences() {
            let object = difference.object();
            let key = &object.key;
            let problem = record.problem(key).map_or(String::new(), |it| format!(": {it}"));
            match difference {
                _ if comparison.is_implied(difference) => {}
                // A provider's own schemas and extensions are in nobody's way.
                Difference::Extra(_) if object.is(&["SCHEMA", "EXTENSION", "EVENT TRIGGER"]) => {
                    report.notes.push(format!("only the mirror has the {key}"));
                }
                Difference::Extra(_)
                    if object.schema.as_deref().is_some_and(|it| !schemas.contains(it)) => {}
                Difference::Extra(_) => {
                    report.differences.push(format!("only the mirror has the {key}{problem}"));
                }
                Difference::Missing(_) => {
                    report.differences.push(format!("the mirror lacks the {key}{problem}"));
                }
                Difference::Changed { .. } => {
                    report.differences.push(format!("the {key} differs{problem}"));
                }
            }
        }
        let roles = theirs.missing_roles.iter();
        report.notes.extend(roles.map(|role| {
            format!("the target has no role {role}, so its grants and ownership were left out")
        }));
        report
    }
}
