//! Refuses settings that name one file for two outputs whose lines do not belong together.

use super::config::{RouteConfig, Target};
use crate::error::{Error, Result};
use crate::sink::file_id::FileId;
use crate::sink::kinds::Place;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The route's position is read from its event file, so nothing else may write to that file.
    EventFile,
    RedirectedStdout,
    DeadLetters,
}

struct Output {
    file: FileId,
    role: Role,
    description: String,
}

/// Routes may share stdout, and they may share a dead-letter file.
pub fn refuse_shared(routes: &[RouteConfig]) -> Result<()> {
    let outputs: Vec<Output> =
        routes.iter().flat_map(|route| outputs(route, routes.len() > 1)).collect();
    for (index, output) in outputs.iter().enumerate() {
        let clashes = |earlier: &&Output| {
            earlier.file == output.file
                && (earlier.role != output.role || output.role == Role::EventFile)
        };
        if let Some(earlier) = outputs[..index].iter().find(clashes) {
            let cause =
                format!("{} and {} are the same file", earlier.description, output.description);
            return Err(Error::usage(cause).fix("Give each a file of its own"));
        }
    }
    Ok(())
}

fn outputs(route: &RouteConfig, has_several_routes: bool) -> Vec<Output> {
    let Target::Events(events) = &route.target else { return Vec::new() };
    let owner =
        if has_several_routes { format!(" of the route {}", route.name) } else { String::new() };
    let role = match route.kind.position {
        Place::WithTheData => Role::EventFile,
        Place::StateFolder => Role::RedirectedStdout,
    };
    let description = format!("{}{owner}", events.sink.describe());
    let sink = events.sink.file().map(|file| Output { file, role, description });
    let dead_letters = events.dead_letter.as_ref().and_then(|path| {
        let description = format!("the dead-letter file {}{owner}", path.display());
        Some(Output { file: FileId::at(path)?, role: Role::DeadLetters, description })
    });
    sink.into_iter().chain(dead_letters).collect()
}
