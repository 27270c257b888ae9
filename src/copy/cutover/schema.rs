//! Judges whether the mirror has the source's schema.
//!
//! Both schemas are read anew, and the target itself says whether two texts mean the same. The
//! follower's record only adds why the target refused an object.

use std::collections::HashSet;

use super::item::{Item, Waivers};
use crate::copy::mirror::compare::{Difference, Differences, attaches_foreign_partition};
use crate::copy::mirror::object::DATABASE;
use crate::copy::mirror::record::{self, Problem};
use crate::copy::mirror::schema::{Schema, TargetFacts};
use crate::copy::mirror::{Database, Fingerprint, trial};
use crate::error::Result;

/// Objects of the target's own that are in nobody's way, as a provider's are.
const HARMLESS: [&str; 3] = ["SCHEMA", "EXTENSION", "EVENT TRIGGER"];

pub struct SchemaReport {
    pub item: Item,
    /// What differs, and is no obstacle to the application.
    pub notes: Vec<String>,
    /// The source's, each named as in SQL, and each after those that it reads.
    pub materialized_views: Vec<String>,
    /// The statements that attach the foreign partitions, and those that detach them again.
    pub attach: String,
    pub detach: String,
    /// The statements that make triggers fire for a replica's writes too.
    pub replica_triggers: String,
}

pub fn read_both(source: &mut Database<'_>, target: &mut Database<'_>) -> Result<(Schema, Schema)> {
    let facts = TargetFacts::read(source.sql, target.sql)?;
    let fingerprint = Fingerprint::read(source.sql)?;
    let theirs = source.schema(None, &facts, &Schema::default());
    source.require_unchanged(&fingerprint)?;
    let theirs = theirs?;
    let ours = target.schema(None, &facts, &theirs)?;
    Ok((theirs, ours))
}

pub fn judge(
    source: &mut Database<'_>,
    target: &mut Database<'_>,
    waivers: &mut Waivers,
) -> Result<SchemaReport> {
    let (theirs, ours) = read_both(source, target)?;
    let differences =
        Differences::between(&theirs, &ours, |a, b| trial::mean_the_same(target.sql, a, b))?;
    let problems = record::problems(target.sql)?;
    let mut schemas: HashSet<_> =
        theirs.objects.iter().filter_map(|it| it.schema.as_deref()).collect();
    schemas.insert(r#""public""#);

    let mut faults = Vec::new();
    let mut notes = Vec::new();
    for difference in differences.list.iter().filter(|it| !differences.is_implied(it)) {
        let object = difference.object();
        match difference {
            Difference::Extra(_) if object.is(&HARMLESS) || object.is(&DATABASE) => {
                notes.push(format!("only the mirror has the {}", object.key));
            }
            Difference::Extra(_)
                if object.schema.as_deref().is_some_and(|it| !schemas.contains(it)) => {}
            _ if waivers.accept(&object.key.to_string()) => {}
            _ => {
                faults.push(describe(difference, &problems));
                if let (Difference::Extra(_), Some(drop)) = (difference, &object.drop) {
                    faults.push(format!(
                        "  to remove it, run there: {}",
                        drop.trim().replace('\n', " ")
                    ));
                }
                faults.push(Waivers::advice(&object.key.to_string()));
            }
        }
    }
    faults.extend(differences.unusable_roles.iter().map(|(role, advice)| {
        format!("what the role {role} owns or was granted was left out: {advice}")
    }));
    for version in theirs.objects.iter().filter(|it| it.is(&["EXTENSION VERSION"])) {
        let own = ours.objects.iter().find(|it| it.key == version.key && it.text != version.text);
        notes.extend(own.map(|own| {
            format!("the {} is {} here, and {} at the source", own.key, own.text, version.text)
        }));
    }

    let views = theirs
        .objects
        .iter()
        .filter(|it| it.is(&["MATERIALIZED VIEW"]) && !theirs.without_owner.contains(&it.key));
    let foreign = || theirs.objects.iter().filter(|object| attaches_foreign_partition(object));
    Ok(SchemaReport {
        item: Item::judge(
            "schema",
            faults,
            "the same as the source's".into(),
            "not the same as the source's",
        ),
        notes,
        materialized_views: views
            .filter_map(|view| Some(format!("{}.{}", view.schema.as_ref()?, view.name)))
            .collect(),
        attach: foreign().filter_map(|it| it.create.as_deref()).collect(),
        detach: foreign().filter_map(|it| it.drop.as_deref()).collect(),
        replica_triggers: theirs.replica_triggers.clone(),
    })
}

fn describe(difference: &Difference, problems: &[Problem]) -> String {
    let key = &difference.object().key;
    let what = match difference {
        Difference::Extra(_) => format!("only the mirror has the {key}"),
        Difference::Missing(_) => format!("the mirror lacks the {key}"),
        Difference::Changed { .. } if difference.is_hidden() => {
            format!("the {key} cannot be compared")
        }
        Difference::Changed { .. } => format!("the {key} differs"),
    };
    let advice = difference.advice();
    let cause = problems.iter().find(|it| it.key == *key && Some(&*it.cause) != advice);
    let cause = cause.map_or(String::new(), |problem| format!(": {}", problem.cause));
    format!("{what}{cause}{}", advice.map_or(String::new(), |advice| format!(". {advice}")))
}
