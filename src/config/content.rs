//! The settings that shape what a route sends: its templates, lookups and excluded columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::values::Values;
use crate::content::exclusions::{ColumnName, Rules};
use crate::content::lookups::Lookups;
use crate::content::matching_rows::MatchingRows;
use crate::content::queries::Queries;
use crate::content::references::References;
use crate::copy;
use crate::error::{Error, Kind, Result};
use crate::sink::Unit;
use crate::sink::kinds::SinkKind;
use crate::sink::options::Digest;
use crate::template::{Context, Scope, Template, TemplateSubject};

/// The default `--digest`: the message that sums up what `--limit` has held back.
const DIGEST: &str = "{{ count }} more held back by the limit. {{ summary }}";

type Compile = fn(&Scope, &'static str, &str) -> Result<Template>;

/// Compiles one route's templates, and collects the tables, columns and lookups that they name.
pub struct Templates<'a> {
    values: &'a Values,
    pub references: References,
    /// `--per`: whether a template is rendered for each event or for each transaction.
    pub per: Unit,
}

impl<'a> Templates<'a> {
    pub fn new(values: &'a Values, queries: &Arc<Queries>, route: &str) -> Result<Self> {
        let per = values.parse("per", |text| match text.to_lowercase().as_str() {
            "event" => Ok(Unit::Event),
            "transaction" => Ok(Unit::Transaction),
            _ => Err("expected event or transaction"),
        })?;
        let rules = rules(values, queries, route)?;
        let mut lookups = Lookups::new(rules, lookups(values)?);
        lookups.has_rows = values.text("rows").is_some();
        let references = References::new(lookups);
        Ok(Templates { values, references, per: per.unwrap_or(Unit::Event) })
    }

    /// Compiles a text template over an event, or over a transaction under `--per transaction`.
    pub fn text(&mut self, name: &str) -> Result<Option<Template>> {
        self.compile(name, self.subject(), Scope::text)
    }

    pub fn json(&mut self, name: &str) -> Result<Option<Template>> {
        self.compile(name, self.subject(), Scope::json)
    }

    pub fn when(&mut self) -> Result<Option<Arc<Template>>> {
        let when = self.compile("when", TemplateSubject::Event, Scope::condition)?;
        self.references.when = when.map(Arc::new);
        Ok(self.references.when.clone())
    }

    /// Compiles `--rows`, and notes whether that or `--whole-rows` asks for whole rows.
    pub fn rows(&mut self) -> Result<Option<MatchingRows>> {
        let rows = self.compile("rows", TemplateSubject::Row, Scope::condition)?;
        let whole_rows = self.values.switch("whole-rows")?.then_some("--whole-rows");
        self.references.reads_whole_rows = rows.as_ref().map(|rows| rows.name).or(whole_rows);
        self.references.needs_keys = rows.is_some();
        Ok(rows.map(MatchingRows))
    }

    /// Compiles `--digest`. With `--body`, a digest that is a JSON object is the whole body.
    pub fn digest(&mut self) -> Result<Digest> {
        let source = self.values.text("digest").unwrap_or_default().trim_start();
        let scope = Scope { subject: TemplateSubject::Digest, lookups: None };
        let example = Context::of_digest(2, "purchases: 2 inserts");
        let opens_an_object = source.starts_with('{') && !source[1..].starts_with(['{', '%', '#']);
        let gives_an_object = || {
            let body = scope.json("--digest", source).and_then(|body| body.render(&example));
            body.is_ok_and(|json| json.trim_start().starts_with('{'))
        };
        let is_body = self.values.text("body").is_some() && (opens_an_object || gives_an_object());
        let compile = if is_body { Scope::json } else { Scope::text };
        let digest = self.values.compile("digest", |flag, source| {
            let digest = compile(&scope, flag, source)?;
            digest.render(&example).map_err(|error| error.with_kind(Kind::Usage))?;
            Ok(digest)
        })?;
        let digest = digest.map_or_else(|| scope.text("--digest", DIGEST), Ok)?;
        Ok(if is_body { Digest::Body(digest) } else { Digest::Text(digest) })
    }

    fn subject(&self) -> TemplateSubject {
        match self.per {
            Unit::Transaction => TemplateSubject::Transaction,
            _ => TemplateSubject::Event,
        }
    }

    fn compile(
        &mut self,
        name: &str,
        subject: TemplateSubject,
        compile: Compile,
    ) -> Result<Option<Template>> {
        let scope = Scope { subject, lookups: Some(self.references.lookups.clone()) };
        let template = self.values.compile(name, |flag, source| {
            let template = compile(&scope, flag, source)?;
            template.check().map(|()| template)
        })?;
        Ok(template.inspect(|template| self.references.add(template)))
    }
}

pub fn rules(values: &Values, queries: &Arc<Queries>, route: &str) -> Result<Rules> {
    Ok(Rules {
        queries: queries.clone(),
        route: route.to_owned(),
        excluded: column_names(values, "exclude-column")?,
        kept: column_names(values, "keep-column")?,
    })
}

fn column_names(values: &Values, setting: &str) -> Result<Vec<ColumnName>> {
    let given = values.texts(setting).filter(|text| !text.trim().is_empty());
    given.map(|text| values.parse_text(setting, text, ColumnName::parse)).collect()
}

/// Each lookup's query by its name. If a name repeats, the later query counts.
fn lookups(values: &Values) -> Result<BTreeMap<String, String>> {
    let parse = |text: &str| {
        let (name, query) = text.split_once('=').unwrap_or_default();
        let name = name.trim();
        let is_name = name.starts_with(|letter: char| !letter.is_ascii_digit())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        let error = if !is_name || query.trim().is_empty() {
            Error::usage("expected NAME=SQL, with letters, digits and _ in the name")
                .fix("Write it as 'product=SELECT name FROM products WHERE id = $1'")
        } else if Scope::reserves(name) {
            Error::usage(format!("templates have a {name} of their own"))
                .fix("Give the lookup another name")
        } else {
            return Ok((name.to_owned(), query.to_owned()));
        };
        Err(values.blame("lookup", error))
    };
    values.texts("lookup").filter(|text| !text.trim().is_empty()).map(parse).collect()
}

/// Refuses `--exclude-column` beside `--mirror`, since ignoring it would leak the column.
pub fn refuse_exclusion_in_a_mirror(kind: &SinkKind, values: &Values) -> Result<()> {
    let has_exclusion = !values.texts("exclude-column").all(str::is_empty);
    if !kind.takes_events() && has_exclusion && values.switch("mirror")? {
        return Err(values.blame("exclude-column", copy::exclusion_in_a_mirror()));
    }
    Ok(())
}
