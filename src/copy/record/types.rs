//! What the copy's record says of one type or collation: a row of `walstep.types`, and so a stored
//! format.

use serde::{Deserialize, Serialize};

use crate::pg::quote;
use crate::protocol::pgoutput::Oid;

/// The source's type, as the copy's was last made to match it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TypeRecord {
    pub kind: TypeKind,
    /// At the source.
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub labels: Vec<Label>,
    /// walstep created the type, and may therefore drop a check of it that has gone out of date.
    pub created: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TypeKind {
    Enum,
    Domain,
    Collation,
    /// A type that walstep does not create: a composite, a range or an extension's.
    #[default]
    Other,
}

/// One value of an enum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub oid: Oid,
    pub text: String,
    /// Changes with each rename, also with one that gives the old text back.
    pub version: String,
}

impl TypeRecord {
    /// The quoted name.
    pub fn sql(&self) -> String {
        quote::qualified(&self.schema, &self.name)
    }

    /// What `ALTER` calls it.
    pub fn keyword(&self) -> &'static str {
        if self.kind == TypeKind::Collation { "COLLATION" } else { "TYPE" }
    }

    /// The keyword and the name, since a type and a collation may have the same name.
    pub fn title(&self) -> String {
        format!("{} {}", self.keyword(), self.sql())
    }
}
